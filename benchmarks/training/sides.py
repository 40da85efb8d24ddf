"""One step of SGD in PyTorch: on its own layers or on converted ones, in either memory format."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Array, Case, Side, Trial, random_array, relative_error
from benchmarks.peers import versions


@dataclass(frozen=True, kw_only=True)
class Step(Case):
    batch: int
    answer: Path  # the gradients of the first step, from stock PyTorch in float64


def write_answer(case: Step) -> None:
    np.save(case.answer, _flat(_step(case, "float64", "contiguous_format", False)()))


def _step(case: Step, dtype: str, memory_format: str, is_converted: bool) -> Callable[[], Any]:
    torch: Any = importlib.import_module("torch")
    torch.manual_seed(0)
    form = {"dtype": getattr(torch, dtype), "memory_format": getattr(torch, memory_format)}
    model = importlib.import_module("benchmarks.training.resnet").ResNet18().to(**form)
    if is_converted:
        importlib.import_module("tilewright.interop.torch").convert(model)
    images = torch.from_numpy(random_array((case.batch, 3, 224, 224), seed=1)).to(**form)
    labels = torch.randint(1000, [case.batch])
    # So small a rate that the one batch is not learnt by heart, which would leave no gradients.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)

    def step() -> Any:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        return model

    return step


def _flat(model: Any) -> Array:
    return np.concatenate([parameter.grad.numpy().ravel() for parameter in model.parameters()])


def _prepare(memory_format: str, is_converted: bool, case: Step) -> Trial:
    step = _step(case, "float32", memory_format, is_converted)
    return Trial(step, lambda model: relative_error(_flat(model), np.load(case.answer)))


TILEWRIGHT = Side("tilewright", partial(_prepare, "channels_last", True), versions.tilewright)
TILEWRIGHT_NCHW = Side(
    "tilewright-nchw", partial(_prepare, "contiguous_format", True), versions.tilewright
)
PYTORCH_NHWC = Side("pytorch-nhwc", partial(_prepare, "channels_last", False), versions.pytorch)
PYTORCH_NCHW = Side("pytorch-nchw", partial(_prepare, "contiguous_format", False), versions.pytorch)
