"""Direct convolution with vectors along the output channels. Private."""

__all__: list[str] = []
