"""Gaussian, box, minimum and maximum filters, called by name in each library."""
