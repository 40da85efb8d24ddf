"""Convolution with vectors along the rows: for images, few channels and channels-first data.

A task stages a box of each plane in a `patch`. The window is taken as `columns` of taps, since one
loaded vector then serves a tap of each of several rows.
"""
