"""Convolution on the CPU. Private.

`problem` turns all four operations into one form, which `direct`, `depthwise`, `planar`, `winograd`
and `fft` each serve in a way of their own.
"""
