"""Layers that move blocks of pixels to the batch or the channels, and back. Channels are last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilewright.errors import ShapeError
from tilewright.graph.layers.base import Apply, Composite, as_tuple
from tilewright.graph.layers.views import Reshape, Slice, Transpose
from tilewright.operations.parameters import integer


class SpaceToBatch(Composite):
    """A batch with the images' pixels at each place of a `block`. That place varies slowest."""

    block: Sequence[int] = ()

    def expand(self, apply: Apply, x: Any) -> Any:
        block, (batch, *sizes), rest = _parts(self.block, x)
        if any(size % step for size, step in zip(sizes, block, strict=True)):
            raise ShapeError(f"shape {x.shape} does not divide into blocks of {block}")
        counts, end = [n // step for n, step in zip(sizes, block, strict=True)], 2 * len(block) + 1
        pairs = (n for pair in zip(counts, block, strict=True) for n in pair)
        cells = apply(Reshape((batch, *pairs, *rest)), x)
        axes = (*range(2, end, 2), 0, *range(1, end, 2), *range(end, cells.ndim))
        shape = (batch * math.prod(block), *counts, *rest)
        return apply(Reshape(shape), apply(Transpose(axes), cells))


class BatchToSpace(Composite):
    """The inverse of `SpaceToBatch`, less a (before, after) pair of `crops` along each axis."""

    block: Sequence[int] = ()
    crops: Sequence[Sequence[int]] = ()

    def expand(self, apply: Apply, x: Any) -> Any:
        block, (images, *counts), rest = _parts(self.block, x)
        batch, rank = images // math.prod(block), len(block)
        cells = apply(Reshape((*block, batch, *counts, *rest)), x)
        pairs = (axis for i in range(rank) for axis in (rank + 1 + i, i))
        axes = (rank, *pairs, *range(2 * rank + 1, cells.ndim))
        sizes = [count * step for count, step in zip(counts, block, strict=True)]
        y = apply(Reshape((batch, *sizes, *rest)), apply(Transpose(axes), cells))
        starts = [integer("a crop", before, least=0) for before, _ in self.crops]
        ends = [
            max(size - integer("a crop", after, least=0), 0)
            for size, (_, after) in zip(sizes, self.crops, strict=True)
        ]
        return apply(Slice(starts, ends, range(1, rank + 1)), y)


class BlocksToChannels(Composite):
    """One pixel for each square of `block` by `block`, with the channels of all its pixels."""

    block: int = 1

    def expand(self, apply: Apply, x: Any) -> Any:
        (batch, height, width, channels), block = x.shape, integer("block", self.block, least=1)
        rows, columns = height // block, width // block
        cells = apply(Reshape((batch, rows, block, columns, block * channels)), x)
        shape = (batch, rows, columns, block**2 * channels)
        return apply(Reshape(shape), apply(Transpose((0, 1, 3, 2, 4)), cells))


class ChannelsToBlocks(Composite):
    """The inverse of `BlocksToChannels`."""

    block: int = 1

    def expand(self, apply: Apply, x: Any) -> Any:
        (batch, rows, columns, channels), block = x.shape, integer("block", self.block, least=1)
        cells = apply(Reshape((batch, rows, columns, block, channels // block)), x)
        shape = (batch, rows * block, columns * block, channels // block**2)
        return apply(Reshape(shape), apply(Transpose((0, 1, 3, 2, 4)), cells))


def _parts(given: Any, x: Any) -> tuple[list[int], Sequence[int], Sequence[int]]:
    """The block, the sizes of the batch and of the block's axes, and the remaining sizes."""
    block = [integer("a block's size", size, least=1) for size in as_tuple(given)]
    if len(block) >= x.ndim:
        raise ShapeError(f"blocks of {block} do not fit shape {x.shape}")
    return block, x.shape[: len(block) + 1], x.shape[len(block) + 1 :]
