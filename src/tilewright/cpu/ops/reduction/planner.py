"""Turns the passes of a reduction or a normalization into a program."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilewright.cpu.blocks.streaming import outgrows_caches, streaming_seconds
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.reduction import kernels
from tilewright.cpu.ops.reduction.cursor import Iota
from tilewright.cpu.ops.reduction.kernels import Buffer, Partials, Reducing
from tilewright.cpu.ops.reduction.loops import Band, Loops
from tilewright.cpu.ops.reduction.nest import plan_nest
from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import Epilogue, epilogue_of, operand_strides
from tilewright.kernels.formulas import PASSES
from tilewright.kernels.grids import Grid, round_up
from tilewright.kernels.norms import in_place_inputs
from tilewright.kernels.passes import Broadcast, Planner, Statistic
from tilewright.kernels.reducers import Reducer, SumAndDot
from tilewright.kernels.views import View
from tilewright.language.arguments import Address, Fixed
from tilewright.language.memory import STREAMED_BYTES
from tilewright.language.module import F32, I64, DType
from tilewright.language.values import ceil_div
from tilewright.operations.reduction import Reduction
from tilewright.operations.specs import Shape, dense_strides
from tilewright.runtime.plan import Proposal

_SHORT_BLOCK = 48  # terms, whose sum in float32 is within 2e-6 even at worst
_LONG_BLOCK = 1024  # terms of any other type
_BAND_ROWS, _BAND_BYTES = 8, 4 << 10
# The prefetch distance of all streams together: what memory delivers during its latency, and more.
_AHEAD_BYTES = 12 << 10
_POSITIONS = "positions"


def propose(operation: Reduction, context: Context) -> Answers:
    if type(operation) not in PASSES:
        return
    planner = _Planner(operation, context.machine)
    PASSES[type(operation)](operation, planner)
    yield planner.proposal()


class _Planner(Planner):
    """A tile computes each parameter just once, so none counts as `costly`."""

    def __init__(self, operation: Reduction, machine: Machine) -> None:
        super().__init__(operation, operation._specs)
        self.program, self._machine = Program(operation, machine.target), machine
        self.program.in_place = in_place_inputs(operation)
        self._statistic: Statistic | None = None
        self._block: Reducer | None = None
        self._broadcast: Broadcast | None = None

    def follow(self, swept: Sequence[str], state: DType, in_c_order: bool = False) -> None:
        operands, shape = operand_strides(self.operation), self.operation.x_shape
        super().follow([*swept, *operands], state, in_c_order)
        strides = {name: self.along_x(spec) for name, spec in self.specs.items()} | operands
        strides[_POSITIONS] = self.position_strides
        self._itemsize, target = self.specs[swept[0]].dtype.itemsize, self._machine.target
        self.nest = plan_nest(
            shape, self.operation.axes, strides, self.swept, self._itemsize, state, target
        )
        self.schedule = self.nest.schedule
        self._kept, self._split = self.nest.grid.split(self.schedule.column + 1)

    def elements(self, name: str) -> View:
        return View(self.program.array(name), self.nest.strides(name)).fixing(self.nest.along)

    def results(self, name: str) -> View:
        return self._per_result(self.program.array(name), self.nest.strides(name))

    def scratch(self, dtype: DType) -> View:
        return self._packed(self.program.shared(dtype, math.prod(self._kept.sizes)))

    def sample(self, name: str, position: int) -> View:
        index, strides = np.unravel_index(position, self._split.sizes), self.nest.strides(name)
        offset = int(np.dot(index, strides[len(self._kept.sizes) :]))
        return self._per_result(self.program.array(name) + offset, strides)

    def positions(self, dtype: DType) -> Iota:
        return Iota(self.nest.strides(_POSITIONS), dtype)

    def epilogue(self) -> Epilogue:
        return epilogue_of(self.operation, self.elements)

    def reduce(
        self, statistic: Statistic, block: Reducer | None = None, costly: Sequence[DType] = ()
    ) -> None:
        self._statistic, self._block = statistic, block

    def broadcast(self, formula: Broadcast, costly: Sequence[DType] = ()) -> None:
        self._broadcast = formula

    def proposal(self) -> Proposal:
        program, schedule, grid = self.program, self.schedule, self.nest.grid
        loops, statistic, broadcast = self._loops(), self._statistic, self._broadcast
        slots = schedule.wide_row + schedule.lanes
        parameters = self._buffer(slots)
        if statistic is not None:
            states = self._buffer(slots * (schedule.group if schedule.by_rows else 1))
            reducing = Reducing(statistic, self._block or statistic.reducer, parameters, states)
            if self._split.boxes == 1:
                program.step(kernels.whole_results, grid, loops, reducing, broadcast)
                broadcast = None
            else:
                self._reduce_in_parts(loops, reducing)
        if broadcast is not None:
            program.step(kernels.broadcast_results, grid, loops, parameters, broadcast)

        along = "reduced" if schedule.by_rows else "kept"
        details = {
            "kept axes": self._kept.sizes,
            "reduced axes": self._split.sizes,
            "box": grid.steps,
            "tasks": f"{grid.boxes}, of which {self._split.boxes} share each result",
            "tile": f"{schedule.tile} results",
            "vectors": f"{schedule.lanes} lanes along a {along} axis",
            "past the caches": loops.streams,
        }
        return Proposal("sweep", streaming_seconds(self.operation), lambda: program, details)

    def _reduce_in_parts(self, loops: Loops, reducing: Reducing) -> None:
        pitch = round_up(math.prod(self._kept.sizes), 16)  # so that tasks share no cache line
        fields = []
        for _, dtype in reducing.statistic.reducer.identity:
            first = self._packed(self.program.shared(dtype, self._split.boxes * pitch))
            fields.append(View(first.base, (*first.strides[:-1], pitch)))
        partials = Partials(tuple(fields), self._split)
        self.program.step(kernels.partial_results, self.nest.grid, loops, reducing, partials)
        unsplit = self._kept.times(Grid(self._split.sizes, self._split.sizes))
        cached = loops._replace(streams=False)
        self.program.step(kernels.merge_partials, unsplit, cached, reducing.statistic, partials)

    def _per_result(self, base: Address, strides: Sequence[int]) -> View:
        column, unmoved = self.schedule.column, (Fixed(0),) * len(self._split.sizes)
        return View(base, (*strides[: column + 1], *unmoved)).fixing(column)

    def _packed(self, base: Address) -> View:
        sizes = self._kept.sizes
        return self._per_result(base, dense_strides(sizes, range(len(sizes))))

    def _buffer(self, slots: int) -> Buffer:
        pitch = round_up(slots, 8)
        return Buffer(self.program.local(I64, kernels.MOST_FIELDS * pitch), pitch)

    def _loops(self) -> Loops:
        schedule = self.schedule
        replica_of = np.arange(schedule.wide_row + schedule.lanes) // schedule.tile
        segment = schedule.lanes * (_SHORT_BLOCK if self._block == SumAndDot(F32) else _LONG_BLOCK)
        table = self.program.table(replica_of)
        return Loops(schedule, table, self._band(), segment, self._ahead(), self._streams())

    def _band(self) -> Band:
        """The rows that are reduced together. More make fewer blocks, but crowd the first cache."""
        schedule, row = self.schedule, self.nest.axes[-1]
        column = self.nest.axes[schedule.column]
        read = [name for name in self.swept if name in self.operation.inputs]
        itemsize = self._itemsize * max(len(read), 1)  # bytes of an element of each input
        least = _BAND_ROWS if len(read) == 1 else max(2, _BAND_ROWS // self._itemsize)
        rows = min(max(_BAND_BYTES // (schedule.wide_row * itemsize), least), _SHORT_BLOCK)
        is_dense = all(row.strides[name] == schedule.tile * column.strides[name] for name in read)
        is_small = rows * schedule.wide_row * itemsize <= self._machine.caches.l1 // 3
        if is_dense and is_small and not schedule.by_rows:
            return Band(rows, True, _AHEAD_BYTES // itemsize)
        return Band(rows, False, min(_AHEAD_BYTES // (rows * itemsize), schedule.wide_row))

    def _streams(self) -> bool:
        """Whether to write past the caches: long aligned runs, and more than the caches keep."""
        written = [name for name in self.swept if name in self.operation.outputs]
        if not written or not outgrows_caches(self.operation, self._machine):
            return False
        piece = STREAMED_BYTES // self.specs[written[0]].dtype.itemsize
        others = list(self.nest.axes)
        along = others.pop(self.nest.along)
        run = along.size
        if self.schedule.interleaved_rows:
            run *= others.pop(self.schedule.column).size
        counts = [run, *(axis.strides[written[0]] for axis in others if axis.size > 1)]
        is_aligned = all(count % piece == 0 for count in (*counts, self.schedule.lanes))
        return is_aligned and along.strides[written[0]] == 1

    def _ahead(self) -> Shape:
        """The prefetch distance along each axis.

        Only one is not zero: that of the outermost loop that is long enough to gain, and whose
        rounds are short enough for what is fetched to stay in the first cache.
        """
        schedule, steps = self.schedule, self.nest.grid.steps
        column, row = schedule.column, len(steps) - 1
        # From the inside, as `ResultTile` nests them: each loop's axis, its extent and its step.
        loops = [(row, steps[row], 1), (column, schedule.tile, 1)]
        if not (schedule.by_rows or schedule.interleaved_rows):
            loops = [(row, schedule.replicas, 1), loops[1], (row, steps[row], schedule.replicas)]
        loops += [(axis, steps[axis], 1) for axis in range(row - 1, column, -1)]
        loops += [(column, steps[column], schedule.tile)]
        loops += [(axis, steps[axis], 1) for axis in range(column - 1, -1, -1)]

        ahead = _AHEAD_BYTES // len(self.swept)
        chosen, distance, round_bytes = row, 0, self._itemsize
        for axis, extent, step in loops:
            if extent >= 4 * step and round_bytes <= 2 * _AHEAD_BYTES:
                chosen, distance = axis, step * ceil_div(ahead, round_bytes)
            round_bytes *= ceil_div(extent, step)
        return tuple(distance if axis == chosen else 0 for axis in range(row + 1))
