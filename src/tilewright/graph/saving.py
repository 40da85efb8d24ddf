"""The file that `Model.save` writes. It says what to compute, and holds no plan and no code.

    magic | version, JSON length, data length, CRC-32 of all that follows | JSON | arrays

The numbers and the arrays are little-endian, and the arrays lie one after another in C order.
An array that several graphs share lies there once.
"""

from __future__ import annotations

import json
import os
import secrets
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from tilewright.errors import ArgumentError, FormatError
from tilewright.graph import loops  # noqa: F401, since files name its layers
from tilewright.graph.control import Subgraph
from tilewright.graph.layers.base import Layer
from tilewright.graph.limits import MOST_LAYERS, require_memory, require_shallow
from tilewright.graph.structure import About, Graph, Node, Output, Steps, compact
from tilewright.operations.intake import Array
from tilewright.operations.parameters import show
from tilewright.operations.specs import TensorSpec
from tilewright.planning.saving import decode, encode

MAGIC = b"\x89TWM\r\n\x1a\n"
VERSION = 2  # adds algorithms, subgraphs, metadata, and what is declared of inputs and outputs
_HEADER = struct.Struct("<8sIQQI")
_LONGEST_JSON = 64 << 20
_CHUNK_BYTES = 1 << 20
_WRONG_SIZES = "it is damaged: its arrays are not of the sizes that it has"
_Built = TypeVar("_Built", bound=Graph)


class Contents(NamedTuple):
    """What a model's file holds."""

    graph: Graph
    algorithm: str = "auto"


def write(contents: Contents, path: Path) -> None:
    graph, algorithm = contents
    writer = _Writer()
    described = {**writer.graph(graph), **_described(graph._about), "algorithm": algorithm}
    text = json.dumps(described).encode()
    if len(text) > _LONGEST_JSON or writer.layers > MOST_LAYERS:
        raise ArgumentError(
            f"save: {writer.layers:,} layers described in {len(text):,} bytes are too many to load"
        )
    checksum, size = zlib.crc32(text), 0
    with replacing(path) as file:
        file.write(bytes(_HEADER.size) + text)
        for array in map(compact, writer.arrays):
            data = _bytes_of(np.ascontiguousarray(array, array.dtype.newbyteorder("<")))
            checksum, size = zlib.crc32(data, checksum), size + file.write(data)
        file.seek(0)
        file.write(_HEADER.pack(MAGIC, VERSION, len(text), size, checksum))


def read(file: BinaryIO, length: int) -> Contents:
    """The contents of a model's file, which has `length` bytes in all."""
    if length < _HEADER.size:
        raise FormatError(f"it is truncated: it has only {length} bytes")
    _, version, text_size, data_size, checksum = _HEADER.unpack(file.read(_HEADER.size))
    if not 1 <= version <= VERSION:
        raise FormatError(
            f"it has format version {version}, but this release of Tilewright reads 1 to "
            f"{VERSION}. A later version needs an upgrade."
        )
    if (promised := _HEADER.size + text_size + data_size) != length or text_size > _LONGEST_JSON:
        raise FormatError(f"it is truncated or damaged: it has {length:,} of {promised:,} bytes")
    require_memory("the model", data_size)
    try:
        return _read_contents(file, text_size, data_size, checksum)
    except KeyError as error:
        raise FormatError(f"it is damaged: its description lacks {error}") from None


