"""How a task reads a factor of a matrix product: where it lies, or from a copy of one block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.cpu.blocks.transfer import clear, transfer
from tilewright.cpu.gemm.product import Prefetch
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel, Variable
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, minimum, select
from tilewright.runtime.arrays import CACHE_LINE


class Lookahead(NamedTuple):
    """The block that is read next, as runs of memory. Each tile prefetches a line of many runs."""

    first: Pointer
    runs: Int
    stride: Int  # from one run to the next
    length: Int  # of a run
    run: Variable  # where the next tile starts
    offset: Variable

    def take(self, k: Kernel, steps: Int) -> Prefetch:
        """The share of a tile that has so many steps. Once all is taken, it stays on one line."""
        run, offset = self.run.value, self.offset.value
        stream = Prefetch(
            self.first + (minimum(run, self.runs - 1) * self.stride + offset),
            select(run < self.runs, k.integer(self.stride), 0),
        )
        line = CACHE_LINE // self.first.dtype.itemsize
        is_done = offset >= self.length  # one line more, since runs need not start on a line
        self.offset.value = select(is_done, k.integer(0), offset + line)
        self.run.value = select(is_done, run + steps, run)
        return stream


class Staging(NamedTuple):
    """Scratch that a block is copied to. A line is a row of A or a column of B."""

    copy: View  # [line, depth] within a panel
    opened: View  # [first line of a panel, depth]
    panel: int | None  # its lines; None if the block is not cut into panels
    size: Int | None  # the elements to clear, if tiles read more than the data fills
    ahead: Int  # how far in front of the copying to prefetch, in elements

    def fill(self, k: Kernel, source: View, lines: Int, depth: Int) -> View:
        if self.size is not None:
            clear(k, self.copy.base, self.size)
        ahead = (self.ahead, None)
        if self.panel is None:
            transfer(k, (lines, depth), source, self.copy, order=source.order, ahead=ahead)
            return self.opened

        # Whole rows of the block are read in turn, if they are what lies together.
        strip = k.lanes(self.copy.base.dtype) if source.fast == 0 else depth
        with k.loop(0, depth, strip) as first, k.loop(0, lines, self.panel) as line:
            extents = minimum(lines - line, self.panel), minimum(depth - first, strip)
            target = self.copy._replace(base=self.opened.at(line, first))
            with k.when(extents[0] < self.panel):
                clear(k, target.base, extents[1] * self.panel)
            transfer(
                k, extents, source.shifted(line, first), target, order=source.order, ahead=ahead
            )
        return self.opened


class Factor(NamedTuple):
    array: View  # [*batch, row, column, *depth]
    block: View  # [line, depth]: its strides and its order within a block
    staging: Staging | None
    is_array: bool  # whether tiles read the caller's memory, and must not pass its end
    chunk: Int | None  # the depth of a block, if tiles are to prefetch the next

    def open(self, k: Kernel, index: Sequence[Int], lines: Int, depth: Int) -> View:
        """The block [line, depth] that starts at an index."""
        block = self.block._replace(base=self.array.at(*index))
        return block if self.staging is None else self.staging.fill(k, block, lines, depth)

    def lookahead(self, k: Kernel, index: Sequence[Int], lines: Int) -> Lookahead | None:
        """For tiles to prefetch the block that starts at an index."""
        if self.chunk is None:
            return None
        slow, fast = self.block.order
        extents = lines, self.chunk
        return Lookahead(
            first=self.array.at(*index),
            runs=extents[slow],
            stride=self.block.strides[slow],
            length=extents[fast],
            run=k.variable(0),
            offset=k.variable(0),
        )
