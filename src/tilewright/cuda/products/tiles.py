"""The tiles that a product can be cut into, and what each is estimated to cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilewright.cuda.products.matrices import Sizes
from tilewright.language.module import F32, DType
from tilewright.language.values import ceil_div

_SLICE_BYTES = 64  # of one line
_LONGEST_SUM = 8192
_FEWEST_SLICES = 8  # of one split, so that its results are few beside its work
_MOST_SPLITS = 256


@dataclass(frozen=True)
class BlockTile:
    """The part of a product that one block of threads computes."""

    rows: int
    columns: int
    threads: int
    dtype: DType  # of the factors
    on_tensor_cores: bool = False
    copies: bool = True
    stages: int = 3

    @property
    def depth(self) -> int:
        return _SLICE_BYTES // self.dtype.itemsize

    @property
    def sum_type(self) -> DType:
        return F32 if self.on_tensor_cores else self.dtype

    @property
    def is_tf32(self) -> bool:
        return self.on_tensor_cores and self.dtype == F32

    def transposed(self) -> BlockTile:
        return replace(self, rows=self.columns, columns=self.rows)

    def count(self, sizes: Sizes) -> int:
        """The number of tiles in a product."""
        return (
            sizes.groups * ceil_div(sizes.rows, self.rows) * ceil_div(sizes.columns, self.columns)
        )


def count_splits(sizes: Sizes, tile: BlockTile, multiprocessors: int) -> int:
    wanted = max(2 * multiprocessors // tile.count(sizes), ceil_div(sizes.depth, _LONGEST_SUM))
    return max(1, min(wanted, sizes.depth // (_FEWEST_SLICES * tile.depth), _MOST_SPLITS))
