"""The arithmetic of NumPy's views, on sizes that may be symbolic and with no array behind them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.operations.specs import Shape, TensorSpec, dense_strides
from tilewright.symbolic.sizes import is_same


@dataclass(frozen=True)
class Strided:
    """Stands in for an array in a layer's `view`. Its offset and its strides count elements."""

    shape: Shape
    strides: Shape
    offset: int = 0
    is_copy: bool = False  # whether a reshape on the way could not be a view

    @classmethod
    def of(cls, spec: TensorSpec) -> Any:
        return cls(spec.shape, spec.steps)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def transpose(self, axes: Sequence[int] | None) -> Strided:
        np.empty((1,) * self.ndim).transpose(axes)  # for NumPy's checks
        axes = range(self.ndim)[::-1] if axes is None else np.ravel(axes).tolist()
        return self._with([(self.shape[axis], self.strides[axis]) for axis in axes])

    def squeeze(self, axes: Sequence[int] | None) -> Strided:
        dropped = [axis for axis, n in enumerate(self.shape) if n == 1] if axes is None else axes
        if any(self.shape[axis] != 1 for axis in dropped):
            raise ValueError(f"axes {axes} of shape {self.shape} are not all of size 1")
        return self._with([pair for axis, pair in enumerate(self._axes) if axis not in dropped])

    def reshape(self, shape: Sequence[int]) -> Strided:
        shape = _completed(list(shape), math.prod(self.shape))
        runs, axes, filled = self._runs(), list[tuple[int, int]](), 1
        for size in reversed(shape):
            if len(runs) > 1 and is_same(filled, runs[-1][0]):
                filled = 1
                runs.pop()
            axes.insert(0, (size, runs[-1][1] * filled))
            filled *= size
        if len(runs) > 1 and 0 not in shape:
            return Strided(tuple(shape), dense_strides(shape, range(len(shape))), is_copy=True)
        return self._with(axes)

    def __getitem__(self, index: tuple[Any, ...]) -> Strided:
        """Slices of the first axes. An ellipsis may follow them."""
        axes, offset = self._axes, self.offset
        for axis, part in enumerate(part for part in index if part is not ...):
            size, stride = axes[axis]
            start, count, step = _sliced(part, size)
            axes[axis], offset = (count, stride * step), offset + start * stride
        return replace(self._with(axes), offset=offset)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is not np.broadcast_to:
            return NotImplemented
        shape = arguments[1]
        own = [(1, 0)] * (len(shape) - self.ndim) + self._axes
        pairs = zip(shape, own, strict=True)
        return self._with([(new, stride if old != 1 else 0) for new, (old, stride) in pairs])

    @property
    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def _with(self, axes: Sequence[tuple[int, int]]) -> Strided:
        shape, strides = (tuple(axis[i] for axis in axes) for i in (0, 1))
        return Strided(shape, strides, self.offset, self.is_copy)

    def _runs(self) -> list[tuple[int, int]]:
        """The size and the stride of each stretch of axes that is evenly spaced as a whole."""
        runs: list[tuple[int, int]] = []
        for size, stride in (axis for axis in self._axes if axis[0] != 1):
            is_joined = runs and is_same(runs[-1][1], size * stride)
            runs.append((runs.pop()[0] * size if is_joined else size, stride))
        return runs or [(1, 1)]


def _completed(shape: list[int], size: int) -> list[int]:
    """A shape of so many elements, with its -1 worked out."""
    unknown = [axis for axis, n in enumerate(shape) if n < 0]
    if len(unknown) == 1 and (others := -math.prod(shape)):
        shape[unknown[0]] = size // others
    if any(n < 0 for n in shape) or math.prod(shape) != size:
        raise ValueError("the shapes differ in size")
    return shape


def _sliced(part: slice, size: int) -> tuple[int, int, int]:
    """The first index of a slice, the number of its indices, and their step."""
    if (step := 1 if part.step is None else part.step) == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clipped(index: int | None, default: int) -> int:
        if index is None:
            return default
        return max(index + size, low) if index < 0 else min(index, high)

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clipped(part.start, first), clipped(part.stop, last)
    count = -((start - stop) // step)
    return (start, count, step) if count > 0 else (0, 0, 1)
