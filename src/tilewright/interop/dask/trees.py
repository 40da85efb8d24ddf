"""Merging the blocks' partial results, in Dask's tree."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

import tilewright as tw
from tilewright.interop.dask.boxes import Cuts, Grid, cut_at
from tilewright.operations.elements import FLOAT64
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape


def per_block(grid: Grid, axes: Shape) -> list[Cuts]:
    """The cuts of an array that has one element for each block along the axes."""
    return [cut_at(range(len(c)), len(c)) if i in axes else c for i, c in enumerate(grid)]


def merged(parts: Any, axes: Shape, merge: Callable[[Array, Shape], Array]) -> Any:
    """The partial results merged along some axes. `merge` must keep the type and the axes."""
    if not axes:
        return parts
    step, meta = partial(_step, merge), parts._meta
    return da.reduction(parts, step, step, axes, keepdims=True, dtype=meta.dtype, meta=meta)


def total(parts: Any, axes: Shape) -> Any:
    """The sum of the partial results along some axes, in float64 and with the axes kept."""
    return merged(parts.astype(FLOAT64), axes, _add)


def extreme(parts: Any, kind: str, axes: Shape) -> Any:
    return merged(parts, axes, partial(_compare, kind))


def _step(
    merge: Callable[[Array, Shape], Array], parts: Array, axis: Shape, keepdims: bool
) -> Array:
    with np.errstate(all="ignore"):  # kernels do not warn of infinities either
        return merge(parts, axis) if parts.size else parts  # Dask tries an empty array first


def _add(parts: Array, axes: Shape) -> Array:
    return np.asarray(parts.sum(axes, keepdims=True))


def _compare(kind: str, parts: Array, axes: Shape) -> Array:
    return np.asarray(tw.reduce(parts, kind, axes, keepdims=True))
