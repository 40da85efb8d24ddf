"""Convolution by `numpy.fft`, a block at a time. Private."""

from tilewright.cpu.ops.convolution.fft.candidate import propose

__all__ = ["propose"]
