"""Reductions, norms and softmax: launches for the passes in `kernels`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.cuda.offers import Context, Offer, arithmetic_type, bound_by_memory
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import (
    ReductionBody,
    Share,
    add_passes,
    add_reduction,
    are_cached_rows,
)
from tilewright.cuda.sweeps import add_sweep
from tilewright.cuda.views import Cursor, Iota, View
from tilewright.kernels.axes import by_stride
from tilewright.kernels.formulas import PASSES, in_place_inputs
from tilewright.kernels.passes import Broadcast, Formula, Parameters, Planner, Statistic
from tilewright.kernels.reducers import Reducer, State, SumAndDot
from tilewright.kernels.statistics import MeanAndVariance, as_pivot
from tilewright.language.module import F64, I32, DType
from tilewright.language.values import ceil_div, fma, maximum, minimum
from tilewright.operations.normalization import Norm
from tilewright.operations.reduction import Reduction
from tilewright.operations.specs import TensorSpec


class Precompute(NamedTuple):
    """Stores a formula's parameters, so that no thread of its pass need work them out."""

    formula: Formula
    stored: tuple[View, ...]

    def compute(self, cursor: Cursor) -> None:
        for view, value in zip(self.stored, self.formula.parameters(cursor), strict=True):
            cursor.write(view, value)


class BroadcastBody(NamedTuple):
    formula: Broadcast
    stored: tuple[View, ...]  # its parameters, if they are precomputed

    def compute(self, cursor: Cursor) -> None:
        self.formula.apply(cursor, _parameters(self.formula, self.stored, cursor))

    def write(self, share: Share) -> None:
        parameters = _parameters(self.formula, self.stored, share.home)
        with share.home.k.loop(share.first, share.space.size, share.step) as element:
            self.formula.apply(share.cursor(element), parameters)


class StatisticBody(NamedTuple):
    statistic: Statistic
    stored: tuple[View, ...]  # its parameters, if they are precomputed
    block: Reducer  # for one thread's elements

    @property
    def reducer(self) -> Reducer:
        return self.statistic.reducer

    def accumulate(self, share: Share) -> State:
        parameters = _parameters(self.statistic, self.stored, share.home)
        state = share.accumulate(self.block, lambda at: self.statistic.item(at, parameters))
        return [f.cast(dtype) for f, (_, dtype) in zip(state, self.reducer.identity, strict=True)]

    def finish(self, cursor: Cursor, state: State) -> None:
        self.statistic.finish(state, cursor, _parameters(self.statistic, self.stored, cursor))


