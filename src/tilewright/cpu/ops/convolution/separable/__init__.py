"""A window that is an outer product, as one pass along each axis. Private."""

from tilewright.cpu.ops.convolution.separable.candidate import with_passes

__all__ = ["with_passes"]
