"""Each kind and direction of pooling as a pipeline of stages."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright.cpu.blocks.epilogue import plan_epilogue
from tilewright.cpu.ops.pooling.cursors import SPACE, Data, Scratch
from tilewright.cpu.ops.pooling.finalizers import (
    Divisor,
    Gradient,
    NormGradient,
    Override,
    Result,
    TapCount,
)
from tilewright.cpu.ops.pooling.gathers import Adjoint, Forward, leaves_data, may_miss_data
from tilewright.cpu.ops.pooling.integers import on_integers
from tilewright.cpu.ops.pooling.problem import INDEXING, Problem
from tilewright.cpu.ops.pooling.reducers import ArgMax, Indexing, Max, MaxGradient, Reducer, Sum
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.cpu.threading.program import Program
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.module import F32, F64, I32, I64, DType
from tilewright.operations.elements import is_float
from tilewright.operations.pooling.geometry import Axis

# Sums of more terms than this run in float64, so that their error does not grow with the window.
_LONGEST_NARROW_SUM = 256
# Given indices that are read more often than this are first narrowed from 64 bits.
_MOST_WIDE_READS = 4

# Gives the scratch, of some type, that the stage with some number writes.
ScratchMaker: TypeAlias = Callable[[int, DType], Scratch]


class Pipeline:
    """Describes the stages of one problem, on the arrays of one program."""

    def __init__(self, problem: Problem, program: Program, scratch: ScratchMaker) -> None:
        self.problem, self.program, self.scratch = problem, program, scratch
        operation = problem.operation
        self.geometry = operation.geometry
        self.dtype = operation.compute_type
        self.taps = tuple(Forward.of(axis, self.geometry.padding_mode) for axis in problem.space)

    def stages(self, splits: bool) -> tuple[Stage, ...]:
        """The stages in order. With `splits`, a sum or a maximum takes the last axis apart."""
        stages = [self._forward()] if self.problem.is_forward else self._backward()
        can_split = isinstance(stages[-1].reducer, Sum | Max) and not self.problem.is_strict
        if splits and can_split and len(self.taps) > 1:
            stages[-1:] = self._split(stages[-1], len(stages) - 1)
        return tuple(stages)

    def _forward(self) -> Stage:
        problem = self.problem
        epilogue = plan_epilogue(self.program, problem.operation, self._strides)
        indices = self._view("indices") if problem.finds_argmax else None
        result = self._result(self._view("y"), indices)._replace(epilogue=epilogue)
        stage = Stage(self.taps, self._reducer(), result)
        return on_integers(stage, problem.operation.inputs["x"], problem.operation.outputs["y"])

    def _backward(self) -> list[Stage]:
        kind, dtype, dy = self.geometry.kind, self.dtype, self._view("dy")
        adjoint = tuple(Adjoint.of(taps, counts_repeats=kind != "max") for taps in self.taps)
        gradient, divisor = Gradient(dtype, self._view("dx")), self._divisor()
        terms = math.prod(axis.usual_sources for axis in adjoint)
        each = tuple(_one_to_one(axis.outputs) for axis in self.problem.space)
        if kind == "max":
            indexing, search = self._indexing, []
            # A vector of channels is read once for each tap, but one along a row serves several.
            taps = math.prod(axis.usual_sources for axis in self.taps)
            if self.problem.finds_argmax:
                argmax: Data = self.scratch(0, indexing.dtype)
                search = [Stage(self.taps, self._reducer(), self._result(None, argmax))]
            elif (taps if self.problem.channels_inside else terms) > _MOST_WIDE_READS:
                argmax = self.scratch(0, indexing.dtype)
                narrow = Sum(self._view("indices"), indexing.dtype)
                search = [Stage(each, narrow, Result(indexing.dtype, argmax))]
            else:
                argmax = self._view("indices")
            return [*search, Stage(adjoint, MaxGradient(dy, argmax, dtype, indexing), gradient)]

        wide = self._sum_type(terms)
        if kind == "average" and divisor is not None and not divisor.counts:
            return [Stage(adjoint, Sum(dy, wide), gradient._replace(scale=1 / divisor.constant))]
        shares = self.scratch(0, dtype)
        if kind == "average":
            share = Stage(each, Sum(dy, dtype), Result(dtype, shares, divisor=divisor))
        else:
            share = Stage(self.taps, self._reducer(), NormGradient(dtype, dy, shares, divisor))
            gradient = gradient._replace(x=self._view("x"))
        return [share, Stage(adjoint, Sum(shares, wide), gradient)]

    def _split(self, stage: Stage, number: int) -> list[Stage]:
        reducer, (*outer, last) = stage.reducer, self.problem.space
        assert isinstance(reducer, Sum | Max)
        is_forward, partial = self.problem.is_forward, self.scratch(number, reducer.dtype)
        kept = [_one_to_one(axis.outputs if is_forward else axis.size) for axis in outer]
        kept_last = _one_to_one(last.stop if is_forward else last.outputs)
        rest = Sum(partial, reducer.dtype) if isinstance(reducer, Sum) else reducer
        return [
            Stage((*stage.axes[:-1], kept_last), reducer, Result(reducer.dtype, partial)),
            Stage((*kept, stage.axes[-1]), rest._replace(source=partial), stage.finalizer),
        ]

    def _reducer(self) -> Reducer:
        geometry, x = self.geometry, self._view("x")
        if geometry.kind != "max":
            terms = math.prod(axis.usual_sources for axis in self.taps)
            is_strict = self.problem.is_strict
            dtype = F32 if is_strict else self._sum_type(terms)
            return Sum(x, dtype, squares=geometry.kind == "l2", is_strict=is_strict)
        propagates_nan = geometry.nan == "propagate" and is_float(x.base.dtype)
        if self.problem.finds_argmax:
            return ArgMax(x, self.dtype, propagates_nan, self._indexing)
        return Max(x, self.dtype, propagates_nan)

    def _result(self, y: Data | None, indices: Data | None) -> Result:
        geometry, mode = self.geometry, self.geometry.padding_mode
        padded = [(self._count(i), axis.taps) for i, axis in self._axes_where(leaves_data)]
        missed = [(self._count(i), 1) for i, _ in self._axes_where(may_miss_data)]
        has_zeros = geometry.kind == "max" and mode == "zeros"
        return Result(
            self.dtype,
            y,
            indices,
            self._divisor(),
            takes_root=geometry.kind == "l2",
            initial=None if geometry.initial == -math.inf else geometry.initial,
            padding=Override(0.0, tuple(padded)) if padded and has_zeros else None,
            empty=Override(geometry.empty, tuple(missed)) if missed and mode == "ignore" else None,
        )

    def _divisor(self) -> Divisor | None:
        geometry = self.geometry
        if geometry.kind == "max" or (geometry.kind == "l2" and geometry.l2 == "sum"):
            return None
        constant, counts, is_rescaled = 1.0, [], geometry.l2 == "rescaled"
        for i, axis in enumerate(self.problem.space):
            start, stop = -axis.counted[0], axis.stop + axis.counted[1]
            ends = (
                self.taps[i].taps_within(window, start, stop) for window in (0, axis.outputs - 1)
            )
            if axis.is_adaptive:
                counts += [] if is_rescaled else [self._count(i)]
            elif geometry.divisor != "kernel" and min(ends) < axis.taps:
                counts.append(TapCount(Fixed(i), self.taps[i], start, stop))
                constant /= axis.taps if is_rescaled else 1
            else:
                constant *= 1 if is_rescaled else axis.taps
        return Divisor(constant, tuple(counts))

    def _count(self, axis: int) -> TapCount:
        """The number of a window's taps that lie on data, along one axis."""
        return TapCount(Fixed(axis), self.taps[axis], Fixed(0), self.taps[axis].stop)

    def _axes_where(self, test: Callable[[Axis], bool]) -> list[tuple[int, Axis]]:
        return [(i, axis) for i, axis in enumerate(self.problem.space) if test(axis)]

    def _sum_type(self, terms: float) -> DType:
        return F64 if terms > _LONGEST_NARROW_SUM else self.dtype

    @property
    def _indexing(self) -> Indexing:
        plane = math.prod(axis.size for axis in self.problem.space)
        return Indexing(self._strides(INDEXING)[SPACE:], I32 if plane < 1 << 31 else I64)

    def _view(self, name: str) -> View:
        return View(self.program.array(name), self._strides(name))

    def _strides(self, name: str) -> tuple[int, ...]:
        return fix_small(self.problem.strides[name], self.problem.order[-1])


def fix_small(strides: Sequence[int], along: int) -> tuple[int, ...]:
    """Compile in the stride along the vectors, if a plain load or a broadcast then serves."""
    return tuple(Fixed(s) if i == along and s in (0, 1) else s for i, s in enumerate(strides))


def _one_to_one(size: int) -> Forward:
    return Forward(size, size, Fixed(1), Fixed(1), Fixed(1), Fixed(0))
