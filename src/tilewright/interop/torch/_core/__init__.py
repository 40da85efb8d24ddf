"""What all operators rest on: their definition, their launches and their results' memory."""
