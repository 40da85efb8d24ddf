"""The kernels that run a statistic or a broadcast over a box, whatever the arithmetic.

A tile keeps each result's parameters and running state in a slot of local scratch. So elements can
be read in memory order, however many results that touches in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.cpu.blocks.streaming import stream_run
from tilewright.cpu.blocks.transfer import clear
from tilewright.cpu.ops.reduction.cursor import Cursor, Tally
from tilewright.cpu.ops.reduction.loops import Loops, ResultTile
from tilewright.kernels.grids import Box, Grid
from tilewright.kernels.passes import Formula, Parameters, Statistic
from tilewright.kernels.reducers import Accumulator, Reducer, State, initial_state, merge_lanes
from tilewright.kernels.views import View, changed_in, find_in
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.tails import store_first
from tilewright.language.values import Int, Value

MOST_FIELDS = 5  # of a state, or of the parameters


class Buffer(NamedTuple):
    """Scratch with a row of 8-byte slots for each field. Whole vectors fit past a row's end."""

    base: Pointer
    pitch: Int

    def field(self, number: int, dtype: DType) -> Pointer:
        return (self.base + number * self.pitch).cast(dtype)

    def load(self, slot: Int, lanes: int, types: Sequence[DType]) -> State:
        return [(self.field(i, dtype) + slot).load(lanes) for i, dtype in enumerate(types)]

    def store(self, slot: Int, values: State) -> None:
        for i, value in enumerate(values):
            (self.field(i, value.dtype) + slot).store(value)


class Pass(NamedTuple):
    """A statistic or a broadcast, with its part of the schedule."""

    formula: Any
    fetched: tuple[View, ...]  # the arrays that it prefetches, perhaps for another pass
    blockwise: Reducer | None = None  # a statistic's reducer for one block, which may be narrower


class Passes(NamedTuple):
    """The passes of a sweep, with what a tile needs to run them."""

    loops: Loops
    statistics: tuple[Pass, ...]
    broadcast: Pass | None
    staged: tuple[View, View] | None  # scratch that the broadcast writes, and where that goes
    parameters: Buffer
    states: Buffer


class Partials(NamedTuple):
    """The states of results whose elements are split among several tasks."""

    fields: tuple[View, ...]  # a step along the last axis leads to the next task's state
    parts: Int


def whole_results(k: Kernel, box: Box, passes: Passes) -> None:
    """Run all passes over one tile after another, so that only the first reads from memory."""
    for tile in ResultTile.each(k, passes.loops, box, passes):
        for each in passes.statistics:
            statistic, types = each.formula, _reduce(tile, each, passes)
            for slot, results in tile.results():
                parameters = passes.parameters.load(slot, results.lanes, types)
                state = _collect(tile, statistic.reducer, passes.states, slot)
                statistic.finish(state, results, parameters)
        if passes.broadcast is not None:
            _broadcast(tile, passes.parameters, passes.broadcast)
        if passes.staged:
            stream_run(k, passes.staged[0].base, *tile.run_in(passes.staged[1]))
    if passes.staged:
        k.end_streams()


def tallied_results(k: Kernel, box: Box, passes: Passes, grid: Grid, size: Int) -> None:
    """`whole_results` with this task's tallies, of so many elements each, cleared first."""
    passes = changed_in(passes, lambda view: view.moved(grid.number(box) * size), Tally)
    for view in find_in(passes, Tally):
        clear(k, view.base, size)
    whole_results(k, box, passes)


def split_results(k: Kernel, box: Box, passes: Passes, partials: Partials, split: Grid) -> None:
    """Reduce a box's share of its results. `split` is the grid of the reduced axes."""
    part = split.number(box.split(passes.loops.schedule.column + 1)[1])
    partial_results(k, box, passes, partials, part)


def partial_results(
    k: Kernel,
    box: Box,
    passes: Passes,
    partials: Partials,
    part: Int,
    is_started: Value | None = None,
) -> None:
    """Reduce a box into one part's states, which may have started, for `merge_partials`."""
    (only,) = passes.statistics
    reducer = only.formula.reducer
    views = [View(v.base + part * v.strides[-1], (*v.strides[:-1], 0)) for v in partials.fields]
    for tile in ResultTile.each(k, passes.loops, box, passes, *views):
        _reduce(tile, only, passes)
        for slot, results in tile.results():
            total = Accumulator(_collect(tile, reducer, passes.states, slot))
            if is_started is not None:
                with k.when(is_started):
                    total.update(reducer.merge, list(map(results.read, views)))
            for view, field in zip(views, total.state, strict=True):
                results.write(view, field)


