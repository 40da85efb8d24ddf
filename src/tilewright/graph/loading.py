"""Models from files."""

from __future__ import annotations

import io
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from tilewright.errors import ArgumentError, FormatError
from tilewright.graph import saving
from tilewright.graph.model import Model
from tilewright.operations.convolution.geometry import ALGORITHMS
from tilewright.operations.parameters import choice, show
from tilewright.planning.lookup import EngineLike, find_engine

_LARGEST_ONNX_BYTES = 1 << 31  # the limit of Protocol Buffers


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
    is_ours = saving.MAGIC.startswith(file.read(len(saving.MAGIC)))
    file.seek(0)
    if is_ours:
        return saving.read(file, length)
    if length >= _LARGEST_ONNX_BYTES:
        raise FormatError(f"it has {length:,} bytes, and ONNX files are under 2 GiB")
    if find_spec("onnx") is None:
        raise ModuleNotFoundError(
            "this is not a saved Tilewright model, and reading ONNX needs the onnx package: "
            "pip install onnx",
            name="onnx",
        )
    from tilewright.graph.onnx import importer, parsing, tensors

    model, payloads = parsing.parse(file, length)
    return saving.Contents(importer.to_graph(model, tensors.TensorReader(path, payloads)))
