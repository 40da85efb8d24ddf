"""Chooses the tiles that are worth offering, and keeps their error within bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod, sqrt
from typing import NamedTuple

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.axes import Axis
from tilewright.cpu.convolution.boxes import even_step
from tilewright.cpu.convolution.problem import Problem, Z
from tilewright.cpu.convolution.tile import Panels
from tilewright.cpu.convolution.winograd.forward import ForwardSchedule
from tilewright.cpu.convolution.winograd.gradient import GradientSchedule
from tilewright.cpu.convolution.winograd.pointwise import PointwiseSchedule
from tilewright.cpu.convolution.winograd.product import LEAST_PAIRED_INPUTS, ProductPlan
from tilewright.cpu.convolution.winograd.schemes import Scheme, make_scheme
from tilewright.cpu.convolution.winograd.tiles import Tiling
from tilewright.cpu.program import Program
from tilewright.language.values import ceil_div
from tilewright.runtime.plan import Declined, Proposal
from tilewright.runtime.routine import Routine

# The cells of a tile along z, y and x, and the most points of one piece of the window.
_TILES = (((2, 2, 2), 6), ((2, 4, 4), 6), ((2, 4, 4), 8), ((2, 3, 3), 8), ((2, 6, 6), 8))
_MOST_POINTS = 256
_LONGEST_WINDOW = 16
_WIDEST_REACH = 256
_DEPTHS = (128, 96, 64, 48)  # of a running sum, quickest first
_MOST_ERROR = 3.8e-6  # expected, which leaves room below the 5e-6 that is promised
# Fitted to the errors measured on normal data.
_ERROR_OF_ROUNDING, _ROUNDINGS_IN_TRANSFORMS, _GROWTH_IN_PAIRS = 1.8e-8, 12, 1.3


class _Offer(NamedTuple):
    name: str
    schedule: ForwardSchedule | GradientSchedule | PointwiseSchedule
    panels: Panels
    error: float


def propose(problem: Problem, direct: Callable[[], Routine]) -> Iterator[Proposal | Declined]:
    """`direct` builds what runs instead when a result is not finite."""
    if problem.operation.sums:
        yield Declined("winograd", "integer sums must be exact", "winograd")
        return
    reason = _obstacle(problem)
    offers = list(_pointwise(problem) if reason else _tiled(problem))
    accurate = [offer for offer in offers if offer.error <= _MOST_ERROR]
    if not accurate:
        yield Declined("winograd", reason or "no tile is small and accurate enough", "winograd")
    for name, schedule, panels, error in accurate:
        details = {"tile": panels, "error": f"about {error:.1e}"}
        build = partial(_build, schedule.build, direct)
        yield Proposal(name, costs.seconds(schedule.cycles), build, details, "winograd")


def _pointwise(problem: Problem) -> Iterator[_Offer]:
    reads_all = all(a.window == 1 and a.products == a.targets for a in problem.axes)
    if reads_all and _may_pair(problem):
        product, error = _product(problem, 1, 1.0, is_paired=True)
        name = "winograd pointwise, paired"
        yield _Offer(name, PointwiseSchedule(product), product.panels, error)


def _tiled(problem: Problem) -> Iterator[_Offer]:
    choices = (
        tuple(_scheme(a, n, most_points) for a, n in zip(problem.axes[Z:], cells, strict=True))
        for cells, most_points in _TILES
    )
    for schemes in dict.fromkeys(choices):
        tiling = Tiling(problem, schemes)
        if not 1 < tiling.points <= _MOST_POINTS:
            continue
        name, growth = f"winograd {tiling}", prod(scheme.error_growth for scheme in schemes)
        if problem.is_gradient:
            gradient = GradientSchedule(tiling)
            yield _Offer(name, gradient, gradient.panels, _error(growth, gradient.roundings))
            continue
        for is_paired in (False, True)[: 1 + _may_pair(problem)]:
            product, error = _product(problem, tiling.points, growth, is_paired)
            schedule = ForwardSchedule(tiling, product)
            yield _Offer(name + ", paired" * is_paired, schedule, product.panels, error)


def _may_pair(problem: Problem) -> bool:
    is_deep = problem.inputs >= LEAST_PAIRED_INPUTS
    return problem.machine.has_spare_adders and is_deep and not problem.is_gradient


def _product(
    problem: Problem, matrices: int, growth: float, is_paired: bool
) -> tuple[ProductPlan, float]:
    """That with the longest running sums whose error is within bounds, and that error."""
    for most in _DEPTHS:
        depth = even_step(problem.inputs, most)
        roundings = depth + ceil_div(problem.inputs, depth)
        error = _error(growth * (_GROWTH_IN_PAIRS if is_paired else 1), roundings)
        if error <= _MOST_ERROR:
            break
    return ProductPlan(problem, matrices, depth, is_paired), error


def _error(growth: float, roundings: int) -> float:
    """The relative L2 error to expect in float32, if a product meets that many on its way."""
    return growth * sqrt(roundings + _ROUNDINGS_IN_TRANSFORMS) * _ERROR_OF_ROUNDING


def _build(build: Callable[[], Program], direct: Callable[[], Routine]) -> Program:
    program = build()
    program.fallback = direct
    return program


def _scheme(axis: Axis, cells: int, most_points: int) -> Scheme:
    shares_sources = any(len(phase.offsets) > axis.down for phase in axis.phases)
    return make_scheme(axis, cells if shares_sources else 1, most_points)


def _obstacle(problem: Problem) -> str | None:
    axes = problem.axes[Z:]
    if not any(len(phase.offsets) > a.down for a in axes for phase in a.phases) or not all(
        a.taps for a in axes
    ):
        window = tuple(slide.taps for slide in problem.operation.geometry.slides)
        return f"needs windows that overlap on the data, got a window of {window}"
    if any(max(axis.window, axis.up) > _LONGEST_WINDOW for axis in axes):
        return f"the window or the stride is longer than {_LONGEST_WINDOW}"
    if any(max(a.down, a.offsets[-1] - a.offsets[0]) > _WIDEST_REACH for a in axes):
        return f"a stride or the window reaches over {_WIDEST_REACH} elements"
    return None
