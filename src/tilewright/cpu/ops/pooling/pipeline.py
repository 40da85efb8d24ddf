"""Each kind and direction of pooling as a pipeline of stages."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright.cpu.ops.pooling.cursors import SPACE, Data
from tilewright.cpu.ops.pooling.gathers import Adjoint, Forward, Gather, count_terms
from tilewright.cpu.ops.pooling.integers import on_integers
from tilewright.cpu.ops.pooling.problem import INDEXING, Problem
from tilewright.cpu.ops.pooling.stage import Indexing, Stage
from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import epilogue_of
from tilewright.kernels.finalizers import Finalizer, Gradient, NormGradient, Result
from tilewright.kernels.pooling import Rules, may_overflow, windows_of
from tilewright.kernels.reducers import ArgExtreme, Dot, Extreme, ScaledSum, Sum, index_type
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.module import F32, F64, DType
from tilewright.operations.elements import is_float

# Sums of more terms than this run in float64, so that their error does not grow with the window.
LONGEST_NARROW_SUM = 256
_LONGEST_SUM = 1 << 48
# Given indices that are read more often than this are first narrowed from 64 bits.
_MOST_WIDE_READS = 4

# Gives the scratch, of some type, that the stage with some number writes.
ScratchMaker: TypeAlias = Callable[[int, DType], Data]


class Pipeline:
    """Describes the stages of one problem, on the arrays of one program."""

    def __init__(self, problem: Problem, program: Program, scratch: ScratchMaker) -> None:
        self.problem, self.program, self.scratch = problem, program, scratch
        operation = problem.operation
        self.geometry = operation.geometry
        self.dtype = operation.compute_type
        mode, is_extreme = self.geometry.padding_mode, self.geometry.is_extreme
        self.windows = [windows_of(axis, mode, is_extreme) for axis in problem.space]
        self.rules = Rules(self.geometry, problem.space, self.windows)
        self.taps = tuple(map(Forward, self.windows))

    def stages(self, splits: bool) -> tuple[Stage, ...]:
        """The stages in order. With `splits`, a sum or an extreme takes the last axis apart."""
        stages = [self._forward()] if self.problem.is_forward else self._backward()
        can_split = stages[-1].indexing is None and not self.problem.is_strict
        if splits and can_split and len(self.taps) > 1:
            stages[-1:] = self._split(stages[-1], len(stages) - 1)
        return tuple(stages)

    def _forward(self) -> Stage:
        problem, operation = self.problem, self.problem.operation
        epilogue = epilogue_of(operation, self._view)
        indices = self._view("indices") if problem.finds_argmax else None
        result = self.rules.result(self.dtype, self._view("y"), indices)
        stage = self._pooling(result._replace(epilogue=epilogue))
        return on_integers(stage, operation.inputs["x"], operation.outputs["y"], problem.is_strict)

    def _backward(self) -> list[Stage]:
        kind, dtype, dy = self.geometry.kind, self.dtype, self._view("dy")
        is_extreme = self.geometry.is_extreme
        adjoint = tuple(Adjoint.of(w, counts_repeats=not is_extreme) for w in self.windows)
        gradient, divisor = Gradient(dtype, self._view("dx")), self.rules.divisor()
        each = tuple(Forward.one_to_one(axis.outputs) for axis in self.problem.space)
        if is_extreme:
            indexing, earlier = self._indexing, []
            # A vector of channels is read once for each tap, but one along a row serves several.
            reads = count_terms(self.taps if self.problem.channels_inside else adjoint)
            if self.problem.finds_argmax:
                argmax = self.scratch(0, indexing.dtype)
                earlier = [self._pooling(self.rules.result(dtype, None, argmax))]
            elif reads > _MOST_WIDE_READS:
                argmax = self.scratch(0, indexing.dtype)
                copy = Result(indexing.dtype, argmax)
                earlier = [Stage(each, self._view("indices"), Sum(indexing.dtype), copy)]
            else:
                argmax = self._view("indices")
            return [*earlier, Stage(adjoint, dy, Sum(dtype), gradient, indexing, argmax)]

        total = Sum(self._sum_type(adjoint))
        if kind == "average" and divisor is not None and not divisor.counts:
            gradient = gradient._replace(scale=1 / divisor.constant)
            return [self._mean(adjoint, dy, total.dtype, gradient)]
        shares = self.scratch(0, dtype)
        if kind == "average":
            share = Stage(each, dy, Sum(dtype), Result(dtype, shares, divisor=divisor))
        else:
            share = self._pooling(NormGradient(dtype, dy, shares, divisor))
            gradient = gradient._replace(x=self._view("x"))
        return [share, Stage(adjoint, shares, total, gradient)]

    def _split(self, stage: Stage, number: int) -> list[Stage]:
        """Two stages for one: along all axes but the last, then along the last."""
        reducer, (*outer, last) = stage.reducer, self.problem.space
        is_forward, partial = self.problem.is_forward, self.scratch(number, reducer.dtype)
        kept = [Forward.one_to_one(axis.outputs if is_forward else axis.size) for axis in outer]
        kept_last = Forward.one_to_one(last.stop if is_forward else last.outputs)
        rest = Sum(reducer.dtype) if isinstance(reducer, Dot | ScaledSum) else reducer
        return [
            Stage(
                (*stage.axes[:-1], kept_last), stage.source, reducer, Result(rest.dtype, partial)
            ),
            Stage((*kept, stage.axes[-1]), partial, rest, stage.finalizer),
        ]

    def _pooling(self, finalizer: Finalizer) -> Stage:
        """The stage that reduces each window of x."""
        kind, x, is_strict = self.geometry.kind, self._view("x"), self.problem.is_strict
        if not self.geometry.is_extreme:
            dtype = F32 if is_strict else self._sum_type(self.taps)
            if kind == "l2":
                return Stage(self.taps, x, Dot(dtype, fuses=not is_strict), finalizer)
            assert isinstance(finalizer, Result)
            return self._mean(self.taps, x, dtype, finalizer)
        propagates = self.geometry.nan == "propagate" and is_float(x.base.dtype)
        is_max = self.geometry.is_max
        if not self.problem.finds_argmax:
            return Stage(self.taps, x, Extreme(self.dtype, is_max, propagates), finalizer)
        in_order = not any(windows.is_periodic for windows in self.windows)
        argmax = ArgExtreme(self.dtype, self._indexing.dtype, is_max, propagates, in_order)
        return Stage(self.taps, x, argmax, finalizer, self._indexing)

    def _mean(
        self, axes: tuple[Gather, ...], source: View, dtype: DType, divide: Result | Gradient
    ) -> Stage:
        """A stage whose finalizer divides its sums. They overflow only where the quotient does."""
        if not may_overflow(self.problem.operation, dtype):
            return Stage(axes, source, Sum(dtype), divide)
        terms = _LONGEST_SUM if count_terms(axes) > LONGEST_NARROW_SUM else LONGEST_NARROW_SUM
        return Stage(axes, source, ScaledSum(dtype, Fixed(terms)), divide.after_scaling(terms))

    def _sum_type(self, axes: Sequence[Gather]) -> DType:
        return F64 if count_terms(axes) > LONGEST_NARROW_SUM else self.dtype

    @property
    def _indexing(self) -> Indexing:
        plane = math.prod(axis.size for axis in self.geometry.axes)
        strides = self._strides(INDEXING)
        planes = strides[:SPACE] if any(strides[:SPACE]) else None
        return Indexing(strides[SPACE:], index_type(plane), planes)

    def _view(self, name: str) -> View:
        return View(self.program.array(name), self._strides(name))

    def _strides(self, name: str) -> tuple[int, ...]:
        return fix_small(self.problem.strides[name], self.problem.order[-1])


def fix_small(strides: Sequence[int], along: int) -> tuple[int, ...]:
    """Compile in the stride along the vectors, if no gather is then needed."""
    return tuple(Fixed(s) if i == along and s in (-1, 0, 1) else s for i, s in enumerate(strides))
