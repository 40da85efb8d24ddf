"""The two ways for a block to multiply slices in shared memory: plain arithmetic, or tensor cores.

Either keeps the block's sums in registers, in bands of rows that each span all its threads.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.cuda.convolution.staging import Panel
from tilewright.language.gpu import VECTOR_BYTES, WARP, GpuKernel
from tilewright.language.kernel import Variable
from tilewright.language.module import F32, I32, DType
from tilewright.language.values import Value, fma

_SLICE_BYTES = 64  # of one line


@dataclass(frozen=True)
class BlockTile:
    """The part of a product that one block of threads computes."""

    rows: int
    columns: int
    threads: int
    dtype: DType  # of the factors
    on_tensor_cores: bool = False

    @property
    def depth(self) -> int:
        return _SLICE_BYTES // self.dtype.itemsize

    @property
    def sum_type(self) -> DType:
        return F32 if self.on_tensor_cores else self.dtype

    @property
    def is_tf32(self) -> bool:
        return self.on_tensor_cores and self.dtype == F32


class Multiplier(ABC):
    band_rows: int

    def __init__(self, k: GpuKernel, tile: BlockTile, vectors_per_band: int) -> None:
        self.k, self.tile, zeros = k, tile, k.constant(0, tile.sum_type, 4)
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

    band_rows = 64

    def __init__(self, k: GpuKernel, tile: BlockTile) -> None:
        across = tile.threads * 4 // self.band_rows
        self._row, column = k.thread // across * 4, k.thread % across * 4
        self._columns = [column + first for first in range(0, tile.columns, across * 4)]
        super().__init__(k, tile, 4 * len(self._columns))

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
                    band[i] = fma(lefts.lane(i % 4), rights[i // 4], total)
        for variables, band in zip(self.sums, sums, strict=True):
            for variable, total in zip(variables, band, strict=True):
                variable.value = total

    def results(self, band: int) -> Iterator[tuple[Value, Value, Value]]:
        for i, total in enumerate(self.sums[band]):
            yield self._row + i % 4, self._columns[i // 4], total.value


class TensorCores(Multiplier):
    """Each band is two warps high. A warp has 16 rows of it, and adjacent columns."""

    band_rows = 32

    def __init__(self, k: GpuKernel, tile: BlockTile) -> None:
        warp, self._lane = k.thread // WARP, k.thread % WARP
        self._width = tile.columns // (tile.threads // WARP // 2)
        self._row, self._column = warp % 2 * 16, warp // 2 * self._width
        super().__init__(k, tile, self._width // 8)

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
