"""Pooling with windows that overlap, and the gradient of such an average, as a filter."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.filtering.problem import Problem
from tilewright.cpu.ops.filtering.program import Formula, add_filter, view_of
from tilewright.cpu.ops.filtering.schedule import Schedule, for_long_sums
from tilewright.cpu.ops.pooling.integers import on_integers
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import epilogue_of, operand_strides
from tilewright.kernels.finalizers import Gradient, Result
from tilewright.kernels.lines import Line
from tilewright.kernels.pooling import Rules, windows_of
from tilewright.kernels.reducers import Extreme, Sum
from tilewright.kernels.views import View
from tilewright.language.module import F64, DType
from tilewright.operations.elements import is_float, range_of
from tilewright.operations.pooling import Pool, Pooling
from tilewright.operations.pooling.geometry import Axis
from tilewright.runtime.plan import Declined, Proposal
from tilewright.symbolic.traces import is_symbolic, nominal, pinned

_NAME = "passes"
_LARGEST_EXACT_SUM = 1 << 23  # in float32, and such that only a true half is rounded to one


def propose(operation: Pooling, context: Context) -> Answers:
    sliding = _Sliding(nominal(operation), context.machine)
    if reason := sliding.obstacle or sliding.schedule.obstacle:
        return [Declined(_NAME, reason)]
    cycles = sliding.schedule.cycles + rates.PLANNING * is_symbolic(operation)

    def build() -> Program:
        return _Sliding(pinned(operation), context.machine).program()

    return [Proposal(_NAME, rates.seconds(cycles), build, sliding.schedule.details)]


@dataclass(frozen=True)
class _Sliding:
    operation: Pooling
    machine: Machine

    @property
    def obstacle(self) -> str | None:
        operation, geometry = self.operation, self.operation.geometry
        if geometry.is_fitted or all(axis.taps <= axis.stride for axis in geometry.axes):
            return "needs windows of one size that overlap"
        if "indices" in operation.outputs:
            return "finds no indices"
        if operation._imitates_armnn and not geometry.is_extreme:
            return "does not sum in Arm NN's order"
        result = self._rules(geometry.axes).result(operation.compute_type, None)
        if isinstance(operation, Pool):
            return result.empty and "a window may hold no data"
        if geometry.kind != "average" or geometry.repeats_data:
            return "has only the gradient of an average whose padding repeats nothing"
        if (result.divisor and result.divisor.counts) or any(a.after < 0 for a in geometry.axes):
            return "needs one divisor for all windows, and no cropping"
        return None

    @cached_property
    def schedule(self) -> Schedule:
        operation, geometry = self.operation, self.operation.geometry
        (source, *_), (target,) = operation.inputs, operation.outputs
        specs, is_forward = operation._specs, isinstance(operation, Pool)
        steps = {name: specs[name].steps for name in (source, target)} | operand_strides(operation)
        strides = {name: geometry.layout.logical(each, 0) for name, each in steps.items()}
        lines = [Line(count, count) for count in (geometry.batch, geometry.channels)]
        lines += (
            Line.forward(a, geometry.padding_mode) if is_forward else Line.adjoint(a)
            for a in geometry.axes
        )
        dtype = self._working_type()
        problem = Problem.of(lines, strides, dtype, self.machine.target)
        problem, kind = (
            (problem, "extreme") if geometry.is_extreme else (for_long_sums(problem), "sum")
        )
        return Schedule(problem, kind, specs[source], specs[target], self.machine)

    def program(self) -> Program:
        program = Program(self.operation, self.machine.target)
        formula = self._forward if isinstance(self.operation, Pool) else self._gradient
        add_filter(program, self.schedule, formula(program))
        return program

    def _working_type(self) -> DType:
        operation, geometry = self.operation, self.operation.geometry
        (x, *_), (y,) = operation.inputs.values(), operation.outputs.values()
        if geometry.is_extreme:
            draft = Program(operation, self.machine.target)
            stage = self._stage(lambda name: View(draft.array(name), ()), geometry.axes, x.dtype)
            return stage.reducer.dtype
        if not (is_float(x.dtype) or is_float(y.dtype)):  # an exact sum rounds by the rule
            low, high = range_of(x.dtype)
            largest = (high - low) ** (1 + (geometry.kind == "l2"))
            if largest * math.prod(axis.taps for axis in geometry.axes) > _LARGEST_EXACT_SUM:
                return F64
        return operation.compute_type

    def _forward(self, program: Program) -> Formula:
        geometry, p = self.operation.geometry, self.schedule.problem
        axes = [Axis(1, 1, 1) if i < 0 else geometry.axes[i - 2] for i in p.origins]
        _, source, reducer, result, *_ = self._stage(partial(view_of, program, p), axes, p.dtype)
        assert isinstance(source, View)
        assert isinstance(reducer, Sum | Extreme)
        assert isinstance(result, Result)
        item = "square" if geometry.kind == "l2" else "itself"
        if geometry.nan == "skip" and is_float(source.base.dtype):
            item = "number"
        return Formula(source, reducer, result, item, self._fill())

    def _gradient(self, program: Program) -> Formula:
        p, divisor = self.schedule.problem, self._rules(self.operation.geometry.axes).divisor()
        assert divisor is not None
        gradient = Gradient(
            self.operation.compute_type, view_of(program, p, "dx"), 1 / divisor.constant
        )
        return Formula(view_of(program, p, "dy"), Sum(p.dtype), gradient, fill=self._fill())

    def _stage(self, view: Callable[[str], View], axes: Sequence[Axis], sums: DType) -> Stage:
        """The source, the reducer and the finalizer. Padding is read, so it overrules nothing."""
        operation, geometry = self.operation, self.operation.geometry
        x, y, dtype = operation.inputs["x"], operation.outputs["y"], operation.compute_type
        result = self._rules(axes).result(dtype, view("y"))
        result = result._replace(padding=None, epilogue=epilogue_of(operation, view))
        propagates = geometry.nan == "propagate" and is_float(x.dtype)
        reducer = Extreme(dtype, geometry.is_max, propagates) if geometry.is_extreme else Sum(sums)
        return on_integers(Stage((), view("x"), reducer, result), x, y, is_strict=False)

    def _fill(self) -> float:
        """What padding holds, as the source stores it."""
        geometry, source = self.operation.geometry, next(iter(self.operation.inputs.values()))
        if geometry.is_extreme and geometry.padding_mode == "ignore":
            return range_of(source.dtype)[not geometry.is_max]
        return source.quantization.zero_points[0] if source.quantization else 0

    def _rules(self, axes: Sequence[Axis]) -> Rules:
        geometry = self.operation.geometry
        return Rules(geometry, axes, [windows_of(axis, geometry.padding_mode) for axis in axes])
