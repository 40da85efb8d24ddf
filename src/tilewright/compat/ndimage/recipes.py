"""Checks each filter's arguments, and translates them to a recipe, which is remembered.

Arguments come frozen. `rank` is the input's number of axes, and `has_cval` says whether the
constant is other than 0.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.polynomial import hermite_e

from tilewright.compat.ndimage.arguments import (
    as_axes,
    as_axis,
    as_padding_mode,
    on_all_axes,
    one_each,
    padding_for,
)
from tilewright.compat.ndimage.errors import FilterError
from tilewright.compat.ndimage.passes import MOST_WEIGHTS, Line, Pass, Recipe, chain, joined
from tilewright.errors import ArgumentError, UnsupportedError
from tilewright.operations.elements import FLOAT64, DType, is_real
from tilewright.operations.intake import Array, as_array
from tilewright.operations.layouts import MOST_WINDOWS
from tilewright.operations.parameters import integer, real, show
from tilewright.operations.specs import Shape

_remembered = lru_cache(maxsize=64, typed=True)

_LEAST_SIGMA = 1e-15  # SciPy leaves an axis alone up to this
_SECOND_DIFFERENCE = (1, -2, 1)


def weighted(name: str, rank: int, weights: Any, axes: Any, mode: Any, origin: Any) -> Recipe:
    """The recipe of `correlate`, `convolve` or the `1d` form of either."""
    w = as_array(f"{name}: weights", weights)
    translate = _weighted if w.size <= MOST_WEIGHTS else _weighted.__wrapped__
    return translate(name, rank, w.tobytes(), w.shape, w.dtype, axes, mode, origin)


@_remembered
def _weighted(
    name: str, rank: int, data: bytes, shape: Shape, dtype: DType, axes: Any, mode: Any, origin: Any
) -> Recipe:
    if not is_real(dtype):
        raise UnsupportedError(f"{name}: weights of type {dtype} are not served, only real ones")
    axes = (as_axis(name, axes, rank),) if name.endswith("1d") else as_axes(name, axes, rank)
    if len(shape) != len(axes) or not data:
        raise FilterError(
            f"{name}: weights need {len(axes)} axes, none of them empty, but have shape {shape}"
        )
    if sum(taps > 1 for taps in shape) > MOST_WINDOWS:
        raise UnsupportedError(
            f"{name}: weights of shape {shape} are not served: at most {MOST_WINDOWS} of their "
            "axes may be longer than 1"
        )
    origins = on_all_axes(one_each(name, "origin", origin, len(axes)), axes, rank)
    w = np.frombuffer(data, dtype).reshape(shape)
    w = np.expand_dims(w, [axis for axis in range(rank) if axis not in axes])
    is_flipped = name.startswith("convolve")
    widths = (padding_for(name, *pair, is_flipped) for pair in zip(w.shape, origins, strict=True))
    window = np.array(np.flip(w) if is_flipped else w, FLOAT64, order="C", ndmin=1)
    return Recipe([[Pass("conv", tuple(widths) or ((0, 0),), as_padding_mode(name, mode), window)]])


@_remembered
def pooling(
    name: str, kind: str, rank: int, size: Any, axes: Any, mode: Any, origin: Any
) -> Recipe:
    """The recipe of a uniform, minimum or maximum filter. Sizes of at most 1 are passed over."""
    axes = as_axes(name, axes, rank)
    sizes = one_each(name, "size", size, len(axes))
    modes = one_each(name, "mode", mode, len(axes))
    origins = one_each(name, "origin", origin, len(axes))
    lines = [
        Line(axis, padding_for(name, _taps(name, n), shift), as_padding_mode(name, border))
        for axis, n, border, shift in zip(axes, sizes, modes, origins, strict=True)
        if real(f"{name}: size", n) > 1
    ]
    return _of_terms(chain(kind, lines, rank, False))


@_remembered
def pooling1d(
    name: str, kind: str, rank: int, size: Any, axis: Any, mode: Any, origin: Any
) -> Recipe:
    axis = as_axis(name, axis, rank)
    if (taps := integer(f"{name}: size", size)) < 1:
        raise FilterError(f"{name}: size must be at least 1, got {taps}")
    line = Line(axis, padding_for(name, taps, origin), as_padding_mode(name, mode))
    return _of_terms(chain(kind, [line] if taps > 1 else [], rank, False))


@_remembered
def gaussian(
    name: str,
    rank: int,
    has_cval: bool,
    sigma: Any,
    order: Any,
    truncate: Any,
    radius: Any,
    axes: Any,
    mode: Any,
) -> Recipe:
    axes = as_axes(name, axes, rank)
    given = {"sigma": sigma, "order": order, "radius": radius, "mode": mode}
    entries = zip(axes, *(one_each(name, *pair, len(axes)) for pair in given.items()), strict=True)
    lines = [
        _centred(name, axis, border, _bell(name, deviation, derivative, truncate, reach))
        for axis, deviation, derivative, reach, border in entries
        if real(f"{name}: sigma", deviation) > _LEAST_SIGMA
    ]
    lines = [line for line in lines if line.taps > 1 or line.weights != 1]
    return _of_terms(chain("conv", lines, rank, has_cval))


@_remembered
def gaussian1d(
    name: str, rank: int, sigma: Any, order: Any, truncate: Any, radius: Any, axis: Any, mode: Any
) -> Recipe:
    weights = _bell(name, sigma, order, truncate, radius)
    return _of_terms(
        [joined("conv", [_centred(name, as_axis(name, axis, rank), mode, weights)], rank)]
    )


@_remembered
def gaussian_laplace(
    name: str,
    rank: int,
    has_cval: bool,
    sigma: Any,
    truncate: Any,
    radius: Any,
    axes: Any,
    mode: Any,
) -> Recipe:
    """A term for each axis. As in SciPy, that axis's mode serves the whole term."""
    axes = as_axes(name, axes, rank)
    sigmas = on_all_axes(one_each(name, "sigma", sigma, len(axes)), axes, rank)
    terms: list[Any] = []
    for axis, border in zip(axes, one_each(name, "mode", mode, len(axes)), strict=True):
        orders = tuple(2 if other == axis else 0 for other in range(rank))
        term = gaussian(name, rank, has_cval, sigmas, orders, truncate, radius, None, border)
        terms += term.terms or [[joined("conv", [_centred(name, axis, border, [1])], rank)]]
    return _of_terms(*terms)


