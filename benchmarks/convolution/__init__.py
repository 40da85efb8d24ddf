"""The convolution layers that are timed, how each side runs one, and how results are checked."""
