"""Copies from one format or type to another."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tilewright.compat.mkldnn import descriptors
from tilewright.compat.mkldnn.attributes import EVERY_USE, primitive_attr
from tilewright.compat.mkldnn.descriptors import OperationDesc, Tensors
from tilewright.compat.mkldnn.memories import MemoryDesc, as_desc, as_primitive_desc
from tilewright.compat.mkldnn.primitives import described, primitive
from tilewright.compat.mkldnn.translation import Translation, converting
from tilewright.errors import ShapeError


class ReorderDesc(OperationDesc):
    input: MemoryDesc
    output: MemoryDesc

    def __init__(self, input: MemoryDesc, output: MemoryDesc) -> None:
        self._define(input=as_desc("input", input), output=as_desc("output", output))
        if self.input.dims != self.output.dims:
            raise ShapeError(
                f"the input has dims {self.input.dims}, but the output {self.output.dims}. "
                "Dims are in the order (N, C, ...) or ([G,] O, I, ...), whatever the format."
            )

    def _inputs(self) -> Tensors:
        return {"input": self.input}

    def _outputs(self) -> Tensors:
        return {"output": self.output}

    def _attribute_uses(self) -> Collection[str]:
        return EVERY_USE

    def _translate(self, translation: Translation) -> None:
        x, y = translation.source("input"), translation.target("output")
        translation.compute(converting(x, y, **translation.finishing(y)), [x], [y])


class reorder(primitive):
    """reorder([pd,] input, output). Integers are rounded, and saturate."""

    class primitive_desc(descriptors.primitive_desc, of=ReorderDesc):
        """Takes two memory primitive descriptors, and runs on the engine of the second."""

        def __init__(self, input: Any, output: Any, attr: primitive_attr | None = None) -> None:
            input, output = as_primitive_desc("input", input), as_primitive_desc("output", output)
            self._start(ReorderDesc(input.desc(), output.desc()), attr, output.get_engine(), None)

    def __init__(self, first: Any, *others: Any) -> None:
        if len(others) == 1 and not isinstance(first, descriptors.primitive_desc):
            pd = self.primitive_desc(described("input", first), described("output", others[0]))
            first, others = pd, (first, *others)
        super().__init__(first, *others)
