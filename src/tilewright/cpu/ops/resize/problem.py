"""A resizing in either direction, as a sparse matrix along some axes of a nest of loops."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from operator import mul
from typing import NamedTuple

from tilewright.kernels.axes import by_stride, merge_in_order
from tilewright.kernels.resize import Taps, taps_by_axis
from tilewright.language.module import I32, I64, DType
from tilewright.language.target import Target
from tilewright.operations.resize import Resize, Resizing

SOURCE, TARGET = 0, 1
# The most taps or elements in a flattened axis: of pixels and their channels, and of a small plane.
_MOST_INTERLEAVED, _MOST_PLANAR = 1 << 22, 1 << 14
_MOST_ALONG = 2048  # taps of a target in a pass along rows; the tables for more take seconds


class Axis(NamedTuple):
    """The pairs hold the source's value, then the target's."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    taps: Taps | None = None

    @property
    def growth(self) -> float:
        return self.sizes[TARGET] / self.sizes[SOURCE]

    @property
    def most_taps(self) -> int:
        """The most taps that one element of the target has, and 1 at least."""
        return int(self.taps.counts.max(initial=1)) if self.taps else 1

    @property
    def halo(self) -> float:
        """About how many elements of the source two neighbouring boxes share."""
        return max(0, self.most_taps - max(1, 1 / self.growth))


class Problem(NamedTuple):
    axes: tuple[Axis, ...]  # the outermost first, two at least; vectors lie along the last
    dtype: DType  # of elements in registers and scratch; an integer if they are only copied
    lanes: int

    @property
    def resized(self) -> list[int]:
        return [number for number, axis in enumerate(self.axes) if axis.taps]

    @property
    def last(self) -> int:
        return len(self.axes) - 1


def problems(operation: Resizing, target: Target) -> Iterator[Problem]:
    """The nest, and then the same with its last axes flattened while they are short."""
    source, result = operation._specs.values()
    dtype = operation.compute_type
    is_same = (source.dtype, source.quantization) == (result.dtype, result.quantization)
    if type(operation) is Resize and operation.geometry.filter.mode == "nearest" and is_same:
        dtype = I64 if source.dtype.itemsize > I32.itemsize else I32
    lanes, taps = target.lanes(dtype), taps_by_axis(operation)
    larger = result if result.size >= source.size else source
    order = by_stride(larger.steps, range(larger.ndim))
    axes = [
        Axis((size, size), strides)
        if origin not in taps
        else Axis(taps[origin].shape[::-1], strides, taps[origin])
        for size, strides, origin in merge_in_order(
            result.shape, [source.steps, result.steps], order, apart=taps
        )
    ]
    if axes[-1].most_taps > _MOST_ALONG:
        axes.append(Axis((1, 1), (1, 1)))
    while True:
        yield Problem((*[Axis((1, 1), (0, 0))] * (len(axes) == 1), *axes), dtype, lanes)
        if len(axes) == 1 or not (row := _flattened(axes[-2], axes[-1], lanes)):
            return
        axes[-2:] = [row]


def _flattened(outer: Axis, inner: Axis, lanes: int) -> Axis | None:
    """One axis for both, if the inner one is too short to be worth a loop."""
    sides = zip(outer.sizes, outer.strides, inner.sizes, inner.strides, strict=True)
    nests = all(size == 1 or stride == count * step for size, stride, count, step in sides)
    if not outer.taps or not nests or min(inner.sizes) >= 2 * lanes:
        return None
    if outer.most_taps * inner.most_taps > _MOST_ALONG:
        return None
    taps = inner.taps or Taps.identity(inner.sizes[SOURCE])
    limit = _MOST_PLANAR if inner.taps else _MOST_INTERLEAVED
    if prod(max(len(each.weights), *each.shape) for each in (outer.taps, taps)) > limit:
        return None
    return Axis(tuple(map(mul, outer.sizes, inner.sizes)), inner.strides, outer.taps.times(taps))
