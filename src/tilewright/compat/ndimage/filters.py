"""The filters, with SciPy's signatures. Each looks up its recipe and runs it."""

from __future__ import annotations

import cmath
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tilewright.compat.ndimage import recipes
from tilewright.compat.ndimage.arguments import as_cval, frozen
from tilewright.compat.ndimage.arrays import as_input
from tilewright.compat.ndimage.errors import FilterError
from tilewright.compat.ndimage.running import run
from tilewright.errors import ArgumentError, DTypeError, UnsupportedError
from tilewright.operations.intake import Array, as_array

Output: TypeAlias = Array | DTypeLike | None
Axes: TypeAlias = int | Sequence[int] | None


def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The sum of each window times `weights`. A positive `origin` moves the window back."""
    return _weighted("correlate", input, weights, axes, output, mode, cval, origin)


def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """The correlation with a row of `weights` along one axis."""
    return _weighted("correlate1d", input, weights, axis, output, mode, cval, origin)


def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The convolution with `weights`, which is the correlation with the window flipped."""
    return _weighted("convolve", input, weights, axes, output, mode, cval, origin)


def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """The convolution with a row of `weights` along one axis."""
    return _weighted("convolve1d", input, weights, axis, output, mode, cval, origin)


def gaussian_filter(
    input: ArrayLike,
    sigma: float | Sequence[float],
    order: int | Sequence[int] = 0,
    output: Output = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: Axes = None,
) -> Any:
    """The convolution with a Gaussian, or with its derivative of some `order` along each axis.

    The window reaches `radius` elements to each side, or else `truncate` times `sigma`. An axis
    whose `sigma` is 0 is left alone.
    """
    name = "gaussian_filter"
    x, cval = as_input(name, input), as_cval(name, cval)
    given = map(frozen, (sigma, order, truncate, radius, axes, mode))
    return run(name, recipes.gaussian(name, x.ndim, cval != 0, *given), x, output, cval)


def gaussian_filter1d(
    input: ArrayLike,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Any:
    """The convolution with a Gaussian, or with its derivative of some `order`, along one axis."""
    name = "gaussian_filter1d"
    x, cval = as_input(name, input), as_cval(name, cval)
    given = map(frozen, (sigma, order, truncate, radius, axis, mode))
    return run(name, recipes.gaussian1d(name, x.ndim, *given), x, output, cval)


def gaussian_laplace(
    input: ArrayLike,
    sigma: float | Sequence[float],
    output: Output = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
    **kwargs: Any,
) -> Any:
    """The sum of the second derivatives of a Gaussian blur along the axes.

    The other keywords are `truncate` and `radius`, as in `gaussian_filter`.
    """
    name = "gaussian_laplace"
    truncate, radius = kwargs.pop("truncate", 4.0), kwargs.pop("radius", None)
    if kwargs:
        raise TypeError(f"{name}() got an unexpected keyword argument {next(iter(kwargs))!r}")
    x, cval = as_input(name, input), as_cval(name, cval)
    given = map(frozen, (sigma, truncate, radius, axes, mode))
    return run(name, recipes.gaussian_laplace(name, x.ndim, cval != 0, *given), x, output, cval)


def laplace(
    input: ArrayLike,
    output: Output = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: Axes = None,
) -> Any:
    """The sum of the second differences (1, -2, 1) along the axes."""
    x, cval = as_input("laplace", input), as_cval("laplace", cval)
    is_finite = x.dtype.kind in "biu" and cmath.isfinite(cval)
    recipe = recipes.laplace("laplace", x.ndim, is_finite, frozen(axes), frozen(mode))
    return run("laplace", recipe, x, output, cval)


def sobel(
    input: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
) -> Any:
    """The difference (-1, 0, 1) along `axis`, smoothed by (1, 2, 1) along every other axis."""
    return _edges("sobel", 2, input, axis, output, mode, cval)


def prewitt(
    input: ArrayLike,
    axis: int = -1,
    output: Output = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
) -> Any:
    """The difference (-1, 0, 1) along `axis`, smoothed by (1, 1, 1) along every other axis."""
    return _edges("prewitt", 1, input, axis, output, mode, cval)


def uniform_filter(
    input: ArrayLike,
    size: int | Sequence[int] = 3,
    output: Output = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The mean of each box of `size` elements along the axes."""
    return _pooled("uniform_filter", "average", input, size, axes, output, mode, cval, origin)


def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """The mean of each run of `size` elements along one axis."""
    return _pooled("uniform_filter1d", "average", input, size, axis, output, mode, cval, origin)


def minimum_filter(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The least element of each box, which `size` or a `footprint` that is all true gives."""
    size = _box("minimum_filter", size, footprint)
    return _pooled("minimum_filter", "min", input, size, axes, output, mode, cval, origin)


def minimum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """The least of each run of `size` elements along one axis."""
    return _pooled("minimum_filter1d", "min", input, size, axis, output, mode, cval, origin)


def maximum_filter(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: Axes = None,
) -> Any:
    """The greatest element of each box, which `size` or a `footprint` that is all true gives."""
    size = _box("maximum_filter", size, footprint)
    return _pooled("maximum_filter", "max", input, size, axes, output, mode, cval, origin)


def maximum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Any:
    """The greatest of each run of `size` elements along one axis."""
    return _pooled("maximum_filter1d", "max", input, size, axis, output, mode, cval, origin)


def _weighted(
    name: str, input: Any, weights: Any, axes: Any, output: Any, mode: Any, cval: Any, origin: Any
) -> Any:
    x, cval = as_input(name, input), as_cval(name, cval)
    recipe = recipes.weighted(name, x.ndim, weights, frozen(axes), frozen(mode), frozen(origin))
    return run(name, recipe, x, output, cval)


def _edges(name: str, centre: int, input: Any, axis: Any, output: Any, mode: Any, cval: Any) -> Any:
    x, cval = as_input(name, input), as_cval(name, cval)
    recipe = recipes.edges(name, x.ndim, cval != 0, centre, frozen(axis), frozen(mode))
    return run(name, recipe, x, output, cval)


def _pooled(
    name: str,
    kind: str,
    input: Any,
    size: Any,
    axes: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
) -> Any:
    x, cval = as_input(name, input), as_cval(name, cval)
    if x.dtype.kind == "c" and kind != "average":
        raise DTypeError(f"{name}: input has type {x.dtype}, but complex numbers have no order")
    translate = recipes.pooling1d if name.endswith("1d") else recipes.pooling
    recipe = translate(name, kind, x.ndim, frozen(size), frozen(axes), frozen(mode), frozen(origin))
    return run(name, recipe, x, output, cval)


def _box(name: str, size: Any, footprint: Any) -> Any:
    """The size of a minimum's or a maximum's window."""
    if footprint is None:
        if size is None:
            raise FilterError(f"{name} needs a size or a footprint")
        return size
    if size is not None:
        warnings.warn(f"{name}: size is ignored, since there is a footprint", stacklevel=3)
    flags = as_array(f"{name}: footprint", footprint)
    if not (count := np.count_nonzero(flags)):
        raise ArgumentError(f"{name}: the footprint of shape {flags.shape} has no true element")
    if count < flags.size:
        raise UnsupportedError(
            f"{name}: an arbitrary footprint is not served, only one that is all true. This one "
            f"has {count} true elements in shape {flags.shape}."
        )
    return flags.shape
