"""The two sweeps, whatever the arithmetic.

A tile keeps each result's parameters and running state in cells of local scratch. So elements can
be read in memory order, however many results that touches in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.cpu.ops.reduction.cursor import Cursor
from tilewright.cpu.ops.reduction.loops import Loops, ResultTile
from tilewright.kernels.passes import Broadcast, Formula, Parameters, Statistic
from tilewright.kernels.reducers import initial_state
from tilewright.kernels.states import Accumulator, State, merge_lanes
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.tails import store_first
from tilewright.language.values import Int, Value, maximum

MOST_FIELDS = 5  # of a state, or of the parameters
_STRETCH = 8  # tasks


class Buffer(NamedTuple):
    """Scratch with a row of 8-byte cells for each field. Whole vectors fit past a row's end."""

    base: Pointer
    pitch: Int

    def field(self, number: int, dtype: DType) -> Pointer:
        return (self.base + number * self.pitch).cast(dtype)

    def load(self, cell: Int, lanes: int, types: Sequence[DType]) -> State:
        return [(self.field(i, dtype) + cell).load(lanes) for i, dtype in enumerate(types)]

    def store(self, cell: Int, values: State) -> None:
        for i, value in enumerate(values):
            (self.field(i, value.dtype) + cell).store(value)


class Workspace(NamedTuple):
    parameters: Buffer
    states: Buffer


class Partials(NamedTuple):
    """The states of results that several tasks share."""

    fields: tuple[View, ...]  # a step along the last axis leads to the next task's
    parts: Int


def whole_results(
    k: Kernel,
    task: Value,
    loops: Loops,
    space: Workspace,
    statistic: Statistic,
    broadcast: Broadcast | None,
) -> None:
    """Reduce results that no other task shares, and broadcast them while their data is cached."""
    for tile in ResultTile.each(k, loops, task, statistic, broadcast):
        types = _reduce(tile, space, statistic)
        for cell, results in tile.results():
            parameters = space.parameters.load(cell, loops.group, types)
            statistic.finish(_collect(tile, space.states, statistic, cell), results, parameters)
        if broadcast is not None:
            _broadcast(tile, space.parameters, broadcast)


def partial_results(
    k: Kernel, task: Value, loops: Loops, space: Workspace, statistic: Statistic, partials: Partials
) -> None:
    part = task % partials.parts
    views = [View(v.base + part * v.strides[-1], (*v.strides[:-1], 0)) for v in partials.fields]
    for tile in ResultTile.each(k, loops, task, statistic, *views):
        _reduce(tile, space, statistic)
        for cell, results in tile.results():
            state = _collect(tile, space.states, statistic, cell)
            for view, field in zip(views, state, strict=True):
                results.write(view, field)


def merge_partials(
    k: Kernel, task: Value, loops: Loops, statistic: Statistic, partials: Partials
) -> None:
    for tile in ResultTile.each(k, loops, task, statistic, partials):
        for _, results in tile.results():
            total = Accumulator(initial_state(k, statistic.reducer, loops.group))
            with k.loop(partials.parts) as part:
                state = list(map(results.moved(-1, part).read, partials.fields))
                total.update(statistic.reducer.merge, state)
            statistic.finish(total.state, results, statistic.parameters(results))


def broadcast_results(
    k: Kernel,
    task: Value,
    loops: Loops,
    buffer: Buffer,
    broadcast: Broadcast,
    tasks: Int,
    threads: Int,
) -> None:
    """Each thread takes its run of tasks backwards, to find in its caches what it gathered last.

    It goes forwards within each stretch of a few, so that one's prefetches serve the next.
    """
    thread = ((task + 1) * threads - 1) // tasks
    start, stop = tasks * thread // threads, tasks * (thread + 1) // threads
    done = task - start
    stretch = maximum(stop - (done // _STRETCH + 1) * _STRETCH, start)
    for tile in ResultTile.each(k, loops, stretch + done % _STRETCH, broadcast):
        _broadcast(tile, buffer, broadcast)


def _types(statistic: Statistic) -> list[DType]:
    return [dtype for _, dtype in statistic.reducer.identity]


def _stage(tile: ResultTile, buffer: Buffer, formula: Formula) -> list[DType]:
    """Put each result's parameters in its buffer, and return their types."""
    for cell, results in tile.results():
        parameters = formula.parameters(results)
        with tile.k.loop(1 if tile.loops.by_rows else tile.replicas) as replica:
            for i, value in enumerate(parameters):
                place = buffer.field(i, value.dtype) + (replica * tile.width + cell)
                store_first(tile.k, place, value.broadcast(results.lanes), results.count)
    return [value.dtype for value in parameters]


def _staged(loops: Loops, buffer: Buffer, cell: Value, types: Sequence[DType]) -> State:
    values = buffer.load(cell, 1 if loops.by_rows else loops.lanes, types)
    return [value.broadcast(loops.lanes) for value in values]


def _broadcast(tile: ResultTile, buffer: Buffer, broadcast: Broadcast) -> None:
    types = _stage(tile, buffer, broadcast)
    for block in tile.blocks():
        parameters = _staged(tile.loops, buffer, block.cell, types)
        for elements in block.cursors:
            broadcast.apply(elements, parameters)


def _reduce(tile: ResultTile, space: Workspace, statistic: Statistic) -> list[DType]:
    """Fill the cells of the states, and return the types of the parameters.

    Each visit starts from nothing, which keeps long sums in blocks.
    """
    k, loops = tile.k, tile.loops
    types = _stage(tile, space.parameters, statistic)
    for block in tile.blocks(loops.band):
        parameters = _staged(loops, space.parameters, block.cell, types)
        running = Accumulator(initial_state(k, loops.block or statistic.reducer, loops.lanes))
        for elements in block.cursors:
            running.update(_add_inside, statistic, elements, parameters)
        state: State = list(map(Value.cast, running.state, _types(statistic)))
        cell = block.cell
        if loops.by_rows:
            state, cell = (
                merge_lanes(state, statistic.reducer.merge, loops.group),
                cell * loops.group,
            )
        for is_first in k.cases(block.is_first):
            if is_first:
                space.states.store(cell, state)
            else:
                earlier = space.states.load(cell, state[0].lanes, _types(statistic))
                space.states.store(cell, statistic.reducer.merge(earlier, state))
    return types


def _add_inside(
    state: State, statistic: Statistic, elements: Cursor, parameters: Parameters
) -> State:
    added = statistic.reducer.add(state, statistic.item(elements, parameters))
    return list(map(elements.inside, added, state))


def _collect(tile: ResultTile, buffer: Buffer, statistic: Statistic, first: Value) -> State:
    """The states of a group of results, with one result in each lane."""
    group, types = tile.loops.group, _types(statistic)
    if not tile.loops.by_rows:
        total = Accumulator(buffer.load(first, group, types))
        with tile.k.loop(1, tile.replicas) as replica:
            state = buffer.load(replica * tile.width + first, group, types)
            total.update(statistic.reducer.merge, state)
        return total.state

    def folded(start: int, count: int) -> State:
        """Several results side by side in one vector: each round halves the lanes of each."""
        if count == 1:
            return buffer.load((first + start) * group, group, types)
        left, right = (folded(start + i, count // 2) for i in (0, count // 2))
        even, odd = (
            [a.shuffle(range(i, 2 * group, 2), b) for a, b in zip(left, right, strict=True)]
            for i in (0, 1)
        )
        return statistic.reducer.merge(even, odd)

    return folded(0, group)
