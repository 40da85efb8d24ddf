"""Pooling, with or without indices, and the gradient of an average, as filters."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.filtering import keys
from tilewright.cpu.ops.filtering.means import WholeMean, whole_sums
from tilewright.cpu.ops.filtering.problem import Problem
from tilewright.cpu.ops.filtering.program import Formula, add_filter, view_of
from tilewright.cpu.ops.filtering.results import Finalizer
from tilewright.cpu.ops.filtering.rows import RADIX
from tilewright.cpu.ops.filtering.schedule import Schedule, for_long_sums
from tilewright.cpu.ops.pooling.cursors import SPACE
from tilewright.cpu.ops.pooling.integers import on_integers
from tilewright.cpu.ops.pooling.pipeline import LONGEST_NARROW_SUM
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import epilogue_of, operand_strides
from tilewright.kernels.finalizers import Gradient, Result
from tilewright.kernels.lines import Line
from tilewright.kernels.pooling import Rules, may_overflow, obstacle_to_indices, windows_of
from tilewright.kernels.reducers import ArgExtreme, Extreme, Sum
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.memory import Pointer
from tilewright.language.module import F64, I64, DType
from tilewright.language.values import power_of_two
from tilewright.operations.elements import is_float, range_of
from tilewright.operations.pooling import Pool, Pooling
from tilewright.operations.pooling.geometry import Axis
from tilewright.operations.specs import Shape, TensorSpec, dense, dense_strides
from tilewright.runtime.plan import Declined, Proposal
from tilewright.symbolic.traces import is_symbolic, nominal, pinned

_NAME = "passes"
_LARGEST_EXACT_SUM = 1 << 23  # in float32, and such that only a true half is rounded to one


def propose(operation: Pooling, context: Context) -> Answers:
    geometry = operation.geometry
    if geometry.is_fitted:
        return [Declined(_NAME, "needs windows of one size")]
    if all(axis.taps <= min(axis.stride, RADIX) for axis in geometry.axes):
        return [Declined(_NAME, "small windows that do not overlap have nothing to share")]
    forward = _Positions if "indices" in operation.outputs else _Values
    kind = forward if isinstance(operation, Pool) else _Gradient
    draft = kind(nominal(operation), context.machine)
    if reason := draft.obstacle or draft.schedules[-1].obstacle:
        return [Declined(_NAME, reason)]
    cycles = sum(each.cycles for each in draft.schedules) + rates.PLANNING * is_symbolic(operation)

    def build() -> Program:
        program = Program(own := pinned(operation), context.machine.target)
        kind(own, context.machine).add_to(program)
        return program

    return [Proposal(_NAME, rates.seconds(cycles), build, draft.schedules[-1].details)]


@dataclass(frozen=True)
class _Values:
    """The forward direction without indices, and the base of the others."""

    operation: Pooling
    machine: Machine

    @property
    def obstacle(self) -> str | None:
        operation, geometry = self.operation, self.operation.geometry
        if operation._imitates_armnn and not geometry.is_extreme:
            return "does not sum in Arm NN's order"
        result = self._rules(geometry.axes).result(operation.compute_type, None)
        return result.empty and "a window may hold no data"

    @cached_property
    def schedules(self) -> list[Schedule]:
        x, y = self.operation.inputs["x"], self.operation.outputs["y"]
        problem = self._problem(self._forward_lines, self._strides({"x": x}), self._working_type)
        if self.operation.geometry.is_extreme:
            return [Schedule(problem, "extreme", x, y, self.machine)]
        return [Schedule(for_long_sums(problem), "sum", x, y, self.machine)]

    def add_to(self, program: Program) -> None:
        (schedule,), geometry = self.schedules, self.operation.geometry
        p, x = schedule.problem, self.operation.inputs["x"]
        _, source, reducer, result, *_ = self._stage(partial(view_of, program, p), p)
        assert isinstance(source, View)
        assert isinstance(reducer, Sum | Extreme)
        finalizer: Finalizer = result
        if isinstance(reducer, Sum) and p.dtype.kind == "u":
            taps = Fixed(math.prod(line.taps for line in p.lines))
            finalizer = WholeMean(
                view_of(program, p, "y", program.array("y").quantized(None)), taps
            )
        item = "square" if geometry.kind == "l2" else "itself"
        if geometry.nan == "skip" and is_float(x.dtype):
            item = "number"
        fill = schedule.stored_zero
        if geometry.is_extreme and geometry.padding_mode == "ignore":
            fill = range_of(x.dtype)[not geometry.is_max]
        formula = Formula(source, reducer, finalizer, item, fill)
        add_filter(program, schedule, self._without_overflow(program, p, formula))

    def _without_overflow(self, program: Program, p: Problem, formula: Formula) -> Formula:
        """The same formula, which for an average sums its terms over a power of two."""
        if not may_overflow(self.operation, p.dtype):
            return formula
        assert isinstance(formula.finalizer, Result | Gradient)
        terms = power_of_two(math.prod(line.taps for line in p.lines))
        weights = View(program.constants([1 / terms], p.dtype), ())
        finalizer = formula.finalizer.after_scaling(terms)
        return formula._replace(finalizer=finalizer, item="product", weights=weights)

    @property
    def _working_type(self) -> DType:
        operation, geometry = self.operation, self.operation.geometry
        x, y = operation.inputs["x"], operation.outputs["y"]
        if geometry.is_extreme:
            draft = Program(operation, self.machine.target)
            return self._stage(lambda name: View(draft.array(name), ()), None).reducer.dtype
        if (whole := whole_sums(operation, self._rules(geometry.axes).divisor())) is not None:
            return whole
        taps = math.prod(axis.taps for axis in geometry.axes)
        if not (is_float(x.dtype) or is_float(y.dtype)):  # an exact sum rounds by the rule
            low, high = range_of(x.dtype)
            largest = (high - low) ** (1 + (geometry.kind == "l2"))
            if largest * taps > _LARGEST_EXACT_SUM:
                return F64
        has_long_squares = geometry.kind == "l2" and taps > LONGEST_NARROW_SUM
        return F64 if has_long_squares else operation.compute_type

    def _stage(self, view: Callable[[str], View], p: Problem | None) -> Stage:
        """The source, the reducer and the finalizer. Padding is read, so it overrules nothing."""
        operation, geometry = self.operation, self.operation.geometry
        x, y, dtype = operation.inputs["x"], operation.outputs["y"], operation.compute_type
        if p and p.dtype == F64 and not (is_float(y.dtype) or operation.post_ops):
            dtype = F64  # or an exact mean would be rounded twice
        indices = view("indices") if "indices" in operation.outputs else None
        rules = self._rules(self._axes_of(p) if p else geometry.axes)
        result = rules.result(dtype, view("y"), indices)
        result = result._replace(padding=None, epilogue=epilogue_of(operation, view))
        reducer: Sum | Extreme | ArgExtreme = Sum(p.dtype if p else dtype)
        if indices:
            reducer = ArgExtreme(dtype, I64)
        elif geometry.is_extreme:
            propagates = geometry.nan == "propagate" and is_float(x.dtype)
            reducer = Extreme(dtype, geometry.is_max, propagates)
        return on_integers(Stage((), view("x"), reducer, result), x, y, is_strict=False)

    @property
    def _forward_lines(self) -> list[Line]:
        geometry = self.operation.geometry
        return [Line.forward(axis, geometry.padding_mode) for axis in geometry.axes]

    def _strides(self, source: Mapping[str, TensorSpec]) -> dict[str, Shape]:
        """The strides along the logical axes: of a source, the results and the post-ops' arrays."""
        operation = self.operation
        steps = {name: spec.steps for name, spec in {**source, **operation.outputs}.items()}
        steps |= operand_strides(operation)
        return {name: operation.geometry.layout.logical(each, 0) for name, each in steps.items()}

    def _problem(
        self,
        space: Sequence[Line],
        strides: Mapping[str, Shape],
        dtype: DType,
        apart: Sequence[int] = (),
    ) -> Problem:
        geometry = self.operation.geometry
        lines = [*(Line(count, count) for count in (geometry.batch, geometry.channels)), *space]
        return Problem.of(lines, strides, dtype, self.machine.target, apart=apart)

    def _copying(
        self, name: str, copy: TensorSpec, numbering: Shape = (), apart: Sequence[int] = ()
    ) -> Schedule:
        """The schedule of a first step, which takes each element of an input to a copy."""
        source, layout = self.operation.inputs[name], self.operation.geometry.layout
        strides = {name: layout.logical(source.steps, 0), "copy": layout.logical(copy.steps, 0)}
        strides |= {"numbering": numbering} if numbering else {}
        space = [Line(size, size) for size in layout.logical(source.shape, 1)[SPACE:]]
        problem = self._problem(space, strides, self.operation.compute_type, apart)
        return Schedule(problem, "sum", source, copy, self.machine)

    def _axes_of(self, p: Problem) -> list[Axis]:
        """The pooling's axes that stand behind a problem's columns and its row."""
        axes = self.operation.geometry.axes
        return [Axis(1, 1, 1) if i < 0 else axes[i - SPACE] for i in p.origins]

    def _rules(self, axes: Sequence[Axis]) -> Rules:
        geometry = self.operation.geometry
        return Rules(geometry, axes, [windows_of(axis, geometry.padding_mode) for axis in axes])


