"""Matrix products whose matrices are views, for convolution, `matmul` and attention."""
