"""Chooses the tiles that are worth offering, and keeps their error within bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.axes import Axis
from tilewright.cpu.convolution.knob import knob
from tilewright.cpu.convolution.problem import Problem, Z
from tilewright.cpu.convolution.winograd.forward import ForwardSchedule
from tilewright.cpu.convolution.winograd.gradient import GradientSchedule
from tilewright.cpu.convolution.winograd.schemes import Scheme, make_scheme
from tilewright.cpu.convolution.winograd.tiles import Tiling
from tilewright.cpu.program import Program
from tilewright.runtime.plan import Declined, Proposal
from tilewright.runtime.routine import Routine

# The cells of a tile along z, y and x, and the most points of one piece of the window.
_TILES = (((2, 2, 2), 6), ((2, 4, 4), 6), ((2, 4, 4), 8), ((2, 3, 3), 8), ((2, 6, 6), 8))
_MOST_POINTS = 256
_LONGEST_WINDOW = 16
_WIDEST_REACH = 256
_MOST_ERROR = 4e-6


def propose(problem: Problem, direct: Callable[[], Routine]) -> Iterator[Proposal | Declined]:
    """`direct` builds what runs instead when a result is not finite."""
    if reason := _obstacle(problem):
        yield Declined("winograd", reason, "winograd")
        return
    seen: set[tuple[Scheme, ...]] = set()
    for cells, most_points in _TILES:
        schemes = tuple(
            _scheme(a, n, most_points) for a, n in zip(problem.axes[Z:], cells, strict=True)
        )
        if schemes in seen:
            continue
        seen.add(schemes)
        tiling = Tiling(problem, schemes)
        if tiling.points > _MOST_POINTS or tiling.points == 1:
            continue
        schedule = (GradientSchedule if problem.is_gradient else ForwardSchedule)(tiling)
        error = prod(scheme.error_growth for scheme in schemes) * schedule.depth**0.5 * 1.9e-8
        if error > _MOST_ERROR * knob("err", 1):
            continue
        details = {"scheme": tiling, "tile": schedule.panels, "error": f"about {error:.1e}"}
        build = partial(_build, schedule, direct)
        yield Proposal("winograd", costs.seconds(schedule.cycles), build, details, "winograd")


def _build(schedule: ForwardSchedule | GradientSchedule, direct: Callable[[], Routine]) -> Program:
    program = schedule.build()
    program.fallback = direct
    return program


def _scheme(axis: Axis, cells: int, most_points: int) -> Scheme:
    shares_sources = any(len(phase.offsets) > axis.down for phase in axis.phases)
    return make_scheme(axis, cells if shares_sources else 1, most_points)


def _obstacle(problem: Problem) -> str | None:
    axes = problem.axes[Z:]
    if problem.operation.sums:
        return "integer sums must be exact"
    if not any(len(phase.offsets) > a.down for a in axes for phase in a.phases) or not all(
        a.taps for a in axes
    ):
        return f"needs windows that overlap on the data, got a window of {problem.window}"
    if any(max(axis.window, axis.up) > _LONGEST_WINDOW for axis in axes):
        return f"the window or the stride is longer than {_LONGEST_WINDOW}"
    if any(max(a.down, a.offsets[-1] - a.offsets[0]) > _WIDEST_REACH for a in axes):
        return f"a stride or the window reaches over {_WIDEST_REACH} elements"
    return None
