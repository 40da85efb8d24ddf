"""Depthwise convolution, and groups so small that a vector holds one or more. Private.

Vectors lie along the channels of both arrays. `groups` says how, `rows` walks the source, and
`kernels` holds the arithmetic of all three directions. `schedule` makes the choices of a plan.
"""
