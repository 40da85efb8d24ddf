"""Shares boxes of rows and panels of columns among threads. No sum's order depends on it."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from tilewright.cpu.gemm.panels import Panels
from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.kernels.grids import Grid
from tilewright.language.values import ceil_div
from tilewright.operations.specs import Shape

_SHRINKING = (1, 0.85, 0.7, 0.55, 0.4, 0.28, 0.2, 0.14, 0.1, 0.06, 0.03)
_ENOUGH_TASKS = 16  # for each thread


def share(
    machine: Machine,
    panels: Panels,
    cycles: float,
    cut_by: Callable[[float], Grid],
    columns: Shape,
    *,
    most_rows: float,
    weight_rows: float,
    reading: float,
    most_panels: int | None = None,
    rows_in: Callable[[Shape], int] = prod,
) -> tuple[Grid, Grid]:
    """The boxes of rows, and the blocks of columns, with which the threads finish soonest.

    A task is one box and one block. `cut_by` gives boxes of about some number of rows. The columns
    have the shape (*groups, outputs). Fetching a panel's weights costs as much as `weight_rows`
    more rows, and making a box ready as much as `reading` more panels.
    """
    threads, groups = rates.wanted_tasks(machine, cycles, each=1), prod(columns[:-1])
    count = ceil_div(columns[-1], panels.width)
    least = ceil_div(count, most_panels or count)
    grids, sizes = [cut_by(most_rows)], [ceil_div(count, least)]
    if threads > 1 and grids[0].boxes * groups * least < _ENOUGH_TASKS * threads:
        volumes = (most_rows * part for part in _SHRINKING if most_rows * part >= panels.rows)
        grids = list(dict.fromkeys([*grids, *map(cut_by, volumes)]))
        sizes = sorted({ceil_div(count, least + more) for more in range(4 * threads)}, reverse=True)

    def finish_time(choice: tuple[Grid, int]) -> float:
        grid, size = choice
        rows, tasks = rows_in(grid.steps), grid.boxes * groups * ceil_div(count, size)
        return rates.rounds(tasks, threads) * (size * (rows + weight_rows) + reading * rows)

    grid, size = min(((grid, size) for grid in grids for size in sizes), key=finish_time)
    return grid, Grid(columns, (*[1] * len(columns[:-1]), size * panels.width))