def _read_contents(file: BinaryIO, text_size: int, data_size: int, expected: int) -> Contents:
    text = file.read(text_size)
    start, checksum = file.tell(), zlib.crc32(text)
    while chunk := file.read(_CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    if checksum != expected:
        raise FormatError("it is damaged: its checksum does not match")
    try:
        description = json.loads(text)
    except (ValueError, RecursionError):
        raise FormatError("it is damaged: the list of its layers cannot be read") from None
    file.seek(start)
    reader = _Reader(file, data_size)
    graph = reader.fill(Graph(), description)
    if reader.unread_bytes:
        raise FormatError(_WRONG_SIZES)
    graph._about = _about(description)
    return Contents(graph, description.get("algorithm", "auto"))


def _parameter(data: Any) -> Any:
    """A layer's saved field. Of the objects that `decode` builds, it may hold only floats."""
    if isinstance(data, list):
        return tuple(map(_parameter, data))
    if isinstance(data, dict) and data.get("type") != "float":
        raise FormatError(f"it is damaged: {show(data)} is no parameter of a layer")
    return decode(data)


class _Writer:
    """Describes graphs, and lists their arrays in the order in which `_Reader` asks for them."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.layers = 0
        self._numbers: dict[int, int] = {}  # by the array's identity

    def graph(self, graph: Graph) -> dict[str, Any]:
        self.layers += len(graph.nodes)
        return {
            "inputs": [
                {"name": name, "shape": given.shape, "dtype": given.dtype.name}
                for name, given in graph.inputs.items()
            ],
            "constants": [{"name": name, **self._array(a)} for name, a in graph.constants.items()],
            "nodes": [
                {
                    "name": node.name,
                    "layer": type(node.layer).__name__,
                    "fields": {name: self._field(each) for name, each in vars(node.layer).items()},
                    "inputs": node.inputs,
                    "outputs": node.outputs,
                    "late": dict(node.late),
                }
                for node in graph.nodes
            ],
            "outputs": graph.outputs,
        }

    def _array(self, array: Array) -> dict[str, Any]:
        if id(array) in self._numbers:
            return {"same_as": self._numbers[id(array)]}
        self._numbers[id(array)] = len(self.arrays)
        self.arrays.append(array)
        return {"shape": array.shape, "stored": compact(array).shape, "dtype": array.dtype.name}

    def _field(self, value: Any) -> Any:
        return {"graph": self.graph(value)} if isinstance(value, Subgraph) else encode(value)


class _Reader:
    """Builds graphs from their descriptions, and from the arrays that come next in a file."""

    def __init__(self, file: BinaryIO, data_size: int) -> None:
        self._file, self.unread_bytes = file, data_size
        self._arrays: list[Array] = []
        self._layers = 0

    def fill(self, graph: _Built, description: Mapping[str, Any], depth: int = 0) -> _Built:
        require_shallow(depth)
        self._layers += len(description["nodes"])
        if self._layers > MOST_LAYERS:
            raise FormatError(f"it has {self._layers:,} layers or more, over {MOST_LAYERS:,}")
        graph._reserve(name for entry in description["nodes"] for name in entry["outputs"])
        for entry in description["inputs"]:
            graph.input(entry["name"], entry["shape"], entry["dtype"])
        for entry in description["constants"]:
            graph._fix(graph._define(entry["name"], None), self._array(entry))
        for entry in description["nodes"]:
            if entry["layer"] not in Layer.classes:
                raise FormatError(f"it has a layer {entry['layer']!r}, perhaps of a newer version")
            fields = {name: self._field(value, depth) for name, value in entry["fields"].items()}
            layer = Layer.classes[entry["layer"]](**fields)
            tensors = tuple(entry["inputs"]), tuple(entry["outputs"])
            graph._append(Node(str(entry["name"]), layer, *tensors, dict(entry["late"])))
        for name, tensor in description["outputs"].items():
            graph.output(tensor, name)
        return graph

    def _array(self, entry: Mapping[str, Any]) -> Array:
        if "same_as" in entry:
            return self._arrays[int(entry["same_as"])]
        spec = TensorSpec(entry["stored"], entry["dtype"])
        self.unread_bytes -= spec.nbytes
        if self.unread_bytes < 0:
            raise FormatError(_WRONG_SIZES)
        stored = np.frombuffer(self._file.read(spec.nbytes), spec.dtype.newbyteorder("<"))
        array = stored.astype(spec.dtype, copy=False).reshape(spec.shape)
        self._arrays.append(np.broadcast_to(array, entry["shape"]))
        return self._arrays[-1]

    def _field(self, data: Any, depth: int) -> Any:
        if isinstance(data, dict) and "graph" in data:
            return self.fill(Subgraph(), data["graph"], depth + 1)
        return _parameter(data)


def _described(about: About) -> dict[str, Any]:
    declared = {name: [shape, str(dtype)] for name, (shape, dtype) in about.outputs.items()}
    texts = {"metadata": about.metadata, "origin": about.origin}
    return {**texts, "declared": declared, "quantization": about.quantization}


def _about(description: Mapping[str, Any]) -> About:
    declared = {
        name: Output(_parameter(shape), TensorSpec((), dtype).dtype)
        for name, (shape, dtype) in description.get("declared", {}).items()
    }
    steps = {
        name: Steps(float(scale), int(zero_point))
        for name, (scale, zero_point) in description.get("quantization", {}).items()
    }
    origin = dict(description.get("origin", {}))
    return About(description.get("metadata", {}), origin, declared, steps)


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the path's place once it is whole. After an error nothing has changed."""
    path = Path(os.path.realpath(path))
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ArgumentError(f"save: {str(path)!r} is not a file in a folder that exists")
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
