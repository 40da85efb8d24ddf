"""The launches that reduce many elements to each result, in an order that never varies.

A team of threads in one block shares a result. Each member reduces its share to a state, and the
team merges those in a tree. Where that would leave the GPU idle or make a sum long, several teams
split the work, and a second launch merges their states. There are no atomics.

A team that has a whole row can make several passes over it in one launch, while it is cached.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple, Protocol

from tilewright.cuda.nest import in_vectors, merge_axes, strides_of, widest_lanes, with_lanes
from tilewright.cuda.program import Program
from tilewright.cuda.sweeps import THREADS
from tilewright.cuda.views import Cursor, Space, View
from tilewright.kernels.axes import by_stride, fastest_axis
from tilewright.kernels.reducers import (
    Accumulator,
    Item,
    Reducer,
    State,
    initial_state,
    merge_lanes,
)
from tilewright.language.arguments import Fixed
from tilewright.language.gpu import WARP, GpuKernel
from tilewright.language.kernel import Variable
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, minimum, power_of_two
from tilewright.operations.specs import TensorSpec

_LONGEST_RUN = 64  # terms that one thread adds up, since the error of a running sum grows with it
_UNROLLED = 4  # loads that a thread has under way at once
_FEWEST_ELEMENTS = 16  # of a thread along a row, since merging takes as long as some of them
_LONGEST_CACHED_RUN = 8  # loads of a thread that later passes repeat
_LARGEST_UNROLLED_WINDOW = 32  # taps
_MOST_LANES = 4  # wider states would not fit in shared memory
_BLOCKS_PER_MULTIPROCESSOR = 8
_MOST_STORED_STATES = 1 << 22  # past this, sums get longer rather than the scratch larger


class Share(NamedTuple):
    """One thread's part of the work for a vector of results."""

    home: Cursor  # at the results
    number: Value  # the first result's number among all
    space: Space  # the reduced axes
    first: Int  # the number in `space` of the thread's first element
    step: Int  # the distance to its next
    lanes: int  # in each load; they lie along `space` if the results have fewer

    def cursor(self, element: Int) -> Cursor:
        return Cursor(self.home.k, (*self.home.at, *self.space.locate(element)), self.lanes)

    def batches(self) -> Iterator[list[Cursor]]:
        """Loops over the elements, a few loads at a time. The body is traced more than once."""
        k, size, step = self.home.k, self.space.size, self.step
        if isinstance(size, int):
            yield [self.cursor(element) for element in range(size)]
            return
        rest = k.variable(self.first)
        with k.loop(self.first, size - step * (_UNROLLED - 1), step * _UNROLLED) as start:
            yield [self.cursor(start + step * i) for i in range(_UNROLLED)]
            rest.value = start + step * _UNROLLED
        with k.loop(rest.value, size, step) as element:
            yield [self.cursor(element)]

    def accumulate(
        self, reducer: Reducer, item_at: Callable[[Cursor], Item], are_states: bool = False
    ) -> State:
        """The state of the share's items. A thread that has no team adds them strictly in order."""
        empty = initial_state(self.home.k, reducer, self.lanes)
        add = reducer.merge if are_states else reducer.add
        running, is_alone = Accumulator(empty), isinstance(self.step, int)
        for batch in self.batches():
            items = list(map(item_at, batch))
            if is_alone or len(items) == 1:
                for item in items:
                    running.update(add, item)
            else:  # a sum in blocks has less error
                running.update(reducer.merge, reduce(add, items, empty))
        return running.state


class ReductionBody(Protocol):
    """What a reduction computes, as a named tuple of views and numbers."""

    @property
    def reducer(self) -> Reducer: ...

    def accumulate(self, share: Share) -> State:
        """The state of one thread's elements."""

    def finish(self, cursor: Cursor, state: State) -> None:
        """Write the results, given the state of all their elements."""


class RowWriter(Protocol):
    """The last of several passes over a row, as a named tuple of views and numbers."""

    def write(self, share: Share) -> None:
        """Write one thread's elements, from what the passes before have left for their row."""


class Teams(NamedTuple):
    """A team is the threads whose numbers differ only in the bits from `low` up to `high`."""

    low: Int
    high: Int
    splits: Int  # how many teams share a result
    blocks: Space  # the splits, and in each the blocks that hold one team for every result


