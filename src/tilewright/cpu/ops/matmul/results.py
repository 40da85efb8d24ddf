"""How a task writes a matrix product: straight from registers, or through a band of scratch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from tilewright.cpu.blocks.transfer import transfer
from tilewright.cpu.gemm.tile import Tile
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import lane_totals
from tilewright.language.tails import store_first
from tilewright.language.values import Int, Value
from tilewright.runtime.arrays import CACHE_LINE


class Result(NamedTuple):
    """The result with its epilogue, whose arrays are indexed [*batch, row, column]."""

    target: View
    epilogue: Epilogue
    buffer: View | None  # [row, column] of one band; its vectors lie as those of the tiles do
    is_prefetched: bool = False  # whether a tile takes long enough to fetch its place meanwhile

    def prefetch(self, corner: Sequence[Int], rows: Sequence[Int], column: Int, width: int) -> None:
        """Fetch the lines that a tile will be stored to, while it is summed."""
        if self.buffer is None and self.is_prefetched:
            target = self._at(corner).target
            lanes = [*range(0, width, CACHE_LINE // target.base.dtype.itemsize), width - 1]
            for row, lane in product(rows, lanes):
                target.at(row, column + lane).prefetch()

    def take(
        self,
        k: Kernel,
        tile: Tile,
        corner: Sequence[Int],
        rows: Sequence[Int],
        column: Int,
        last_lanes: Int | None,
    ) -> None:
        """Take a complete tile. Its rows and its first column count from a corner of the band."""
        if self.buffer is None:
            self._at(corner)._store(k, tile, rows, column, last_lanes)
        elif self.buffer.fast == 1:
            tile.store(self.buffer.at(rows[0], column), self.buffer.strides[0])
        else:
            for v in range(tile.vectors):
                sums = [row[v].value for row in tile.sums]
                for r in range(0, tile.rows, tile.lanes):
                    totals = lane_totals(sums[r : r + tile.lanes])
                    self.buffer.at(rows[0] + r, column + v).store(totals)

    def flush(self, k: Kernel, corner: Sequence[Int], rows: Int, columns: Int) -> None:
        """Write the band that starts at an index of the result."""
        if self.buffer is not None:
            target, epilogue, *_ = self._at(corner)
            transfer(k, (rows, columns), self.buffer, target, epilogue)

    def _at(self, corner: Sequence[Int]) -> Result:
        """The same result, indexed [row, column] from a corner."""

        def matrix(view: View) -> View:
            return view._replace(base=view.at(*corner), strides=view.strides[-2:])

        return Result(matrix(self.target), self.epilogue.with_operands(matrix), self.buffer)

    def _store(
        self, k: Kernel, tile: Tile, rows: Sequence[Int], column: Int, last_lanes: Int | None
    ) -> None:
        def read(index: tuple[Int, Int], count: Int, view: View) -> Value:
            return view.at(*index).load(tile.lanes, count, view.strides[1])

        finished = []
        for r, lane, value in tile:
            is_cut = last_lanes is not None and lane + tile.lanes == tile.vectors * tile.lanes
            index, count = (rows[r], column + lane), last_lanes if is_cut else tile.lanes
            assert count is not None
            finished.append((index, count, self.epilogue.apply(value, partial(read, index, count))))
        for index, count, value in finished:  # only now, since an operand may be the target
            place = self.target.at(*index)
            store_first(k, place, place.encode(value), count)