def merge_partials(
    k: Kernel, box: Box, loops: Loops, statistic: Statistic, partials: Partials
) -> None:
    """Finish results from the states of all their boxes, in order."""
    reducer, parts = statistic.reducer, partials.parts
    for tile in ResultTile.each(k, loops, box, statistic, partials):
        for _, results in tile.results():
            total = Accumulator(initial_state(k, reducer, results.lanes))
            with k.loop(parts) as part:
                state = list(map(results.moved(-1, part).read, partials.fields))
                total.update(reducer.merge, state)
            statistic.finish(total.state, results, statistic.parameters(results))


def _types(reducer: Reducer) -> list[DType]:
    return [dtype for _, dtype in reducer.identity]


def _stage(tile: ResultTile, buffer: Buffer, formula: Formula) -> list[DType]:
    """Put each result's parameters in its slots, and return their types."""
    for slot, results in tile.results():
        parameters = formula.parameters(results)
        with tile.k.loop(1 if tile.schedule.by_rows else tile.replicas) as replica:
            for i, value in enumerate(parameters):
                place = buffer.field(i, value.dtype) + (replica * tile.width + slot)
                store_first(tile.k, place, value.broadcast(results.lanes), results.count)
    return [value.dtype for value in parameters]


def _staged(tile: ResultTile, buffer: Buffer, slot: Value, types: Sequence[DType]) -> Parameters:
    """The parameters for a vector of elements."""
    lanes = tile.schedule.lanes
    values = buffer.load(slot, 1 if tile.schedule.by_rows else lanes, types)
    return [value.broadcast(lanes) for value in values]


def _broadcast(tile: ResultTile, buffer: Buffer, broadcast: Pass) -> None:
    types = _stage(tile, buffer, broadcast.formula)
    for block in tile.blocks():
        parameters = _staged(tile, buffer, block.slot, types)
        for elements in block.cursors:
            elements.prefetch(broadcast.fetched)
            broadcast.formula.apply(elements, parameters)


def _reduce(tile: ResultTile, current: Pass, passes: Passes) -> list[DType]:
    """Fill the slots of the states, and return the types of the parameters.

    Each block starts from the identity, which bounds the error of long sums.
    """

    statistic, blockwise = current.formula, current.blockwise or current.formula.reducer

    def add(state: State, elements: Cursor, parameters: Parameters) -> State:
        elements.prefetch(current.fetched)
        added = blockwise.add(state, statistic.item(elements, parameters))
        return list(map(elements.inside, added, state))

    k, schedule, reducer = tile.k, tile.schedule, statistic.reducer
    buffer, states = passes.parameters, passes.states
    types = _stage(tile, buffer, statistic)
    for slot, is_first_block, cursors in tile.blocks(tile.loops.band):
        parameters = _staged(tile, buffer, slot, types)
        running = Accumulator(initial_state(k, blockwise, schedule.lanes))
        for elements in cursors:
            running.update(add, elements, parameters)
        state = running.state
        if schedule.has_short_rows:  # a lane has one term, so it has room for four
            state = merge_lanes(state, blockwise.merge, max(schedule.group, schedule.lanes // 4))
        state = list(map(Value.cast, state, _types(reducer)))
        if schedule.by_rows:
            state, slot = merge_lanes(state, reducer.merge, schedule.group), slot * schedule.group
        for is_first in k.cases(is_first_block):
            if is_first:
                states.store(slot, state)
            else:
                earlier = states.load(slot, state[0].lanes, _types(reducer))
                states.store(slot, reducer.merge(earlier, state))
    return types


def _collect(tile: ResultTile, reducer: Reducer, buffer: Buffer, first: Value) -> State:
    """The states of a group of results, with one result in each lane."""
    group, types = tile.schedule.group, _types(reducer)
    if not tile.schedule.by_rows:
        total = Accumulator(buffer.load(first, group, types))
        with tile.k.loop(1, tile.replicas) as replica:
            total.update(reducer.merge, buffer.load(replica * tile.width + first, group, types))
        return total.state

    def merged(start: int, count: int) -> State:
        """Several results side by side in one vector: each round halves the lanes of each."""
        if count == 1:
            return buffer.load((first + start) * group, group, types)
        left, right = (merged(start + i, count // 2) for i in (0, count // 2))
        even, odd = (
            [a.shuffle(range(i, 2 * group, 2), b) for a, b in zip(left, right, strict=True)]
            for i in (0, 1)
        )
        return reducer.merge(even, odd)

    return merged(0, group)
