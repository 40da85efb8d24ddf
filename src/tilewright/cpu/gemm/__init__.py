"""The matrix product: its register tile, its packed panels and the loops around them. Private."""
