"""A layer as `Optimize` sees it: a snapshot that later changes to the network do not reach."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilewright.compat.armnn.descriptors import BaseDescriptor, NullDescriptor
from tilewright.compat.armnn.expansions.windows import depthwise_convolution_of_slots
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.kinds import Kind, kind_of
from tilewright.graph import Graph
from tilewright.graph.layers.base import Apply, as_results
from tilewright.operations.intake import Array

new_guid = itertools.count().__next__


@dataclass(frozen=True)
class Step:
    """One layer. `inputs` describes the tensors of the `sources`, and then the `constants`."""

    type: str  # Arm NN's name for it, such as "Pooling2d"
    descriptor: BaseDescriptor = field(default_factory=NullDescriptor)
    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = field(default_factory=lambda: (TensorInfo(),))
    name: str = ""
    sources: tuple[str, ...] = ()  # among the keys of other steps
    constants: tuple[Array, ...] = ()
    binding: int | None = None  # the id of an input or an output
    backend: str = ""
    guid: int = -1
    has_weight_slots: bool = False  # as in Arm NN 24.02
    graph: Graph | None = None  # of a parsed file, with an input and an output for each slot

    @property
    def kind(self) -> Kind:
        return kind_of(self.type)

    @property
    def output(self) -> TensorInfo:
        """The first of the outputs."""
        return self.outputs[0]

    @cached_property
    def key(self) -> str:
        """What the step's first result is called in a graph."""
        if self.binding is None:
            return f"layer_{self.guid}"
        return f"{self.type.lower()}_{self.binding}"

    @property
    def keys(self) -> list[str]:
        return list(map(self.key_of, range(len(self.outputs))))

    def key_of(self, slot: int) -> str:
        return f"{self.key}.{slot}" if slot else self.key

    @property
    def computes(self) -> bool:
        return self.type not in ("Input", "Output")

    def expand(self, apply: Apply, *inputs: Any) -> list[Any]:
        """A result for each output slot, from the layers of our graph."""
        expand, options = self.kind.expand, dict[str, Any]()
        if self.type == "DepthwiseConvolution2d" and self.has_weight_slots:
            expand = depthwise_convolution_of_slots
        elif self.type == "Fill":
            options = {"shape": self.output._sizes}
        elif self.type == "SpaceToBatchNd":
            options = {"zero": self.output.GetQuantizationOffset() * self.output.IsQuantized()}
        return list(as_results(expand(apply, self.descriptor, *inputs, **options)))

    def __str__(self) -> str:
        return f"{self.type} layer {self.name!r}" if self.name else f"{self.type} layer"
