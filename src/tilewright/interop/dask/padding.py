"""Padding and its adjoint, one axis at a time."""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import numpy as np

import tilewright as tw
from tilewright.interop.dask.boxes import Box, cut_at, edges_of, grid_of, replaced, shape_of
from tilewright.interop.dask.calls import Tensors, finished, widened
from tilewright.interop.dask.tasks import Block, Result, map_boxes
from tilewright.kernels.padding import repeated_elements
from tilewright.operations.intake import Array
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.quantization import bare
from tilewright.operations.windows import Pads
from tilewright.reference.elements import encode


def forward(operation: Pad, tensors: Tensors) -> list[Any]:
    x, y = tensors["x"], operation.outputs["y"]
    x = bare(x) if x.dtype == y.dtype else tw.elementwise(x)
    value = encode(np.array(operation.value), y._changed(shape=(), order="C"), operation.rounding)
    return [padded(x, operation.widths, operation.mode, value)]


def backward(operation: PadBackward, tensors: Tensors) -> list[Any]:
    dy = tw.elementwise(widened(tensors["dy"]))
    return [finished(operation, folded(dy, operation.widths, operation.mode), tensors)]


def padded(x: Any, widths: Pads, mode: str, value: Any = 0) -> Any:
    """x with padding. Its chunks stay as they are, and each border has its own."""
    for axis, pads in enumerate(widths):
        before, inner, after = _thirds(x.shape[axis], pads)
        parts = [_border(x, axis, before, mode, value)] if before else []
        if inner:
            parts.append(x[(slice(None),) * axis + (slice(inner.start, inner.stop),)])
        if after:
            parts.append(_border(x, axis, after, mode, value))
        x = da.concatenate(parts, axis)
    return x


def folded(dy: Any, widths: Pads, mode: str) -> Any:
    """dy with each border added to the elements that it copies: the adjoint of `padded`."""
    for axis, pads in enumerate(widths):
        if any(pads):
            dy = _folded_along(dy, axis, pads, mode)
    return dy


def _thirds(size: int, pads: tuple[int, int]) -> tuple[range, range, range]:
    """The positions of the padded axis that lie before the data, on it and after it."""
    start, stop = -pads[0], size + pads[1]
    return (
        range(start, min(0, stop)),
        range(max(0, start), min(size, stop)),
        range(max(size, start), stop),
    )


def _border(x: Any, axis: int, positions: range, mode: str, value: Any) -> Any:
    if mode == "zeros":
        shape = replaced(x.shape, axis, len(positions))
        return da.full(shape, value, dtype=x.dtype, chunks=replaced(x.chunks, axis, "auto"))
    sources, grid = repeated_elements(positions, x.shape[axis], mode), grid_of(x.chunks)
    run = range(sources.min(), sources.max() + 1)
    result = Result(replaced(grid, axis, (range(len(positions)),)), x.dtype)
    blocks = (Block({"x": replaced(box, axis, run)}, {}) for box in product(*result.grid))
    take = partial(_take, sources - run.start, axis)
    return map_boxes("pad", take, {"x": x}, blocks, [result])[0]


def _take(places: Array, axis: int, arrays: Tensors) -> list[Array]:
    return [arrays["x"].take(places, axis)]


def _folded_along(dy: Any, axis: int, pads: tuple[int, int], mode: str) -> Any:
    size, grid = dy.shape[axis] - sum(pads), grid_of(dy.chunks)
    cuts = cut_at((edge - pads[0] for edge in edges_of(grid[axis])), size)
    before, inner, after = _thirds(size, pads)
    borders = {} if mode == "zeros" else {"before": before, "after": after}

    def block(box: Box) -> Block:
        part = box[axis]
        runs = {"inner": range(max(part.start, inner.start), min(part.stop, inner.stop))}
        for name, border in borders.items():
            sources = repeated_elements(border, size, mode)
            copies = np.flatnonzero((sources >= part.start) & (sources < part.stop))
            runs[name] = border[copies[0] : copies[-1] + 1] if copies.size else range(0)
        shifted = {n: range(run.start + pads[0], run.stop + pads[0]) for n, run in runs.items()}
        reads = {name: replaced(box, axis, run) for name, run in shifted.items()}
        return Block(reads, {"box": box, "axis": axis, "runs": runs, "size": size, "mode": mode})

    result = Result(replaced(grid, axis, cuts), dy.dtype)
    tensors, blocks = dict.fromkeys(["inner", *borders], dy), map(block, product(*result.grid))
    return map_boxes("pad_backward", _collect, tensors, blocks, [result])[0]


def _collect(
    arrays: Tensors, box: Box, axis: int, runs: dict[str, range], size: int, mode: str
) -> list[Array]:
    dx, start = np.zeros(shape_of(box), arrays["inner"].dtype), box[axis].start
    rows = np.moveaxis(dx, axis, 0)
    for name, run in runs.items():
        shares = np.moveaxis(arrays[name], axis, 0)
        if name == "inner" and run:
            rows[run.start - start : run.stop - start] = shares
        elif run:
            places = repeated_elements(run, size, mode) - start
            is_here = (places >= 0) & (places < len(rows))
            with np.errstate(all="ignore"):
                np.add.at(rows, places[is_here], shares[is_here])
    return [dx]
