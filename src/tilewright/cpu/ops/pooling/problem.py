"""An operation in the kernels' own axes: images, channels, then space in the order of memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.cpu.ops.pooling.cursors import CHANNEL, IMAGE, SPACE
from tilewright.kernels.epilogue import operand_strides
from tilewright.operations.pooling import Pool, Pooling
from tilewright.operations.pooling.geometry import Axis
from tilewright.operations.specs import Shape, dense_strides

INDEXING = "indexing"  # stands among the arrays for the numbering of a plane's positions


@dataclass(frozen=True)
class Problem:
    """A pooling's axes and strides. Images and channels are axes with windows of one tap."""

    operation: Pooling
    axes: tuple[Axis, ...]
    strides: dict[str, Shape]

    @classmethod
    def of(cls, operation: Pooling) -> Problem:
        geometry = operation.geometry
        steps = {name: spec.steps for name, spec in operation._specs.items()}
        steps |= operand_strides(operation)
        strides = {name: geometry.layout.logical(steps[name], 0) for name in steps}
        sizes = [axis.size for axis in geometry.axes]
        strides[INDEXING] = (0, 0, *dense_strides(sizes, range(len(sizes))))
        planes = (Axis(count, count, taps=1) for count in (geometry.batch, geometry.channels))
        return cls(operation, (*planes, *geometry.axes), strides)._simplified()

    @property
    def is_forward(self) -> bool:
        return isinstance(self.operation, Pool)

    @property
    def finds_argmax(self) -> bool:
        """Whether the indices of extremes must be worked out."""
        if self.is_forward:
            return "indices" in self.operation.outputs
        return self.operation.geometry.is_extreme and "indices" not in self.operation.inputs

    @property
    def is_strict(self) -> bool:
        """Whether sums must round as Arm NN's do: in float32, and in row-major order."""
        return self.operation._imitates_armnn and not self.operation.geometry.is_extreme

    @property
    def has_fitted_windows(self) -> bool:
        """Whether the windows' width follows from the image's, as in global or adaptive pooling."""
        return self.operation.geometry.is_fitted or self.axes[-1].outputs == 1

    @property
    def space(self) -> tuple[Axis, ...]:
        return self.axes[SPACE:]

    @property
    def channels(self) -> int:
        return self.axes[CHANNEL].size

    @property
    def itemsize(self) -> int:
        """The bytes in an element of x or dx, which is the array that most of the time goes to."""
        specs = self.operation.inputs if self.is_forward else self.operation.outputs
        return next(iter(specs.values())).dtype.itemsize

    @property
    def main_strides(self) -> Shape:
        return self.strides["x" if self.is_forward else "dx"]

    @property
    def channels_inside(self) -> bool:
        return self.channels > 1 and self._pace(CHANNEL) < self._pace(len(self.axes) - 1)

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest, as tasks and scratch have them."""
        space = range(SPACE, len(self.axes))
        return (IMAGE, *space, CHANNEL) if self.channels_inside else (IMAGE, CHANNEL, *space)

    def _pace(self, axis: int) -> float:
        return abs(self.main_strides[axis]) or math.inf

    def _simplified(self) -> Problem:
        def slowest_first(axes: Sequence[int]) -> list[int]:
            return sorted(axes, key=self._pace, reverse=True)

        space = [i for i in range(SPACE, len(self.axes)) if not _is_single(self.axes[i])] or [SPACE]
        if not (self.finds_argmax or self.is_strict):  # those go by row-major order
            space = slowest_first(space)
        problem = self._with_axes([*slowest_first([IMAGE, CHANNEL]), *space])
        for axis in reversed(range(SPACE, len(problem.axes) - 1)):
            if problem._can_join(axis) and all(map(is_whole, problem.axes[axis : axis + 2])):
                size = problem.axes[axis].size * problem.axes[axis + 1].size
                problem = problem._with_axes([i for i in range(len(problem.axes)) if i != axis])
                problem = problem._replacing(axis, Axis(size, 1, taps=size, stride=size))
        if problem._can_join(IMAGE):
            planes = problem.axes[IMAGE].size * problem.channels
            problem = problem._replacing(IMAGE, Axis(1, 1, taps=1))
            problem = problem._replacing(CHANNEL, Axis(planes, planes, taps=1))
        return problem

    def _can_join(self, outer: int) -> bool:
        """Whether every array steps along an axis as if the next one just went on."""
        size = self.axes[outer + 1].size
        steps = (strides[outer : outer + 2] for strides in self.strides.values())
        return all(outer_step == size * inner_step for outer_step, inner_step in steps)

    def _with_axes(self, kept: Sequence[int]) -> Problem:
        strides = {name: tuple(steps[i] for i in kept) for name, steps in self.strides.items()}
        return Problem(self.operation, tuple(self.axes[i] for i in kept), strides)

    def _replacing(self, position: int, axis: Axis) -> Problem:
        return replace(self, axes=(*self.axes[:position], axis, *self.axes[position + 1 :]))


def is_whole(axis: Axis) -> bool:
    """Whether there is one window, of exactly the data."""
    covers = axis.taps == axis.size == axis.stop and axis.dilation == 1 and axis.before == 0
    return axis.outputs == 1 and covers and not axis.is_adaptive


def _is_single(axis: Axis) -> bool:
    return axis.size == 1 and is_whole(axis)