class MomentsBody(NamedTuple):
    """The mean and the variance, without float64 for each element, at which most GPUs are slow.

    A thread sums distances from its own first element, and their squares, which is exact enough
    in the type of the data. It restates them in float64 as distances from the statistic's pivot.
    """

    statistic: MeanAndVariance

    @property
    def reducer(self) -> Reducer:
        return self.statistic.reducer

    def accumulate(self, share: Share) -> State:
        statistic, size, dtype = self.statistic, share.space.size, self.statistic.dtype
        first = share.cursor(minimum(share.first, size - share.lanes // share.home.lanes))
        own = as_pivot(first.read(statistic.x, dtype))
        sums = share.accumulate(SumAndDot(dtype), lambda at: statistic.item(at, [own]))
        total, squares = (field.cast(F64) for field in sums)
        count = first.k.integer(ceil_div(maximum(size - share.first, 0), share.step))
        gap = own.cast(F64) - statistic.parameters(share.home)[0].cast(F64)
        moved = fma(gap, count.cast(F64), total)
        return [moved, fma(gap, total + moved, squares)]

    def finish(self, cursor: Cursor, state: State) -> None:
        self.statistic.finish(state, cursor, self.statistic.parameters(cursor))


def propose(operation: Reduction, context: Context) -> list[Offer]:
    def lay_out(program: Program) -> None:
        program.in_place = in_place_inputs(operation)
        PASSES[type(operation)](operation, planner := _Planner(operation, program))
        planner.end_sweep()

    name = "two passes" if isinstance(operation, Norm) else "fold"
    return bound_by_memory(name, operation, context, lay_out)


class _Waiting(NamedTuple):
    statistic: Statistic
    block: Reducer
    costly: Sequence[DType]

    def body(self, stored: tuple[View, ...] = ()) -> ReductionBody:
        if isinstance(self.statistic, MeanAndVariance):
            return MomentsBody(self.statistic)
        return StatisticBody(self.statistic, stored, self.block)


class _Planner(Planner):
    least_itemsize = I32.itemsize  # a warp shuffles whole registers
    is_sequential = False  # spare threads repeat elements, and all follow the memory

    def __init__(self, operation: Reduction, program: Program) -> None:
        super().__init__(operation, program.specs)
        self.program, self.float_type = program, arithmetic_type(operation)
        self._views = {name: program.view(name) for name in self.specs}
        self._waiting: list[_Waiting] = []  # statistics that may yet share a broadcast's launch

    def _allocate(self, name: str, spec: TensorSpec) -> None:
        self._views[name] = self.program.scratch(spec)

    def follow(self, *arguments: Any, **options: Any) -> None:
        self.end_sweep()
        super().follow(*arguments, **options)

    def _start(self, names: Sequence[str], state: DType, rereads: bool) -> None:
        self._results_shape = tuple(1 if a in self.axes else n for a, n in enumerate(self.shape))

    def elements(self, name: str) -> View:
        return self._views[name]._replace(strides=self.strides[name])

    results = elements

    def scratch(self, dtype: DType) -> View:
        order = by_stride(self.strides[self.swept[0]], range(len(self.shape)))
        return self.program.scratch(TensorSpec(self._results_shape, dtype, order))

    def sample(self, name: str, position: int) -> View:
        view, shape, axes = self.elements(name), self.shape, self.axes
        index = np.unravel_index(position, [shape[axis] for axis in axes])
        origin = int(np.dot(index, [self.strides[name][axis] for axis in axes]))
        kept = view.along([None if axis in axes else axis for axis in range(len(shape))])
        return kept._replace(origin=origin)

    def positions(self, dtype: DType) -> Iota:
        return Iota(self.position_strides, is_scalar=False)

    def reduce(
        self, statistic: Statistic, block: Reducer | None = None, costly: Sequence[DType] = ()
    ) -> None:
        self._waiting.append(_Waiting(statistic, block or statistic.reducer, costly))

    def broadcast(self, formula: Broadcast, costly: Sequence[DType] = ()) -> None:
        written = next((n for n in self.swept if n in self.operation.outputs), self.swept[0])
        source, target = self.elements(self.swept[0]), self.elements(written)
        if self._waiting and are_cached_rows(self.shape, self.axes, source, target):
            bodies, self._waiting = [waiting.body() for waiting in self._waiting], []
            writer = BroadcastBody(formula, ())
            add_passes(self.program, bodies, writer, self.shape, self.axes, source)
            return
        self.end_sweep()
        body = BroadcastBody(formula, self._precompute(formula, costly))
        add_sweep(self.program, body, self.shape, target)

    def end_sweep(self) -> None:
        """Add a launch for each statistic that is still waiting."""
        for waiting in self._waiting:
            body = waiting.body(self._precompute(waiting.statistic, waiting.costly))
            add_reduction(self.program, body, self.shape, self.axes, self.elements(self.swept[0]))
        self._waiting = []

    def _precompute(self, formula: Formula, types: Sequence[DType]) -> tuple[View, ...]:
        stored = tuple(map(self.scratch, types))
        if stored:
            add_sweep(self.program, Precompute(formula, stored), self._results_shape, stored[0])
        return stored


def _parameters(formula: Formula, stored: Sequence[View], cursor: Cursor) -> Parameters:
    return list(map(cursor.read, stored)) if stored else formula.parameters(cursor)
