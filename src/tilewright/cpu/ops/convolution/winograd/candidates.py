"""Chooses the tiles that are worth offering, and keeps their error within bounds."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import Problem, Z
from tilewright.cpu.ops.convolution.winograd.errors import usual_error
from tilewright.cpu.ops.convolution.winograd.forward import ForwardScheduler
from tilewright.cpu.ops.convolution.winograd.gradient import GradientScheduler
from tilewright.cpu.ops.convolution.winograd.schemes import Scheme, make_scheme
from tilewright.cpu.ops.convolution.winograd.tiles import Tiling
from tilewright.kernels.grids import even_step
from tilewright.kernels.windows import Axis
from tilewright.runtime.plan import Declined, Proposal

# The cells of a tile along z, y and x, and the most points of one piece of the window.
_TILES = (((2, 2, 2), 6), ((2, 4, 4), 6), ((2, 4, 4), 8), ((2, 3, 3), 8), ((2, 6, 6), 8))
_MOST_POINTS = 256
_LONGEST_WINDOW = 16
_WIDEST_REACH = 256
_DEPTHS = (128, 96, 64, 48)  # of a running sum, quickest first
_MOST_ERROR = 3.8e-6  # expected, which leaves room below the 5e-6 that is promised
_LARGE_BYTES = 1 << 20
_MOST_GROWTH = 4  # that of 3x3 weights for a tile of 4x4


def propose(problem: Problem) -> Iterator[Proposal | Declined]:
    if reason := _obstacle(problem):
        yield Declined("winograd", reason, "winograd")
        return
    accurate = [scheduler for scheduler in _schedulers(problem) if _error(scheduler) <= _MOST_ERROR]
    if len(accurate) > 1 and _must_keep_one_form(problem):
        accurate = [min(accurate, key=_unsuitability)]
    if not accurate:
        yield Declined("winograd", "no tile is small and accurate enough", "winograd")
    for scheduler in accurate:
        details = {"schedule": scheduler, "error": f"about {_error(scheduler):.1e}"}
        seconds = rates.seconds(scheduler.cycles)
        yield Proposal(
            f"winograd {scheduler.tiling}", seconds, scheduler.build, details, "winograd"
        )


def _must_keep_one_form(problem: Problem) -> bool:
    """Whether a network's open sizes could make it keep large weights transformed for each tile."""
    is_open = problem.nominal is not problem
    return is_open and problem.is_prepared and problem.operation.inputs["w"].nbytes > _LARGE_BYTES


def _unsuitability(scheduler: ForwardScheduler | GradientScheduler) -> tuple[float, float]:
    """Least for the tile that saves most products, of those that enlarge the weights little."""
    tiling = scheduler.tiling
    growth = tiling.points / prod(tiling.problem.window)
    return max(growth, _MOST_GROWTH), tiling.points / prod(s.targets for s in tiling.schemes)


def _schedulers(problem: Problem) -> Iterator[ForwardScheduler | GradientScheduler]:
    choices = (
        tuple(_scheme(a, n, most_points) for a, n in zip(problem.axes[Z:], cells, strict=True))
        for cells, most_points in _TILES
    )
    for schemes in dict.fromkeys(choices):
        tiling = Tiling(problem, schemes)
        if 1 < tiling.points <= _MOST_POINTS:
            yield GradientScheduler(tiling) if problem.is_gradient else _forward(tiling)


def _forward(tiling: Tiling) -> ForwardScheduler:
    """The schedule with the longest running sums whose error is within bounds."""
    for most in _DEPTHS:
        scheduler = ForwardScheduler(tiling, even_step(tiling.problem.inputs, most))
        if _error(scheduler) <= _MOST_ERROR:
            break
    return scheduler


def _error(scheduler: ForwardScheduler | GradientScheduler) -> float:
    """The relative L2 error to expect of a whole result, in float32."""
    return scheduler.tiling.error_growth * usual_error(scheduler.roundings)


def _scheme(axis: Axis, cells: int, most_points: int) -> Scheme:
    shares_sources = any(len(phase.offsets) > axis.down for phase in axis.phases)
    return make_scheme(axis, cells if shares_sources else 1, most_points)


def _obstacle(problem: Problem) -> str | None:
    if problem.operation.sums:
        return "integer sums must be exact"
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
