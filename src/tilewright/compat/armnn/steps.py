"""A layer as `Optimize` sees it: a snapshot that later changes to the network do not reach."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from tilewright.compat.armnn import descriptors
from tilewright.compat.armnn.descriptors import BaseDescriptor, NullDescriptor
from tilewright.compat.armnn.errors import expect
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.operations.intake import Array

new_guid = itertools.count().__next__


class LayerType(Enum):
    Activation = auto()
    Addition = auto()
    BatchNormalization = auto()
    ConvertFp16ToFp32 = auto()
    ConvertFp32ToFp16 = auto()
    Convolution2d = auto()
    DepthwiseConvolution2d = auto()
    Dequantize = auto()
    Input = auto()
    Mean = auto()
    Output = auto()
    Pad = auto()
    Pooling2d = auto()
    Quantize = auto()

    def copy_of(self, descriptor: Any) -> BaseDescriptor:
        """A copy of a descriptor, which must be of the class that is named after this type."""
        kind: type[BaseDescriptor] | None = getattr(descriptors, f"{self.name}Descriptor", None)
        if kind is None:
            return NullDescriptor()
        return replace(expect(f"the descriptor of a {self.name} layer", descriptor, kind))


@dataclass(frozen=True)
class Step:
    """One layer. `inputs` describes the results of the `sources`, and then the `constants`."""

    type: LayerType
    descriptor: BaseDescriptor = field(default_factory=NullDescriptor)
    inputs: tuple[TensorInfo, ...] = ()
    output: TensorInfo = field(default_factory=TensorInfo)
    name: str = ""
    sources: tuple[str, ...] = ()  # the keys of other steps
    constants: tuple[Array, ...] = ()
    binding: int | None = None  # the id of an input or an output
    backend: str = ""
    guid: int = -1

    @property
    def key(self) -> str:
        """What the step's result is called in a graph."""
        if self.binding is None:
            return f"layer_{self.guid}"
        return f"{self.type.name.lower()}_{self.binding}"

    @property
    def computes(self) -> bool:
        return self.type not in (LayerType.Input, LayerType.Output)

    def __str__(self) -> str:
        return f"{self.type.name} layer {self.name!r}" if self.name else f"{self.type.name} layer"
