"""The base of primitives: a primitive descriptor's plan, compiled and bound to memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from operator import is_
from typing import Any, NamedTuple, TypeAlias

from tilewright.compat._engines import steps_of
from tilewright.compat.mkldnn.copying import Copyable
from tilewright.compat.mkldnn.descriptors import State, primitive_desc
from tilewright.compat.mkldnn.enums import post_op_kind
from tilewright.compat.mkldnn.errors import expect
from tilewright.compat.mkldnn.memories import MemoryDesc, MemoryPrimitiveDesc, memory
from tilewright.compat.mkldnn.translation import Placed, Translation
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.intake import Array
from tilewright.operations.parameters import integer, show
from tilewright.planning.plans import primitive_for
from tilewright.runtime.primitive import Primitive
from tilewright.runtime.residence import lodge
from tilewright.runtime.routine import Prepared
from tilewright.runtime.sequence import Sequence
from tilewright.runtime.steps import Constant, Step


class At(NamedTuple):
    """One of a primitive's outputs, as the input of another."""

    primitive: primitive | memory
    index: int = 0  # type: ignore[assignment]


class primitive(Copyable):
    """Takes a primitive descriptor, the memory of each input, and then that of each output.

    It keeps the plan that the descriptor is at. One thread at a time may run it, on a `stream`.
    """

    at: TypeAlias = At
    kind: TypeAlias = post_op_kind

    _part: MemoryPrimitiveDesc | None = None  # what a view shows of its memory

    def __init__(self, pd: primitive_desc, *memories: memory | primitive | At) -> None:
        if (pd_kind := getattr(self, "primitive_desc", None)) is None:
            raise ArgumentError("create one of its subclasses, such as convolution_forward")
        state = expect("the first argument", pd, pd_kind)._open()
        self._desc, self._outputs = state.desc, list(state.desc._outputs())
        self._translation, tensors = self._signature(state, len(memories))
        self._memories = checked_memories(tensors, memories)
        for name in self._outputs:
            if self._memories[name]._bytes is not None:
                self._memories[name]._to_write(name)
        self._main, self._engine = state.plan.compile(), state.engine._engine
        self._compiled: list[tuple[Primitive, Placed]] = [
            (self._compile(step), step) for step in self._translation.steps
        ]
        self._own = self._translation.new_buffers()
        read = {place.buffer for _, placed in self._compiled for place in placed.inputs}
        self._read = [name for name in self._memories if name in read]
        self._bound: dict[str, Array] = {}  # the buffers of the last run; empty to forget that run
        self._sequence: Sequence | None = None

    def _signature(self, state: State, count: int) -> tuple[Translation, Mapping[str, MemoryDesc]]:
        """What the constructor with so many memories computes, and its tensors in their order."""
        return state.translation, state.translation.tensors

    def _compile(self, step: Placed) -> Primitive:
        is_main = step is self._translation.main
        return self._main if is_main else primitive_for(step.operation, self._engine)

    def _run(self) -> None:
        buffers = self._buffers()
        for name, buffer in (self._own | buffers).items():
            if name not in self._memories or self._memories[name]._is_private:
                lodge(buffer, self._engine)
        if all(map(is_, buffers.values(), map(self._bound.get, buffers))):
            self._sequence = self._sequence or Sequence(self._steps(self._own | buffers))
            self._sequence.run()
        else:  # linking pays only if the same buffers come again
            self._sequence, self._bound = None, buffers
            self._call_each(self._own | buffers)
        for name in self._outputs:
            self._written(name)

    def _needed(self) -> list[tuple[Primitive, Placed]]:
        """The steps of the next run."""
        return self._compiled

    def _call_each(self, buffers: Mapping[str, Array]) -> None:
        for compiled, placed in self._needed():
            outputs = [place.view(buffers) for place in placed.outputs]
            compiled._run_checked(*self._inputs(placed, buffers), *outputs)

    def _steps(self, buffers: Mapping[str, Array]) -> Iterator[Step]:
        for compiled, placed in self._needed():
            inputs = self._inputs(placed, buffers)
            given = [Constant(x, is_prepared=isinstance(x, Prepared)) for x in inputs]
            outputs = [Constant(place.view(buffers)) for place in placed.outputs]
            yield from steps_of(compiled, given, outputs)

    def _written(self, name: str) -> None:
        self._memories[name]._written()

    def _buffers(self) -> dict[str, Array]:
        """Where the arguments lie now. Nothing has been written if this raises."""
        read = {name: self._memories[name]._to_read(name) for name in self._read}
        return read | {name: self._memories[name]._to_write(name) for name in self._outputs}

    def _inputs(self, placed: Placed, buffers: Mapping[str, Array]) -> list[Array | Prepared]:
        """The arrays that one of the operations reads."""
        return [place.view(buffers) for place in placed.inputs]

    @property
    def _name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"<{self._name}: {self._main.plan.name}>"


def memory_at(name: str, given: Any) -> memory:
    """The memory that an argument names. A primitive stands for its first output."""
    source, index = given if isinstance(given, At) else (given, 0)
    if not isinstance(source, memory | primitive):
        raise ArgumentError(
            f"{name} must be a memory, got {show(source)}. memory(pd, array) wraps an array."
        )
    found = (
        [source] if isinstance(source, memory) else [source._memories[n] for n in source._outputs]
    )
    if integer(f"the output index of {name}", index, least=0) >= len(found):
        raise ArgumentError(f"{name} is output {index} of {source}, which has {len(found)}")
    return found[index]


def described(name: str, given: Any) -> MemoryPrimitiveDesc:
    """The primitive descriptor of the memory or the view that an argument names."""
    source = given.primitive if isinstance(given, At) else given
    return (isinstance(source, primitive) and source._part) or memory_at(name, given)._pd


def checked_memories(
    tensors: Mapping[str, MemoryDesc], given: tuple[Any, ...]
) -> dict[str, memory]:
    if len(given) != len(tensors):
        raise ArgumentError(
            f"with this primitive descriptor it takes {len(tensors)} memories "
            f"({', '.join(tensors)}), got {len(given)}"
        )
    memories = {name: memory_at(name, value) for name, value in zip(tensors, given, strict=True)}
    for (name, wanted), value in zip(tensors.items(), given, strict=True):
        actual = described(name, value)._desc
        if actual._contents not in (wanted._contents, wanted._whole._contents):
            is_alike = actual.dims == wanted.dims
            hint = "Reorder it first." if is_alike else f"The order is {', '.join(tensors)}."
            raise (ArgumentError if is_alike else ShapeError)(
                f"{name} has {actual}, but the primitive descriptor needs {wanted}. {hint}"
            )
    return memories
