"""The file that `Model.save` writes. It says what to compute, and holds no plan and no code.

    magic | version, JSON length, data length, CRC-32 of all that follows | JSON | arrays

The numbers and the arrays are little-endian, and the arrays lie one after another in C order.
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
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tilewright.errors import ArgumentError, FormatError
from tilewright.graph.layers.base import Layer
from tilewright.graph.limits import MOST_LAYERS, require_memory
from tilewright.graph.structure import Graph, Node, compact
from tilewright.operations.intake import Array
from tilewright.operations.parameters import show
from tilewright.operations.specs import TensorSpec
from tilewright.planning.saving import decode, encode

MAGIC = b"\x89TWM\r\n\x1a\n"
VERSION = 2  # adds the algorithms of the model and of its convolutions
_HEADER = struct.Struct("<8sIQQI")
_LONGEST_JSON = 64 << 20
_CHUNK_BYTES = 1 << 20


class Contents(NamedTuple):
    """What a model's file holds."""

    graph: Graph
    algorithm: str = "auto"


def write(contents: Contents, path: Path) -> None:
    graph, algorithm = contents
    text = json.dumps({**_described(graph), "algorithm": algorithm}).encode()
    if len(text) > _LONGEST_JSON or len(graph.nodes) > MOST_LAYERS:
        raise ArgumentError(f"save: a graph of {len(graph.nodes):,} layers is too large to load")
    checksum, size = zlib.crc32(text), 0
    with replacing(path) as file:
        file.write(bytes(_HEADER.size) + text)
        for array in map(compact, graph.constants.values()):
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
    if (count := len(description["nodes"])) > MOST_LAYERS:
        raise FormatError(f"it has {count:,} layers, over {MOST_LAYERS:,}")
    specs = [TensorSpec(entry["stored"], entry["dtype"]) for entry in description["constants"]]
    if sum(spec.nbytes for spec in specs) != data_size:
        raise FormatError("it is damaged: its arrays are not of the sizes that it has")
    file.seek(start)
    graph = _built(description, [_read_array(file, spec) for spec in specs])
    return Contents(graph, description.get("algorithm", "auto"))


def _read_array(file: BinaryIO, spec: TensorSpec) -> Array:
    stored = np.frombuffer(file.read(spec.nbytes), spec.dtype.newbyteorder("<"))
    return stored.astype(spec.dtype, copy=False).reshape(spec.shape)


def _field(data: Any) -> Any:
    """A layer's saved field. Of the objects that `decode` builds, it may hold only floats."""
    if isinstance(data, list):
        return tuple(map(_field, data))
    if isinstance(data, dict) and data.get("type") != "float":
        raise FormatError(f"it is damaged: {show(data)} is no parameter of a layer")
    return decode(data)


def _described(graph: Graph) -> dict[str, Any]:
    return {
        "inputs": [
            {"name": name, "shape": given.shape, "dtype": given.dtype.name}
            for name, given in graph.inputs.items()
        ],
        "constants": [
            {"name": name, "shape": a.shape, "stored": compact(a).shape, "dtype": a.dtype.name}
            for name, a in graph.constants.items()
        ],
        "nodes": [
            {
                "name": node.name,
                "layer": type(node.layer).__name__,
                "fields": {name: encode(value) for name, value in vars(node.layer).items()},
                "inputs": node.inputs,
                "outputs": node.outputs,
                "late": dict(node.late),
            }
            for node in graph.nodes
        ],
        "outputs": graph.outputs,
    }


def _built(description: Mapping[str, Any], arrays: list[Array]) -> Graph:
    graph = Graph()
    graph._reserve(name for entry in description["nodes"] for name in entry["outputs"])
    for entry in description["inputs"]:
        graph.input(entry["name"], entry["shape"], entry["dtype"])
    for entry, array in zip(description["constants"], arrays, strict=True):
        graph._fix(graph._define(entry["name"], None), np.broadcast_to(array, entry["shape"]))
    for entry in description["nodes"]:
        if entry["layer"] not in Layer.classes:
            raise FormatError(f"it has a layer {entry['layer']!r}, perhaps of a newer version")
        fields = {name: _field(value) for name, value in entry["fields"].items()}
        layer = Layer.classes[entry["layer"]](**fields)
        tensors = tuple(entry["inputs"]), tuple(entry["outputs"])
        graph._append(Node(str(entry["name"]), layer, *tensors, dict(entry["late"])))
    for name, tensor in description["outputs"].items():
        graph.output(tensor, name)
    return graph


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
