"""Models from files."""

from __future__ import annotations

import io
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, Literal

from tilewright.errors import ArgumentError, FormatError
from tilewright.graph import saving
from tilewright.graph.limits import require_memory
from tilewright.graph.model import Model
from tilewright.operations.convolution.geometry import ALGORITHMS
from tilewright.operations.parameters import choice, show
from tilewright.planning.lookup import EngineLike, find_engine

_LARGEST_ONNX_BYTES = 1 << 31  # the limit of Protocol Buffers
_TFLITE_IDENTIFIER = b"TFL3"  # after the four bytes that place the root of a FlatBuffer


def load(source: Any, engine: EngineLike = None, algorithm: str | None = None) -> Model:
    engine, is_path = find_engine(engine), isinstance(source, str | os.PathLike)
    if not (is_path or isinstance(source, bytes) or type(source).__name__ == "ModelProto"):
        raise ArgumentError(f"load_model takes a path, bytes or an ONNX model, got {show(source)}")
    if algorithm is not None:  # or the file would be blamed for it
        choice("load_model: algorithm", algorithm, ALGORITHMS)
    try:
        graph, saved = _from_path(Path(source)) if is_path else _from_memory(source)
        return Model(graph, engine, algorithm or saved)
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        name = repr(os.fspath(source)) if is_path else "the model"
        raise FormatError(f"cannot load {name}: {error}") from error


def format_of(file: BinaryIO) -> Literal["twm", "tflite", "onnx"]:
    """What a file's first bytes say that it is. ONNX has no mark of its own."""
    start = file.read(len(saving.MAGIC))
    file.seek(0)
    if saving.MAGIC.startswith(start):
        return "twm"
    return "tflite" if start[4:] == _TFLITE_IDENTIFIER else "onnx"


def _from_path(path: Path) -> saving.Contents:
    if path.exists() and not path.is_file():
        raise FormatError("it is not a file")
    with path.open("rb") as file:
        return _read(file, path.stat().st_size, path)


def _from_memory(source: Any) -> saving.Contents:
    if isinstance(source, bytes):
        return _read(io.BytesIO(source), len(source), None)
    from tilewright.graph.onnx.importer import to_graph

    return saving.Contents(to_graph(source))


def _read(file: BinaryIO, length: int, path: Path | None) -> saving.Contents:
    if (kind := format_of(file)) == "twm":
        return saving.read(file, length)
    return _read_tflite(file, length) if kind == "tflite" else _read_onnx(file, length, path)


def _read_tflite(file: BinaryIO, length: int) -> saving.Contents:
    _require_package("tflite", "reading TFLite")
    from tilewright.graph.tflite import importer, parsing

    require_memory("the model", length)
    return saving.Contents(importer.to_graph(parsing.parse(file.read())).graph)


def _read_onnx(file: BinaryIO, length: int, path: Path | None) -> saving.Contents:
    if length >= _LARGEST_ONNX_BYTES:
        raise FormatError(f"it has {length:,} bytes, and ONNX files are under 2 GiB")
    _require_package("onnx", "this is no TFLite or saved Tilewright model, and reading ONNX")
    from tilewright.graph.onnx import importer, parsing, tensors

    model, payloads = parsing.parse(file, length)
    return saving.Contents(importer.to_graph(model, tensors.TensorReader(path, payloads)))


def _require_package(name: str, purpose: str) -> None:
    if find_spec(name) is None:
        message = f"{purpose} needs the {name} package: pip install {name}"
        raise ModuleNotFoundError(message, name=name)
