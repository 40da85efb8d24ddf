"""Instructions that multiply several narrow elements in each 32-bit lane, and add them to a sum.

LLVM ends the process on meeting one that the target lacks, so each is tied to a feature.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright.language.module import F32, I32, DType, type_name
from tilewright.language.target import Target
from tilewright.language.values import Value, fma
from tilewright.operations.elements import bfloat16, is_bfloat16

_U8, _I8, _I16 = np.dtype(np.uint8), np.dtype(np.int8), np.dtype(np.int16)


class _Instruction(NamedTuple):
    feature: str
    vector_bytes: int
    intrinsic: str
    accumulates: bool = True
    takes_words: bool = False  # as in LLVM 20, whose form of the intrinsic later ones still read


# By the types of the two factors, best first.
_INTEGER_INSTRUCTIONS: dict[tuple[DType, DType], list[_Instruction]] = {
    (_U8, _I8): [
        _Instruction("avx512vnni", 64, "x86.avx512.vpdpbusd.512", takes_words=True),
        _Instruction("avxvnni", 32, "x86.avx512.vpdpbusd.256", takes_words=True),
        _Instruction("i8mm", 16, "aarch64.neon.usdot.v4i32.v16i8"),
    ],
    (_I8, _I8): [_Instruction("dotprod", 16, "aarch64.neon.sdot.v4i32.v16i8")],
    # Bytes are widened for these, since x86's older product of bytes saturates.
    (_I16, _I16): [
        _Instruction("avx512bw", 64, "x86.avx512.pmaddw.d.512", accumulates=False),
        _Instruction("avx2", 32, "x86.avx2.pmadd.wd", accumulates=False),
        _Instruction("sse2", 16, "x86.sse2.pmadd.wd", accumulates=False),
    ],
}
_BFLOAT16_INSTRUCTIONS = [
    _Instruction("avx512bf16", 64, "x86.avx512bf16.dpbf16ps.512"),
    _Instruction("bf16", 16, "aarch64.neon.bfdot.v4f32.v8bf16"),
]


@dataclass(frozen=True)
class Dot:
    """sums[lane] += sum over i below `depth` of left[lane, i] * right[lane, i]

    Both factors are int32 values whose lanes each hold `depth` elements, as they lie in memory.
    Integer sums wrap and never saturate. The bfloat16 instructions take denormals for zero.
    """

    left: DType
    right: DType
    instruction: _Instruction | None  # without one, the work is done an element at a time

    @property
    def depth(self) -> int:
        return I32.itemsize // self.left.itemsize

    @property
    def sums(self) -> DType:
        return F32 if is_bfloat16(self.left) else I32

    def add(self, total: Value, left: Value, right: Value) -> Value:
        left, right = left.broadcast(total.lanes), right.broadcast(total.lanes)
        if self.instruction is None:
            for i in range(self.depth):
                a, b = _element(left, self.left, i), _element(right, self.right, i)
                total = fma(a, b, total) if self.sums == F32 else total + a * b
            return total
        module, name = total.module, f"llvm.{self.instruction.intrinsic}"
        element = "bfloat" if self.sums == F32 else type_name(self.left)
        packed = f"<{total.lanes * self.depth} x {element}>"
        packed = left.type if self.instruction.takes_words else packed
        operands = [(packed, module.let(f"bitcast {x.typed} to {packed}")) for x in (left, right)]
        if self.instruction.accumulates:
            operands.insert(0, (total.type, total.ir))
        result = Value(module, module.call(total.type, name, operands), self.sums, total.lanes)
        return result if self.instruction.accumulates else total + result

    def plain(self) -> Dot:
        """The same dot product in a form that any target runs."""
        return replace(self, instruction=None)


def integer_dot(target: Target, left: DType = _U8, right: DType = _I8) -> Dot:
    """The best exact dot product for bytes on the left, and int8 or int16 on the right.

    It may ask for bytes of the other sign on the left, or for int16 on both sides.
    """
    wide_enough = (types for types in _INTEGER_INSTRUCTIONS if types[1].itemsize >= right.itemsize)
    options = sorted(wide_enough, key=lambda types: types != (left, right))
    found = (_find(target, *types, _INTEGER_INSTRUCTIONS[types]) for types in options)
    return next(filter(None, found), Dot(_I16, _I16, None))


def bfloat16_dot(target: Target) -> Dot | None:
    """The target's bfloat16 dot product, or None where widening to float32 is the quickest way."""
    return _find(target, bfloat16(), bfloat16(), _BFLOAT16_INSTRUCTIONS)


def _find(target: Target, left: DType, right: DType, options: list[_Instruction]) -> Dot | None:
    for instruction in options:
        if instruction.feature in target.imitated:
            return Dot(left, right, None)
        if target.has(instruction.feature) and instruction.vector_bytes == target.vector_bytes:
            return Dot(left, right, instruction)
    return None


def _element(words: Value, dtype: DType, index: int) -> Value:
    """Element `index` of each 32-bit lane, in the type of the accumulator."""
    bits = 8 * dtype.itemsize
    if dtype.kind == "u":
        return (words >> (index * bits)) & ((1 << bits) - 1)
    on_top = words << (32 - bits - index * bits)
    return (on_top & -(1 << bits)).bitcast(F32) if is_bfloat16(dtype) else on_top >> (32 - bits)
