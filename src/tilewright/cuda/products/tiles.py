"""The tiles that a product can be cut into, and what each is estimated to cost."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.cuda.offers import LAUNCH_SECONDS
from tilewright.cuda.products.matrices import Sizes
from tilewright.language.gpu import WARP
from tilewright.language.module import F32, F64, DType
from tilewright.language.values import ceil_div

# Rows, columns and threads. A thread has up to 64 sums, but in float64 only room for 16.
_SHAPES = ((128, 64, 128), (64, 64, 128), (128, 32, 128), (128, 16, 128), (32, 32, 64))
_FLOAT64_SHAPES = ((64, 64, 256), (32, 32, 64))
_TENSOR_CORE_SHAPES = ((128, 128, 256), *_SHAPES)  # plain sums would leave room for one such block
_SLICE_BYTES = 64  # of one line
_MOST_CHUNKS = 64  # of one split
_REGISTERS, _REGISTERS_BESIDE_SUMS = 1 << 16, 64  # of a multiprocessor; of a thread


class _Rates(NamedTuple):
    """Of one multiprocessor, fitted to the times of every tile on three networks on an H100."""

    products: float  # per second, like the next two
    lines: float  # that are staged
    results: float  # that are written
    hidden_warps: float  # how many of those that are resident are waiting at any time
    slice_seconds: float  # that no other block hides, like the next
    start_seconds: float


_PLAIN = _Rates(2.3e11, 1.4e9, 1.8e10, 0.9, 2e-7, 1.3e-6)
_TENSOR_CORES = _Rates(3e12, 1.1e9, 1.6e10, 0.9, 8e-8, 1.5e-6)
_SPLIT_RESULTS_PER_SECOND = 5e9  # written, and read again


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
    def chunk(self) -> int:
        """The depth of one running sum, whose roundings then cannot add up to 1e-4 of its terms.

        Tensor cores add 16 products at once, but truncate.
        """
        return 8192 if self.on_tensor_cores else 1024

    @property
    def sum_type(self) -> DType:
        return F32 if self.on_tensor_cores else self.dtype

    @property
    def is_tf32(self) -> bool:
        return self.on_tensor_cores and self.dtype == F32

    def transposed(self) -> BlockTile:
        return replace(self, rows=self.columns, columns=self.rows)

    def splits(self, sizes: Sizes, multiprocessors: int) -> int:
        """Into how many parts to cut the depth, which blocks then sum apart."""
        least = ceil_div(sizes.depth, _MOST_CHUNKS * self.chunk)
        most = sizes.depth // (2 * self.depth)
        filling = (n * multiprocessors // self._count(sizes) for n in (0, 1, 2, 4, 8, 16))
        options = sorted({max(1, least, min(splits, most)) for splits in filling})
        return min(options, key=lambda splits: self.seconds(sizes, splits, multiprocessors))

    def seconds(self, sizes: Sizes, splits: int, multiprocessors: int) -> float:
        """The estimate for the busiest multiprocessor, and for adding up the splits."""
        rates, area = _TENSOR_CORES if self.on_tensor_cores else _PLAIN, self.rows * self.columns
        blocks = ceil_div(self._count(sizes) * splits, multiprocessors)
        rounds = ceil_div(blocks, _REGISTERS // (area + self.threads * _REGISTERS_BESIDE_SUMS))
        slices, warps = (
            ceil_div(sizes.depth, splits * self.depth),
            blocks / rounds * self.threads / WARP,
        )
        of_slice = area * self.depth / rates.products + (self.rows + self.columns) / rates.lines
        working = (
            blocks * (slices * of_slice + area / rates.results) * (1 + rates.hidden_warps / warps)
        )
        waiting = rounds * (slices * rates.slice_seconds + rates.start_seconds)
        stored = splits * sizes.groups * sizes.rows * sizes.columns
        adding = LAUNCH_SECONDS + stored / (_SPLIT_RESULTS_PER_SECOND * multiprocessors)
        return working + waiting + (adding if splits > 1 else 0)

    def _count(self, sizes: Sizes) -> int:
        return (
            sizes.groups * ceil_div(sizes.rows, self.rows) * ceil_div(sizes.columns, self.columns)
        )


def tiles_of(dtype: DType, on_tensor_cores: bool) -> list[BlockTile]:
    """Each shape of tile for factors of a type, both ways round."""
    plain = _FLOAT64_SHAPES if dtype == F64 else _SHAPES
    shapes = _TENSOR_CORE_SHAPES if on_tensor_cores else plain
    upright = [BlockTile(*shape, dtype, on_tensor_cores) for shape in shapes]
    return list(dict.fromkeys([*upright, *(tile.transposed() for tile in upright)]))
