"""Architectures from timm and transformers, exported to ONNX as their users export them."""

from __future__ import annotations

import importlib
import sys
import types
import warnings
from pathlib import Path
from typing import Any

import torch

from benchmarks.models.catalogue import Architecture

# Both libraries import torchvision, whose operators register only beside one build of PyTorch.
sys.modules.setdefault("torchvision._meta_registrations", types.ModuleType("unused"))


class _FirstOutput(torch.nn.Module):
    """Takes a model's inputs by position, and gives only its main result."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Any) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def export(architecture: Architecture, batch: int, path: Path) -> None:
    """Write the model with random weights, for inputs of one shape."""
    torch.manual_seed(0)
    inputs = {name: torch.from_numpy(array) for name, array in architecture.feed(batch).items()}
    if architecture.library == "timm":
        model = from_timm(architecture.model)
    else:
        transformers = importlib.import_module("transformers")
        config = transformers.AutoConfig.for_model(architecture.model, **architecture.options)
        model = transformers.AutoModel.from_config(config)
        model = _FirstOutput(model.encoder if config.is_encoder_decoder else model, list(inputs))
    calibrate(model, *inputs.values())
    write(model, inputs, path, architecture.is_by_dynamo)


def from_timm(name: str) -> Any:
    return importlib.import_module("timm").create_model(name)


def write(model: Any, inputs: dict[str, Any], path: Path, is_by_dynamo: bool = False) -> None:
    with warnings.catch_warnings(action="ignore"):  # the tracing exporter is deprecated
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            opset_version=18 if is_by_dynamo else 17,
            dynamo=is_by_dynamo,
            external_data=False,
            verbose=False,
        )


@torch.no_grad()
def calibrate(model: Any, *inputs: Any) -> None:
    """Give the model activations like those of a trained one.

    A new model has zero biases, which exporters drop, and branches that are scaled to nothing.
    """
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1.0
    model(*inputs)
    model.eval()
