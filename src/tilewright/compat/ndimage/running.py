"""Runs a recipe on a NumPy or a Dask array."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright import post
from tilewright.compat.ndimage.arrays import as_output
from tilewright.compat.ndimage.conversion import as_complex, converted, nearest
from tilewright.compat.ndimage.passes import Pass, Recipe
from tilewright.errors import DTypeError
from tilewright.functions.convolution import conv
from tilewright.functions.pooling import pool
from tilewright.operations.elements import FLOAT32, FLOAT64, DType, compute_type, is_half, range_of
from tilewright.operations.intake import Array
from tilewright.operations.promotion import fits_float32
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.runtime.arrays import allocator
from tilewright.runtime.primitive import mark_all_written

_EXACT_IN_FLOAT32 = 2**24


def run(name: str, recipe: Recipe, x: Any, output: Any, cval: Any) -> Any:
    """The filtered array, in the type or the array that `output` asks for."""
    out, dtype = as_output(name, x, output)
    if dtype.kind != "c" and type(cval) is complex:
        raise DTypeError(f"{name}: cval is {cval}, but input has the real type {x.dtype}")
    if not recipe.reads_cval:
        cval = 0
    if type(x) is not np.ndarray:
        return _lazily(recipe, x, dtype, cval)
    if out is None:
        out = _allocator(x.shape, dtype)()
    elif out is not output:
        mark_all_written([output])
    if x.size and (y := _filtered(recipe, x, dtype, cval, out)) is not out:
        out[...] = y
    return out


def _lazily(recipe: Recipe, x: Any, dtype: DType, cval: Any) -> Any:
    """A new Dask array with the chunks of `x`, although padding with a constant moves the cuts."""
    if not x.size:
        return np.empty_like(x, dtype)
    # Dask's arithmetic broadcasts an axis of one element into its empty chunks.
    dense = x.rechunk(tuple(tuple(filter(None, sizes)) for sizes in x.chunks))
    return _filtered(recipe, dense, dtype, cval, None).astype(dtype).rechunk(x.chunks).copy()


@lru_cache(maxsize=256)
def _allocator(shape: Shape, dtype: DType) -> Callable[[], Array]:
    """A function that makes results in C order, as SciPy's are."""
    if dtype.kind == "c" or not dtype.isnative or 0 in shape:
        return lambda: np.empty(shape, dtype)
    return allocator(TensorSpec(shape, dtype))


def _filtered(recipe: Recipe, x: Any, dtype: DType, cval: Any, out: Array | None) -> Any:
    """The result in native byte order. It is `out` if the last step can write there."""
    if not dtype.isnative:
        dtype, out = dtype.newbyteorder("="), None
    if not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder("="))
    if not x.ndim:
        return _filtered(recipe, x[None], dtype, cval, None).reshape(())
    if dtype.kind == "c":
        half = np.finfo(dtype).dtype
        real, imag = (_filtered(recipe, of(x), half, of(cval), None) for of in (np.real, np.imag))
        return as_complex(real, imag, dtype)
    return (_selected if recipe.selects else _summed)(recipe, x, dtype, cval, out)


def _selected(recipe: Recipe, x: Any, dtype: DType, cval: float, out: Array | None) -> Any:
    """A minimum, a maximum or a copy, which is only ever in the input's type or the result's."""
    if cval and nearest(cval, x.dtype) != cval:  # conversion keeps the order, so it may come first
        x, cval = converted(x, dtype), nearest(cval, dtype)
    for term in recipe.terms:
        for step in term:
            is_last = step is term[-1] and x.dtype == dtype
            x = _applied(step, x, cval, out=out if is_last else None)
    return converted(x, dtype, out)


def _summed(recipe: Recipe, x: Any, dtype: DType, cval: float, out: Array | None) -> Any:
    """A linear filter. Sums stay in the compute type until the last step rounds them."""
    compute = usual = compute_type("input", x.dtype)
    if usual is FLOAT32 and _needs_float64(recipe, x.dtype, dtype, cval):
        compute = FLOAT64
    if compute is not usual or is_half(x.dtype) or (cval and nearest(cval, x.dtype) != cval):
        x = converted(x, compute)
    total = None
    for term in recipe.terms:
        y = x
        for step in term[:-1]:
            y = _applied(step, y, cval, compute)
        if (
            out is not None
            and term is recipe.terms[-1]
            and (dtype.kind in "iu" or dtype == compute)
        ):
            return _applied(term[-1], y, cval, compute, total, out)
        total = _applied(term[-1], y, cval, compute, total)
    return converted(total, dtype, out)


def _needs_float64(recipe: Recipe, own: DType, result: DType, cval: float) -> bool:
    """Whether float32 lacks the range of the weights or the constant, or the result's digits."""
    if not recipe.fits_float32 or (cval and not fits_float32(abs(cval))):
        return True
    if result.itemsize <= 2 or result == FLOAT32:
        return False
    if result == FLOAT64 and (cval % 1 or not recipe.is_whole):
        return True
    return not recipe.gain * max(map(abs, (*range_of(own), cval))) < _EXACT_IN_FLOAT32


def _applied(
    step: Pass,
    x: Any,
    cval: float,
    compute: DType = FLOAT64,
    total: Any = None,
    out: Array | None = None,
) -> Any:
    """The result of one pass, plus `total` if there is one."""
    padding = step.padding
    if cval and step.mode == "zeros":
        x, padding = np.pad(x, step.widths, constant_values=x.dtype.type(cval)), 0
    keywords = {"layout": "spatial", "padding": padding, "padding_mode": step.mode, "out": out}
    if step.weights is None:
        return pool(x, step.kind, step.size, stride=1, **keywords)
    if total is not None:
        keywords["post_ops"] = post.add(total)
    return conv(x, step.float32_weights if compute is FLOAT32 else step.weights, **keywords)