def add_reduction(
    program: Program,
    body: ReductionBody,
    shape: Sequence[int],
    reduced: Sequence[int],
    lead: View,
    *,
    paces: Sequence[int] | None = None,
    is_window: bool = False,
    is_serial: bool = False,
) -> None:
    """Add the launches that reduce some axes of the shape, at each index of the others.

    Threads follow the strides of `lead`, or else `paces`. The sizes of a small window are compiled
    in. A serial reduction takes its elements one by one, in the order of `reduced`.
    """
    paces = strides_of(lead) if paces is None else paces
    depth = prod(shape[axis] for axis in reduced)
    is_unrolled = is_window and depth <= _LARGEST_UNROLLED_WINDOW
    is_alone = is_unrolled or is_serial or depth <= 1
    kept = by_stride(paces, (axis for axis in range(len(shape)) if axis not in reduced))
    is_along_rows = not is_alone and fastest_axis(paces, shape, range(len(shape))) in reduced
    groups = [kept, reduced if is_alone else by_stride(paces, reduced)]
    (body, lead), (outer, inner) = merge_axes((body, lead), shape, groups)

    if is_along_rows:
        axis = len(outer) + len(inner) - 1
        width, lanes = 1, widest_lanes(body, lead, axis, inner[-1], _MOST_LANES)
        body = with_lanes(body, axis, lanes)
    else:
        body, outer, lanes = in_vectors(body, lead, outer, _MOST_LANES)
        width = lanes
    results, loads = prod(outer) // width, depth * width // lanes
    program.reaches(prod(outer), depth * (_UNROLLED + 1))

    def add(
        body: ReductionBody, space: Space, lanes: int, launch: _Launch, *stores: Pointer
    ) -> None:
        work = Work(Space.of(outer), space, Fixed(width), Fixed(lanes), launch.teams)
        program.step(reduce_in_teams, launch.blocks * launch.splits, THREADS, work, body, stores)

    wanted = _BLOCKS_PER_MULTIPROCESSOR * program.device.driver.multiprocessors
    first = _Launch(results)
    if not is_alone:
        first = _Launch.of(results, loads, wanted, row_lanes=lanes if is_along_rows else 0)
    space = Space.fixed(inner) if is_unrolled and depth else Space.of(inner)
    if first.splits == 1:
        add(body, space, lanes, first)
        return
    sizes = (first.splits, prod(outer))
    stores = [program.scratch(TensorSpec(sizes, dtype)).base for _, dtype in body.reducer.identity]
    add(body, space, lanes, first, *stores)
    second = _Launch.of(results, first.splits, wanted, may_split=False)
    add(_Partials(body, tuple(stores), sizes[1]), Space.of(sizes[:1]), width, second)


def are_cached_rows(shape: Sequence[int], reduced: Sequence[int], *views: View) -> bool:
    """Whether each result's elements are neighbours in all the views, and few enough for a team."""
    axes = range(len(shape))
    is_short = 1 < prod(shape[axis] for axis in reduced) <= THREADS * _LONGEST_RUN
    return is_short and all(fastest_axis(strides_of(v), shape, axes) in reduced for v in views)


def add_passes(
    program: Program,
    bodies: Sequence[ReductionBody],
    writer: RowWriter,
    shape: Sequence[int],
    reduced: Sequence[int],
    lead: View,
) -> None:
    """Add one launch in which a team reduces its row with each body in turn, and then writes it."""
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    groups = [by_stride(strides_of(lead), axes) for axes in (kept, reduced)]
    (passes, lead), (outer, inner) = merge_axes(((tuple(bodies), writer), lead), shape, groups)
    axis = len(outer) + len(inner) - 1
    lanes = widest_lanes(passes, lead, axis, inner[-1], _MOST_LANES)
    loads, wanted = prod(inner) // lanes, program.device.driver.multiprocessors
    launch = _Launch.of(prod(outer), loads, wanted, lanes, _LONGEST_CACHED_RUN, may_split=False)
    program.reaches(prod(inner) * (_UNROLLED + 1))
    work = Work(Space.of(outer), Space.of(inner), Fixed(1), Fixed(lanes), launch.teams)
    program.step(pass_over_rows, launch.blocks, THREADS, work, *with_lanes(passes, axis, lanes))


