"""Winograd's inner product, which trades a multiplication for two additions.

    a0 * b0 + a1 * b1 = (a0 + b1) * (a1 + b0) - a0 * a1 - b0 * b1

The last two terms are summed once for each row of data and each column of weights. A processor
whose adders work beside its multipliers then does a pair and a plain product in the time of two
plain ones.

Adding data to weights is accurate only if they are alike in size. So the weights are scaled until
every input and every output has the same size, each input's scale moves to the data, and each row
of data is scaled too. The scales of rows and columns are put back at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import add
from typing import NamedTuple

import numpy as np

from tilewright.cpu.convolution.tile import Tile
from tilewright.cpu.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import fold
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, fma, intrinsic, maximum, select

# Two more numbers follow each row of data and each column of weights.
EXTRAS = 2
_SCALE, _CROSSED = range(EXTRAS)


class Pairs(NamedTuple):
    """In each chunk of `depth` inputs, the first `number` are paired with as many more."""

    inputs: int
    depth: int
    number: int
    padded: int  # the inputs, in whole vectors

    def multiply(
        self, tile: Tile, rows: list[Pointer], i: Value, line: Pointer, width: int
    ) -> None:
        """The `i`th pair of a chunk, and a plain product to keep the multipliers busy."""
        apart = self.number
        tile.add_pair(rows, (i, i + apart), (line, line + apart * width))
        tile.add(rows, i + 2 * apart, line + 2 * apart * width)

    def finish(self, tile: Tile, rows: list[Pointer], matrix: Pointer, width: int) -> None:
        """Turn the sums of all chunks into the products of the data and the weights as given."""
        for v in range(tile.vectors):
            column = matrix + self.inputs * width + v * tile.lanes
            scales, crossed = ((column + n * width).load(tile.lanes) for n in (_SCALE, _CROSSED))
            for row, sums in zip(rows, tile.sums, strict=True):
                balanced = sums[v].value - crossed - row[self.padded + _CROSSED]
                sums[v].value = balanced * row[self.padded + _SCALE] * scales
            tile.k.settle([sums[v].value for sums in tile.sums])

    def balance_rows(
        self,
        k: Kernel,
        source: Callable[[Value], Pointer],
        gains: Pointer,
        rows: View,
        count: Int,
        alarm: Pointer,
    ) -> None:
        """Fill rows[row, input] from the sources. Three loops keep chains of latency short."""
        dtype = rows.base.dtype
        lanes, limits = k.lanes(dtype), np.finfo(dtype)
        with k.loop(count) as r:
            start = source(r)

            def gained(c: Value, length: Int) -> Value:
                return (start + c).read(dtype, lanes, length) * (gains + c).load(lanes)

            rows.at(r)[self.padded + _SCALE] = self._fill(k, rows.at(r), gained)

        with k.loop(count) as r:
            row, boost = rows.at(r), 2.0 ** int(0.7 * limits.maxexp)
            squares, unit = k.variable(row[self.padded + _SCALE]), k.variable(k.constant(1, dtype))
            with k.when(squares.value < float(limits.tiny / limits.eps)):  # they may have vanished
                squares.value = self._fill(k, row, lambda c, _: (row + c).load(lanes) * boost)
                unit.value = 1 / boost
            with k.when(~(squares.value < float("inf"))):
                alarm.atomic("or", 1)
            size = intrinsic("sqrt", squares.value * (1 / self.inputs))
            row[self.padded + _SCALE], inverse = size * unit.value, _inverse(size)
            with k.loop(0, self.padded, lanes) as c:
                (row + c).store((row + c).load(lanes) * inverse)

        with k.loop(count) as r:
            crossed = k.variable(k.zeros(dtype))
            with k.loop(0, self.inputs, self.depth) as first:
                for i in range(0, self.number, lanes):
                    left = rows.at(r, first) + i
                    length = min(lanes, self.number - i)
                    a, b = (place.load(lanes, length) for place in (left, left + self.number))
                    crossed.value = fma(a, b, crossed.value)
            rows.at(r)[self.padded + _CROSSED] = fold(crossed.value, add)

    def _fill(self, k: Kernel, row: Pointer, make: Callable[[Value, Int], Value]) -> Value:
        """Write a row, and return the sum of its squares."""
        squares = k.variable(k.zeros(row.dtype))
        for c, length in k.whole_strips(self.inputs, k.lanes(row.dtype)):
            (row + c).store(value := make(c, length))
            squares.value = fma(value, value, squares.value)
        return fold(squares.value, add)

    def balance_weights(
        self, k: Kernel, matrix: View, outputs: Int, width: int, gains: Pointer, spare: Pointer
    ) -> None:
        """Scale matrix[panel, input, output] in place: by columns, by rows, and by columns again.

        `gains` gets each input's scale, and `spare` holds its inverse meanwhile.
        """
        dtype = gains.dtype
        lanes, zeros = k.lanes(dtype), k.zeros(dtype)

        @contextmanager
        def columns() -> Iterator[tuple[Pointer, Pointer]]:
            """A vector of columns, and their scales."""
            with k.loop(ceil_div(outputs, lanes)) as vector:
                top = matrix.at(vector * lanes // width, 0, vector * lanes % width)
                yield top, top + (self.inputs + _SCALE) * width

        with columns() as (top, scales):
            mean = k.variable(zeros)
            with k.loop(self.inputs) as i:
                mean.value = fma(abs((top + i * width).load(lanes)), 1 / self.inputs, mean.value)
            scales.store(_inverse(mean.value))

        (gains + (self.padded - lanes)).store(zeros)
        with k.loop(self.inputs) as i:
            total = k.variable(zeros)
            with columns() as (top, scales):
                weights = (top + i * width).load(lanes)
                total.value = fma(abs(weights), scales.load(lanes), total.value)
            size = fold(total.value, add) / k.integer(outputs).cast(dtype)
            # Signs at random, so that data of one sign does not pile up in the crossed terms.
            is_turned = (i * i * 40503 >> 15 & 1) > 0
            gains[i], spare[i] = (select(is_turned, -x, x) for x in (size, _inverse(size)))

        with columns() as (top, scales):
            squares, crossed, inverse = k.variable(zeros), k.variable(zeros), scales.load(lanes)
            with k.loop(self.inputs) as i:
                weights = (top + i * width).load(lanes) * inverse * spare[i]
                (top + i * width).store(weights)
                squares.value = fma(weights, weights, squares.value)
            sizes = intrinsic("sqrt", squares.value * (1 / self.inputs))
            scales.store(sizes / inverse)
            inverse = _inverse(sizes)
            with k.loop(self.inputs) as i:
                (top + i * width).store((top + i * width).load(lanes) * inverse)
            with k.loop(0, self.inputs, self.depth) as first:
                part = k.variable(zeros)
                with k.loop(first, first + self.number) as i:
                    a, b = ((top + n * width).load(lanes) for n in (i, i + self.number))
                    part.value = fma(a, b, part.value)
                crossed.value += part.value
            (scales + (_CROSSED - _SCALE) * width).store(crossed.value)


def _inverse(size: Value) -> Value:
    """It is finite, so that zeros stay zeros."""
    return 1 / maximum(size, float(np.finfo(size.dtype).tiny))
