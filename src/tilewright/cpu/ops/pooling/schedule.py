"""A pooling's microkernels and boxes. No sum is cut, so any boxes give the same bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from tilewright.cpu.blocks.streaming import outgrows_caches
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.pooling.cursors import CHANNEL, IMAGE, SPACE
from tilewright.cpu.ops.pooling.pixels import Pixels
from tilewright.cpu.ops.pooling.problem import Problem
from tilewright.cpu.ops.pooling.rows import Rows
from tilewright.cpu.ops.pooling.runs import Runs
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.cpu.threading.balance import balanced
from tilewright.kernels.grids import Grid, round_up
from tilewright.language.arguments import Fixed, known
from tilewright.language.values import Int, ceil_div
from tilewright.operations.specs import Shape
from tilewright.runtime.arrays import CACHE_LINE
from tilewright.symbolic.traces import nominal

_PREFETCH_BYTES = 8 << 10  # what memory delivers during its latency, and some more
_LEAST_RUN_BYTES = 4 << 10  # shorter runs stream badly
_LEAST_ROWS = 4  # over which the set-up of a tile pays off
_TASKS_PER_THREAD = 2
_HALOS_PER_BOX = 4  # so that at most a quarter of an earlier stage is done twice

Microkernel: TypeAlias = Pixels | Rows | Runs
T = TypeVar("T")


class Schedule(NamedTuple):
    """How the kernel goes through the result."""

    microkernels: tuple[Microkernel, ...]  # one for each stage
    order: tuple[int, ...]  # the problem's axes as the grid has them, from slowest to fastest
    grid: Grid
    prefetch_distance: Int | None  # in elements; with none, the next box is prefetched
    streams: bool  # whether the result is written past the caches

    def by_axis(self, numbers: Sequence[T]) -> list[T]:
        """Numbers along the grid's axes, in the order of the problem's."""
        return [numbers[self.order.index(axis)] for axis in range(len(self.order))]

    @property
    def details(self) -> dict[str, object]:
        """What a printed plan shows of the boxes."""
        distance = self.prefetch_distance
        return {
            "box": " x ".join(map(str, self.grid.steps)),
            "prefetch": "the next box" if distance is None else f"{distance} elements ahead",
            "stores": "streamed" if self.streams else "cached",
        }


@dataclass(frozen=True)
class Scheduler:
    """Completes the schedule of some stages, whose microkernels are chosen."""

    problem: Problem
    stages: Sequence[Stage]
    microkernels: tuple[Microkernel, ...]
    machine: Machine
    is_last: bool = True  # whether the last stage writes the operation's results

    def schedule(self, cycles: float) -> Schedule:
        order = tuple(map(Fixed, self.problem.order))
        grid = nominal(self)._grid(cycles).stretched(*self._sizes_and_units())
        return Schedule(self.microkernels, order, grid, self._distance(), self._streams())

    def extents(self, box: Sequence[int]) -> list[list[int]]:
        """The most that each stage reads along each axis for a box, then the box itself."""
        extents = [list(box)]
        for stage, kernel in zip(reversed(self.stages), reversed(self.microkernels), strict=True):
            if isinstance(kernel, Rows) and len(extents) > 1:  # its region grows to whole tiles
                extents[0][-1] = min(extents[0][-1] + 2 * kernel.width, known(kernel.extent))
            pairs = zip(stage.axes, extents[0][SPACE:], strict=True)
            extents.insert(0, [*box[:SPACE], *(axis.longest_reach(n) for axis, n in pairs)])
        return extents

    def _sizes_and_units(self) -> tuple[Shape, Shape]:
        """Along each axis of the grid: the number of targets, and those that a tile takes."""
        problem = self.problem
        sizes = list(problem.targets_of(self.stages[-1]))
        units = [1] * len(sizes)
        units[CHANNEL] = max(microkernel.channels for microkernel in self.microkernels)
        units[-1] = self.microkernels[-1].width
        return tuple(sizes[i] for i in problem.order), tuple(units[i] for i in problem.order)

    def _grid(self, cycles: float) -> Grid:
        """Halve the slowest axes until a box touches few enough bytes of any one array."""
        problem, wanted = self.problem, _TASKS_PER_THREAD * self.machine.threads
        sizes, units = self._sizes_and_units()
        steps, places = list(sizes), [problem.order.index(axis) for axis in range(len(sizes))]
        for i, axis in enumerate(problem.order):
            least = max(units[i], self._least_step(axis))
            is_shared = math.prod(map(ceil_div, sizes, steps)) >= wanted
            if axis == CHANNEL and self._follows_memory and is_shared:
                least = max(least, _LEAST_RUN_BYTES // problem.itemsize)
            elements = self._box_bytes(axis) // problem.itemsize
            while max(map(math.prod, self.extents([steps[j] for j in places]))) > elements:
                half = ceil_div(steps[i], 2 * units[i]) * units[i]
                if not least <= half < steps[i]:
                    break
                steps[i] = half
        pairs = zip(problem.order, units, strict=True)
        granules = [round_up(ceil_div(self._least_step(axis), 2), unit) for axis, unit in pairs]
        return balanced(Grid(sizes, tuple(steps)), self.machine, cycles, granules)

    def _distance(self) -> int | None:
        """How many elements ahead to prefetch, if the microkernels follow the order of memory."""
        if not self._follows_memory:
            return None
        ahead = _PREFETCH_BYTES // self.problem.itemsize
        # Whole pixels, as a box may lack some channels.
        return ahead - ahead % min(ahead, self.problem.channels)

    def _streams(self) -> bool:
        """Whether to write past the caches, which takes pixels of whole cache lines."""
        problem, operation = self.problem, self.problem.operation
        is_lined = all(
            problem.strides[name][CHANNEL] == 1
            and problem.channels * spec.dtype.itemsize % CACHE_LINE == 0
            for name, spec in operation.outputs.items()
        )
        may_stream = self.is_last and is_lined and self._follows_memory
        return may_stream and outgrows_caches(operation, self.machine)

    @property
    def _follows_memory(self) -> bool:
        last = self.microkernels[-1]
        return isinstance(last, Pixels) and last.channels_inside

    def _box_bytes(self, axis: int) -> int:
        if not self._follows_memory:
            return self.machine.caches.l1 // 3  # for this box, the next one, and the result
        breaks_streams = axis not in (IMAGE, SPACE)
        return self.machine.caches.l2 // (2 if breaks_streams else 8)

    def _least_step(self, axis: int) -> int:
        if axis < SPACE:
            return 1
        problem, last = self.problem, len(self.problem.axes) - 1
        is_redone = len(self.stages) > 1 and (not problem.is_forward or axis == last)
        halo = problem.axes[axis].span - 1 if is_redone else 0
        shares_setup = self.microkernels[-1].width > 1 and axis == last - 1
        return max(halo * _HALOS_PER_BOX, _LEAST_ROWS if shares_setup else 1)
