"""Gives the cheapest plan a second way to run. Only the weights can tell which applies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilewright.cpu.composite import ComposedRoutine
from tilewright.cpu.context import Answers, Candidate, Context
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.finishing import bare, finishing_parts
from tilewright.cpu.ops.convolution.separable.factors import factorize
from tilewright.cpu.ops.convolution.separable.passes import Passes
from tilewright.lazy import lazy
from tilewright.operations.convolution import Convolution
from tilewright.operations.elements import is_half
from tilewright.operations.intake import Array
from tilewright.operations.layouts import Layout
from tilewright.runtime.plan import Proposal
from tilewright.runtime.routine import Prepared, Routine
from tilewright.symbolic.traces import nominal, pinned

_OVERHEAD = rates.seconds(300 * rates.NUMPY_CALL)  # to find the factors and to start each pass


def with_passes(candidates: Sequence[Candidate]) -> Candidate:
    def propose(operation: Convolution, context: Context) -> Answers:
        answers = [answer for candidate in candidates for answer in candidate(operation, context)]
        proposals = [answer for answer in answers if isinstance(answer, Proposal)]
        if not (proposals and _may_separate(operation)):
            return answers
        best, plain = min(proposals, key=lambda p: p.cost), bare(operation)
        if Passes(nominal(plain), context).seconds + _OVERHEAD < best.cost:
            passes = Passes(pinned(plain), context)
            note = {"if the window is an outer product": passes}
            build = partial(_PassesIfSeparable, operation, context, passes, best)
            answers[answers.index(best)] = replace(
                best, build=build, details={**best.details, **note}
            )
        return answers

    return propose


def _may_separate(operation: Convolution) -> bool:
    geometry, (source, data) = operation.geometry, next(iter(operation.inputs.items()))
    ((target, result),) = operation.outputs.items()
    has_finish = operation.post_ops or "bias" in operation.inputs
    return (
        operation.algorithm == "auto"
        and operation.geometry.layout.rank <= 3
        and geometry.in_channels == geometry.out_channels == 1
        and sum(slide.taps > 1 for slide in geometry.slides) > 1
        and (geometry.padding_mode == "zeros" or not operation._is_adjoint)
        # No pass may round to a narrow type before the last step.
        and not (is_half(data.dtype) or (has_finish and result.quantization))
        and operation._converted.keys() <= {source, target}
        and all(s.quantization is None or s.quantization.axis is None for s in (data, result))
    )


class _PassesIfSeparable(Routine):
    def __init__(
        self, operation: Convolution, context: Context, passes: Passes, usual: Proposal
    ) -> None:
        self._operation, self._context = operation, context
        self._passes, self._usual = passes, usual.build()
        self.prepares = tuple(dict.fromkeys(["w", *self._usual.prepares]))

    @property
    def scratch_bytes(self) -> int:
        return max(self._usual.scratch_bytes, self._passes.scratch_bytes)

    def load(self) -> None:
        self._usual.load()

    def prepare(self, name: str, prepared: Prepared) -> None:
        if name in self._usual.prepares and not (name == "w" and self._factors(prepared)):
            self._usual.prepare(name, prepared)

    def run(self, *arrays: Any) -> None:
        source, w, *others, target = arrays
        if factors := self._factors(w):
            self._passes.run(_plain(source), factors, target)
            if self._finish:
                self._finish.run(*arrays)
        else:
            self._usual.run(
                source, w if "w" in self._usual.prepares else _plain(w), *others, target
            )

    def _factors(self, w: Array | Prepared) -> list[Array]:
        """The factors of the weights, in their layout. There are none if they do not separate."""
        layout, axes = self._operation.geometry.weights_layout, self._passes.axes
        if isinstance(w, Prepared):
            factors: list[Array] = w._form(("factors", layout.name, *axes), self._factors)
            return factors
        found = factorize(layout.view(w), axes)
        return [_laid_out(layout, factor) for factor in found]

    @lazy
    def _finish(self) -> Routine | None:
        if not (parts := finishing_parts(self._operation)):
            return None
        routines = [self._context.plan(part.operation)._routine for part in parts]
        finish = ComposedRoutine(self._operation, parts, routines)
        finish.load()
        return finish


def _laid_out(layout: Layout, factor: Array) -> Array:
    result = np.empty(layout.physical(factor.shape), factor.dtype)
    layout.view(result)[...] = factor
    return result


def _plain(array: Array | Prepared) -> Array:
    return array._snapshot if isinstance(array, Prepared) else array