@_remembered
def edges(name: str, rank: int, has_cval: bool, centre: int, axis: Any, mode: Any) -> Recipe:
    """A difference along one axis, then smoothing by (1, centre, 1) along each of the others."""
    axis, modes = as_axis(name, axis, rank), one_each(name, "mode", mode, rank)
    lines = [_centred(name, axis, modes[axis], [-1, 0, 1])]
    lines += [_centred(name, i, modes[i], [1, centre, 1]) for i in range(rank) if i != axis]
    return _of_terms(chain("conv", lines, rank, has_cval))


@_remembered
def laplace(name: str, rank: int, is_finite: bool, axes: Any, mode: Any) -> Recipe:
    """A term for each axis, or one cross if the zeros in its corners can meet no NaN."""
    axes = as_axes(name, axes, rank)
    modes = one_each(name, "mode", mode, len(axes))
    lines = [_centred(name, *pair, _SECOND_DIFFERENCE) for pair in zip(axes, modes, strict=True)]
    if not is_finite or len(lines) > MOST_WINDOWS or len({line.mode for line in lines}) != 1:
        return _of_terms(*([joined("conv", [line], rank)] for line in lines))
    cross = np.zeros([3 if axis in axes else 1 for axis in range(rank)])
    centre = [side // 2 for side in cross.shape]
    for line in lines:
        cross[*centre[: line.axis], :, *centre[line.axis + 1 :]] += _SECOND_DIFFERENCE
    return _of_terms([Pass("conv", tuple((half, half) for half in centre), lines[0].mode, cross)])


def _of_terms(*terms: Any) -> Recipe:
    return Recipe([term for term in terms if term])


def _taps(name: str, size: Any) -> int:
    """The length of a window. SciPy drops a fraction."""
    is_fraction = isinstance(size, float) and math.isfinite(size)
    return integer(f"{name}: size", int(size) if is_fraction else size)


def _centred(name: str, axis: int, mode: Any, weights: Any) -> Line:
    half = len(weights) // 2
    return Line(axis, (half, half), as_padding_mode(name, mode), np.asarray(weights, FLOAT64))


def _bell(name: str, sigma: Any, order: Any, truncate: Any, radius: Any) -> Array:
    """The weights whose correlation is the convolution with a derivative of a Gaussian."""
    sigma, order = real(f"{name}: sigma", sigma), integer(f"{name}: order", order, least=0)
    if not 0 < sigma * sigma < math.inf:
        raise ArgumentError(f"{name}: sigma must be finite and other than 0, got {sigma}")
    if radius is None:
        reach = real(f"{name}: truncate", truncate) * sigma + 0.5
        if not -1 < reach < math.inf:
            raise ArgumentError(
                f"{name}: truncate={show(truncate)} and sigma={sigma} give a radius that is "
                "negative or not finite"
            )
        radius = int(reach)
    radius = integer(f"{name}: radius", radius, least=0)
    places = np.arange(-radius, radius + 1) / sigma
    with np.errstate(under="ignore"):
        bell = np.exp(-0.5 * places**2)
        # The derivative is the bell times a Hermite polynomial, whose sign the flip cancels.
        factor = hermite_e.hermeval(places, [0] * order + [1]) / sigma**order
        return np.asarray(factor * (bell / bell.sum()))
