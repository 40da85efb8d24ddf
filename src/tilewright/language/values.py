"""Run-time scalars and vectors: their arithmetic, and conversions between their types.

Python numbers mix freely with values and take their type, and a scalar beside a vector is broadcast
to its lanes. There is no fast-math: a multiplication fuses with an addition only in `fma`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NoReturn, TypeAlias, overload

import numpy as np

from tilewright.language.module import (
    BOOL,
    F32,
    F64,
    I32,
    DType,
    Module,
    literal,
    type_name,
    type_suffix,
)
from tilewright.operations.elements import is_bfloat16, is_half
from tilewright.symbolic.sizes import greater, lesser

# The instruction for signed integers, unsigned integers and floats.
_INSTRUCTIONS = {
    "+": ("add", "add", "fadd"),
    "-": ("sub", "sub", "fsub"),
    "*": ("mul", "mul", "fmul"),
    "/": (None, None, "fdiv"),
    "//": ("udiv", "udiv", None),
    "%": ("urem", "urem", None),
    "&": ("and", "and", None),
    "|": ("or", "or", None),
    "^": ("xor", "xor", None),
    "<<": ("shl", "shl", None),
    ">>": ("ashr", "lshr", None),
    "<": ("icmp slt", "icmp ult", "fcmp olt"),
    "<=": ("icmp sle", "icmp ule", "fcmp ole"),
    ">": ("icmp sgt", "icmp ugt", "fcmp ogt"),
    ">=": ("icmp sge", "icmp uge", "fcmp oge"),
    "==": ("icmp eq", "icmp eq", "fcmp oeq"),
    "!=": ("icmp ne", "icmp ne", "fcmp une"),
}


class Value:
    """A scalar or vector that exists when the kernel runs. `//` and `%` need operands >= 0."""

    __slots__ = ("dtype", "ir", "lanes", "module", "type")
    __array_ufunc__ = None  # so that NumPy scalars leave arithmetic to the reflected methods

    def __init__(self, module: Module, ir: str, dtype: DType, lanes: int = 1) -> None:
        self.module, self.ir, self.dtype, self.lanes = module, ir, dtype, lanes
        self.type = module.types[ir] = type_name(dtype, lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.ir}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a run-time value cannot steer Python: use k.when() or select()")

    def __add__(self, other: Number) -> Value:
        return self if _is_integer(other, 0, self) else _binary("+", self, other)

    def __mul__(self, other: Number) -> Value:
        return self if _is_integer(other, 1, self) else _binary("*", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Number) -> Value:
        return self if _is_integer(other, 0, self) else _binary("-", self, other)

    def __rsub__(self, other: Number) -> Value:
        return _binary("-", other, self)

    def __truediv__(self, other: Number) -> Value:
        return _binary("/", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return _binary("/", other, self)

    def __floordiv__(self, other: Int) -> Value:
        return self if _is_integer(other, 1, self) else _binary("//", self, other)

    def __rfloordiv__(self, other: int) -> Value:
        return _binary("//", other, self)

    def __mod__(self, other: Int) -> Value:
        return _binary("%", self, other)

    def __rmod__(self, other: int) -> Value:
        return _binary("%", other, self)

    def __and__(self, other: Int) -> Value:
        return _binary("&", self, other)

    def __or__(self, other: Int) -> Value:
        return _binary("|", self, other)

    def __xor__(self, other: Int) -> Value:
        return _binary("^", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: Int) -> Value:
        return _binary("<<", self, other)

    def __rshift__(self, other: Int) -> Value:
        return _binary(">>", self, other)

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __neg__(self) -> Value:
        _require_arithmetic("-", self.dtype)
        return self._result(f"fneg {self.typed}") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        _require_arithmetic("abs", self.dtype)
        if self.dtype.kind == "f":
            return intrinsic("fabs", self)
        return maximum(self, -self) if self.dtype.kind == "i" else self

    def __lt__(self, other: Number) -> Value:
        return _binary("<", self, other)

    def __le__(self, other: Number) -> Value:
        return _binary("<=", self, other)

    def __gt__(self, other: Number) -> Value:
        return _binary(">", self, other)

    def __ge__(self, other: Number) -> Value:
        return _binary(">=", self, other)

    def equals(self, other: Number) -> Value:
        return _binary("==", self, other)

    def differs(self, other: Number) -> Value:
        """Whether two values are unequal. As in NumPy, NaN differs even from itself."""
        return _binary("!=", self, other)

    def within(self, stop: Int) -> Value:
        """Whether 0 <= self < stop, by one unsigned comparison."""
        index, limit = unify(self, stop)
        return index._result(f"icmp ult {index.typed}, {limit.ir}", BOOL)

    def cast(self, dtype: DType) -> Value:
        """The same number in another type. A float is truncated to an integer, and must fit."""
        old, new = self.dtype, dtype
        if old != new and is_half(old):
            return _half_to_float32(self).cast(new)
        if old != new and is_half(new):
            return _float32_to_half(_to_odd_float32(self), new)
        if old.kind in "bu" and old.itemsize < I32.itemsize and new.kind == "f":
            return self.cast(I32).cast(new)  # x86 converts only signed integers quickly
        if type_name(old) == type_name(new):
            return Value(self.module, self.ir, dtype, self.lanes)
        if new == BOOL:
            return self.differs(0)
        if old.kind == "f" and new.kind == "f":
            instruction = "fpext" if new.itemsize > old.itemsize else "fptrunc"
        elif old.kind == "f":
            instruction = "fptosi" if new.kind == "i" else "fptoui"
        elif new.kind == "f":
            instruction = "sitofp" if old.kind == "i" else "uitofp"
        elif new.itemsize < old.itemsize:
            instruction = "trunc"
        else:
            instruction = "sext" if old.kind == "i" else "zext"
        return self._result(f"{instruction} {self.typed} to {type_name(new, self.lanes)}", new)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits in another type; the number of lanes follows."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self._result(f"bitcast {self.typed} to {type_name(dtype, lanes)}", dtype, lanes)

    def broadcast(self, lanes: int) -> Value:
        """A vector with this scalar in every lane."""
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"a vector of {self.lanes} lanes stands beside one of {lanes}")
        empty = f"{type_name(self.dtype, lanes)} poison"
        first = self._result(f"insertelement {empty}, {self.typed}, i32 0", lanes=lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes `picks` of the concatenation of `self` and `other`, by default zeros."""
        if self.lanes == 1:
            return self.broadcast(2).shuffle(
                [2 * p for p in picks], None if other is None else other.broadcast(2)
            )
        if len(picks) == 1:
            return self.shuffle([*picks, *picks], other).lane(0)
        second = f"{self.type} zeroinitializer" if other is None else other.typed
        pattern = vector(self.module, picks, I32).typed
        return self._result(f"shufflevector {self.typed}, {second}, {pattern}", lanes=len(picks))

    def lane(self, index: int) -> Value:
        if self.lanes == 1:
            return self
        return self._result(f"extractelement {self.typed}, i32 {index}", lanes=1)

    def _result(self, instruction: str, dtype: DType | None = None, lanes: int = 0) -> Value:
        dtype = self.dtype if dtype is None else dtype
        return Value(self.module, self.module.let(instruction), dtype, lanes or self.lanes)


