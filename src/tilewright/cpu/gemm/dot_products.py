"""Narrow types on dot-product instructions: a 32-bit word holds several steps of the depth.

The weights lose their zero points as they are packed. The data's zero point stays in the products,
and a last row of each packed matrix holds the compensation that takes it out again.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.cpu.gemm.packing import PanelPacker
from tilewright.cpu.gemm.tile import Tile
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid
from tilewright.language.arguments import Fixed
from tilewright.language.dots import Dot, bfloat16_dot, integer_dot
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, DType
from tilewright.language.target import Target
from tilewright.language.values import Int, Value, ceil_div, minimum, select
from tilewright.operations.elements import is_bfloat16
from tilewright.operations.sums import IntegerSums

_SIGN_BITS = int(np.uint32(0x80808080).view(np.int32))


@dataclass(frozen=True)
class DotProduct:
    """A multiplier whose step takes one word of each row of A, and a row of words of B."""

    dot: Dot
    element: DType  # in which the data is read
    has_zero_point: bool = False

    @classmethod
    def choose(
        cls, target: Target, data: DType, weights: DType, depth: int, sums: IntegerSums | None
    ) -> DotProduct | None:
        """The best dot product for these types, or None if they are best multiplied as floats."""
        if sums is None:
            dot = bfloat16_dot(target) if is_bfloat16(data) and data == weights else None
            return cls(dot, data) if dot and depth >= dot.depth else None
        is_centred = set(sums.w_zero_points) == {_middle(weights)}
        dot = integer_dot(target, data, np.dtype(np.int8 if is_centred else np.int16))
        element = data if dot.left.itemsize == 1 else dot.left
        return cls(dot, element, _zero_point(dot, element, sums) != 0)

    def rows(self, depth: int) -> int:
        """The number of rows of one packed matrix."""
        return ceil_div(depth, self.dot.depth) + int(self.has_zero_point)

    def left(self, tile: Tile, place: Pointer) -> Value:
        """One word in every lane. Turning its sign bits moves bytes between int8 and uint8."""
        word = place.cast(I32)[0].broadcast(tile.lanes)
        return word if self.element == self.dot.left else word ^ _SIGN_BITS

    def right(self, tile: Tile, line: Pointer) -> list[Value]:
        return [(line + v * tile.lanes).load(tile.lanes) for v in range(tile.vectors)]

    def add(self, total: Value, left: Value, right: Value) -> Value:
        return self.dot.add(total, left, right)

    def __str__(self) -> str:
        return f"{self.dot.left} x {self.dot.right}, {self.dot.depth} to a lane"


def _middle(dtype: DType) -> int:
    return 128 if dtype == np.uint8 else 0


def _zero_point(dot: Dot, element: DType, sums: IntegerSums) -> int:
    """The data's zero point, as the instruction sees it."""
    return sums.x_zero_point + _middle(dot.left) - _middle(element)


def pack_words(
    program: Program, name: str, packer: PanelPacker, product: DotProduct, sums: IntegerSums | None
) -> Pointer:
    """The input of this name as [group, panel, tap, row, output].

    `sums` has a zero point for each output of every group, or of one group that all are like.
    """
    dot, width, rows = product.dot, packer.width, product.rows(packer.inputs)
    packer, zero_points = packer._replace(width=Fixed(width)), None  # it bounds the innermost loops
    if sums is not None:
        packer = packer.raw()
        each = np.resize(sums.w_zero_points, np.prod(packer.pieces.sizes[:-1]) + width)
        zero_points = program.constants(each, I32)
    piece = program.local(dot.sums, packer.taps * packer.pieces.steps[-1] * width)
    with program.packing(name, I32, packer.matrices * rows * width) as packed:
        packing = _Packing(dot, packer, zero_points, piece, packed, rows)
        program.step(_emit_words, packer.pieces, packing)
        if sums is not None and product.has_zero_point:
            word = np.full(dot.depth, _zero_point(dot, product.element, sums), dot.left).view(I32)
            program.step(_emit_compensation, Grid.each(packer.matrices), packing, int(word[0]))
    return packed


class _Packing(NamedTuple):
    dot: Dot
    packer: PanelPacker
    zero_points: Pointer | None  # [group, output]
    piece: Pointer  # [tap, input, output], an element to a lane
    packed: Pointer
    rows: Int


def _emit_words(k: Kernel, piece: Box, packing: _Packing) -> None:
    packer, depth, lanes = packing.packer, packing.dot.depth, k.lanes(I32)
    (*_, output, first), inputs = piece.start, piece.extent[-1]
    width, bits = packer.width, 32 // depth
    packer.read(k, piece, packing.piece, inputs * width)
    target = packing.packed + (packer.panel(piece) * packer.taps * packing.rows) * width
    channel = packer.group(piece) * packer.pieces.sizes[-2] + output
    with k.loop(packer.taps) as tap, k.loop(0, inputs, depth) as i, k.loop(0, width, lanes) as c:
        word = k.zeros(I32)
        for n in range(depth):
            row = tap * inputs + minimum(i + n, inputs - 1)
            element = (packing.piece + row * width + c).load(lanes)
            if packing.zero_points is None:
                element = element.bitcast(I32) >> bits
            else:
                element -= (packing.zero_points + channel + c).load(lanes)
            word |= select(i + n < inputs, element & ((1 << bits) - 1), 0) << (n * bits)
        (target + (tap * packing.rows + (first + i) // depth) * width + c).store(word)


def _emit_compensation(k: Kernel, box: Box, packing: _Packing, zero_word: Int) -> None:
    width, last, lanes = packing.packer.width, packing.rows - 1, k.lanes(I32)
    matrix = packing.packed + box.start[0] * packing.rows * width
    data = k.integer(zero_word).cast(I32)
    with k.loop(0, width, lanes) as c:
        total = k.variable(k.zeros(I32))
        with k.loop(last) as row:
            weights = (matrix + row * width + c).load(lanes)
            total.value = packing.dot.add(total.value, data, weights)
        (matrix + last * width + c).store(-total.value)
