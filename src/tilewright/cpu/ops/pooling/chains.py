"""Each kind and direction of pooling as a chain of stages."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright.cpu.blocks.epilogue import plan_epilogue
from tilewright.cpu.ops.pooling.axes import Covers, Taps, leaves_data, may_miss_data
from tilewright.cpu.ops.pooling.integers import in_own_terms
from tilewright.cpu.ops.pooling.problem import PLACES, Problem
from tilewright.cpu.ops.pooling.reducers import ArgMax, Max, Places, Reducer, Sum, Winnings
from tilewright.cpu.ops.pooling.sites import SPACE, Data, Local
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.cpu.ops.pooling.writers import Count, Divisor, Gradient, NormShare, Result, Where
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
Scratch: TypeAlias = Callable[[int, DType], Local]


class Chains:
    """Describes the stages of one problem, on the arrays of one program."""

    def __init__(self, problem: Problem, program: Program, scratch: Scratch) -> None:
        self.problem, self.program, self.scratch = problem, program, scratch
        operation = problem.operation
        self.geometry = operation.geometry
        self.dtype = operation.compute_type
        self.taps = tuple(Taps.of(axis, self.geometry.padding_mode) for axis in problem.space)

    def chain(self, splits: bool) -> tuple[Stage, ...]:
        """`splits` takes a sum or a maximum along the last axis in a stage of its own."""
        stages = [self._forward()] if self.problem.is_forward else self._backward()
        can_split = isinstance(stages[-1].reducer, Sum | Max) and not self.problem.is_strict
        if splits and can_split and len(self.taps) > 1:
            stages[-1:] = self._split(stages[-1], len(stages) - 1)
        return tuple(stages)

    def _forward(self) -> Stage:
        problem = self.problem
        epilogue = plan_epilogue(self.program, problem.operation, self._strides)
        indices = self._view("indices") if problem.finds_winners else None
        result = self._result(self._view("y"), indices)._replace(epilogue=epilogue)
        stage = Stage(self.taps, self._reducer(), result)
        return in_own_terms(stage, problem.operation.inputs["x"], problem.operation.outputs["y"])

    def _backward(self) -> list[Stage]:
        kind, dtype, dy = self.geometry.kind, self.dtype, self._view("dy")
        covers = tuple(Covers.of(taps, counts_repeats=kind != "max") for taps in self.taps)
        gradient, divisor = Gradient(dtype, self._view("dx")), self._divisor()
        terms = math.prod(axis.usual_sources for axis in covers)
        each = tuple(_one_to_one(axis.outputs) for axis in self.problem.space)
        if kind == "max":
            places, search = self._places, []
            # A vector of channels is read once for each tap, but one along a row serves several.
            taps = math.prod(axis.usual_sources for axis in self.taps)
            if self.problem.finds_winners:
                winners: Data = self.scratch(0, places.dtype)
                search = [Stage(self.taps, self._reducer(), self._result(None, winners))]
            elif (taps if self.problem.channels_inside else terms) > _MOST_WIDE_READS:
                winners = self.scratch(0, places.dtype)
                narrow = Sum(self._view("indices"), places.dtype)
                search = [Stage(each, narrow, Result(places.dtype, winners))]
            else:
                winners = self._view("indices")
            return [*search, Stage(covers, Winnings(dy, winners, dtype, places), gradient)]

        wide = self._sum_type(terms)
        if kind == "average" and divisor is not None and not divisor.counts:
            return [Stage(covers, Sum(dy, wide), gradient._replace(scale=1 / divisor.constant))]
        shares = self.scratch(0, dtype)
        if kind == "average":
            share = Stage(each, Sum(dy, dtype), Result(dtype, shares, divisor=divisor))
        else:
            share = Stage(self.taps, self._reducer(), NormShare(dtype, dy, shares, divisor))
            gradient = gradient._replace(x=self._view("x"))
        return [share, Stage(covers, Sum(shares, wide), gradient)]

    def _split(self, stage: Stage, number: int) -> list[Stage]:
        reducer, (*outer, last) = stage.reducer, self.problem.space
        assert isinstance(reducer, Sum | Max)
        is_forward, partial = self.problem.is_forward, self.scratch(number, reducer.dtype)
        kept = [_one_to_one(axis.outputs if is_forward else axis.size) for axis in outer]
        kept_last = _one_to_one(last.stop if is_forward else last.outputs)
        rest = Sum(partial, reducer.dtype) if isinstance(reducer, Sum) else reducer
        return [
            Stage((*stage.axes[:-1], kept_last), reducer, Result(reducer.dtype, partial)),
            Stage((*kept, stage.axes[-1]), rest._replace(source=partial), stage.writer),
        ]

    def _reducer(self) -> Reducer:
        geometry, x = self.geometry, self._view("x")
        if geometry.kind != "max":
            terms = math.prod(axis.usual_sources for axis in self.taps)
            is_strict = self.problem.is_strict
            dtype = F32 if is_strict else self._sum_type(terms)
            return Sum(x, dtype, squares=geometry.kind == "l2", is_strict=is_strict)
        spreads_nan = geometry.nan == "propagate" and is_float(x.base.dtype)
        if self.problem.finds_winners:
            return ArgMax(x, self.dtype, spreads_nan, self._places)
        return Max(x, self.dtype, spreads_nan)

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
            padding=Where(0.0, tuple(padded)) if padded and has_zeros else None,
            empty=Where(geometry.empty, tuple(missed)) if missed and mode == "ignore" else None,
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
                counts.append(Count(Fixed(i), self.taps[i], start, stop))
                constant /= axis.taps if is_rescaled else 1
            else:
                constant *= 1 if is_rescaled else axis.taps
        return Divisor(constant, tuple(counts))

    def _count(self, axis: int) -> Count:
        """The taps on data."""
        return Count(Fixed(axis), self.taps[axis], Fixed(0), self.taps[axis].stop)

    def _axes_where(self, test: Callable[[Axis], bool]) -> list[tuple[int, Axis]]:
        return [(i, axis) for i, axis in enumerate(self.problem.space) if test(axis)]

    def _sum_type(self, terms: float) -> DType:
        return F64 if terms > _LONGEST_NARROW_SUM else self.dtype

    @property
    def _places(self) -> Places:
        plane = math.prod(axis.size for axis in self.problem.space)
        return Places(self._strides(PLACES)[SPACE:], I32 if plane < 1 << 31 else I64)

    def _view(self, name: str) -> View:
        return View(self.program.array(name), self._strides(name))

    def _strides(self, name: str) -> tuple[int, ...]:
        return fix_small(self.problem.strides[name], self.problem.order[-1])


def fix_small(strides: Sequence[int], along: int) -> tuple[int, ...]:
    """Compile in the stride along the vectors, if a plain load or a broadcast then serves."""
    return tuple(Fixed(s) if i == along and s in (0, 1) else s for i, s in enumerate(strides))


def _one_to_one(size: int) -> Taps:
    return Taps(size, size, Fixed(1), Fixed(1), Fixed(1), Fixed(0))
