"""Matrix products as cases, and how each library multiplies them."""
