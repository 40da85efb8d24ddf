"""Tilewright's errors, in forms that code written for SciPy catches too."""

import numpy as np

from tilewright.errors import ArgumentError, UnsupportedError


class FilterError(ArgumentError, RuntimeError):
    """A bad argument for which SciPy raises a `RuntimeError`."""


class AxisError(ArgumentError, np.exceptions.AxisError):
    """An axis that the input does not have."""


class NotServedError(UnsupportedError, AttributeError):
    """A name that the module does not have."""
