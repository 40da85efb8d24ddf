"""Turns a statistic and a broadcast into a program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.cpu.blocks.epilogue import plan_epilogue
from tilewright.cpu.blocks.streaming import outgrows_caches
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.reduction import kernels
from tilewright.cpu.ops.reduction.cursor import Iota
from tilewright.cpu.ops.reduction.kernels import Buffer, Partials, Workspace
from tilewright.cpu.ops.reduction.loops import Band, Loops
from tilewright.cpu.ops.reduction.nest import Nest, plan_nest
from tilewright.cpu.threading.program import Program
from tilewright.kernels.axes import BYTES_PER_SECOND
from tilewright.kernels.epilogue import Epilogue, operand_strides
from tilewright.kernels.formulas import PASSES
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
_LONG_BLOCK = 1024
_BAND_ROWS, _BAND_BYTES = 8, 4 << 10
_AHEAD_BYTES = (
    12 << 10
)  # of all streams together: what memory delivers during its latency, and more
_POSITIONS = "positions"


def propose(operation: Reduction, context: Context) -> Answers:
    planner = _Planner(operation, context.machine)
    PASSES[type(operation)](operation, planner)
    yield planner.proposal()


class _Planner(Planner):
    def __init__(self, operation: Reduction, machine: Machine) -> None:
        super().__init__(operation, {**operation.inputs, **operation.outputs})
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
        self._column = len(self.nest.kept) - 1
        self._results = math.prod(axis.size for axis in self.nest.kept)

    def elements(self, name: str) -> View:
        return View(self.program.array(name), self.nest.strides(name)).fixing(self.nest.along)

    def results(self, name: str) -> View:
        return self._per_result(self.program.array(name), self.nest.strides(name))

    def scratch(self, dtype: DType) -> View:
        return self._packed(self.program.shared(dtype, self._results))

    def sample(self, name: str, position: int) -> View:
        index = np.unravel_index(position, [axis.size for axis in self.nest.reduced])
        strides = self.nest.strides(name)
        offset = int(np.dot(index, strides[self._column + 1 :]))
        return self._per_result(self.program.array(name) + offset, strides)

    def positions(self, dtype: DType) -> Iota:
        return Iota(self.nest.strides(_POSITIONS), dtype)

    def epilogue(self) -> Epilogue:
        epilogue = plan_epilogue(self.program, self.operation, self.nest.strides)
        return epilogue.with_operands(lambda view: view.fixing(self.nest.along))

    def reduce(
        self, statistic: Statistic, block: Reducer | None = None, costly: Sequence[DType] = ()
    ) -> None:
        self._statistic, self._block = statistic, block

    def broadcast(self, formula: Broadcast, costly: Sequence[DType] = ()) -> None:
        self._broadcast = formula

    def proposal(self) -> Proposal:
        nest, program, statistic, broadcast = (
            self.nest,
            self.program,
            self._statistic,
            self._broadcast,
        )
        loops, tasks = self._loops(nest), nest.boxes * nest.parts
        width = nest.widest_row + nest.lanes
        cells_each = nest.group if nest.by_rows else 1
        space = Workspace(self._buffer(width), self._buffer(width * cells_each))
        is_whole = statistic is not None and nest.parts == 1
        if statistic is not None and is_whole:
            program.numbered_step(kernels.whole_results, tasks, loops, space, statistic, broadcast)
        elif statistic is not None:
            partials = self._partials(statistic)
            program.numbered_step(kernels.partial_results, tasks, loops, space, statistic, partials)
            unsplit = replace(nest, reduced=tuple(replace(a, step=a.size) for a in nest.reduced))
            merging = self._loops(unsplit)._replace(streams=False)
            program.numbered_step(kernels.merge_partials, nest.boxes, merging, statistic, partials)
        if broadcast is not None and not is_whole:
            cells, threads = space.parameters, min(self._machine.threads, tasks)
            program.numbered_step(
                kernels.broadcast_results, tasks, loops, cells, broadcast, tasks, threads
            )

        details = {**nest.details(), "past the caches": loops.streams}
        return Proposal(
            "sweep",
            sum(self.specs[name].nbytes for name in self.swept) / BYTES_PER_SECOND,
            lambda: program,
            details,
        )

    def _per_result(self, base: Address, strides: Sequence[int]) -> View:
        unmoved = (Fixed(0),) * len(self.nest.reduced)
        return View(base, (*strides[: self._column + 1], *unmoved)).fixing(self._column)

    def _packed(self, base: Address) -> View:
        sizes = [axis.size for axis in self.nest.kept]
        return self._per_result(base, dense_strides(sizes, range(len(sizes))))

    def _buffer(self, count: int) -> Buffer:
        pitch = count + -count % 8
        return Buffer(self.program.local(I64, kernels.MOST_FIELDS * pitch), pitch)

    def _partials(self, statistic: Statistic) -> Partials:
        pitch = self._results + -self._results % 16  # whole cache lines, which tasks do not share
        fields = []
        for _, dtype in statistic.reducer.identity:
            first = self._packed(self.program.shared(dtype, self.nest.parts * pitch))
            fields.append(View(first.base, (*first.strides[:-1], pitch)))
        return Partials(tuple(fields), self.nest.parts)

    def _loops(self, nest: Nest) -> Loops:
        return Loops(
            sizes=tuple(axis.size for axis in nest.axes),
            steps=tuple(axis.step for axis in nest.axes),
            column=Fixed(self._column),
            by_rows=nest.by_rows,
            has_short_rows=nest.by_rows and nest.reduced[-1].size <= nest.lanes,
            interleaved_rows=Fixed(nest.reduced[-1].size) if nest.is_interleaved else None,
            lanes=Fixed(nest.lanes),
            group=Fixed(nest.group),
            tile=nest.tile,
            replicas=nest.replicas,
            replica_of=self.program.table(np.arange(nest.widest_row + nest.lanes) // nest.tile),
            band=self._band(),
            segment=nest.lanes * (_SHORT_BLOCK if self._block == SumAndDot(F32) else _LONG_BLOCK),
            ahead=self._ahead(),
            block=self._block,
            streams=self._streams(),
        )

    def _band(self) -> Band:
        """More rows compete for the first cache, but make the visits fewer."""
        nest, column, row = self.nest, self.nest.kept[-1], self.nest.reduced[-1]
        read = [name for name in self.swept if name in self.operation.inputs]
        itemsize = self._itemsize * max(len(read), 1)  # of an element of each
        least = _BAND_ROWS if len(read) == 1 else max(2, _BAND_ROWS // self._itemsize)
        rows = min(max(_BAND_BYTES // (nest.widest_row * itemsize), least), _SHORT_BLOCK)
        is_dense = all(row.strides[name] == nest.tile * column.strides[name] for name in read)
        is_small = rows * nest.widest_row * itemsize <= self._machine.caches.l1 // 3
        if is_dense and is_small and not nest.by_rows:
            return Band(rows, True, _AHEAD_BYTES // itemsize)
        return Band(rows, False, min(_AHEAD_BYTES // (rows * itemsize), nest.widest_row))

    def _streams(self) -> bool:
        """Whether to write past the caches: long aligned runs, and more than the caches keep."""
        written = [name for name in self.swept if name in self.operation.outputs]
        if not written or not outgrows_caches(self.operation, self._machine):
            return False
        piece = STREAMED_BYTES // self.specs[written[0]].dtype.itemsize
        others = list(self.nest.axes)
        along = others.pop(self.nest.along)
        run = along.size * (others.pop(self._column).size if self.nest.is_interleaved else 1)
        counts = [run, *(axis.strides[written[0]] for axis in others if axis.size > 1)]
        is_aligned = all(count % piece == 0 for count in (*counts, self.nest.lanes))
        return is_aligned and along.strides[written[0]] == 1

    def _ahead(self) -> Shape:
        """A move to the elements that are needed a little later.

        It is along the outermost loop that is long enough to gain, and whose rounds are short
        enough for what is fetched to stay in the first cache.
        """
        nest, column, row = self.nest, self._column, len(self.nest.axes) - 1
        steps = [axis.step for axis in nest.axes]
        # From the inside, as `walk` nests them: each loop's axis, its extent and its step.
        loops = [(row, steps[row], 1), (column, nest.tile, 1)]
        if not (nest.by_rows or nest.is_interleaved):
            loops = [(row, nest.replicas, 1), loops[1], (row, steps[row], nest.replicas)]
        loops += [(axis, steps[axis], 1) for axis in range(row - 1, column, -1)]
        loops += [(column, steps[column], nest.tile)]
        loops += [(axis, steps[axis], 1) for axis in range(column - 1, -1, -1)]

        ahead = _AHEAD_BYTES // len(self.swept)
        chosen, distance, round_bytes = row, 0, self._itemsize
        for axis, extent, step in loops:
            if extent >= 4 * step and round_bytes <= 2 * _AHEAD_BYTES:
                chosen, distance = axis, step * ceil_div(ahead, round_bytes)
            round_bytes *= ceil_div(extent, step)
        return tuple(distance if axis == chosen else 0 for axis in range(row + 1))
