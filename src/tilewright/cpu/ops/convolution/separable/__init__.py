"""A window that is an outer product, as one pass along each axis. Private."""

from tilewright.cpu.ops.convolution.separable.candidate import seconds_in_passes, with_passes

__all__ = ["seconds_in_passes", "with_passes"]
