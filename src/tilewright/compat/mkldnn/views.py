"""Views, through which a primitive reads or writes a part of a memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.compat.mkldnn.copying import Copyable
from tilewright.compat.mkldnn.engines import engine
from tilewright.compat.mkldnn.errors import expect
from tilewright.compat.mkldnn.memories import MemoryPrimitiveDesc, ViewDesc, as_primitive_desc
from tilewright.compat.mkldnn.primitives import checked_memories, memory_at, primitive
from tilewright.errors import ArgumentError


class view(primitive):
    """view(pd, input) or view(input, dims, offsets). It stands for its input, and computes nothing.

    A primitive whose descriptor has the view's `dst_primitive_desc` takes the view or the input.
    """

    class primitive_desc(Copyable):
        def __init__(self, input: Any, dims: Sequence[int], offsets: Sequence[int]) -> None:
            self._input = input = as_primitive_desc("input", input)
            part = ViewDesc(input.desc(), dims, offsets)
            self._part = MemoryPrimitiveDesc(part, input.get_engine())

        def dst_primitive_desc(self) -> MemoryPrimitiveDesc:
            return self._part

        def get_engine(self) -> engine:
            return self._part.get_engine()

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) == 3:
            input, *box = arguments
            pd = self.primitive_desc(described("input", input), *box)
        elif len(arguments) == 2:
            pd, input = (
                expect("the first argument", arguments[0], self.primitive_desc),
                arguments[1],
            )
        else:
            raise ArgumentError(
                f"it takes (pd, input) or (input, dims, offsets), got {len(arguments)} arguments"
            )
        self._part, self._outputs = pd._part, ["input"]
        self._memories = checked_memories({"input": pd._input.desc()}, (input,))

    def _run(self) -> None:
        pass

    def __repr__(self) -> str:
        return f"<{self._part.desc()}>"


def described(name: str, given: Any) -> MemoryPrimitiveDesc:
    """The primitive descriptor of the memory or the view that an argument names."""
    source = given.primitive if isinstance(given, primitive.at) else given
    return source._part if isinstance(source, view) else memory_at(name, given)._pd
