"""A resizing in either direction, as a sparse matrix along some axes of a nest of loops."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.axes import by_stride, merge_in_order
from tilewright.kernels.resize import Taps, taps_by_axis
from tilewright.language.module import I32, I64, DType
from tilewright.language.target import Target
from tilewright.operations.resize import Resize, Resizing

SOURCE, TARGET = 0, 1
_MOST_INTERLEAVED_TAPS = 1 << 22


class Axis(NamedTuple):
    """The pairs hold the source's value, then the target's."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    taps: Taps | None = None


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


def describe(operation: Resizing, target: Target) -> Problem:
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
    if len(axes) > 1 and (row := _interleaved(axes[-2], axes[-1], lanes)):
        axes[-2:] = [row]
    if len(axes) == 1:
        axes.insert(0, Axis((1, 1), (0, 0)))
    return Problem(tuple(axes), dtype, lanes)


def _interleaved(pixels: Axis, channels: Axis, lanes: int) -> Axis | None:
    """One axis for both, if a pixel has too few channels to fill a vector."""
    count = channels.sizes[SOURCE]
    if not pixels.taps or channels.taps or count >= lanes:
        return None
    sides = zip(pixels.sizes, pixels.strides, channels.strides, strict=True)
    nests = all(size == 1 or outer == inner * count for size, outer, inner in sides)
    if not nests or len(pixels.taps.weights) * count > _MOST_INTERLEAVED_TAPS:
        return None
    taps = pixels.taps.interleaved(count)
    return Axis(taps.shape[::-1], channels.strides, taps)
