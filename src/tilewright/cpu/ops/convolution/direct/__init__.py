"""Direct convolution with vectors along the output channels. Private."""
