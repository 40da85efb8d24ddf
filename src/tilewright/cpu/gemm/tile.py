"""The one hot loop: a tile of sums that stays in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.target import Target
from tilewright.language.values import Int, Value, ceil_div, fma

# (vectors, rows) by the number of registers, best first. 6 x 4 takes 24 sums, 4 vectors and a
# broadcast, for 10 loads per 24 FMAs. Rows stop at 8, since each takes a pointer.
_SHAPES = {32: ((4, 6), (3, 8), (5, 5), (2, 8), (1, 8)), 16: ((2, 6), (3, 4), (1, 8))}
_SUMS_IN_FLIGHT = 8  # with fewer, each FMA waits for the one before
TILES_AHEAD = 3  # how far prefetching runs in front
SHORT_ROWS = 2  # of the tile that finishes a run


class Product(Protocol):
    """How a tile reads a scalar into every lane, and adds its product with a vector to a sum."""

    def read(self, data: Pointer, lanes: int) -> Value: ...

    def add(self, total: Value, data: Value, weights: Value) -> Value: ...


class _OfFloats:
    def read(self, data: Pointer, lanes: int) -> Value:
        return data[0].broadcast(lanes)

    def add(self, total: Value, data: Value, weights: Value) -> Value:
        return fma(data, weights, total)


class Tile:
    """sums[r][v] += scalar[r] * vector[v]"""

    def __init__(
        self, k: Kernel, dtype: DType, rows: int, vectors: int, product: Product | None = None
    ) -> None:
        self.k, self.lanes, self.vectors = k, k.lanes(dtype), vectors
        self._product = product or _OfFloats()
        self.sums = [[k.variable(k.zeros(dtype)) for _ in range(vectors)] for _ in range(rows)]

    def add(self, rows: Sequence[Pointer], offset: Int, line: Pointer) -> None:
        """One step: the scalars lie at `offset` in their rows, and the vectors along `line`."""
        vectors = [(line + v * self.lanes).load(self.lanes) for v in range(self.vectors)]
        for row, sums in zip(rows, self.sums, strict=True):
            scalar = self._product.read(row + offset, self.lanes)
            for total, vector in zip(sums, vectors, strict=True):
                total.value = self._product.add(total.value, scalar, vector)
            self.k.scheduling_barrier([total.value for total in sums])

    def __iter__(self) -> Iterator[tuple[int, int, Value]]:
        """Each sum, after its row and its first lane."""
        for r, sums in enumerate(self.sums):
            for v, total in enumerate(sums):
                yield r, v * self.lanes, total.value

    def absorb(self, block: Pointer, pitch: Int) -> None:
        """Add sums that were kept in memory. Each part starts from zero, which limits the error."""
        for r, sums in enumerate(self.sums):
            for v, total in enumerate(sums):
                total.value += (block + r * pitch + v * self.lanes).load(self.lanes)

    def keep(self, block: Pointer, pitch: Int) -> None:
        for r, lane, value in self:
            (block + r * pitch + lane).store(value)

    def after_last_chunk(
        self, block: Pointer | None, pitch: Int, first: Value, is_last: Value
    ) -> Iterator[None]:
        """Add what earlier chunks kept in the block. The body runs only after the last chunk.

        `first` is where this chunk starts. Without a block, there is just one.
        """
        if block is None:
            yield
            return
        with self.k.when(first > 0):
            self.absorb(block, pitch)
        for last in self.k.cases(is_last):
            if last:
                yield
            else:
                self.keep(block, pitch)


@dataclass(frozen=True)
class Panels:
    """How a group's output channels are cut into panels, each as wide as the tile."""

    rows: int
    vectors: int
    lanes: int
    last: int  # the channels of the last panel
    is_single: bool

    @classmethod
    def choose(cls, target: Target, dtype: DType, channels: int) -> Panels:
        lanes = target.lanes(dtype)
        needed = ceil_div(channels, lanes)

        def cost(shape: tuple[int, int]) -> float:
            whole, rest = divmod(needed, shape[0])
            return whole * step_cycles(*shape) / shape[1] + (
                rest and 0.1 + step_cycles(rest, shape[1]) / shape[1]
            )

        shapes = _SHAPES[target.registers]
        vectors, rows = min((s for s in shapes if s[0] <= needed), key=cost)
        return cls._of(rows, vectors, lanes, channels)

    @classmethod
    def _of(cls, rows: int, vectors: int, lanes: int, channels: int) -> Panels:
        width = vectors * lanes
        return cls(rows, vectors, lanes, (channels - 1) % width + 1, channels <= width)

    def narrowed(self, target: Target, channels: int) -> Panels:
        """The narrowest panels that divide these, and whose tile is still bound by arithmetic."""
        fitting = (s for s in _SHAPES[target.registers] if s[0] > 1 and self.vectors % s[0] == 0)
        vectors, rows = min(fitting, default=(self.vectors, self.rows))
        return self._of(rows, vectors, self.lanes, channels)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def each_width(self, k: Kernel, is_last: Value) -> Iterator[int]:
        """Trace the body for each number of channels that a panel can have."""
        if self.is_single or self.last == self.width:
            yield self.last
            return
        for last in k.cases(is_last):
            yield self.last if last else self.width

    def each_height(self, k: Kernel, first: Int, stop: Value) -> Iterator[tuple[Value, int]]:
        """Cover a run with tiles, as (start, rows). The last may overhang by less than 2 rows."""
        start = k.variable(first)
        for rows in (self.rows, SHORT_ROWS):
            with k.loop(start.value, stop - (rows - SHORT_ROWS), rows) as row:
                yield row, rows
                start.value = row + rows

    def cycles(self, channels: int) -> float:
        """For one row and one step of depth, over all panels."""
        whole, rest = divmod(ceil_div(channels, self.lanes), self.vectors)
        last = step_cycles(rest, self.rows) if rest else 0
        return (whole * step_cycles(self.vectors, self.rows) + last) / self.rows

    def __str__(self) -> str:
        return f"{self.rows} rows x {self.vectors} vectors"


def step_cycles(vectors: int, rows: int) -> float:
    """Two FMAs or two loads go through in a cycle, and loads slow the FMAs a little."""
    loads = vectors + rows
    return max(vectors * rows, 1.1 * loads, _SUMS_IN_FLIGHT) / 2 + 0.03 * loads
