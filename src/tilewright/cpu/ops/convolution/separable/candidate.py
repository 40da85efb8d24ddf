"""Gives the cheapest plan a second way to run. Only the weights can tell which applies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.cpu.context import Answers, Candidate, Context
from tilewright.cpu.gemm.accuracy import LONGEST_SUM
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.separable.passes import Passes
from tilewright.cpu.ops.convolution.separable.routine import PassesIfSeparable
from tilewright.operations.convolution import Convolution
from tilewright.runtime.plan import Proposal
from tilewright.symbolic.traces import is_symbolic, nominal, pinned

_OVERHEAD = 5 * rates.NUMPY_CALL  # to recognise weights that were seen before
# The convolutions' estimates are this much lower than a filter's, for the same measured time.
_DISCOUNT = 0.6
# With more groups than an image has colours, the filters are a network's and seldom outer products.
# Looking at them in each call takes the layer out of its native call, so passes must promise more.
_MOST_COLOURS, _LEAST_GAIN_OF_LAYER = 4, 1.5


def with_passes(candidates: Sequence[Candidate]) -> Candidate:
    def propose(operation: Convolution, context: Context) -> Answers:
        answers = [answer for candidate in candidates for answer in candidate(operation, context)]
        proposals = [answer for answer in answers if isinstance(answer, Proposal)]
        if proposals and _may_separate(operation):
            best = min(proposals, key=lambda proposal: proposal.cost)
            answers[answers.index(best)] = _with_second_way(best, operation, context)
        return answers

    return propose


def seconds_in_passes(operation: Convolution, context: Context) -> float:
    """The estimate for an outer product. It is infinite if no weights would take passes."""
    if not _may_separate(operation):
        return math.inf
    return _seconds(Passes(nominal(operation), context.machine), operation, context)


def _with_second_way(usual: Proposal, operation: Convolution, context: Context) -> Proposal:
    def gains(passes: Passes) -> bool:
        return _seconds(passes, passes.operation, context) < usual.cost

    draft = nominal(operation)
    ways = (Passes(draft, context.machine, is_box) for is_box in (False, True))
    way = next((way for way in ways if _seconds(way, operation, context) < usual.cost), None)
    if way is None:
        return usual
    passes = Passes(pinned(operation), context.machine)
    condition = f"if the window is {'a box' if way.is_box else 'an outer product'}"
    note = f"{len(way.axes)} direct passes ({way.schedule.details['passes']})"
    return replace(
        usual,
        build=lambda: PassesIfSeparable(passes, usual.build(), gains),
        details={**usual.details, condition: note},
    )


def _may_separate(operation: Convolution) -> bool:
    geometry = operation.geometry
    return (
        operation.algorithm == "auto"
        and geometry.in_channels == geometry.out_channels == 1
        and any(slide.taps > 1 for slide in geometry.slides)
        and (geometry.padding_mode == "zeros" or not operation._is_adjoint)
        and operation.inputs["w"].quantization is None
    )


def _seconds(passes: Passes, operation: Convolution, context: Context) -> float:
    """What the usual way must exceed for the passes to be worth having."""
    schedule, geometry = passes.schedule, passes.operation.geometry
    is_long = not passes.is_box and sum(slide.taps for slide in geometry.slides) > LONGEST_SUM
    if is_long or schedule.obstacle:
        return math.inf
    cycles, is_open = _DISCOUNT * schedule.cycles + _OVERHEAD, is_symbolic(operation)
    if geometry.groups > _MOST_COLOURS and (is_open or "w" not in context.constant):
        cycles = _LEAST_GAIN_OF_LAYER * cycles + rates.PLANNING / 10
    return rates.seconds(cycles + rates.PLANNING * is_open)