class _Launch(NamedTuple):
    """The schedule of one launch."""

    results: int  # counted in vectors
    members: int = 1  # threads in a team
    splits: int = 1  # teams that share a result
    are_adjacent: bool = True  # whether a team's threads have consecutive numbers

    @classmethod
    def of(
        cls,
        results: int,
        loads: int,
        blocks: int,
        row_lanes: int = 0,
        longest_run: int = _LONGEST_RUN,
        may_split: bool = True,
    ) -> _Launch:
        """A launch of about so many blocks or more, in which neighbours read adjacent elements.

        `row_lanes` are those of each load, if a result's elements are the adjacent ones.
        """
        needed = max(ceil_div(blocks * THREADS, results), ceil_div(loads, longest_run))
        if row_lanes:
            members = max(needed, min(WARP, ceil_div(loads * row_lanes, _FEWEST_ELEMENTS)))
        elif may_split:
            members = max(
                min(needed, THREADS // _abreast(results)), THREADS // power_of_two(results)
            )
        else:
            members = needed
        members = power_of_two(min(members, THREADS, ceil_div(loads, _UNROLLED)))
        splits = min(ceil_div(needed, members), ceil_div(loads, 2 * _UNROLLED * members))
        most = max(1, _MOST_STORED_STATES // results) if may_split else 1
        return cls(results, members, min(splits, most), bool(row_lanes))

    @property
    def blocks(self) -> int:
        return ceil_div(self.results * self.members, THREADS)

    @property
    def teams(self) -> Teams | None:
        if self.members == self.splits == 1:
            return None
        bits = self.members.bit_length() - 1
        low = 0 if self.are_adjacent else THREADS.bit_length() - 1 - bits
        return Teams(low, low + bits, self.splits, Space.of([self.splits, self.blocks]))


def _abreast(results: int) -> int:
    """How many results lie side by side in a block: a warp's worth, unless many would be spare."""
    return next((n for n in (WARP, WARP // 2) if -results % n <= results // 8), WARP // 4)


class _Partials(NamedTuple):
    """The body that merges the partial states that an earlier launch left."""

    body: ReductionBody
    stores: tuple[Pointer, ...]  # for each field, [split, result]
    results: Int

    @property
    def reducer(self) -> Reducer:
        return self.body.reducer

    def accumulate(self, share: Share) -> State:
        def stored(cursor: Cursor) -> State:
            at = share.number + cursor.at[-1] * self.results
            return [(store + at).load(cursor.lanes) for store in self.stores]

        return share.accumulate(self.reducer, stored, are_states=True)

    def finish(self, cursor: Cursor, state: State) -> None:
        self.body.finish(cursor, state)


class Work(NamedTuple):
    """How threads share a reduction. Each has `width` results, and loads `lanes` at a time."""

    kept: Space
    reduced: Space
    width: int
    lanes: int
    teams: Teams | None

    def place(self, k: GpuKernel) -> _Place:
        thread, one, (kept, reduced, width, lanes, teams) = k.thread, k.integer(1), self
        split: Int = 0
        member: Int = 0
        first: Int = 0
        step: Int = 1
        if teams is None:
            slot = k.block * THREADS + thread
        else:
            split, block = teams.blocks.locate(k.block)
            bits = teams.high - teams.low
            member = (thread >> teams.low) & ((one << bits) - 1)
            slot = (thread >> teams.high << teams.low) | (thread & ((one << teams.low) - 1))
            slot += k.integer(block) * THREADS >> bits
            first, step = (k.integer(split) << bits) + member, k.integer(teams.splits) << bits

        # Spare threads repeat the last results, since all must come to the barriers.
        number, run = minimum(slot * width, kept.size - width), lanes // width
        home, is_needed = Cursor(k, kept.locate(number), width), slot * width < kept.size
        share = Share(home, number, reduced, first * run, step * run, lanes)
        return _Place(share, split, is_needed, is_needed & k.integer(member).equals(0))

    def team_state(self, body: ReductionBody, share: Share) -> State:
        state = merge_lanes(body.accumulate(share), body.reducer.merge, self.width)
        teams, k = self.teams, share.home.k
        return state if teams is None else _merged_in_team(k, body.reducer, state, teams)


class _Place(NamedTuple):
    """Where one thread stands in a reduction."""

    share: Share
    split: Int
    is_needed: Value  # false for a spare thread
    is_leader: Value  # whether it writes its team's results


def reduce_in_teams(
    k: GpuKernel, work: Work, body: ReductionBody, stores: Sequence[Pointer]
) -> None:
    """The kernel of a reduction. With `stores`, it leaves each split's state there."""
    share, split, _, is_leader = work.place(k)
    state = work.team_state(body, share)
    with k.when(is_leader):
        for store, part in zip(stores, state, strict=False):
            (store + (split * work.kept.size + share.number)).store(part)
        if not stores:
            body.finish(share.home, state)


def pass_over_rows(
    k: GpuKernel, work: Work, bodies: Sequence[ReductionBody], writer: RowWriter
) -> None:
    share, _, is_needed, is_leader = work.place(k)
    for body in bodies:
        state = work.team_state(body, share)
        with k.when(is_leader):
            body.finish(share.home, state)
        k.barrier()
    with k.when(is_needed):
        writer.write(share)


def _merged_in_team(k: GpuKernel, reducer: Reducer, state: State, teams: Teams) -> State:
    """The team's state, merged in a tree: by shuffles within a warp, and else in shared memory."""
    width, thread = state[0].lanes, k.thread
    running, theirs = Accumulator(state), list(map(Variable, state))
    exchanges = [k.shared(part.dtype, THREADS * width) for part in state]
    with k.loop(teams.low, teams.high) as bit:
        distance, mine = k.integer(1) << bit, running.state
        for is_near in k.cases(distance < WARP):
            if is_near:
                for other, part in zip(theirs, mine, strict=True):
                    other.value = k.swap(part, distance)
                continue
            for exchange, part in zip(exchanges, mine, strict=True):
                (exchange + thread * width).store(part)
            k.barrier()
            for other, exchange in zip(theirs, exchanges, strict=True):
                other.value = (exchange + (thread ^ distance) * width).load(width)
            k.barrier()
        running.update(reducer.merge, [other.value for other in theirs])
    return running.state
