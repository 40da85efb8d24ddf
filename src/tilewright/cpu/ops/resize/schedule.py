"""The orders in which a resizing may pass along its axes, and their costs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.resize.across_rows import MOST_UNROLLED, row_cycles
from tilewright.cpu.ops.resize.problem import SOURCE, TARGET, Problem
from tilewright.cpu.ops.resize.steps import Step, best_step
from tilewright.language.values import ceil_div

Passes = tuple[tuple[int, ...], ...]  # the axes that each pass resizes; one with none copies


_MOST_STREAMS = 16  # distant rows that a processor prefetches at once
_MOST_BLENDED = 3  # rows in a window of a pass along rows


class Schedule(NamedTuple):
    cycles: float
    problem: Problem
    passes: Passes
    step: Step | None  # of the pass along the rows


def schedules(problem: Problem, machine: Machine) -> Iterator[Schedule]:
    step, steps, needs_staging, row = None, 0.0, False, problem.axes[-1]
    if row.taps:
        lanes = widest_vector(problem, row.sizes[TARGET])
        step, steps = best_step(row.taps, lanes, machine.target, problem.dtype)
        is_short = row.sizes[SOURCE] < step.registers * problem.lanes
        needs_staging = is_short or row.strides[SOURCE] != 1
    for passes in _orders(problem):
        staged = ((), *passes) if needs_staging and problem.last in passes[0] else passes
        if any(_blends_gaps(problem, axes) for axes in staged[1:]):
            continue  # such a row reads some other, which may not be in the scratch
        cycles = _cycles(problem, staged, step, steps, machine)
        yield Schedule(cycles, problem, staged, step)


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


def _orders(problem: Problem) -> Iterator[Passes]:
    """Shrinking axes come first, but the innermost may come at any time."""
    if not problem.resized:
        yield ((),)
        return
    *outer, inner = problem.resized
    outer.sort(key=lambda number: problem.axes[number].growth)
    for place in range(len(outer) + 1):
        order = [*outer[:place], inner, *outer[place:]]
        yield tuple((number,) for number in order)
        yield tuple(_fused(problem, order))


def _fused(problem: Problem, order: Sequence[int]) -> list[tuple[int, ...]]:
    passes: list[tuple[int, ...]] = []
    for number in order:
        joint = (*passes[-1], number) if passes else ()
        if joint and _share_a_pass(problem, joint):
            passes[-1] = joint
        else:
            passes.append((number,))
    return passes


def _share_a_pass(problem: Problem, axes: Sequence[int]) -> bool:
    """Whether their taps are still few when they multiply. If no row is read twice, more pay."""
    if problem.last not in axes:
        counts = [problem.axes[number].most_taps for number in axes]
        rereads = any(problem.axes[number].halo for number in axes)
        return max(counts) <= MOST_UNROLLED and prod(counts) <= MOST_UNROLLED * (
            1 if rereads else 2
        )
    taps = problem.axes[-2].taps
    if not taps or sorted(axes) != [problem.last - 1, problem.last]:
        return False
    return bool(0 < taps.counts.max() <= _MOST_BLENDED)


def _blends_gaps(problem: Problem, axes: Sequence[int]) -> bool:
    """Whether a pass along rows also makes rows that have no taps."""
    taps = problem.axes[-2].taps
    return bool(taps and problem.last in axes and len(axes) > 1 and not taps.counts.all())


def _cycles(
    problem: Problem, passes: Passes, step: Step | None, steps: float, machine: Machine
) -> float:
    """Only the first pass reads memory and only the last writes it, so no other hides the wait."""
    read: float = _elements_read(problem, passes[0]) * problem.dtype.itemsize
    distant = (problem.axes[axis] for axis in passes[0] if axis != problem.resized[-1])
    if any(axis.most_taps > _MOST_STREAMS for axis in distant):
        read *= 1.1  # enough to break a tie in favour of reading in order
    written = prod(axis.sizes[TARGET] for axis in problem.axes) * problem.dtype.itemsize
    total = 0.0
    for number, (axes, sides) in enumerate(zip(passes, sides_after(problem, passes), strict=True)):
        sizes = [axis.sizes[side] for axis, side in zip(problem.axes, sides, strict=True)]
        length = prod(
            sizes[problem.last if problem.last in axes else first_of_run(problem, axes) :]
        )
        lanes = widest_vector(problem, length)
        vectors = ceil_div(length, lanes)
        if step and problem.last in axes:
            blended = problem.axes[-2].most_taps if len(axes) > 1 else 1
            row = vectors * (steps * step.cycles(lanes, blended) + rates.COPY)
        else:
            bands = [taps for axis in axes if (taps := problem.axes[axis].taps)]
            row = row_cycles(vectors, prod(len(taps.weights) / taps.shape[0] for taps in bands))
        is_last, rows = number + 1 == len(passes), prod(sizes) / length
        moved = read * (number == 0) + 2 * written * is_last  # a line is read before it is written
        total += rates.overlapped(rows * row, rates.traffic(machine, moved, (read + written) / 2))
        total += 0 if is_last else rows * vectors * rates.COPY
    return total


def _elements_read(problem: Problem, first_pass: Sequence[int]) -> int:
    """The elements of the source in the rows that the first pass has taps on."""
    return prod(
        min(axis.sizes[SOURCE], len(axis.taps.sources))
        if axis.taps and number in first_pass and number != problem.last
        else axis.sizes[SOURCE]
        for number, axis in enumerate(problem.axes)
    )
