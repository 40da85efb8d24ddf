"""One use of a TFLite operator, as its converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.importing import Late, add_layer
from tilewright.graph.layers.arithmetic import Activation, Arithmetic, Cast
from tilewright.graph.layers.base import Layer, as_results
from tilewright.graph.structure import Graph
from tilewright.graph.tflite.parsing import Operator, Tensor
from tilewright.graph.tflite.tensors import Tensors
from tilewright.operations.elements import is_float

# The post-op and its numbers for each code of a fused activation.
FUSED_ACTIVATIONS: Sequence[tuple[str, tuple[float, ...]]] = (
    ("linear", (1.0, 0.0)),
    ("relu", ()),
    ("clip", (-1.0, 1.0)),
    ("clip", (0.0, 6.0)),
    ("tanh", ()),
)

# Adds a subgraph of the file to a graph: from its index, that graph and its inputs to its outputs.
Inline: TypeAlias = Callable[[int, Graph, Sequence[str]], list[str]]


class Call:
    """One operator of a file. Indexing gives an input as real numbers, if it is quantised."""

    def __init__(self, tensors: Tensors, operator: Operator, inline: Inline) -> None:
        self.inline = inline
        self.tensors, self.operator, self.graph = tensors, operator, tensors.graph
        self.results = [tensors.declared[index] for index in operator.outputs]
        self.label = self.results[0].name or operator.kind.lower()

    def __getitem__(self, position: int) -> str:
        return self.tensors.real(self.index(position))

    def __len__(self) -> int:
        return len(self.operator.inputs)

    def has(self, position: int) -> bool:
        return position < len(self) and self.operator.inputs[position] >= 0

    def index(self, position: int) -> int:
        """The number of an input among the subgraph's tensors."""
        if not self.has(position):
            raise FormatError(f"input {position} is missing")
        return self.operator.inputs[position]

    def declared(self, position: int) -> Tensor:
        return self.tensors.declared[self.index(position)]

    def stored(self, position: int) -> str:
        """An input in the type that the file declares."""
        return self.tensors.stored(self.index(position))

    def late(self, position: int) -> Late:
        return Late(self.stored(position))

    def known(self, position: int) -> Any:
        """The elements of an input that must be a constant, as numbers or lists."""
        if (array := self.graph.constants.get(self.stored(position))) is None:
            raise UnsupportedError(f"an input {position} that is computed")
        return array.tolist()

    def option(self, name: str) -> Any:
        """An option's value. LiteRT takes 0 for each if an operator has none."""
        return self.operator.options.get(name, 0)

    def word(self, name: str, meanings: Sequence[Any]) -> Any:
        """The meaning of an option's code."""
        if not 0 <= (code := self.option(name)) < len(meanings):
            raise UnsupportedError(f"{name}={code}")
        return meanings[code]

    def constant(self, value: Any, dtype: Any = None) -> str:
        return self.graph._adopt(self.label, np.asarray(value, dtype))

    def emit(self, kind: type[Layer], /, *inputs: str, **fields: Any) -> Any:
        """Add a layer, and give its first result."""
        return add_layer(self.graph, self.label, kind, inputs, fields, 1)

    def emit_several(self, kind: type[Layer], /, *inputs: str, **fields: Any) -> tuple[str, ...]:
        """Add a layer with as many results as the operator has."""
        count = len(self.results)
        return tuple(as_results(add_layer(self.graph, self.label, kind, inputs, fields, count)))

    def compute(self, kind: str, *values: Any) -> str:
        """Add arithmetic on tensors, or on arrays."""
        inputs = (value if isinstance(value, str) else self.constant(value) for value in values)
        return str(self.emit(Arithmetic, *inputs, kind=kind))

    def apply(self, kind: str, x: str, *numbers: float) -> str:
        """Add a post-op."""
        return str(self.emit(Activation, x, kind=kind, numbers=numbers))

    def activated(self, y: str) -> str:
        """A result after the operator's fused activation."""
        kind, numbers = self.word("fused_activation_function", FUSED_ACTIVATIONS)
        return y if kind == "linear" else self.apply(kind, y, *numbers)

    def typed(self, y: str, result: int = 0) -> str:
        """A tensor in the type that the file declares for a result."""
        return str(self.emit(Cast, y, dtype=self.results[result].dtype.name))

    def is_real(self, position: int) -> bool:
        """Whether an input holds floats, or stands for them."""
        tensor = self.declared(position)
        return bool(tensor.quantization) or is_float(tensor.dtype)


# Adds an operator's layers to the graph, and gives its result or a tuple of several.
Converter: TypeAlias = Callable[[Call], Any]
