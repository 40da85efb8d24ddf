"""The ONNX files that the suites run: written here, or fetched from the model hub."""

from __future__ import annotations

import importlib
from pathlib import Path

from benchmarks.harness import Unavailable

_MINILM = "Xenova/all-MiniLM-L6-v2"
_ON_THE_HUB = {
    "minilm": (_MINILM, "onnx/model.onnx"),
    "minilm_quantized": (_MINILM, "onnx/model_quantized.onnx"),
}


def write(path: Path, any_size: bool = False) -> str:
    """Put the model that the file is named for there, if it is new. Remarks on its weights."""
    name = path.stem
    if path.exists():
        return ""
    if name in _ON_THE_HUB:
        try:
            path.write_bytes(_downloaded(*_ON_THE_HUB[name]).read_bytes())
        except OSError as error:
            raise Unavailable(f"{name} could not be had: {error}") from None
        return ""
    weights, note = None, f"{name} has random weights."
    if name == "decoder":
        importlib.import_module("benchmarks.models.decoder").export(path)
        return note
    architectures = importlib.import_module("benchmarks.models.architectures")
    if repository := architectures.PRETRAINED.get(name):
        try:
            load = importlib.import_module("safetensors.numpy").load_file
            weights, note = load(_downloaded(repository, "model.safetensors")), ""
        except (ImportError, OSError) as error:
            note += f" {repository} could not be had: {error}"
    path.write_bytes(architectures.build(name, weights, any_size=any_size).SerializeToString())
    return note


def _downloaded(repository: str, name: str) -> Path:
    return Path(importlib.import_module("huggingface_hub").hf_hub_download(repository, name))
