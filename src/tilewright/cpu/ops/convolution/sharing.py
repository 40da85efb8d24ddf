"""Shares boxes of rows and panels of outputs among threads. No sum's order depends on it."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from tilewright.cpu.gemm.panels import Panels
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.kernels.grids import Grid
from tilewright.language.values import ceil_div
from tilewright.operations.specs import Shape

_SHRINKING = (1, 0.85, 0.7, 0.55, 0.4, 0.28, 0.2, 0.14, 0.1, 0.06, 0.03)
_ENOUGH_BOXES = 16  # for each thread


def share(
    problem: Problem,
    panels: Panels,
    cycles: float,
    cut_by: Callable[[float], Grid],
    *,
    most_rows: float,
    weight_rows: float,
    reading: float,
    rows_in: Callable[[Shape], int] = prod,
) -> tuple[Grid, Grid]:
    """The boxes, and the blocks [group, output], with which the threads finish soonest.

    A task is one box and one block. `cut_by` gives boxes of about some number of rows. Fetching a
    panel's weights costs as much as `weight_rows` more rows, and making a box ready as much as
    `reading` more panels.
    """
    threads, count = (
        rates.wanted_tasks(problem.machine, cycles, each=1),
        ceil_div(problem.outputs, panels.width),
    )
    grids, sizes = [cut_by(most_rows)], [count]
    if threads > 1 and grids[0].boxes * problem.groups < _ENOUGH_BOXES * threads:
        volumes = (most_rows * part for part in _SHRINKING if most_rows * part >= panels.rows)
        grids = list(dict.fromkeys([*grids, *map(cut_by, volumes)]))
        sizes = sorted(
            {ceil_div(count, parts) for parts in range(1, 4 * threads + 1)}, reverse=True
        )

    def finish_time(choice: tuple[Grid, int]) -> float:
        grid, size = choice
        rows, tasks = rows_in(grid.steps), grid.boxes * problem.groups * ceil_div(count, size)
        return rates.rounds(tasks, threads) * (size * (rows + weight_rows) + reading * rows)

    grid, size = min(((grid, size) for grid in grids for size in sizes), key=finish_time)
    return grid, Grid((problem.groups, problem.outputs), (1, size * panels.width))