Int: TypeAlias = int | Value
Number: TypeAlias = float | Value


def constant(module: Module, number: float, dtype: DType, lanes: int = 1) -> Value:
    text = literal(number, dtype)
    return Value(module, text if lanes == 1 else f"splat ({type_name(dtype)} {text})", dtype, lanes)


def vector(module: Module, numbers: Sequence[float], dtype: DType) -> Value:
    """A constant with a number of its own in each lane."""
    if len(numbers) == 1:
        return constant(module, numbers[0], dtype)
    spell = _spell_vector if dtype.kind == "f" else _spell_pattern
    return Value(module, spell(tuple(numbers), dtype), dtype, len(numbers))


def _spell_vector(numbers: tuple[float, ...], dtype: DType) -> str:
    scalar = type_name(dtype)
    return f"<{', '.join(f'{scalar} {literal(number, dtype)}' for number in numbers)}>"


# Masks and shuffles repeat. Floats are not remembered, since 0.0 and -0.0 would be one key.
_spell_pattern = lru_cache(maxsize=256)(_spell_vector)


def unify(*operands: Number) -> list[Value]:
    """The operands, of which one at least is a value, as values of one type and width."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    module, dtype = values[0].module, values[0].dtype
    if any(value.dtype != dtype for value in values):
        raise TypeError(f"operands differ in type: {[str(value.dtype) for value in values]}")
    lanes = max(value.lanes for value in values)
    return [
        x.broadcast(lanes) if isinstance(x, Value) else constant(module, x, dtype, lanes)
        for x in operands
    ]


def intrinsic(name: str, *operands: Number) -> Value:
    """`llvm.<name>` on operands of one type, such as sqrt or copysign."""
    values = unify(*operands)
    first = values[0]
    _require_arithmetic(name, first.dtype)
    function = f"llvm.{name}.{type_suffix(first.dtype, first.lanes)}"
    result = first.module.call(first.type, function, [(v.type, v.ir) for v in values])
    return Value(first.module, result, first.dtype, first.lanes)


def fma(a: Number, b: Number, c: Number) -> Value:
    """a * b + c, rounded once where the target can."""
    return intrinsic("fmuladd", a, b, c)


def select(condition: Value, yes: Number, no: Number) -> Value:
    """`yes` where the condition holds, else `no`. One of the two must be a value."""
    first, second = unify(yes, no)
    lanes = max(condition.lanes, first.lanes)
    first, second = first.broadcast(lanes), second.broadcast(lanes)
    return first._result(f"select {condition.typed}, {first.typed}, {second.typed}")


@overload
def minimum(a: Value, b: Number) -> Value: ...
@overload
def minimum(a: Int, b: Int) -> Int: ...
def minimum(a: Number, b: Number) -> Number:
    """The lesser of two numbers, or `a` if either is NaN: `minimum(x, limit)` keeps a NaN in x."""
    if isinstance(a, Value) or isinstance(b, Value):
        return select(_binary("<", b, a), b, a)
    return lesser(a, b)


@overload
def maximum(a: Value, b: Number) -> Value: ...
@overload
def maximum(a: Int, b: Int) -> Int: ...
def maximum(a: Number, b: Number) -> Number:
    """The greater of two numbers, or `a` if either is NaN."""
    if isinstance(a, Value) or isinstance(b, Value):
        return select(_binary(">", b, a), b, a)
    return greater(a, b)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Int, b: Int) -> Int: ...
def ceil_div(a: Int, b: Int) -> Int:
    return (a + (b - 1)) // b


def power_of_two(least: int) -> int:
    """The first power of two from a number on."""
    return 1 << (least - 1).bit_length()


def is_known(number: Number, known: int) -> bool:
    """Whether a number is a certain integer already while the kernel is traced."""
    return isinstance(number, int) and number == known


def _is_integer(operand: Number, number: int, beside: Value) -> bool:
    return is_known(operand, number) and beside.dtype.kind != "f"


def _require_arithmetic(name: str, dtype: DType) -> None:
    if is_half(dtype):
        raise TypeError(f"{name} does not apply to {dtype}: cast it to float32 first")


def _binary(operator: str, left: Number, right: Number) -> Value:
    a, b = unify(left, right)
    _require_arithmetic(operator, a.dtype)
    instruction = _INSTRUCTIONS[operator][{"i": 0, "f": 2}.get(a.dtype.kind, 1)]
    if instruction is None:
        raise TypeError(f"{operator} does not apply to {a.dtype}")
    return a._result(f"{instruction} {a.typed}, {b.ir}", BOOL if "cmp" in instruction else None)


# Kernels hold the 16-bit floats as plain integers. Left to itself, LLVM converts them by library
# functions on most targets, and those do not link. Nothing below meets a denormal float32 on the
# way, so flushing those changes no float16.

_BITS = np.dtype(np.uint16)
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # as bits of a float32
_EXTRA_BITS = 13  # how many more bits of fraction a float32 has than a float16
_EXTRA_BIAS = (127 - 15) << 23
_LEAST_NORMAL = (127 - 14) << 23  # the least normal float16, as bits of a float32
_HALF_INFINITY, _HALF_NAN = 0x7C00, 0x7E00


def _half_to_float32(half: Value) -> Value:
    """A float16 or bfloat16 value as float32, exactly."""
    if not is_bfloat16(half.dtype) and half.module.target.converts_float16:
        native = half.module.let(f"bitcast {half.typed} to {_native_type(half)}")
        wide = type_name(F32, half.lanes)
        return half._result(f"fpext {_native_type(half)} {native} to {wide}", F32)
    bits = half.bitcast(_BITS).cast(I32)
    return (bits << 16).bitcast(F32) if is_bfloat16(half.dtype) else _from_float16_bits(bits)


def _to_odd_float32(value: Value) -> Value:
    """A number as float32, with the last bit set if that is inexact.

    Rounding this to a narrower float equals rounding the number itself, since it makes no new tie.
    """
    if value.dtype == F32 or value.dtype.itemsize < F32.itemsize:
        return value.cast(F32)
    wide = value.cast(F64)
    near = wide.cast(F32)
    toward_zero = near.bitcast(I32) - (abs(near.cast(F64)) > abs(wide)).cast(I32)
    return (toward_zero | near.cast(F64).differs(wide).cast(I32)).bitcast(F32)


def _float32_to_half(value: Value, dtype: DType) -> Value:
    """A float32 value as float16 or bfloat16, ties to even. It may overflow, and NaN stays NaN."""
    if not is_bfloat16(dtype) and value.module.target.converts_float16:
        native = value.module.let(f"fptrunc {value.typed} to {_native_type(value)}")
        narrow = type_name(dtype, value.lanes)
        return value._result(f"bitcast {_native_type(value)} {native} to {narrow}", dtype)
    bits = _to_bfloat16_bits(value) if is_bfloat16(dtype) else _to_float16_bits(value)
    return bits.cast(_BITS).bitcast(dtype)


def _native_type(like: Value) -> str:
    return "half" if like.lanes == 1 else f"<{like.lanes} x half>"


def _shifted_to_nearest(bits: Value, places: int) -> Value:
    is_odd = (bits >> places) & 1
    return (bits + ((1 << (places - 1)) - 1) + is_odd) >> places


def _to_bfloat16_bits(value: Value) -> Value:
    # Rounding could carry a NaN's fraction into its sign.
    return select(value.differs(value), 0x7FC0, _shifted_to_nearest(value.bitcast(I32), 16))


def _from_float16_bits(bits: Value) -> Value:
    magnitude = bits & 0x7FFF
    moved = magnitude << _EXTRA_BITS
    normal = select(magnitude >= _HALF_INFINITY, moved | _INFINITY, moved + _EXTRA_BIAS)
    denormal = (magnitude.cast(F32) * 2.0**-24).bitcast(I32)
    sign = (bits ^ magnitude) << 16
    return (select(magnitude < 1 << 10, denormal, normal) | sign).bitcast(F32)


def _to_float16_bits(value: Value) -> Value:
    bits = value.bitcast(I32)
    magnitude = bits & _MAGNITUDE
    normal = minimum(_shifted_to_nearest(magnitude - _EXTRA_BIAS, _EXTRA_BITS), _HALF_INFINITY)
    # The last place of 0.5 is worth the least denormal float16, so this addition does the rounding.
    denormal = (magnitude.bitcast(F32) + 0.5).bitcast(I32) & 0x7FF
    finite = select(magnitude < _LEAST_NORMAL, denormal, normal)
    return select(magnitude > _INFINITY, _HALF_NAN, finite) | ((bits >> 16) & 0x8000)
