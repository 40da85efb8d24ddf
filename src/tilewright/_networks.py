"""`tw.load_model`, which keeps the graph package out of `import tilewright`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tilewright.planning.lookup import EngineLike

if TYPE_CHECKING:
    from tilewright.graph.model import Model


def load_model(source: Any, engine: EngineLike = None, algorithm: str | None = None) -> Model:
    """Load an ONNX model, or one that `Model.save` wrote. No code in it is run.

    `source` is a path, the bytes of a file, or an `onnx.ModelProto`. A damaged model raises
    `FormatError`. One that needs other operators raises `UnsupportedError`, and lists them all.

    `algorithm` is that of `tw.conv`, for the model's convolutions and matrix products. A layer that
    it cannot serve runs as with "auto". By default it is the one that was saved, or else "auto".
    """
    from tilewright.graph.loading import load

    return load(source, engine, algorithm)
