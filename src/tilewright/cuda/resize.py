"""Resizing and its gradient. Each result gathers its taps, along a few axes in each pass."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cuda.offers import Context, Offer, bound_by_memory
from tilewright.cuda.program import Program
from tilewright.cuda.sweeps import add_sweep
from tilewright.cuda.views import Cursor, Iota, View
from tilewright.kernels.resize import Taps, taps_by_axis
from tilewright.kernels.resize_elements import rounded, typed
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.values import fma
from tilewright.operations.resize import Resize, Resizing
from tilewright.operations.specs import TensorSpec

_MOST_TAPS = 16  # of an average result in a pass along several axes


class Rows(NamedTuple):
    """The sparse matrix of one axis."""

    position: Iota  # of a thread's result, which is its row
    starts: Pointer  # the first tap of each row, and then the number of taps
    sources: Pointer
    weights: Pointer | None  # none if each row picks one element


class Resample(NamedTuple):
    source: View  # whose inner axes are the resized ones
    target: View
    axes: tuple[Rows, ...]
    dtype: DType

    def compute(self, cursor: Cursor) -> None:
        k, rows = cursor.k, [cursor.position(axis.position) for axis in self.axes]
        if all(axis.weights is None for axis in self.axes):
            picked = (a.sources[r].cast(k.index_type) for a, r in zip(self.axes, rows, strict=True))
            value = cursor.read(self.source, self.dtype, *picked)
            cursor.write(self.target, rounded(self.target.base, value))
            return
        total = k.variable(k.constant(0, self.dtype, cursor.lanes))
        with ExitStack() as loops:
            places, weight = [], k.constant(1, self.dtype)
            for (_, starts, sources, weights), row in zip(self.axes, rows, strict=True):
                tap = loops.enter_context(
                    k.loop(*(starts[row + i].cast(k.index_type) for i in (0, 1)))
                )
                places.append(sources[tap].cast(k.index_type))
                weight *= 1 if weights is None else weights[tap]
            total.value = fma(cursor.read(self.source, self.dtype, *places), weight, total.value)
        cursor.write(self.target, rounded(self.target.base, total.value))


def propose(operation: Resizing, context: Context) -> list[Offer]:
    return bound_by_memory("taps", operation, context, lambda program: _lay_out(operation, program))


def _lay_out(operation: Resizing, program: Program) -> None:
    (source, result), (first, last) = map(program.view, program.specs), program.specs.values()
    picks = type(operation) is Resize and operation.geometry.filter.mode == "nearest"
    dtype, shape, passes = (
        operation.compute_type,
        list(first.shape),
        _passes(taps_by_axis(operation)),
    )
    if picks and (first.dtype, first.quantization) == (last.dtype, last.quantization):
        dtype = np.dtype(f"i{first.dtype.itemsize}")
    bases = typed(operation, dtype, source.base, result.base)
    source, result = source._replace(base=bases[0]), result._replace(base=bases[1])

    def rows(axis: int, taps: Taps) -> Rows:
        kind = np.int32 if max(len(taps.sources), *taps.shape) < 2**31 else np.int64
        starts, sources = (program.table(a.astype(kind)).base for a in (taps.starts, taps.sources))
        weights = None if picks else program.table(taps.weights.astype(dtype)).base
        return Rows(Iota.coordinate(axis, len(shape)), starts, sources, weights)

    for axes in passes:
        for axis, taps in axes.items():
            shape[axis] = taps.shape[0]
        is_last = axes is passes[-1]
        target = result if is_last else program.scratch(TensorSpec(shape, dtype, last.order))
        outer = source.along([None if axis in axes else axis for axis in range(len(shape))])
        read = outer._replace(inner=source.along(list(axes)).strides)
        matrices = tuple(rows(axis, taps) for axis, taps in axes.items())
        add_sweep(program, Resample(read, target, matrices, dtype), shape, target)
        source = target


def _passes(by_axis: Mapping[int, Taps]) -> list[dict[int, Taps]]:
    """The axes of each pass. Those that shrink most come first."""
    passes: list[dict[int, Taps]] = [{}]
    for axis, taps in sorted(by_axis.items(), key=lambda item: item[1].shape[0] / item[1].shape[1]):
        together = prod(len(t.weights) / t.shape[0] for t in (*passes[-1].values(), taps))
        if passes[-1] and together > _MOST_TAPS:
            passes.append({})
        passes[-1][axis] = taps
    return passes
