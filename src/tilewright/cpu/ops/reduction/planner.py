"""Turns the sweeps of a reduction or a normalization into a program."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from tilewright.cpu.blocks.streaming import outgrows_caches, streaming_cycles, streaming_seconds
from tilewright.cpu.composite import compose
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.reduction.blocks import Blocks, sweep_blocks
from tilewright.cpu.ops.reduction.cursor import Iota
from tilewright.cpu.ops.reduction.nest import merged_axes, plan_nest
from tilewright.cpu.ops.reduction.sweep import POSITIONS, Sweep
from tilewright.cpu.ops.reduction.traffic import Traffic
from tilewright.cpu.threading.balance import balanced
from tilewright.cpu.threading.program import Program
from tilewright.kernels.axes import by_stride
from tilewright.kernels.formulas import PASSES, in_place_inputs
from tilewright.kernels.grids import Grid, round_up
from tilewright.kernels.passes import Broadcast, Planner, Statistic
from tilewright.kernels.reducers import Reducer
from tilewright.kernels.views import View
from tilewright.language.arguments import known
from tilewright.language.module import DType
from tilewright.operations.elements import is_float
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.reduction import Reduction
from tilewright.operations.sample_norms import SampleNorm
from tilewright.operations.softmax import Softmax, SoftmaxBackward
from tilewright.operations.specs import TensorSpec, overlaps_itself
from tilewright.runtime.arrays import CACHE_LINE
from tilewright.runtime.parts import Part
from tilewright.runtime.plan import Proposal
from tilewright.symbolic.traces import nominal

_LEAST_COPIED = 1 << 12  # elements


def propose(operation: Reduction, context: Context) -> Answers:
    if copies := _reordered(operation):
        specs = {name: copy.outputs["y"] for name, copy in copies.items()}
        main = Part(operation._with_specs(specs), {name: f"copy of {name}" for name in copies})
        parts = [Part(copy, {"x": n, "y": main.renamed[n]}) for n, copy in copies.items()]
        return compose(operation, context, [*parts, main], main)
    planner = _Planner(operation, context.machine)
    PASSES[type(operation)](operation, planner)
    return [planner.proposal()]


def _reordered(operation: Reduction) -> dict[str, Elementwise]:
    """Copies of the large inputs that lie across the first, which a sweep would have to gather."""
    (_, first), *others = operation.inputs.items()

    def fastest(spec: TensorSpec) -> int:
        return by_stride(spec.steps, [axis for axis, n in enumerate(spec.shape) if n > 1])[-1]

    return {
        name: Elementwise(spec, out=spec._changed(order=first.order))
        for name, spec in others
        if spec.shape == first.shape and spec.size >= _LEAST_COPIED and is_float(spec.dtype)
        if not (overlaps_itself(first) or overlaps_itself(spec)) and fastest(spec) != fastest(first)
    }


class _Planner(Planner):
    """A tile computes each parameter just once, so none counts as `costly`."""

    def __init__(self, operation: Reduction, machine: Machine) -> None:
        super().__init__(operation, operation._specs)
        self._program, self._machine = Program(operation, machine.target), machine
        self._program.in_place = in_place_inputs(operation)
        self._bases = {name: self._program.array(name) for name in self.specs}
        self._sweeps: list[Sweep] = []  # those that have no steps yet
        self._blocks: Blocks | None = None
        self._details: dict[str, object] = {}

    def _allocate(self, name: str, spec: TensorSpec) -> None:
        self._bases[name] = self._program.shared(spec.dtype, spec.span)

    def _start(self, names: Sequence[str], state: DType, rereads: bool) -> None:
        strides = {name: self.strides[name] for name in names} | {POSITIONS: self.position_strides}
        machine, blocks = self._machine, self._blocks
        order = self._order(self.leader if blocks else self.swept[0])
        if blocks is not None:
            strides["blocks"] = blocks.strides(self.shape, order)
        axes = merged_axes(self.shape, self.axes, strides, order)
        if blocks is not None:
            spans = [blocks.span(axis, self.shape) for axis in axes]
            sizes = [known(span.extent(blocks.grid.steps)) for span in spans]
            axes = [
                axis._replace(size=size, span=span, is_part=size < axis.size)
                for axis, size, span in zip(axes, sizes, spans, strict=True)
            ]
        itemsizes = {name: self.specs[name].dtype.itemsize for name in self.swept}
        # A short sweep is worth smaller tasks than usual, if the others keep the threads awake.
        own = nominal(sum(self.specs[name].nbytes for name in self.swept)) / rates.MEMORY_BYTES
        cycles = 0 if blocks else min(streaming_cycles(self.operation), 4 * own)
        nest = plan_nest(
            axes, list(strides), itemsizes, state, machine, cycles, rereads, self.in_c_order
        )
        nest = nest.unsplit() if blocks else nest

        written = next((name for name in self.swept if name in self.operation.outputs), None)
        cached = list(self._temporaries) if blocks else []
        if blocks and blocks.is_cached:
            cached += [name for sweep in self._sweeps for name in sweep.traffic.large]
        is_large = outgrows_caches(self.operation, machine)
        if isinstance(self.operation, SampleNorm | Softmax | SoftmaxBackward):
            # These are up to 30% faster without streams, until their arrays nearly fill the cache.
            is_large &= self.operation._nbytes > machine.caches.l3 * 7 // 8
        traffic = Traffic(nest, itemsizes, written, cached, machine.caches, is_large)
        self._sweeps.append(Sweep(nest, traffic, self._program, self._bases))

    @contextmanager
    def in_blocks(self, axes: Collection[int]) -> Iterator[None]:
        self._add_steps()
        operation, inputs = self.operation, self.operation.inputs.values()
        merged = merged_axes(operation.x_shape, (), self.strides, self._order(self.leader))
        itemsize = sum(s.dtype.itemsize for s in inputs if s.size == math.prod(operation.x_shape))
        has_sums = any(
            not any(self.strides[name][axis] for axis in axes) for name in operation.outputs
        )
        self._blocks = blocks = Blocks.plan(merged, axes, itemsize, has_sums)
        yield
        if blocks is not None:
            tasks, steps = blocks.tasks if has_sums else self._tasks(blocks), blocks.grid.steps
            members = [sweep.as_member(tasks) for sweep in self._sweeps]
            self._program.step(sweep_blocks, tasks, tasks, steps, tuple(members))
            for sweep, member in zip(self._sweeps, members, strict=True):
                if member.partials is not None:
                    sweep.add_merge(member.passes, member.partials)
            self._details = self._widest.details | {
                "tasks": f"{tasks.boxes}, each taking {len(members)} sweeps over blocks of {steps}"
            }
            self._sweeps, self._blocks = [], None

    def _tasks(self, blocks: Blocks) -> Grid:
        """The blocks, or parts of them if threads would be idle."""
        granules = blocks.granules[: min(sweep.divisible_axes(blocks) for sweep in self._sweeps)]
        return balanced(blocks.grid, self._machine, streaming_cycles(self.operation), granules)

    def elements(self, name: str) -> View:
        return self._sweeps[-1].elements(name)

    def results(self, name: str) -> View:
        return self._sweeps[-1].results(name)

    def scratch(self, dtype: DType) -> View:
        return self._sweeps[-1].scratch(dtype)

    def stash(self, dtype: DType) -> View | None:
        return self._sweeps[-1].stash(dtype)

    def tallies(self, names: Sequence[str], dtype: DType) -> Sequence[View] | None:
        sweep, shape, kept = self._sweeps[-1], self.shape, self.operation.kept
        if not (kept and sweep.schedule.by_rows and sweep.nest.is_cached):
            return None
        tasks, size = sweep.cut_for_tallies(), round_up(self.count, CACHE_LINE // dtype.itemsize)
        shape = tuple(tasks if a == kept[0] else 1 if a in kept else n for a, n in enumerate(shape))
        strides = [size if axis == kept[0] else n for axis, n in enumerate(self.position_strides)]
        for name in names:
            self._add_temporary(name, TensorSpec(shape, dtype, strides=strides))
        return [sweep.tally(self._bases[name], size) for name in names]

    def sample(self, name: str, position: int) -> View:
        return self._sweeps[-1].sample(name, position)

    def positions(self, dtype: DType) -> Iota:
        return Iota(self._sweeps[-1].nest.strides(POSITIONS), dtype)

    def reduce(
        self, statistic: Statistic, block: Reducer | None = None, costly: Sequence[DType] = ()
    ) -> None:
        self._sweeps[-1].statistics.append((statistic, block or statistic.reducer))

    def broadcast(self, formula: Broadcast, costly: Sequence[DType] = ()) -> None:
        self._sweeps[-1].broadcast = formula

    def proposal(self) -> Proposal:
        self._add_steps()
        program = self._program
        return Proposal("sweep", streaming_seconds(self.operation), lambda: program, self._details)

    def _add_steps(self) -> None:
        self._sweeps = [sweep for sweep in self._sweeps if sweep.statistics or sweep.broadcast]
        if self._sweeps and not self._details:
            self._details = self._widest.details
        for sweep in self._sweeps:
            sweep.add_steps()
        self._sweeps = []

    @property
    def _widest(self) -> Sweep:
        return max(self._sweeps, key=lambda sweep: math.prod(sweep.nest.grid.sizes))

    def _order(self, name: str) -> list[int]:
        return by_stride(self.strides[name], range(len(self.operation.x_shape)))