class _Positions(_Values):
    """A max or a min with its indices, as the greatest of the keys in each window."""

    @property
    def obstacle(self) -> str | None:
        x, dtype = self.operation.inputs["x"], self.operation.compute_type
        if reason := obstacle_to_indices(x.dtype):
            return reason
        if x.size // self.operation.geometry.batch > keys.nowhere(dtype):
            return "a key has no room for such large indices"
        if dtype == F64 and self._on_keys.strides["x"][-1] != 1:
            return "keys of two words need rows without gaps"
        return super().obstacle

    @cached_property
    def schedules(self) -> list[Schedule]:
        geometry, y = self.operation.geometry, self.operation.outputs["indices"]
        sizes = [*(axis.size for axis in geometry.axes), geometry.channels]
        *space, channel = dense_strides(sizes, range(len(sizes)))
        copy, p = dense(self.operation.inputs["x"], I64), self._on_keys
        words = 2 if self.operation.compute_type == F64 else 1
        spread = copy._changed(strides=[words * step for step in copy.steps])
        packing = self._copying("x", spread, (0, channel if geometry.channels > 1 else 0, *space))
        *outer, along = p.strides["x"]
        strides = {**p.strides, "x": (*(words * step for step in outer), along)}
        p = p._replace(unit=p.unit * words, strides=strides)
        return [packing, Schedule(p, "extreme", copy, y, self.machine)]

    def add_to(self, program: Program) -> None:
        (first, second), geometry = self.schedules, self.operation.geometry
        dtype, p = self.operation.compute_type, first.problem
        copy, skips_nan = program.shared(I64, first.target.span + 1), geometry.nan == "skip"
        target, numbering = view_of(program, p, "copy", copy), p.strides["numbering"]
        packing = keys.Packing(target, numbering, geometry.is_max, skips_nan)
        add_filter(program, first, Formula(view_of(program, p, "x"), Sum(dtype), packing))

        p, channels = second.problem, geometry.channels
        result = self._stage(partial(view_of, program, p), p).finalizer
        assert isinstance(result, Result)
        formula = Formula(
            source=view_of(program, p, "x", copy),
            reducer=(keys.GreatestPair if dtype == F64 else Extreme)(I64),
            finalizer=keys.Unpacking(result, 1 / channels if channels > 1 else None),
            fill=keys.LEAST_KEY if geometry.padding_mode == "ignore" else 0,
        )
        add_filter(program, second, formula)

    @cached_property
    def _on_keys(self) -> Problem:
        strides = self._strides({"x": dense(self.operation.inputs["x"], I64)})
        return self._problem(self._forward_lines, strides, I64)


