"""Pointers. Offsets count elements and are 64-bit; on a CPU, no alignment is assumed."""

from __future__ import annotations

from tilewright.language.module import BOOL, BYTE, I32, I64, DType, Module, type_name, type_suffix
from tilewright.language.quantizer import Quantizer
from tilewright.language.values import Int, Number, Value, constant, is_known, power_of_two, vector

# Up to this stride, a wide masked access and a shuffle beat a gather or a scatter. Its width is a
# power of two, since LLVM builds a run-time mask of any other width one bit at a time.
LONGEST_SHUFFLED_STRIDE = 4
STREAMED_BYTES = 16


class Pointer:
    """The address of elements of one type. `p[i]` reads or writes one element.

    `load` and `store` move elements as they are. `read` and `write` deal in the numbers that they
    stand for, whatever their type, by the `quantizer` of a quantised array.
    """

    __slots__ = ("dtype", "ir", "module", "quantizer")

    def __init__(
        self, module: Module, ir: str, dtype: DType, quantizer: Quantizer | None = None
    ) -> None:
        self.module, self.ir, self.dtype, self.quantizer = module, ir, dtype, quantizer
        module.types[ir] = "ptr"

    @classmethod
    def at(cls, address: Value, dtype: DType) -> Pointer:
        return cls(address.module, address.module.let(f"inttoptr {address.typed} to ptr"), dtype)

    @property
    def address(self) -> Value:
        return Value(self.module, self.module.let(f"ptrtoint ptr {self.ir} to i64"), I64)

    def __add__(self, offset: Int) -> Pointer:
        if isinstance(offset, int):
            if offset == 0:
                return self
            offset = constant(self.module, offset, I64)
        step = f"getelementptr {type_name(self.dtype)}, ptr {self.ir}, {offset.typed}"
        return Pointer(self.module, self.module.let(step), self.dtype, self.quantizer)

    def __getitem__(self, offset: Int) -> Value:
        return (self + offset).load(1)

    def __setitem__(self, offset: Int, value: Number) -> None:
        (self + offset).store(self._value(value))

    def cast(self, dtype: DType) -> Pointer:
        return Pointer(self.module, self.ir, dtype)

    def quantized(self, quantizer: Quantizer | None) -> Pointer:
        return Pointer(self.module, self.ir, self.dtype, quantizer)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        """The pointer `other` if the condition holds, else this pointer."""
        choice = self.module.let(f"select {condition.typed}, ptr {other.ir}, ptr {self.ir}")
        return Pointer(self.module, choice, self.dtype, self.quantizer)

    def read(self, dtype: DType, lanes: int, count: Int | None = None, stride: Int = 1) -> Value:
        """Load elements and convert them to `dtype`. With a zero point, unread lanes are not 0."""
        return self.decode(self.load(lanes, count, stride), dtype)

    def write(self, value: Value, count: Int | None = None, stride: Int = 1) -> None:
        """Convert numbers to the array's type, quantising them if it is quantised, and store."""
        self.store(self.encode(value), count, stride)

    def decode(self, stored: Value, dtype: DType) -> Value:
        """The numbers that elements of this array stand for, in the given type."""
        return (
            stored.cast(dtype) if self.quantizer is None else self.quantizer.decode(stored, dtype)
        )

    def encode(self, value: Value) -> Value:
        """The elements of this array that are nearest to some numbers."""
        if self.quantizer is None or value.dtype == self.dtype:
            return value.cast(self.dtype)
        return self.quantizer.encode(value, self.dtype)

    def load(self, lanes: int, count: Int | None = None, stride: Int = 1) -> Value:
        """A vector of `count` elements that lie `stride` apart.

        Nothing else is read. The remaining lanes hold zero, except at stride 0. Here and in
        `store`, a mask of lanes may stand for the count, unless the stride is a shuffled one.
        """
        if self.dtype == BOOL:  # LLVM's booleans are bits, and NumPy's any byte
            return self.cast(BYTE).load(lanes, count, stride).cast(BOOL)
        count = lanes if count is None else count
        module = self.module
        if isinstance(count, int) and (lanes == 1 or is_known(stride, 1)):
            text = f"load {type_name(self.dtype, count)}, {self._operand(count)}"
            part = Value(module, module.let(text), self.dtype, count)
            return part if count == lanes else part.shuffle([min(i, count) for i in range(lanes)])
        if lanes == 1:  # masked intrinsics take only vectors
            return self.load(2, _as_count(count), stride).lane(0)
        if is_known(stride, 0):
            return self[0].broadcast(lanes)
        if isinstance(stride, int) and 1 < stride <= LONGEST_SHUFFLED_STRIDE:
            wide = self.load(lanes * power_of_two(stride), (count - 1) * stride + 1)
            return wide.shuffle(range(0, lanes * stride, stride))
        mask = self._mask(lanes, count)
        if is_known(stride, -1):
            backwards = range(lanes - 1, -1, -1)
            return (self + (1 - lanes))._load_masked(mask.shuffle(backwards)).shuffle(backwards)
        return self._load_masked(mask, self._offsets(lanes, stride))

    def gather(self, offsets: Value) -> Value:
        """The elements at a vector of offsets. A negative offset reads nothing, and gives 0."""
        if self.dtype == BOOL:
            return self.cast(BYTE).gather(offsets).cast(BOOL)
        return self._load_masked(offsets >= 0, offsets)

    def _load_masked(self, mask: Value, offsets: Value | None = None) -> Value:
        module, lanes, type_ = self.module, mask.lanes, type_name(self.dtype, mask.lanes)
        kind, where = self._places(offsets, "load", "gather")
        name = f"llvm.masked.{kind.format(type_suffix(self.dtype, lanes))}"
        loaded = module.call(
            type_, name, [*where, (mask.type, mask.ir), (type_, "zeroinitializer")]
        )
        return Value(module, loaded, self.dtype, lanes)

    def store(self, value: Value, count: Int | None = None, stride: Int = 1) -> None:
        """Write the first `count` lanes to elements that lie `stride` apart, and nothing else."""
        if value.dtype != self.dtype:
            raise TypeError(f"cannot store {value.dtype} as {self.dtype}")
        if self.dtype == BOOL:
            self.cast(BYTE).store(value.cast(BYTE), count, stride)
            return
        lanes = value.lanes
        count = lanes if count is None else count
        if isinstance(count, int) and (lanes == 1 or is_known(stride, 1)):
            part = value if count == lanes else value.shuffle(range(count))
            self.module.do(f"store {part.typed}, {self._operand(count)}")
            return
        if lanes == 1:
            self.store(value.broadcast(2), _as_count(count), stride)
            return
        mask = self._mask(lanes, count)
        if isinstance(stride, int) and 1 < stride <= LONGEST_SHUFFLED_STRIDE:
            wide = lanes * power_of_two(stride)
            picks = [lanes if i % stride else min(i // stride, lanes) for i in range(wide)]
            is_picked = vector(self.module, [pick < lanes for pick in picks], BOOL)
            value, mask = value.shuffle(picks), self._mask(wide, count * stride) & is_picked
            stride = 1
        kind, where = self._places(self._offsets(value.lanes, stride), "store", "scatter")
        name = f"llvm.masked.{kind.format(type_suffix(self.dtype, value.lanes))}"
        self.module.call("void", name, [(value.type, value.ir), *where, (mask.type, mask.ir)])

    def stream(self, value: Value) -> None:
        """Store a vector non-temporally: past the caches, which saves reading its line first.

        It has at least `STREAMED_BYTES`, and the address is a multiple of its size.
        `Kernel.end_streams` must follow.
        """
        hints = f"align {value.lanes * self.dtype.itemsize}, !nontemporal !{{i32 1}}"
        self.module.do(f"store {value.typed}, ptr {self.ir}, {hints}")

    def prefetch(self, level: int = 1) -> None:
        """Prefetch this line into a level of cache. Any address will do: this never faults."""
        hints = [("i32", "0"), ("i32", str(4 - level)), ("i32", "1")]
        self.module.call("void", "llvm.prefetch.p0", [("ptr", self.ir), *hints])

    def invariant(self, offset: int) -> Value:
        """An element that never changes, which LLVM may read again rather than spill."""
        text = f"load {type_name(self.dtype)}, ptr {(self + offset).ir}, !invariant.load !0"
        return Value(self.module, self.module.let(text), self.dtype)

    def atomic_load(self) -> Value:
        text = f"load atomic i64, ptr {self.ir} seq_cst, align 8"
        return Value(self.module, self.module.let(text), I64)

    def atomic(self, operation: str, operand: Int) -> Value:
        """Apply "add", "or", "xchg" or the like to an int64, and return what it held."""
        text = f"atomicrmw {operation} ptr {self.ir}, {self._value(operand).typed} seq_cst"
        return Value(self.module, self.module.let(text), I64)

    def compare_and_swap(self, expected: Int, new: Int) -> Value:
        """Replace an int64 if it is as expected, and tell whether it was."""
        operands = f"{self._value(expected).typed}, {self._value(new).typed}"
        pair = self.module.let(f"cmpxchg ptr {self.ir}, {operands} seq_cst seq_cst")
        return Value(self.module, self.module.let(f"extractvalue {{i64, i1}} {pair}, 1"), BOOL)

    def _operand(self, count: int) -> str:
        return f"ptr {self.ir}, align {self.module.target.alignment(count * self.dtype.itemsize)}"

    def _value(self, number: Number) -> Value:
        return number if isinstance(number, Value) else constant(self.module, number, self.dtype)

    def _mask(self, lanes: int, count: Int) -> Value:
        if isinstance(count, int):
            return vector(self.module, [lane < count for lane in range(lanes)], BOOL)
        if count.dtype == BOOL:
            return count
        return vector(self.module, range(lanes), I32) < count.cast(I32)

    def _offsets(self, lanes: int, stride: Int) -> Value | None:
        """Each lane's offset, or None if the elements are adjacent."""
        return None if is_known(stride, 1) else vector(self.module, range(lanes), I64) * stride

    def _places(
        self, offsets: Value | None, adjacent: str, apart: str
    ) -> tuple[str, list[tuple[str, str]]]:
        """The name and the address operands of a masked intrinsic."""
        alignment = ("i32", "1")
        if offsets is None:
            return f"{adjacent}.{{}}.p0", [("ptr", self.ir), alignment]
        addresses, lanes = self + offsets, offsets.lanes
        return f"{apart}.{{}}.v{lanes}p0", [(f"<{lanes} x ptr>", addresses.ir), alignment]


def _as_count(count: Int) -> Int:
    """The count of a single lane as a number, where it may have come as a mask."""
    return count.cast(I64) if isinstance(count, Value) else count
