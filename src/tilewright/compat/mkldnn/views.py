"""Views, through which a primitive reads or writes a part of a memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import sub
from typing import Any

from tilewright.compat.mkldnn.copying import Copyable
from tilewright.compat.mkldnn.engines import engine
from tilewright.compat.mkldnn.errors import expect
from tilewright.compat.mkldnn.memories import MemoryPrimitiveDesc, ViewDesc, as_primitive_desc
from tilewright.compat.mkldnn.primitives import checked_memories, described, primitive
from tilewright.errors import ArgumentError
from tilewright.planning import saving


class view(primitive):
    """view(pd, input) or view(input, dims, offsets). It stands for its input, and computes nothing.

    A primitive whose descriptor has the view's `dst_primitive_desc` takes the view or the input.
    """

    @dataclass(frozen=True, init=False, repr=False)
    class primitive_desc(Copyable):
        _input: MemoryPrimitiveDesc
        _part: MemoryPrimitiveDesc

        def __init__(self, input: Any, dims: Sequence[int], offsets: Sequence[int]) -> None:
            input = as_primitive_desc("input", input)
            part = MemoryPrimitiveDesc(ViewDesc(input.desc(), dims, offsets), input.get_engine())
            vars(self).update(_input=input, _part=part)

        def dst_primitive_desc(self) -> MemoryPrimitiveDesc:
            return self._part

        def get_engine(self) -> engine:
            return self._part.get_engine()

        def __repr__(self) -> str:
            return f"<view.primitive_desc: {self._part.desc()}>"

    def __init__(self, *arguments: Any) -> None:
        if len(arguments) == 3:
            input, *box = arguments
            pd = self.primitive_desc(described("input", input), *box)
        elif len(arguments) == 2:
            pd = expect("the first argument", arguments[0], self.primitive_desc)
            input = arguments[1]
        else:
            raise ArgumentError(
                f"it takes (pd, input) or (input, dims, offsets), got {len(arguments)} arguments"
            )
        self._part, self._outputs = pd._part, ["input"]
        self._memories = checked_memories({"input": pd._input.desc()}, (input,))

    def _run(self) -> None:
        pass

    def __repr__(self) -> str:
        return f"<view of {self._memories['input']}>"


def _saved_fields(pd: view.primitive_desc) -> dict[str, Any]:
    input, part = pd._input.desc(), pd._part.desc()
    offsets = tuple(map(sub, part._offsets, input._offsets))
    return {"input": pd._input, "dims": part.dims, "offsets": offsets}


saving.register("mkldnn.view.primitive_desc", view.primitive_desc, _saved_fields)
