"""An operation in the kernels' own axes: images, channels, then space in the order of memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.cpu.ops.pooling.cursors import CHANNEL, IMAGE, SPACE
from tilewright.cpu.ops.pooling.stage import Stage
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
        # Indices that the caller never sees need to tell apart only the taps of a window.
        is_seen = "indices" in steps
        sizes = [axis.size if is_seen or axis.has_window else 1 for axis in geometry.axes]
        pitches = zip(dense_strides(sizes, range(len(sizes))), geometry.axes, strict=True)
        strides[INDEXING] = (0, 0, *(p if is_seen or a.has_window else 0 for p, a in pitches))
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

    def targets_of(self, stage: Stage) -> Shape:
        """The number of a stage's targets along each axis."""
        return (self.axes[IMAGE].size, self.channels, *stage.extents(self.space))

    def _pace(self, axis: int) -> float:
        return abs(self.main_strides[axis]) or math.inf

    def _simplified(self) -> Problem:
        """The same problem in as few axes as its strides allow, however the caller named them."""
        long = [i for i, axis in enumerate(self.axes) if not _is_single(axis)]
        plain = self._slowest_first([i for i in long if not self.axes[i].has_window])
        space = [i for i in long if i not in plain]
        if not (self.finds_argmax or self.is_strict):  # those go by row-major order
            space = self._slowest_first(space)
        problem = self._with_axes([*plain, *space])
        for outer in reversed(range(len(problem.axes) - 1)):
            pair = problem.axes[outer : outer + 2]
            are_plain = outer + 1 < len(plain)
            if (are_plain or all(map(is_whole, pair))) and problem._can_join(outer):
                size = pair[0].size * pair[1].size
                joined = Axis(size, size, 1) if are_plain else Axis(size, 1, taps=size, stride=size)
                problem = problem._with_axes([i for i in range(len(problem.axes)) if i != outer])
                problem = problem._replacing(outer, joined)
        return problem._with_roles()

    def _with_roles(self) -> Problem:
        """The axes as images, channels and space. Those without a window come slowest first.

        The fastest of them is the channels, and the slowest the images unless it lies within the
        rows. Others stay spatial.
        """
        plain = [i for i, axis in enumerate(self.axes) if not axis.has_window]
        space = [i for i in range(len(self.axes)) if i not in plain]
        if plain and not space:  # a copy, whose rows may as well be long
            space = [max(plain, key=lambda i: self.axes[i].size)]
            plain.remove(space[0])
        channel = plain.pop() if plain else None
        inner = [i for i in plain if self._pace(i) < self._pace(space[-1])]
        outer = [i for i in plain if i not in inner]
        image = outer.pop(0) if outer else None
        spatial = [*outer, *space, *inner]
        return self._with_axes([image, channel, *spatial] if spatial else [image, channel, None])

    def _slowest_first(self, axes: Sequence[int]) -> list[int]:
        return sorted(axes, key=self._pace, reverse=True)

    def _can_join(self, outer: int) -> bool:
        """Whether every array steps along an axis as if the next one just went on."""
        size = self.axes[outer + 1].size
        steps = (strides[outer : outer + 2] for strides in self.strides.values())
        return all(outer_step == size * inner_step for outer_step, inner_step in steps)

    def _with_axes(self, kept: Sequence[int | None]) -> Problem:
        """Some of the axes, in another order. None stands for a new axis of one element."""
        strides = {
            name: tuple(0 if i is None else steps[i] for i in kept)
            for name, steps in self.strides.items()
        }
        axes = tuple(Axis(1, 1, taps=1) if i is None else self.axes[i] for i in kept)
        return Problem(self.operation, axes, strides)

    def _replacing(self, position: int, axis: Axis) -> Problem:
        return replace(self, axes=(*self.axes[:position], axis, *self.axes[position + 1 :]))


def is_whole(axis: Axis) -> bool:
    """Whether there is one window, of exactly the data."""
    covers = axis.taps == axis.size == axis.stop and axis.dilation == 1 and axis.before == 0
    return axis.outputs == 1 and covers and not axis.is_adaptive


def _is_single(axis: Axis) -> bool:
    return axis.size == 1 and is_whole(axis)