class _Gradient(_Values):
    """The gradient of an average: sums of dy over its divisors, which a first step may apply."""

    @property
    def obstacle(self) -> str | None:
        geometry = self.operation.geometry
        if geometry.kind != "average" or geometry.repeats_data:
            return "has only the gradient of an average whose padding repeats nothing"
        if any(axis.after < 0 for axis in geometry.axes):
            return "the padding crops"
        return super().obstacle

    @cached_property
    def schedules(self) -> list[Schedule]:
        operation, geometry = self.operation, self.operation.geometry
        source, dx, dtype = operation.inputs["dy"], operation.outputs["dx"], operation.compute_type
        divisor, earlier = self._rules(geometry.axes).divisor(), []
        if divisor and divisor.counts:
            source = dense(source, dtype)
            apart = [SPACE + i for i, axis in enumerate(geometry.axes) if axis.has_window]
            earlier = [self._copying("dy", source, apart=apart)]
        lines = list(map(Line.adjoint, geometry.axes))
        problem = for_long_sums(self._problem(lines, self._strides({"dy": source}), dtype))
        return [*earlier, Schedule(problem, "sum", source, dx, self.machine)]

    def add_to(self, program: Program) -> None:
        (*earlier, last), dtype = self.schedules, self.operation.compute_type
        shares: Pointer | None = None
        for first in earlier:
            p, shares = first.problem, program.shared(dtype, first.target.size)
            divisor = self._rules(self._axes_of(p)).divisor()
            share = Result(dtype, view_of(program, p, "copy", shares), divisor=divisor)
            add_filter(program, first, Formula(view_of(program, p, "dy"), Sum(dtype), share))
        p = last.problem
        scale = None if earlier else 1 / math.prod(line.taps for line in p.lines)
        gradient = Gradient(dtype, view_of(program, p, "dx"), scale)
        source = view_of(program, p, "dy", shares)
        formula = Formula(source, Sum(p.dtype), gradient, fill=last.stored_zero)
        formula = formula if earlier else self._without_overflow(program, p, formula)
        add_filter(program, last, formula)
