"""The choices behind one matrix product: its tile, what is copied, its blocks, and their cost."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Literal

from tilewright.cpu.gemm.accuracy import LONGEST_SUM
from tilewright.cpu.gemm.dot_products import DotProduct
from tilewright.cpu.gemm.epilogue import fits_in_tile
from tilewright.cpu.gemm.panels import SHORT_ROWS, Panels
from tilewright.cpu.gemm.sharing import share
from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.kernels.contraction import Contraction
from tilewright.kernels.grids import Grid, cut, even_step, round_up
from tilewright.language.module import I32, DType
from tilewright.language.values import ceil_div
from tilewright.lazy import lazy
from tilewright.operations.matmul import MatrixProduct

Reading = Literal["in place", "staged", "packed ahead"]


@dataclass(frozen=True)
class Schedule:
    """How one contraction is computed. Only `grid` depends on the number of threads."""

    operation: MatrixProduct
    machine: Machine
    contraction: Contraction
    is_inner: bool  # whether vectors lie along the depth, and not along the columns
    dot_product: DotProduct | None = None
    is_packed: bool = False  # whether all of B is packed before the products start
    is_prepared: bool = False

    @property
    def dtype(self) -> DType:
        """The type of the sums."""
        return I32 if self.operation.sums else self.operation.compute_type

    @property
    def lanes(self) -> int:
        return self.machine.target.lanes(self.dtype)

    @property
    def word(self) -> int:
        """The depth that one step of the tile takes."""
        return (
            self.lanes if self.is_inner else self.dot_product.dot.depth if self.dot_product else 1
        )

    @property
    def column_lanes(self) -> int:
        """The lanes that one column of the result takes in a tile."""
        return self.lanes if self.is_inner else 1

    @lazy
    def panels(self) -> Panels:
        lanes = round_up(self.contraction.columns * self.column_lanes, self.lanes)
        return Panels.choose(self.machine.target, self.dtype, lanes)

    @property
    def panel_columns(self) -> int:
        return self.panels.width // self.column_lanes

    def stored(self, name: str) -> DType:
        return (self.operation.inputs.get(name) or self.operation.outputs[name]).dtype

    @lazy
    def left(self) -> Reading:
        c, product = self.contraction, self.dot_product
        along_depth = c.steps(c.left)[2]
        if self.is_inner:
            is_ready = along_depth == 1
        elif product:
            is_whole = along_depth == 1 and c.depth[-1] % self.word == 0
            is_ready = is_whole and self.stored(c.left) == product.element
        else:
            is_strided = abs(along_depth) > 16 and c.columns > self.panels.width
            is_ready = c.left not in self.operation._converted and not is_strided
        return "in place" if is_ready else "staged"

    @lazy
    def right(self) -> Reading:
        c = self.contraction
        _, along_columns, along_depth = c.steps(c.right)
        if self.is_packed:
            return "packed ahead"
        if self.is_inner:
            return "in place" if along_depth == 1 else "staged"
        if along_columns != 1 and c.columns > 1:
            return "staged"
        is_small = c.depth[-1] * c.columns * self.dtype.itemsize <= self.machine.caches.l1 * 0.5
        is_small = is_small and c.right not in self.operation._converted
        return "in place" if is_small or c.rows <= 12 else "staged"

    @property
    def is_buffered(self) -> bool:
        """Whether tiles cannot go straight to the result."""
        c = self.contraction
        is_adjacent = c.columns == 1 or c.steps(c.result)[1] == 1
        return self.is_inner or not (is_adjacent and fits_in_tile(self.operation))

    @lazy
    def chunk(self) -> int:
        """The depth of one running sum."""
        c, depth = self.contraction, self.contraction.depth[-1]
        if self.operation.sums:
            return depth
        row_bytes = abs(c.steps(c.right)[2]) * self.stored(c.right).itemsize
        if self.is_inner:
            most = 4096
        elif (
            self.right == "in place"
            and row_bytes > 512
            and depth * row_bytes > self.machine.caches.l1
        ):
            most = 16
        else:
            most = 512 * self.word
        longest = LONGEST_SUM * self.column_lanes
        most = min(longest, max(most, ceil_div(prod(c.depth), LONGEST_SUM)))
        return even_step(depth, most, max(self.word, min(most, self.lanes)))

    @property
    def is_chunked(self) -> bool:
        return prod(self.contraction.depth) > self.chunk

    @lazy
    def band(self) -> int:
        """The rows of A that pass all panels of a block together."""
        rows = self.panels.rows * 8
        return min(rows, round_up(self.contraction.rows, SHORT_ROWS))

    @lazy
    def cycles(self) -> float:
        c, lanes, panels = self.contraction, self.lanes, self.panels
        width, depth = c.columns * self.column_lanes, prod(c.depth)
        vectors, chunks = ceil_div(width, lanes), ceil_div(depth, self.chunk)
        tall, short = divmod(c.rows + 1, panels.rows)
        step = tall * panels.rows * panels.cycles(width)
        step += short // SHORT_ROWS * SHORT_ROWS * panels.cycles(width, SHORT_ROWS)
        cycles = step * ceil_div(depth, self.word) + c.rows * vectors * chunks * rates.COPY
        if self.is_inner:
            cycles += c.rows * c.columns * rates.HORIZONTAL / 2
        if self.is_buffered:
            cycles += self._moving(c.result, 0, 1, lies_along=0 if self.is_inner else 1)
        if self.left == "staged":
            cycles += self._moving(c.left, 0, 2, lies_along=2 if self.word > 1 else None)
        if self.right != "in place" and not self.is_prepared:
            cycles += self._moving(c.right, 1, 2, lies_along=2 if self.is_inner else 1)
        specs = {**self.operation.inputs, **self.operation.outputs}
        size = sum(specs[name].nbytes for name in (c.left, c.right, c.result))
        return rates.overlapped(prod(c.batch) * cycles, rates.traffic(self.machine, size))

    def fast_axis(self, name: str, first: int, second: int) -> int:
        """Along which of two axes (row, column, depth) an array's elements lie closer together."""
        c = self.contraction
        sizes, steps = (c.rows, c.columns, c.depth[-1]), c.steps(name)
        return min(second, first, key=lambda i: (sizes[i] == 1, abs(steps[i]) or float("inf")))

    def _moving(self, name: str, first: int, second: int, lies_along: int | None) -> float:
        """The cycles to copy a matrix to or from scratch that has its vectors along one axis."""
        c, fast = self.contraction, self.fast_axis(name, first, second)
        sizes = (c.rows, c.columns, prod(c.depth))
        vectors, lines = ceil_div(sizes[fast], self.lanes), sizes[first + second - fast]
        if lies_along in (fast, None):
            return vectors * lines * rates.COPY
        return vectors * round_up(lines, self.lanes) * rates.TRANSPOSE

    @lazy
    def grid(self) -> Grid:
        """The boxes [*batch, row, column] of the tasks."""
        c, panels, caches = self.contraction, self.panels, self.machine.caches
        panel_bytes = ceil_div(self.chunk, self.word) * panels.width * self.dtype.itemsize
        is_staged = self.right == "staged"
        rows = prod(c.batch) * c.rows
        worthwhile = 2 * rates.LEAST_TASK * rows / self.cycles
        boxes, blocks = share(
            self.machine,
            panels,
            self.cycles,
            lambda volume: cut(
                (*c.batch, c.rows),
                volume,
                self.band if volume > 4 * self.band else panels.rows,
                (1,) * (len(c.batch) + 1),
            ),
            (c.columns * self.column_lanes,),
            most_rows=max(min(rows, 1024), worthwhile),
            weight_rows=12 if is_staged else 4,
            reading=0.2 if self.left == "staged" else 0.05,
            most_panels=max(1, int(caches.l2 * 0.4 / panel_bytes)),
        )
        return boxes.times(Grid((c.columns,), (blocks.steps[0] // self.column_lanes,)))

    def __str__(self) -> str:
        c = self.contraction
        facts = [
            f"{c.left} {self.left} times {c.right} {self.right}",
            f"tiles of {self.panels} along the {'depth' if self.is_inner else 'columns'}",
            *([str(self.dot_product)] if self.dot_product else []),
            f"boxes of {self.grid.steps}",
            f"bands of {self.band} rows",
            f"chunks of {self.chunk}",
        ]
        return ", ".join(facts)
