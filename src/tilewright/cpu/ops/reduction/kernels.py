"""The kernels that run a statistic or a broadcast over a box, whatever the arithmetic.

A tile keeps each result's parameters and running state in a slot of local scratch. So elements can
be read in memory order, however many results that touches in turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.cpu.ops.reduction.cursor import Cursor
from tilewright.cpu.ops.reduction.loops import Loops, ResultTile
from tilewright.kernels.grids import Box, Grid
from tilewright.kernels.passes import Broadcast, Formula, Parameters, Statistic
from tilewright.kernels.reducers import Accumulator, Reducer, State, initial_state, merge_lanes
from tilewright.kernels.views import View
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


class Reducing(NamedTuple):
    """A statistic, with what a tile needs to reduce it."""

    statistic: Statistic
    block: Reducer  # for the terms of one block, in a type that may be narrower
    parameters: Buffer
    states: Buffer


class Partials(NamedTuple):
    """The states of results whose elements are split among several boxes."""

    fields: tuple[View, ...]  # a step along the last axis leads to the next box's state
    split: Grid  # of the reduced axes


def whole_results(
    k: Kernel, box: Box, loops: Loops, reducing: Reducing, broadcast: Broadcast | None
) -> None:
    """Reduce results that no other box shares, and broadcast them while their data is cached."""
    for tile in ResultTile.each(k, loops, box, reducing, broadcast):
        types = _reduce(tile, *reducing)
        for slot, results in tile.results():
            parameters = reducing.parameters.load(slot, results.lanes, types)
            reducing.statistic.finish(_collect(tile, reducing, slot), results, parameters)
        if broadcast is not None:
            _broadcast(tile, reducing.parameters, broadcast)


def partial_results(
    k: Kernel, box: Box, loops: Loops, reducing: Reducing, partials: Partials
) -> None:
    """Reduce a box's share of its results, and leave their states for `merge_partials`."""
    part = partials.split.number(box.split(loops.schedule.column + 1)[1])
    views = [View(v.base + part * v.strides[-1], (*v.strides[:-1], 0)) for v in partials.fields]
    for tile in ResultTile.each(k, loops, box, reducing, *views):
        _reduce(tile, *reducing)
        for slot, results in tile.results():
            for view, field in zip(views, _collect(tile, reducing, slot), strict=True):
                results.write(view, field)


def merge_partials(
    k: Kernel, box: Box, loops: Loops, statistic: Statistic, partials: Partials
) -> None:
    """Finish results from the states of all their boxes, in order."""
    reducer, parts = statistic.reducer, partials.split.boxes
    for tile in ResultTile.each(k, loops, box, statistic, partials):
        for _, results in tile.results():
            total = Accumulator(initial_state(k, reducer, results.lanes))
            with k.loop(parts) as part:
                state = list(map(results.moved(-1, part).read, partials.fields))
                total.update(reducer.merge, state)
            statistic.finish(total.state, results, statistic.parameters(results))


def broadcast_results(
    k: Kernel, box: Box, loops: Loops, buffer: Buffer, broadcast: Broadcast
) -> None:
    for tile in ResultTile.each(k, loops, box, broadcast):
        _broadcast(tile, buffer, broadcast)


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


def _broadcast(tile: ResultTile, buffer: Buffer, broadcast: Broadcast) -> None:
    types = _stage(tile, buffer, broadcast)
    for block in tile.blocks():
        parameters = _staged(tile, buffer, block.slot, types)
        for elements in block.cursors:
            broadcast.apply(elements, parameters)


def _reduce(
    tile: ResultTile, statistic: Statistic, blockwise: Reducer, buffer: Buffer, states: Buffer
) -> list[DType]:
    """Fill the slots of the states, and return the types of the parameters.

    Each block starts from the identity, which bounds the error of long sums.
    """

    def add(state: State, elements: Cursor, parameters: Parameters) -> State:
        added = blockwise.add(state, statistic.item(elements, parameters))
        return list(map(elements.inside, added, state))

    k, schedule, reducer = tile.k, tile.schedule, statistic.reducer
    types = _stage(tile, buffer, statistic)
    for slot, is_first_block, cursors in tile.blocks(tile.loops.band):
        parameters = _staged(tile, buffer, slot, types)
        running = Accumulator(initial_state(k, blockwise, schedule.lanes))
        for elements in cursors:
            running.update(add, elements, parameters)
        state: State = list(map(Value.cast, running.state, _types(reducer)))
        if schedule.by_rows:
            state, slot = merge_lanes(state, reducer.merge, schedule.group), slot * schedule.group
        for is_first in k.cases(is_first_block):
            if is_first:
                states.store(slot, state)
            else:
                earlier = states.load(slot, state[0].lanes, _types(reducer))
                states.store(slot, reducer.merge(earlier, state))
    return types


def _collect(tile: ResultTile, reducing: Reducing, first: Value) -> State:
    """The states of a group of results, with one result in each lane."""
    reducer, buffer = reducing.statistic.reducer, reducing.states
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
