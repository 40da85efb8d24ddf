"""The cases and sides of the suites of reductions and batch normalization."""
