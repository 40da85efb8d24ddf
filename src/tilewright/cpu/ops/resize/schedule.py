"""The order of a resizing's passes, and the boxes that its tasks fill."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.resize.across_rows import MOST_UNROLLED, row_cycles
from tilewright.cpu.ops.resize.along_rows import Step, best_step, most_rows
from tilewright.cpu.ops.resize.problem import SOURCE, TARGET, Axis, Problem
from tilewright.kernels.grids import even_step
from tilewright.language.target import Target
from tilewright.language.values import ceil_div
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape

Passes = tuple[tuple[int, ...], ...]  # the axes that each pass resizes; one with none copies

_RUN_BYTES = 8 << 10  # shorter runs of memory lose the prefetcher
_TASK_BYTES = 256 << 10
_HALOS = 8  # a box is this many times as deep as the halo that its neighbour computes again


class Schedule(NamedTuple):
    cycles: float
    problem: Problem
    passes: Passes
    step: Step | None  # of the pass along the rows


def schedules(problem: Problem, target: Target) -> Iterator[Schedule]:
    step, step_cycles, needs_staging, row = None, 0.0, False, problem.axes[-1]
    if row.taps:
        lanes = widest_vector(problem, row.sizes[TARGET])
        step, step_cycles = best_step(row.taps, lanes, target, problem.dtype)
        holds_window = 0 < step.registers * problem.lanes <= row.sizes[SOURCE]
        needs_staging = not holds_window or row.strides[SOURCE] != 1
    for passes in _orders(problem):
        staged = ((), *passes) if needs_staging and problem.last in passes[0] else passes
        yield Schedule(_cycles(problem, staged, step_cycles), problem, staged, step)


def widest_vector(problem: Problem, length: int) -> int:
    """The lanes of the widest vector that fits in a row. Vectors overlap, so none needs a mask."""
    return min(problem.lanes, 1 << (length.bit_length() - 1))


def first_of_run(problem: Problem, axes: Sequence[int]) -> int:
    """The outermost axis that a pass across rows may join to its rows, if the strides agree."""
    return max(*(number + 1 for number in axes), problem.resized[-1]) if axes else 0


def sides_after(problem: Problem, passes: Passes) -> Iterator[list[int]]:
    """For the result of each pass, whether it has the source's size or the target's, by axis."""
    sides = [SOURCE] * len(problem.axes)
    for axes in passes:
        sides = [TARGET if number in axes else side for number, side in enumerate(sides)]
        yield sides


def parts(problem: Problem, number: int, step: int) -> Array:
    """The ranges of an axis that boxes take, as [part, source or target, start or extent]."""
    axis, least = problem.axes[number], problem.lanes if number == problem.last else 1
    inputs, outputs = axis.sizes
    starts = np.arange(
        0, max(outputs - max(least, (step + 1) // 2), 0) + 1, step
    )  # the last part is no sliver
    ranges = np.stack([starts, np.diff(starts, append=outputs)], 1)
    if not axis.taps:
        return np.stack([ranges, ranges], 1)
    owners = np.minimum(axis.taps.targets // step, len(starts) - 1)
    firsts, stops = np.full(len(starts), max(inputs - least, 0)), np.zeros_like(starts)
    np.minimum.at(firsts, owners, axis.taps.sources)
    np.maximum.at(stops, owners, axis.taps.sources + 1)
    return np.stack(
        [np.stack([firsts, np.maximum(stops - firsts, min(least, inputs))], 1), ranges], 1
    )


def _orders(problem: Problem) -> Iterator[Passes]:
    """Shrinking axes come first, but the innermost may come at any time."""
    if not problem.resized:
        yield ((),)
        return
    *outer, inner = problem.resized
    outer.sort(
        key=lambda number: problem.axes[number].sizes[TARGET] / problem.axes[number].sizes[SOURCE]
    )
    for place in range(len(outer) + 1):
        order = [*outer[:place], inner, *outer[place:]]
        yield tuple((number,) for number in order)
        yield tuple(_fused(problem, order))


def _fused(problem: Problem, order: Sequence[int]) -> list[tuple[int, ...]]:
    """One pass for neighbours whose taps are still few when they multiply."""
    passes: list[tuple[int, ...]] = []
    for number in order:
        joint = (*passes[-1], number) if passes else ()
        taps = prod(max(1, _most_taps(problem.axes[each])) for each in joint)
        if joint and problem.last not in joint and taps <= MOST_UNROLLED:
            passes[-1] = joint
        else:
            passes.append((number,))
    return passes


def _most_taps(axis: Axis) -> int:
    return int(axis.taps.counts.max()) if axis.taps else 1


def _cycles(problem: Problem, passes: Passes, step_cycles: float) -> float:
    total = 0.0
    for axes, sides in zip(passes, sides_after(problem, passes), strict=True):
        sizes = [axis.sizes[side] for axis, side in zip(problem.axes, sides, strict=True)]
        length = prod(
            sizes[problem.last if problem.last in axes else first_of_run(problem, axes) :]
        )
        vectors = ceil_div(length, widest_vector(problem, length))
        bands = [taps for number in axes if (taps := problem.axes[number].taps)]
        terms = prod(len(taps.weights) / taps.shape[0] for taps in bands)
        row = vectors * step_cycles if problem.last in axes else row_cycles(vectors, terms)
        total += prod(sizes) / length * row
    return total + _touched_bytes(problem, passes[0]) / rates.L3_BYTES


def _touched_bytes(problem: Problem, first_pass: Sequence[int]) -> int:
    """The bytes of the source in the rows that the first pass has taps on."""
    return problem.dtype.itemsize * prod(
        min(axis.sizes[SOURCE], len(axis.taps.sources))
        if axis.taps and number in first_pass and number != problem.last
        else axis.sizes[SOURCE]
        for number, axis in enumerate(problem.axes)
    )


def choose_box(schedule: Schedule, machine: Machine) -> Shape:
    """Outer axes are cut first, until the scratch fits the first cache and tasks are enough."""
    cycles, problem, passes, _ = schedule
    axes, item = problem.axes, problem.dtype.itemsize
    steps, taps = [axis.sizes[TARGET] for axis in axes], list(map(_most_taps, axes))
    growth = [axis.sizes[TARGET] / axis.sizes[SOURCE] for axis in axes]
    scratches = list(sides_after(problem, passes))[:-1]

    def volume(sides: Sequence[int], first: int = 0) -> float:
        return item * prod(
            min(axes[i].sizes[SOURCE], steps[i] / growth[i] + taps[i] - 1)
            if sides[i] == SOURCE
            else steps[i]
            for i in range(first, len(axes))
        )

    def moved(first: int = 0) -> float:
        return max(volume([side] * len(axes), first) for side in (SOURCE, TARGET))

    most_moved = min(_TASK_BYTES, moved() / rates.wanted_tasks(machine, cycles))
    for i, axis in enumerate(axes):
        least = 1.0 if i in passes[0] else _HALOS * (taps[i] - 1) * growth[i]
        least = max(least, steps[i] * _RUN_BYTES / moved(i), 1)
        granule = problem.lanes if i == problem.last else 1
        if (
            axes[-1].taps
            and (rows := prod(steps[i + 1 : -1])) < most_rows(machine.target)
            and i < problem.last
        ):
            granule = ceil_div(most_rows(machine.target), rows)
            least = max(least, granule * max(1, growth[i]))
        while steps[i] >= 2 * least and (
            moved() > most_moved or sum(map(volume, scratches)) > machine.caches.l1 * 2 / 3
        ):
            steps[i] = ceil_div(steps[i], 2)
        steps[i] = even_step(axis.sizes[TARGET], steps[i], granule)
    return tuple(steps)
