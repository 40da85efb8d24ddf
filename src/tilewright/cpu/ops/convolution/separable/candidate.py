"""Gives the cheapest plan a second way to run. Only the weights can tell which applies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.cpu.context import Answers, Candidate, Context
from tilewright.cpu.gemm.accuracy import LONGEST_SUM
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.separable.factors import factorize, may_factorize
from tilewright.cpu.ops.convolution.separable.passes import Passes
from tilewright.cpu.threading.program import Program
from tilewright.language.llvm import lock
from tilewright.lazy import lazy
from tilewright.operations.convolution import Convolution
from tilewright.operations.intake import Array
from tilewright.runtime.plan import Proposal
from tilewright.runtime.routine import Prepared, Routine
from tilewright.symbolic.traces import is_symbolic, nominal, pinned

_OVERHEAD = 5 * rates.NUMPY_CALL  # to recognise weights that were seen before
# The convolutions' estimates are this much lower than a filter's, for the same measured time.
_DISCOUNT = 0.6
# With more groups than an image has colours, the filters are a network's and seldom outer products.
# Looking would cost the layer its place in one native call, so passes must promise it far more.
_MOST_COLOURS, _LEAST_GAIN_OF_LAYER = 4, 2.5
_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 8, 4 << 20


def with_passes(candidates: Sequence[Candidate]) -> Candidate:
    def propose(operation: Convolution, context: Context) -> Answers:
        answers = [answer for candidate in candidates for answer in candidate(operation, context)]
        proposals = [answer for answer in answers if isinstance(answer, Proposal)]
        if not (proposals and _may_separate(operation)):
            return answers
        best, sample = min(proposals, key=lambda p: p.cost), nominal(operation)
        ways = (Passes(sample, context.machine, is_box) for is_box in (False, True))
        if way := next((way for way in ways if _cost(way, operation) < best.cost), None):
            kind = "a box" if way.is_box else "an outer product"
            note = f"{len(way.axes)} direct passes ({way.schedule.details['passes']})"
            answers[answers.index(best)] = replace(
                best,
                cost=(best.cost + _cost(way, operation)) / 2,  # either way may be taken
                build=partial(_PassesIfSeparable, Passes(pinned(operation), context.machine), best),
                details={
                    **best.details,
                    f"if the window is {kind}": note,
                },
            )
        return answers

    return propose


def _may_separate(operation: Convolution) -> bool:
    geometry = operation.geometry
    return (
        operation.algorithm == "auto"
        and geometry.in_channels == geometry.out_channels == 1
        and any(slide.taps > 1 for slide in geometry.slides)
        and (geometry.padding_mode == "zeros" or not operation._is_adjoint)
        and operation.inputs["w"].quantization is None
    )


def _cost(passes: Passes, operation: Convolution) -> float:
    """The seconds that the usual way must exceed. They are infinite if the passes cannot serve."""
    schedule, geometry = passes.schedule, passes.operation.geometry
    is_long = not passes.is_box and sum(slide.taps for slide in geometry.slides) > LONGEST_SUM
    if is_long or schedule.obstacle:
        return math.inf
    cycles = _DISCOUNT * schedule.cycles + _OVERHEAD + rates.PLANNING * is_symbolic(operation)
    if geometry.groups > _MOST_COLOURS:
        cycles = _LEAST_GAIN_OF_LAYER * cycles + rates.PLANNING / 10
    return rates.seconds(cycles)


class _Way(NamedTuple):
    """How to run for some weights: a program and its table, or else the usual way."""

    program: Program | None = None
    table: Array | None = None


class _PassesIfSeparable(Routine):
    def __init__(self, passes: Passes, usual: Proposal) -> None:
        self._passes, self._usual, self._usual_cost = passes, usual.build(), usual.cost
        self._programs: dict[tuple[bool, bool], Program | None] = {}
        self._recent: tuple[tuple[bytes, _Way], ...] = ()
        self.prepares = tuple(dict.fromkeys(["w", *self._usual.prepares]))

    @property
    def scratch_bytes(self) -> int:
        programs = filter(None, (self._program(is_box, True) for is_box in (False, True)))
        return max(routine.scratch_bytes for routine in (self._usual, *programs))

    def load(self) -> None:
        if self._passes.operation.geometry.groups > _MOST_COLOURS:
            self._usual.load()

    def prepare(self, name: str, prepared: Prepared) -> None:
        if name in self._usual.prepares and not (
            name == "w" and self._way(_plain(prepared)).program
        ):
            self._loaded_usual.prepare(name, prepared)

    def run(self, *arrays: Any) -> None:
        source, w, *others = arrays
        program, table = self._way(_plain(w))
        if program:
            program.run(_plain(source), table, *map(_plain, others))
        else:
            w = w if "w" in self._usual.prepares else _plain(w)
            self._loaded_usual.run(source, w, *others)

    @lazy
    def _loaded_usual(self) -> Routine:
        """The usual routine. It is compiled only once some weights need it."""
        self._usual.load()
        return self._usual

    def _way(self, w: Array) -> _Way:
        filters = self._passes.operation.geometry.weights_layout.view(w)
        if not may_factorize(filters, self._passes.axes[0]):
            return _Way()
        return self._remembered(w.tobytes(), partial(self._choose, filters))

    def _remembered(self, key: bytes, choose: Callable[[], _Way]) -> _Way:
        """Comparing bytes is many times quicker than hashing them, or than finding factors."""
        for known, way in self._recent:
            if known == key:
                return way
        way, most = choose(), min(_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES // len(key))
        self._recent = ((key, way), *self._recent)[: max(most, 1)]
        return way

    def _choose(self, filters: Array) -> _Way:
        passes = self._passes
        filters = filters.astype(passes.operation.compute_type)
        is_shared = bool((filters == filters[:1]).all())
        filters = filters[:1] if is_shared else filters
        weights = filters.reshape(len(filters), -1)
        is_box = (weights == weights[:, :1]).all() and np.isfinite(weights).all()
        if is_box and (program := self._program(True, is_shared)):
            return _Way(
                program, replace(passes, is_box=True, is_shared=is_shared).table([weights[:, :1]])
            )
        if program := self._program(False, is_shared):
            passes = replace(passes, is_shared=is_shared)
            if factors := factorize(filters, passes.axes):
                return _Way(program, passes.table(factors))
        return _Way()

    def _program(self, is_box: bool, is_shared: bool) -> Program | None:
        """The program for one kind of weights, if it gains. It is compiled when it first runs."""
        with lock:
            if (key := (is_box, is_shared)) not in self._programs:
                passes = replace(self._passes, is_box=is_box, is_shared=is_shared)
                gains = _cost(passes, passes.operation) < self._usual_cost
                self._programs[key] = passes.program() if gains else None
            return self._programs[key]


def _plain(array: Array | Prepared) -> Array:
    return array._snapshot if isinstance(array, Prepared) else array
