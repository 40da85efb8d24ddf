"""The two ways for a block to multiply slices in shared memory: plain arithmetic, or tensor cores.

Either keeps the block's sums in registers, in bands of rows that each span all its threads.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from tilewright.cuda.products.matrices import multiply_add
from tilewright.cuda.products.staging import Panel
from tilewright.cuda.products.tiles import BlockTile
from tilewright.language.gpu import VECTOR_BYTES, WARP, GpuKernel
from tilewright.language.kernel import Variable
from tilewright.language.module import I32
from tilewright.language.values import Value


class Multiplier(ABC):
    def __init__(
        self, k: GpuKernel, tile: BlockTile, band_rows: int, vectors_per_band: int
    ) -> None:
        self.k, self.tile, self.band_rows = k, tile, band_rows
        zeros = k.constant(0, tile.sum_type, 4)
        self.sums: list[list[Variable]] = [
            [k.variable(zeros) for _ in range(vectors_per_band)]
            for _ in range(tile.rows // self.band_rows)
        ]

    @abstractmethod
    def strides(self, lines: int, is_along_depth: bool) -> tuple[int, int]:
        """The strides of a panel, padded to spread a warp's reads over shared memory's banks."""

    @abstractmethod
    def multiply(self, a: Panel, b: Panel) -> None:
        """Add the product of one slice."""

    @abstractmethod
    def results(self, band: int) -> Iterator[tuple[Value, Value, Value]]:
        """A row in the band, a column, and the sums from there on along the row."""


class Plain(Multiplier):
    """A thread has squares of 4 x 4 sums. With four of them, it does 64 FMAs for 4 loads."""

    def __init__(self, k: GpuKernel, tile: BlockTile, masks: tuple[bool, bool]) -> None:
        """`masks` says of each factor whether its zeros pass over the other."""
        down, across = _arrangement(tile, tile.threads, 4)
        self._row, column, self._masks = k.thread // across * 4, k.thread % across * 4, masks
        self._columns = [column + first for first in range(0, tile.columns, across * 4)]
        super().__init__(k, tile, down * 4, 4 * len(self._columns))

    def strides(self, lines: int, is_along_depth: bool) -> tuple[int, int]:
        return 1, lines + 4

    def multiply(self, a: Panel, b: Panel) -> None:
        sums = [[total.value for total in band] for band in self.sums]
        a, b = a.moved(self._row), b.moved(self._columns[0])
        spacing = self.tile.columns // len(self._columns)
        for depth in range(self.tile.depth):
            rights = [b.at(i * spacing, depth).load(4) for i in range(len(self._columns))]
            for number, band in enumerate(sums):
                lefts = a.at(number * self.band_rows, depth).load(4)
                for i, total in enumerate(band):
                    band[i] = multiply_add(lefts.lane(i % 4), rights[i // 4], total, self._masks)
        for variables, band in zip(self.sums, sums, strict=True):
            for variable, total in zip(variables, band, strict=True):
                variable.value = total

    def results(self, band: int) -> Iterator[tuple[Value, Value, Value]]:
        for i, total in enumerate(self.sums[band]):
            yield self._row + i % 4, self._columns[i // 4], total.value


class TensorCores(Multiplier):
    """A warp has 16 rows of each band, and adjacent columns."""

    def __init__(self, k: GpuKernel, tile: BlockTile) -> None:
        down, across = _arrangement(tile, tile.threads // WARP, 16)
        warp, self._lane, self._width = k.thread // WARP, k.thread % WARP, tile.columns // across
        self._row, self._column = warp % down * 16, warp // down * self._width
        super().__init__(k, tile, down * 16, self._width // 8)

    def strides(self, lines: int, is_along_depth: bool) -> tuple[int, int]:
        if is_along_depth:
            return self.tile.depth + VECTOR_BYTES // self.tile.dtype.itemsize, 1
        return 1, lines + 8

    def multiply(self, a: Panel, b: Panel) -> None:
        tile = self.tile
        for depth in range(0, tile.depth, tile.depth // 2):
            rights = []
            for first in range(0, self._width, 16):
                words = self._fragment(b, self._column + first, depth)
                rights += [words[0::2], words[1::2]]
            for number, band in enumerate(self.sums):
                left = self._fragment(a, self._row + number * self.band_rows, depth)
                for total, right in zip(band, rights, strict=True):
                    total.value = self.k.multiply_matrices(tile.dtype, left, right, total.value)

    def results(self, band: int) -> Iterator[tuple[Value, Value, Value]]:
        row, column = self._row + self._lane // 4, self._column + self._lane % 4 * 2
        for i, total in enumerate(self.sums[band]):
            yield row, column + 8 * i, total.value.shuffle([0, 1])
            yield row + 8, column + 8 * i, total.value.shuffle([2, 3])

    def _fragment(self, panel: Panel, line: Value, depth: int) -> list[Value]:
        """16 lines by 32 bytes, as `multiply_matrices` takes its a. That makes two of its b."""
        lane = self._lane
        if self.tile.is_tf32:
            first = panel._replace(base=panel.at(line + lane // 4, lane % 4 + depth))
            return [first.at(i % 2 * 8, i // 2 * 4)[0].bitcast(I32) for i in range(4)]
        line, deep, row = line + lane // 8 % 2 * 8, lane // 16 * 8 + depth, lane % 8
        if panel.depth_stride == 1:
            return self.k.load_matrices(panel.at(line + row, deep), transposed=False)
        return self.k.load_matrices(panel.at(line, deep + row), transposed=True)


def _arrangement(tile: BlockTile, workers: int, least: int) -> tuple[int, int]:
    """How many workers stand down and across a tile, so that they load the fewest lines.

    Each takes at least so many rows and columns.
    """
    ways = [(1 << bits, workers >> bits) for bits in range(workers.bit_length())]
    fitting = [(d, a) for d, a in ways if min(tile.rows // d, tile.columns // a) >= least]
    return min(fitting, key=lambda way: tile.rows // way[0] + tile.columns // way[1])
