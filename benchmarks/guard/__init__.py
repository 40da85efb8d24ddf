"""What it costs that the fast paths check their results."""
