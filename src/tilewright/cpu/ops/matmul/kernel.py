"""The kernel of a matrix product: one box [*batch, row, column] of the result.

For each chunk of the depth, the box's panels of B stay in a cache while bands of A's rows pass
them. Every array is a view [*batch, row, column, *depth], with strides of 0 where it lacks
an axis.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from operator import add
from typing import NamedTuple

from tilewright.cpu.gemm.dot_products import DotProduct
from tilewright.cpu.gemm.pairs.block import PairedBlock
from tilewright.cpu.gemm.pairs.layout import ROUND
from tilewright.cpu.gemm.pairs.rows import ScaledRows
from tilewright.cpu.gemm.panels import Panels
from tilewright.cpu.gemm.product import Block, PartialSums, Prefetch, Term, batch_reduce
from tilewright.cpu.gemm.tile import InnerProduct, OuterProduct, Tile
from tilewright.cpu.gemm.upcoming import Upcoming
from tilewright.cpu.ops.matmul.factors import Factor, Lookahead, share_of_panel
from tilewright.cpu.ops.matmul.results import Result
from tilewright.kernels.grids import Box, Grid
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.values import Int, Value, ceil_div, maximum, minimum


class _Chunk(NamedTuple):
    """One chunk of the depth, for one band of rows."""

    a: View  # [row, depth]
    b: View  # [first column of a panel, depth]
    depth: Int
    is_started: Value  # whether earlier chunks have left partial sums
    is_final: Value | bool
    lookahead: Lookahead | None
    following: Pointer | None  # the packed panel that comes next, if tiles are to prefetch it
    upcoming: Upcoming = Upcoming()


class Product(NamedTuple):
    panels: Panels
    dtype: DType  # of the sums
    is_inner: bool  # whether vectors lie along the depth, and not along the columns
    is_ragged: bool  # whether the last vector of columns is not full
    dot_product: DotProduct | None
    left: Factor
    right: Factor
    result: Result
    columns: Int
    band: Int  # the rows that pass all panels together
    chunks: Grid
    unroll: int  # the steps in one round of a tile's loop
    partial: View | None  # [row, first column of a panel], if there are several chunks
    scaled: ScaledRows | None  # the band of A, if the products are paired
    fetches_panels: bool
    upcoming: Upcoming

    @property
    def _panel_columns(self) -> int:
        return self.panels.vectors if self.is_inner else self.panels.width

    @property
    def _word(self) -> int:
        return self.dot_product.dot.depth if self.dot_product else 1

    def compute(self, k: Kernel, origin: Sequence[Int], rows: Int, columns: Int) -> None:
        """result = left @ right, for so many rows and columns from an index of the result."""
        last = self.chunks.boxes - 1 if self.partial else 0
        with k.loop(last + 1) as number:
            start, (*_, depth) = self.chunks.box(number)
            b = self.right.open(k, self._in_right(origin, number), columns, depth)
            deeper = self._in_right(origin, minimum(number + 1, last))
            lookahead = self.right.lookahead(k, deeper, columns)
            beside = self.right.array.at(*origin[:-1], origin[-1] + columns)  # the next task's
            after = self.right.array.at(*deeper).unless(number >= last, beside)
            is_final = self.partial is None or number >= last
            with k.loop(0, rows, self.band) as row:
                corner = (*origin[:-2], origin[-2] + row, origin[-1])
                height = minimum(rows - row, self.band)
                a = self.left.open(k, (*corner, *start), height, depth)
                if self.scaled:
                    self.scaled.fill(k, a, height, depth)
                following = (
                    after.unless(row + height < rows, b.base) if self.fetches_panels else None
                )
                chunk = _Chunk(a, b, depth, number > 0, is_final, lookahead, following)
                partial = self.partial and self.partial.shifted(row)
                with k.outlined():
                    self._sum_band(k, chunk, corner, (height, columns), partial)
                with k.when(chunk.is_final):
                    self.result.flush(k, corner, height, columns)

    def _in_right(self, origin: Sequence[Int], chunk: Value) -> tuple[Int, ...]:
        """Where a chunk starts in B. Packed for pairs, its depth is counted in chunks."""
        return (*origin, *([chunk] if self.scaled else self.chunks.box(chunk).start))

    def _sum_band(
        self,
        k: Kernel,
        chunk: _Chunk,
        corner: Sequence[Int],
        extent: tuple[Int, Int],
        partial: View | None,
    ) -> None:
        rows, columns = extent
        with k.loop(0, columns, self._panel_columns) as column:
            sums = None
            if partial is not None:
                pitch = self.panels.width
                sums = PartialSums(partial.at(0, column), pitch, chunk.is_started, chunk.is_final)
            left = self.columns - corner[-1] - column
            for width, is_last in self._each_width(k, left <= self._panel_columns):
                last_lanes = left - (width - self.panels.lanes) if is_last else None
                upcoming = self.upcoming.for_panel(corner, rows, columns, column)
                panel = chunk._replace(b=chunk.b.shifted(column), upcoming=upcoming)
                if chunk.following:
                    beside = column + self._panel_columns
                    following = chunk.following.unless(beside < columns, chunk.b.at(beside))
                    panel = panel._replace(following=following)
                self._sum_panel(k, panel, corner, column, rows, width, last_lanes, sums)

    def _each_width(self, k: Kernel, is_last: Value) -> Iterator[tuple[int, bool]]:
        """Trace the body for each width of a tile, in lanes, and whether its last vector is cut."""
        if not self.is_ragged:
            yield from ((width, False) for width in self.panels.each_width(k, is_last))
            return
        for last in [True] if self.panels.is_single else k.cases(is_last):
            yield (self.panels.last, True) if last else (self.panels.width, False)

    def _sum_panel(
        self,
        k: Kernel,
        chunk: _Chunk,
        corner: Sequence[Int],
        column: Value,
        rows: Int,
        width: int,
        last_lanes: Int | None,
        partial: PartialSums | None,
    ) -> None:
        def tile_rows(row: Value, height: int) -> list[Int]:
            """A tile that overhangs repeats the last row."""
            return [*(row + r for r in range(height - 1)), minimum(row + height, rows) - 1]

        def blocks(row: Value, height: int) -> Iterable[Term]:
            lines, unroll = tile_rows(row, height), self.unroll if height == self.panels.rows else 1
            with k.when(chunk.is_final):
                self.result.prefetch(corner, lines, column, width)
            starts = [chunk.a.at(r) for r in lines]
            block = Block(starts, chunk.b.base, unroll=unroll, chains=self.panels.chains)
            steps = ROUND if self.scaled else unroll
            rounds = chunk.depth // (steps * self._word)
            ahead = self._prefetches(k, chunk, row, rows, steps, rounds)
            ahead += chunk.upcoming.for_tile(row, height, width, rounds)
            if self.is_inner:
                return self._inner_blocks(k, chunk, block._replace(prefetches=ahead))
            block = self._outer_block(chunk, block, last_lanes)
            if self.scaled is None:
                return [block._replace(prefetches=ahead)]
            scaled = [self.scaled.at(r) for r in lines]
            return [PairedBlock(block, scaled, self.panels.width, self.scaled.witnesses, ahead)]

        def finish(row: Value, tile: Tile) -> None:
            if self.dot_product and self.dot_product.has_zero_point:
                words = ceil_div(chunk.depth, self._word)
                tile.add(chunk.b.base + words * self.panels.width, 0)
            self.result.take(k, tile, corner, tile_rows(row, tile.rows), column, last_lanes)

        batch_reduce(k, self.panels, self.dtype, (0, rows), width, blocks, partial, finish)

    def _outer_block(self, chunk: _Chunk, block: Block, last_lanes: Int | None) -> Block:
        word = self._word
        multiplier = self.dot_product or OuterProduct(last_lanes if self.right.is_array else None)
        strides = chunk.a.strides[1] * word, chunk.b.strides[1] * word
        return block._replace(
            depth=ceil_div(chunk.depth, word), strides=strides, multiplier=multiplier
        )

    def _prefetches(
        self, k: Kernel, chunk: _Chunk, row: Value, rows: Int, steps: int, rounds: Int
    ) -> list[Prefetch]:
        """What the tile at a row fetches of B's next block, in rounds of so many steps."""
        if chunk.lookahead is not None:
            return [chunk.lookahead.take(k, rounds)]
        if chunk.following is None:
            return []
        tile, tiles = row // self.panels.rows, maximum(rows // self.panels.rows, 1)
        return share_of_panel(chunk.following, steps * self.panels.width, rounds, tile, tiles)

    def _inner_blocks(self, k: Kernel, chunk: _Chunk, block: Block) -> Iterator[Block]:
        """The whole vectors of the depth, and then what is left of it."""
        lanes, apart = self.panels.lanes, chunk.b.strides[0]
        whole, rest = chunk.depth // lanes, chunk.depth % lanes
        yield block._replace(depth=whole, strides=(lanes, lanes), multiplier=InnerProduct(apart))
        with k.when(rest > 0):
            tail = InnerProduct(apart, rest)
            yield Block(block.a, block.b + whole * lanes, offset=whole * lanes, multiplier=tail)


def emit(k: Kernel, box: Box, product: Product) -> None:
    batch, (corner, extent) = box.split(-2)
    with k.loops(*batch.extent) as index:
        product.compute(k, (*map(add, index, batch.start), *corner), *extent)
