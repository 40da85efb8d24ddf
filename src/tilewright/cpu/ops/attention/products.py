"""Attention's two kinds of product: rows times the transposed keys, and weights times rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.cpu.blocks.transfer import transfer
from tilewright.cpu.gemm.panels import SHORT_ROWS, Panels
from tilewright.cpu.gemm.product import Block, PartialSums, Prefetch, batch_reduce
from tilewright.cpu.gemm.tile import InnerProduct, OuterProduct, Tile
from tilewright.cpu.ops.attention.matrices import ROWS_AHEAD, Matrix, Rows
from tilewright.kernels.grids import Box
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import lane_totals
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, fma, minimum, select


class PackedKeys(NamedTuple):
    """The rows of k or v, a block at a time, as the columns of panels in scratch."""

    rows: Rows
    panels: Panels
    packed: Pointer  # [panel, column of the array, key]

    def load(self, k: Kernel, first: Int, count: Int) -> None:
        rows, width = self.rows, self.panels.width
        ahead = 2 * ROWS_AHEAD * rows.pitch, None
        with k.loop(0, count, width) as key:
            target = View(self.packed + key * rows.size, (1, width), (1, 0))
            extents = minimum(count - key, width), rows.size
            transfer(k, extents, rows.block(first + key), target, order=(0, 1), ahead=ahead)

    def multiply(self, k: Kernel, left: Matrix, box: Box, product: Matrix) -> None:
        """product = left @ keys.T, in whole vectors, for a box whose keys are loaded."""
        panels, depth, (rows, keys) = self.panels, self.rows.size, box.extent

        def blocks(row: Value, height: int) -> Iterator[Block]:
            starts = [left.at(row + r) for r in range(height)]
            yield Block(starts, self.packed + key * depth, depth, (1, panels.width))

        with k.outlined(), k.loop(0, keys, panels.width) as key:
            vectors = minimum(k.integer(ceil_div(keys - key, panels.lanes)), panels.vectors)
            sums = PartialSums(product.base + key, product.pitch, is_started=False)
            for count in range(1, panels.vectors + 1):
                with k.when(vectors.equals(count)):
                    columns = count * panels.lanes
                    batch_reduce(k, panels, left.base.dtype, (0, rows), columns, blocks, sums)


class KeysInPlace(NamedTuple):
    """The keys where they lie, for too few rows to pay for packing them."""

    rows: Rows  # whose size is compiled in
    panels: Panels  # a vector of the tile takes one key

    def load(self, k: Kernel, first: Int, count: Int) -> None:
        pass

    def multiply(self, k: Kernel, left: Matrix, box: Box, product: Matrix) -> None:
        panels, pitch, lanes = self.panels, self.rows.pitch, self.panels.lanes
        first, (rows, keys), whole = box.start[1], box.extent, self.rows.size // lanes

        def blocks(row: Value, height: int) -> Iterator[Block]:
            starts, place = [left.at(row + r) for r in range(height)], self.rows.at(first + key)
            ahead = [Prefetch(place + (2 * ROWS_AHEAD + i) * pitch, lanes) for i in range(count)]
            yield Block(starts, place, whole, (lanes, lanes), 0, ahead, InnerProduct(pitch))
            if rest := self.rows.size % lanes:
                tail = InnerProduct(pitch, rest)
                yield Block(starts, place + whole * lanes, offset=whole * lanes, multiplier=tail)

        def finish(row: Value, tile: Tile) -> None:
            for r, sums in enumerate(tile.sums):
                (product.at(row + r) + key).store(lane_totals([s.value for s in sums]), count)

        middle = keys - keys % panels.vectors
        for start, stop, count in (0, middle, panels.vectors), (middle, keys, 1):
            with k.outlined(), k.loop(start, stop, count) as key:
                dtype, columns = left.base.dtype, count * lanes
                batch_reduce(k, panels, dtype, (0, rows), columns, blocks, None, finish)


class Sums(NamedTuple):
    """Weighted sums of rows, in scratch."""

    matrix: Matrix
    size: Int  # of a row
    panels: Panels

    def below(self, row: Int) -> Sums:
        return self._replace(matrix=self.matrix.below(row))


class Weights(NamedTuple):
    """A block of weights or its transpose, as the left factor of a product."""

    base: Pointer
    strides: tuple[Int, Int]  # from row to row, and along the depth
    rows: Int
    depth: Int

    @classmethod
    def of(cls, block: Matrix, box: Box) -> Weights:
        return cls(block.base, (block.pitch, 1), *box.extent)

    @property
    def transposed(self) -> Weights:
        return Weights(self.base, (self.strides[1], self.strides[0]), self.depth, self.rows)

    def combine(self, k: Kernel, rows: Matrix, sums: Sums, adds: bool = True) -> None:
        """sums += weights @ rows. A weight of 0 passes over a row, even one that is not finite."""
        if rows.is_finite is None:
            self._multiply(k, rows, sums, _SkippingZeros, adds)
            return
        lanes = sums.panels.lanes
        seldom = sums._replace(panels=Panels(SHORT_ROWS, 1, lanes, lanes, False, is_exact=True))
        for is_finite in k.cases(rows.is_finite):
            way = (sums, OuterProduct) if is_finite else (seldom, _SkippingZeros)
            self._multiply(k, rows, *way, adds)

    def _multiply(
        self, k: Kernel, rows: Matrix, sums: Sums, kind: type[OuterProduct], adds: bool
    ) -> None:
        matrix, size, panels = sums

        def blocks(row: Value, height: int) -> Iterator[Block]:
            starts = [self.base + (row + r) * self.strides[0] for r in range(height)]
            lines = range(0, width, panels.lanes) if rows.is_finite is None else ()
            ahead = [Prefetch(rows.at(ROWS_AHEAD) + (column + i), rows.pitch) for i in lines]
            strides, multiplier = (self.strides[1], rows.pitch), kind(width % panels.lanes or None)
            yield Block(starts, rows.base + column, self.depth, strides, 0, ahead, multiplier)

        with k.outlined(), k.loop(0, size, panels.width) as column:
            partial = PartialSums(matrix.base + column, matrix.pitch, adds)
            for width in panels.each_width(k, column + panels.width >= size):
                batch_reduce(k, panels, matrix.base.dtype, (0, self.rows), width, blocks, partial)


class _SkippingZeros(OuterProduct):
    def add(self, total: Value, left: Value, right: Value) -> Value:
        return select(left.equals(0), total, fma(left, right, total))
