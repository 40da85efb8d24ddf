"""Passes across rows: output row j combines the source rows from j on, element by element."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple, TypeAlias

from tilewright.cpu.blocks.products import add_products
from tilewright.kernels.reducers import Extreme, Sum, initial_state
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.tails import load_first
from tilewright.language.values import Int, Value, minimum, select

MOST_VECTORS = 8  # in any tile
NO_ROW = 1 << 62  # in a table of rows, one that is all padding

Counts: TypeAlias = Sequence[Int]  # the lanes that count in each vector of a tile
Vectors: TypeAlias = list[Value]


class Rows(NamedTuple):
    """The rows that a pass reads. They lie `step` apart, or so do their offsets in a table."""

    k: Kernel
    reducer: Sum | Extreme
    base: Pointer
    step: Int
    table: Pointer | None = None
    fill: Pointer | None = None  # a tile of what `NO_ROW` holds
    stride: Int = 1
    item: Callable[[Value], Value] | None = None  # of an element, where these are the source's own

    @property
    def lanes(self) -> int:
        return self.k.lanes(self.reducer.dtype)

    def read(self, row: Int, column: Int, counts: Counts) -> Vectors:
        offset = row * self.step if self.table is None else self.table[row * self.step]
        start, stride = self.base + offset + column * self.stride, self.stride
        if self.fill is not None:
            is_padding = self.k.integer(offset).equals(NO_ROW)
            start = start.unless(is_padding, self.fill)
            stride = stride if isinstance(stride, int) else select(is_padding, 0, stride)
        places = [start + v * self.lanes * stride for v in range(len(counts))]
        if self.item is None:
            return [place.load(self.lanes) for place in places]
        pairs = zip(places, counts, strict=True)
        stored = (load_first(self.k, place, self.lanes, count, stride) for place, count in pairs)
        return [self.item(start.decode(each, self.reducer.dtype)) for each in stored]

    def tiles(self, length: Int, vectors: int) -> Iterator[tuple[Value, Counts]]:
        """Cover the rows with tiles, then single vectors. Scratch is read in whole ones."""
        return tiles(self.k, length, self.lanes, vectors, is_exact=self.item is not None)

    def merge(self, a: Vectors, b: Vectors) -> Vectors:
        return [self.reducer.merge([x], [y])[0] for x, y in zip(a, b, strict=True)]


class Weigh(NamedTuple):
    """Sums of weighted rows. A tile of several output rows loads each source row once."""

    rows: int  # at most the taps
    vectors: int
    weights: Int  # where this axis's lie among all

    def emit(self, source: Rows, taps: Int, target: Target, weights: Pointer | None) -> None:
        assert weights is not None
        for column, counts in source.tiles(target.length, self.vectors):
            tile = self._tile(source, taps, column, counts, weights + self.weights)
            for row, vectors in enumerate(tile):
                store(target.at(row) + column, vectors)

    def _tile(
        self, source: Rows, taps: Int, column: Value, counts: Counts, weights: Pointer
    ) -> list[Vectors]:
        k, rows = source.k, self.rows
        sums = [[k.variable(k.zeros(weights.dtype)) for _ in counts] for _ in range(rows)]

        def add(row: Int, readers: range) -> None:
            vectors = source.read(row, column, counts)
            for r in readers:
                weight = (weights + row)[-r].broadcast(source.lanes)
                add_products(k, weight, list(zip(sums[r], vectors, strict=True)))

        for row in range(rows - 1):
            add(row, range(row + 1))
        with k.loop(rows - 1, taps) as shared:
            add(shared, range(rows))
        for row in range(rows - 1):
            add(taps + row, range(row + 1, rows))
        return [[total.value for total in row] for row in sums]


class Fold(NamedTuple):
    """Short windows: the runs of `Scan`, for a block of rows that stays in registers."""

    rows: int  # at most the taps
    vectors: int

    def emit(self, source: Rows, taps: Int, target: Target, weights: Pointer | None) -> None:
        k, last = source.k, self.rows - 1
        for column, counts in source.tiles(target.length, self.vectors):
            shared = [k.variable(vector) for vector in source.read(last, column, counts)]
            with k.loop(self.rows, taps) as row:
                merged = source.merge([v.value for v in shared], source.read(row, column, counts))
                for variable, value in zip(shared, merged, strict=True):
                    variable.value = value
            above = (source.read(r, column, counts) for r in reversed(range(last)))
            *suffixes, whole = accumulate(above, source.merge, initial=[v.value for v in shared])
            store(target.base + column, whole)
            below = (source.read(taps + r, column, counts) for r in range(last))
            runs = zip(reversed(suffixes), accumulate(below, source.merge), strict=True)
            for r, (suffix, prefix) in enumerate(runs, start=1):
                store(target.at(r) + column, source.merge(suffix, prefix))


class Scan(NamedTuple):
    """Van Herk's method, for a block of as many rows as taps, at a cost that is the same for any.

    Each window is a suffix of the block and a prefix of the next. Nothing is subtracted, so a NaN
    or a huge value reaches only the windows that hold it.
    """

    group: int  # the rows that pass through registers between visits to the carry
    vectors: int
    carry: Pointer  # a row of scratch

    def emit(self, source: Rows, taps: Int, target: Target, weights: Pointer | None) -> None:
        def keep_suffix(row: Int, column: Value, run: Vectors) -> None:
            store(target.at(minimum(row, target.rows - 1)) + column, run)

        def add_prefix(row: Int, column: Value, run: Vectors) -> None:
            place = target.at(row - taps + 1) + column
            store(place, source.merge(_load_like(place, run), run))

        self._scan(source, taps - 1, -1, taps, target.length, keep_suffix)
        self._scan(source, taps, 1, target.rows - 1, target.length, add_prefix)

    def _scan(
        self,
        source: Rows,
        first: Int,
        direction: int,
        rows: Int,
        length: Int,
        use: Callable[[Int, Value, Vectors], None],
    ) -> None:
        """Hand on the run from the first row up to each of so many."""
        k, (identity,) = source.k, initial_state(source.k, source.reducer, source.lanes)
        with k.loop(0, length, source.lanes) as column:
            (self.carry + column).store(identity)
        grouped = rows - rows % self.group
        for start, stop, group in (0, grouped, self.group), (grouped, rows, 1):
            with k.loop(start, stop, group) as done:
                numbers = [first + direction * (done + i) for i in range(group)]
                for column, counts in source.tiles(length, self.vectors):
                    run = _load_like(self.carry + column, [identity] * len(counts))
                    runs = _runs(source, run, (source.read(row, column, counts) for row in numbers))
                    for row, run in zip(numbers, runs, strict=True):
                        use(row, column, run)
                    store(self.carry + column, run)


class Target(NamedTuple):
    """The rows of scratch that a pass writes, in whole vectors."""

    base: Pointer
    step: Int
    rows: Int
    length: Int

    def at(self, row: Int) -> Pointer:
        return self.base + row * self.step


Method: TypeAlias = Weigh | Fold | Scan


def tiles(
    k: Kernel, length: Int, lanes: int, vectors: int, is_exact: bool
) -> Iterator[tuple[Value, Counts]]:
    """Loops over range(length): by tiles of whole vectors, and then by single ones."""
    whole = length - length % (vectors * lanes) if vectors > 1 else 0
    if vectors > 1:
        with k.loop(0, whole, vectors * lanes) as column:
            yield column, [lanes] * vectors
    if is_exact:
        for column, count in k.strips(length - whole, lanes):
            yield column + whole, [count]
    else:
        with k.loop(whole, length, lanes) as column:
            yield column, [lanes]


def store(place: Pointer, vectors: Vectors) -> None:
    for v, vector in enumerate(vectors):
        (place + v * vector.lanes).store(vector)


def _runs(source: Rows, carried: Vectors, rows: Iterator[Vectors]) -> Iterator[Vectors]:
    """A run, carried on over each of some rows. A sum's carry is rounded once for all of them."""
    if isinstance(source.reducer, Sum):
        return (source.merge(carried, run) for run in accumulate(rows, source.merge))
    return islice(accumulate(rows, source.merge, initial=carried), 1, None)


def _load_like(place: Pointer, vectors: Vectors) -> Vectors:
    return [(place + v * vector.lanes).load(vector.lanes) for v, vector in enumerate(vectors)]
