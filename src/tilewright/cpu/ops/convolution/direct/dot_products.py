"""Narrow types on dot-product instructions: a 32-bit word holds several input channels.

The weights lose their zero points as they are packed. That of the data stays in the products, and
a last row of each tap's weights holds what takes it out again.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.cpu.ops.convolution.weights import PanelPacker
from tilewright.cpu.threading.program import Program
from tilewright.language.arguments import Fixed
from tilewright.language.dots import Dot, bfloat16_dot, integer_dot
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, DType
from tilewright.language.values import Int, Value, ceil_div, minimum, select
from tilewright.operations.elements import is_bfloat16

_SIGN_BITS = int(np.uint32(0x80808080).view(np.int32))


@dataclass(frozen=True)
class DotProduct:
    dot: Dot
    element: DType  # in which the data is read
    has_zero_point: bool = False

    @classmethod
    def choose(cls, problem: Problem) -> DotProduct | None:
        """None if the products are those of plain floats."""
        target, sums = problem.machine.target, problem.operation.sums
        data, weights = problem.stored(problem.source), problem.stored(problem.weights)
        if sums is None:
            dot = bfloat16_dot(target) if is_bfloat16(data) and data == weights else None
            return cls(dot, data) if dot and problem.inputs >= dot.depth else None
        is_centred = set(sums.w_zero_points) == {_middle(weights)}
        dot = integer_dot(target, data, np.dtype(np.int8 if is_centred else np.int16))
        element = data if dot.left.itemsize == 1 else dot.left
        return cls(dot, element, _zero_point(problem, dot) != 0)

    def rows(self, inputs: int) -> int:
        """Of the packed weights of one tap."""
        return ceil_div(inputs, self.dot.depth) + int(self.has_zero_point)

    def read(self, data: Pointer, lanes: int) -> Value:
        """One word in every lane. Turning its sign bits moves bytes between int8 and uint8."""
        word = data.cast(I32)[0].broadcast(lanes)
        return word if self.element == self.dot.left else word ^ _SIGN_BITS

    def add(self, total: Value, data: Value, weights: Value) -> Value:
        return self.dot.add(total, data, weights)


def _middle(dtype: DType) -> int:
    return 128 if dtype == np.uint8 else 0


def _zero_point(problem: Problem, dot: Dot) -> int:
    """That of the data as the instruction sees it."""
    assert problem.operation.sums is not None
    moved = _middle(dot.left) - _middle(problem.stored(problem.source))
    return problem.operation.sums.x_zero_point + (moved if dot.left.itemsize == 1 else 0)


def pack_for_dot(
    program: Program, problem: Problem, dot_product: DotProduct, width: int
) -> Pointer:
    """The weights as [group, panel, tap, row, output]."""
    p, sums, dot = problem, problem.operation.sums, dot_product.dot
    packer, taps, rows = (
        PanelPacker.of(program, p, width),
        prod(p.window),
        dot_product.rows(p.inputs),
    )
    packer = packer._replace(width=Fixed(width))  # it bounds the innermost loops here
    matrices, zero_points = p.groups * ceil_div(p.outputs, width) * taps, None
    if sums is not None:
        packer = packer.raw()
        zero_points = program.constants([*sums.w_zero_points, *[0] * width], I32)
    piece = program.local(p.dtype, taps * packer.pieces.steps[2] * width)
    with program.packing(p.weights, I32, matrices * rows * width) as packed:
        packing = _Packing(dot_product, packer, zero_points, piece, packed, rows)
        program.numbered_step(_emit_words, packer.pieces.boxes, packing)
        if dot_product.has_zero_point:
            word = np.full(dot.depth, _zero_point(p, dot), dot.left).view(I32)
            program.numbered_step(_emit_last_row, matrices, packing, int(word[0]))
    return packed


class _Packing(NamedTuple):
    dot_product: DotProduct
    packer: PanelPacker
    zero_points: Pointer | None  # of the weights, for each channel of the result
    piece: Pointer  # [tap, input, output], an element to a lane
    packed: Pointer
    rows: Int


def _emit_words(k: Kernel, task: Value, packing: _Packing) -> None:
    packer, depth, lanes = packing.packer, packing.dot_product.dot.depth, k.lanes(I32)
    (group, output, first), (_, _, inputs) = packer.pieces.box(task)
    width, bits = packer.width, 32 // depth
    packer.read(k, task, packing.piece, inputs * width)
    target = packing.packed + (packer.panel(task) * packer.taps * packing.rows) * width
    with k.loop(packer.taps) as tap, k.loop(0, inputs, depth) as i, k.loop(0, width, lanes) as c:
        word = k.zeros(I32)
        for n in range(depth):
            row = tap * inputs + minimum(i + n, inputs - 1)
            element = (packing.piece + row * width + c).load(lanes)
            if packing.zero_points is None:
                element = element.bitcast(I32) >> bits
            else:
                channel = group * packer.pieces.sizes[1] + output + c
                element -= (packing.zero_points + channel).load(lanes)
            word |= select(i + n < inputs, element & ((1 << bits) - 1), 0) << (n * bits)
        (target + (tap * packing.rows + (first + i) // depth) * width + c).store(word)


def _emit_last_row(k: Kernel, task: Value, packing: _Packing, zero_word: Int) -> None:
    width, last, lanes = packing.packer.width, packing.rows - 1, k.lanes(I32)
    matrix, data = packing.packed + task * packing.rows * width, k.integer(zero_word).cast(I32)
    with k.loop(0, width, lanes) as c:
        total = k.variable(k.zeros(I32))
        with k.loop(last) as row:
            weights = (matrix + row * width + c).load(lanes)
            total.value = packing.dot_product.dot.add(total.value, data, weights)
        (matrix + last * width + c).store(-total.value)
