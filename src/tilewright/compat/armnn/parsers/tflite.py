"""The parser of TFLite files."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.compat.armnn.errors import expect
from tilewright.compat.armnn.infos import checked_index
from tilewright.compat.armnn.network import INetwork
from tilewright.compat.armnn.parsers.base import Binding, binding_of, reading
from tilewright.compat.armnn.structs import Struct, boolean
from tilewright.graph import loading
from tilewright.graph.limits import require_memory


@dataclass(kw_only=True)
class TfLiteParserOptions(Struct):
    """Options of the parser. They change nothing: it always infers shapes, and has no stand-ins."""

    m_StandInLayerForUnsupported: bool = boolean()
    m_InferAndValidate: bool = boolean()
    m_AllowExpandedDims: bool = boolean()


class _Ends(NamedTuple):
    inputs: Mapping[str, Binding]
    outputs: Mapping[str, Binding]


class ITfLiteParser:
    """Reads TFLite files, and tells the names and the bindings of the one that it read last."""

    def __init__(self, options: TfLiteParserOptions | None = None) -> None:
        if options is not None:
            expect("options", options, TfLiteParserOptions)
        self._subgraphs: list[_Ends] = []

    def CreateNetworkFromBinaryFile(self, graphFile: str | os.PathLike[str]) -> INetwork:
        """The network of all the subgraphs of a file, with the shapes that it declares."""
        loading._require_package("tflite", "ITfLiteParser")
        from tilewright.compat.armnn.parsers.subgraphs import add_subgraphs

        network = INetwork()
        with reading(graphFile) as path:
            require_memory("the model", path.stat().st_size)
            self._subgraphs = [_Ends(*ends) for ends in add_subgraphs(network, path.read_bytes())]
        return network

    def GetSubgraphCount(self) -> int:
        return len(self._subgraphs)

    def GetSubgraphInputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(self._subgraph(subgraphId).inputs)

    def GetSubgraphOutputTensorNames(self, subgraphId: int) -> tuple[str, ...]:
        return tuple(self._subgraph(subgraphId).outputs)

    def GetNetworkInputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return binding_of("input", self._subgraph(subgraphId).inputs, name)

    def GetNetworkOutputBindingInfo(self, subgraphId: int, name: str) -> Binding:
        return binding_of("output", self._subgraph(subgraphId).outputs, name)

    def _subgraph(self, number: int) -> _Ends:
        return self._subgraphs[checked_index("subgraph", number, len(self._subgraphs))]
