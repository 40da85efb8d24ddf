"""A function being traced: its control flow, variables and constants."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

from tilewright.language.hoisting import Hoister
from tilewright.language.memory import Pointer
from tilewright.language.module import BOOL, I32, I64, DType, Module, type_name
from tilewright.language.target import Target
from tilewright.language.values import Int, Number, Value, constant, minimum, unify, vector

T = TypeVar("T")


@contextmanager
def nested(loops: Iterable[AbstractContextManager[T]]) -> Iterator[list[T]]:
    """Enter each loop inside the one before it, and yield what they yield."""
    with ExitStack() as nest:
        yield list(map(nest.enter_context, loops))


class Variable:
    """A value that changes from one iteration of a loop to the next. It lives in a register."""

    def __init__(self, first: Value) -> None:
        self._like = first
        self._slot = first.module.allocate(first.type)
        self.value = first

    @property
    def value(self) -> Value:
        like = self._like
        loaded = like.module.let(f"load {like.type}, ptr {self._slot}")
        return Value(like.module, loaded, like.dtype, like.lanes)

    @value.setter
    def value(self, new: Number) -> None:
        self._like.module.do(f"store {unify(self._like, new)[1].typed}, ptr {self._slot}")


class Kernel:
    """The builder with which the functions of one module are traced, for one target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.module = Module(target)
        self.index_type = I64
        self.is_hot = True  # if False, the code compiles several times faster and runs slower

    @contextmanager
    def function(self, name: str, parameters: int) -> Iterator[list[Value]]:
        """Define a C function of int64 or pointer-sized parameters. It returns 0 by default."""
        values = [Value(self.module, f"%{self.module.name()}", I64) for _ in range(parameters)]
        self.module.begin(name, "i64", [value.typed for value in values])
        yield values
        self.module.do("ret i64 0")
        self.module.end()

    def outlined(self) -> AbstractContextManager[None]:
        """Compile the block as a function of its own, so that it has every register to itself.

        LLVM otherwise keeps constants of the code around a hot loop in registers, and spills the
        loop's sums. Values made in the block do not outlive it.
        """
        return self.module.outlined()

    def scheduling_barrier(self, vectors: Sequence[Value]) -> None:
        """Have these vectors computed before any later load. It emits no instruction.

        LLVM's x86 scheduler otherwise gathers a loop's loads at its top, and runs out of registers.
        """
        if self.target.is_x86:
            rules, operands = "v," * len(vectors), ", ".join(value.typed for value in vectors)
            self.module.do(f'call void asm sideeffect "", "{rules}~{{memory}}"({operands})')

    def opaque(self, number: Int) -> Value:
        """The same integer, of which LLVM knows nothing. It emits no instruction.

        LLVM otherwise gives each address that moves with a loop a counter, and spills them all.
        """
        hidden = self.module.let(f'call i64 asm "", "=r,0"({self.integer(number).typed})')
        return Value(self.module, hidden, I64)

    def end_streams(self) -> None:
        """A fence that orders the non-temporal stores of `Pointer.stream` before later stores."""
        if self.target.is_x86:
            self.module.call("void", "llvm.x86.sse.sfence", [])

    def hoist_invariants(self) -> None:
        """From here on, write arithmetic before any loops that it does not depend on."""
        self.module.hoister = Hoister()

    def leave(self, result: Int = 0) -> None:
        """Return from the function."""
        self.module.do(f"ret {self.integer(result).typed}")
        self._place(self.module.name())

    def call(self, function: str | Value, *arguments: Int, result: DType = I64) -> Value:
        """Call a function by its address, or one that the loader will supply by its name."""
        values = list(map(self.integer, arguments))
        if isinstance(function, str):
            name = self.module.call(type_name(result), function, [(v.type, v.ir) for v in values])
        else:
            callee, operands = Pointer.at(function, I64).ir, ", ".join(v.typed for v in values)
            name = self.module.let(f"call {type_name(result)} {callee}({operands})")
        return Value(self.module, name, result)

    def lanes(self, dtype: DType) -> int:
        return self.target.lanes(dtype)

    def integer(self, number: Int) -> Value:
        return number if isinstance(number, Value) else self.constant(number, self.index_type)

    def real(self, number: Number, dtype: DType) -> Value:
        """A scalar, known now or only at run time, in a float type."""
        return number.cast(dtype) if isinstance(number, Value) else self.constant(number, dtype)

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> Value:
        return constant(self.module, number, dtype, lanes)

    def vector(self, numbers: Sequence[float], dtype: DType) -> Value:
        return vector(self.module, numbers, dtype)

    def zeros(self, dtype: DType) -> Value:
        """A whole register of zeros."""
        return self.constant(0, dtype, self.lanes(dtype))

    def first_lanes(self, lanes: int, count: Int) -> Value:
        """A mask that holds in the first `count` of so many lanes."""
        return self.vector(range(lanes), I32) < self.integer(count).cast(I32)

    def variable(self, first: Int) -> Variable:
        return Variable(self.integer(first))

    def stack(self, dtype: DType, elements: int) -> Pointer:
        """A small uninitialised array on the stack."""
        return Pointer(self.module, self.module.allocate(type_name(dtype), elements), dtype)

    @contextmanager
    def loop(self, first: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Value]:
        """A run-time loop like `range`, with a step above zero. It may run zero times."""
        start, stop = (0, first) if stop is None else (first, stop)
        if all(isinstance(n, int) for n in (start, stop, step)) and start < stop <= start + step:
            yield self.integer(start)
            return
        index = self.variable(start)
        with self.when(start < stop), self.module.looping():
            body, after = self.module.name(), self.module.name()
            self._jump(body, then=body)
            yield (current := index.value)
            index.value = following = current + step
            self._branch(following < stop, body, after, then=after)

    def loops(self, *stops: Int) -> AbstractContextManager[list[Value]]:
        """Nested loops from zero, the first outermost."""
        return nested(map(self.loop, stops))

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.module.name() for _ in range(3))
        self._jump(test, then=test)
        self._branch(condition(), body, after, then=body)
        yield
        self._jump(test, then=after)

    def strips(self, total: Int, lanes: int) -> Iterator[tuple[Value, Int]]:
        """Cover range(total) with vectors: yields (start, count) inside a run-time loop.

        The body of the `for` is traced once more for the tail, unless masks are free.
        """
        has_both = isinstance(total, Value) or (total > lanes and total % lanes)
        if lanes == 1 or (has_both and self.target.free_masks):
            with self.loop(0, total, lanes) as start:
                yield start, 1 if lanes == 1 else minimum(total - start, lanes)
            return
        yield from self.whole_strips(total, lanes)

    def whole_strips(self, total: Int, lanes: int) -> Iterator[tuple[Value, Int]]:
        """Cover range(total) with unmasked vectors and a masked tail, even where masks are free.

        This is for data that is not in the cache, which masked accesses may stream at half speed.
        """
        tail = total % lanes
        whole = total - tail
        if isinstance(whole, Value) or whole:
            with self.loop(0, whole, lanes) as start:
                yield start, lanes
        if isinstance(tail, Value) or tail:
            with self.when(tail > 0):
                yield self.integer(whole), tail

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        """Run the block only if the scalar condition holds."""
        if condition is True:
            yield
            return
        if condition is False:
            condition = Value(self.module, "false", BOOL)
        body, after = self.module.name(), self.module.name()
        self._branch(condition, body, after, then=body)
        yield
        self._jump(after, then=after)

    def cases(self, condition: Value) -> Iterator[bool]:
        """Trace the body of a `for` as both arms of a branch: it gets True, then False."""
        yes, no, after = (self.module.name() for _ in range(3))
        self._branch(condition, yes, no, then=yes)
        yield True
        self._jump(after, then=no)
        yield False
        self._jump(after, then=after)

    def _jump(self, label: str, then: str) -> None:
        self.module.do(f"br label %{label}")
        self._place(then)

    def _branch(self, condition: Value, yes: str, no: str, then: str) -> None:
        self.module.do(f"br {condition.typed}, label %{yes}, label %{no}")
        self._place(then)

    def _place(self, label: str) -> None:
        self.module.do(f"{label}:")
