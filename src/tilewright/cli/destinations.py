"""The checks on a file that a command is about to write."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.graph.loading import format_of


def require_destination(target: Path, model: Path, *inputs: Path) -> None:
    """Refuse before the work what would fail after it, or would destroy what was read.

    The model must have been loaded, so that its file is known to be sound.
    """
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ArgumentError(f"cannot write {str(target)!r}: it is no file in a folder that exists")
    if not target.exists():
        return
    sources = (model, *inputs, *_weight_files(model))
    if any(source.exists() and target.samefile(source) for source in sources):
        raise ArgumentError(f"will not write over {str(target)!r}, which this command reads")


def _weight_files(model: Path) -> set[Path]:
    """The files that hold an ONNX model's external data."""
    with model.open("rb") as file:
        if format_of(file) != "onnx":
            return set()
        from tilewright.graph.onnx.parsing import parse

        message, _ = parse(file, model.stat().st_size)
    return {model.parent / location for location in _locations(message)}


def _locations(message: Any) -> Iterator[str]:
    """Where the tensors in an ONNX message keep their data, those of attributes included."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(child)
