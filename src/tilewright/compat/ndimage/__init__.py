"""The filters of `scipy.ndimage`, with its names, arguments, defaults and result types.

They take NumPy and Dask arrays. Integer results are rounded and saturated, where SciPy truncates
and wraps them.
"""

from typing import TYPE_CHECKING, NoReturn

from tilewright.compat.ndimage.errors import NotServedError
from tilewright.compat.ndimage.filters import (
    convolve,
    convolve1d,
    correlate,
    correlate1d,
    gaussian_filter,
    gaussian_filter1d,
    gaussian_laplace,
    laplace,
    maximum_filter,
    maximum_filter1d,
    minimum_filter,
    minimum_filter1d,
    prewitt,
    sobel,
    uniform_filter,
    uniform_filter1d,
)

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_laplace",
    "laplace",
    "maximum_filter",
    "maximum_filter1d",
    "minimum_filter",
    "minimum_filter1d",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]

if not TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> NoReturn:
        raise NotServedError(f"{__name__} does not serve {name!r}. It has {', '.join(__all__)}.")
