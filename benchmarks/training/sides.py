"""A step of SGD, or inference, on timm's models: stock, converted, or compiled by a backend."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Array, Case, Side, Trial, Unavailable, random_array, relative_error
from benchmarks.harness.worker import Failure
from benchmarks.peers import versions

Way = Callable[[Any, Any, "Job"], Callable[[Any], Any]]  # from PyTorch, a model and a job


@dataclass(frozen=True, kw_only=True)
class Job(Case):
    """The group is the model's name in timm. The direction is "inference", or a kind of step."""

    batch: int
    answer: Path  # the first run's results, from stock PyTorch in float64

    @property
    def is_step(self) -> bool:
        return self.direction != "inference"


def write_answer(job: Job) -> None:
    np.savez(job.answer, **_runner(job, "float64", "contiguous_format", _stock)()())


def _runner(job: Job, dtype: str, memory_format: str, way: Way) -> Callable[[], Any]:
    """A function that runs the job, and returns one that gives its results by name."""
    torch: Any = importlib.import_module("torch")
    architectures = importlib.import_module("benchmarks.models.exported")
    torch.manual_seed(0)
    torch.compiler.reset()
    images = torch.from_numpy(random_array((job.batch, 3, 224, 224), seed=1))
    labels, model = torch.randint(1000, [job.batch]), architectures.from_timm(job.group)
    architectures.calibrate(model, torch.from_numpy(random_array((2, 3, 224, 224), seed=2)))
    form = {"dtype": getattr(torch, dtype), "memory_format": getattr(torch, memory_format)}
    images, call = images.to(**form), way(torch, model.to(**form).train(job.is_step), job)
    # So small a rate that the one batch is not learnt by heart, which would leave no gradients.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)

    def infer() -> Callable[[], dict[str, Array]]:
        with torch.no_grad():
            y = call(images)
        return lambda: {"values": np.asarray(y)}

    def step() -> Callable[[], dict[str, Array]]:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=job.direction == "autocast"):
            loss = torch.nn.functional.cross_entropy(call(images), labels)
        loss.backward()
        optimizer.step()
        gradients = (parameter.grad.numpy().ravel() for parameter in model.parameters())
        return lambda: {"loss": loss.detach().numpy(), "values": np.concatenate([*gradients])}

    return step if job.is_step else infer


def _prepare(way: Way, memory_format: str, job: Job) -> Trial:
    def check(results: Callable[[], dict[str, Array]]) -> float:
        actual, expected = results(), np.load(job.answer)
        loss_error = relative_error(actual["loss"], expected["loss"]) if job.is_step else 0
        if not loss_error <= job.tolerance / 100:  # no tipped ReLU moves the loss
            raise Failure(f"its loss has an error of {loss_error:.1e}")
        return relative_error(actual["values"], expected["values"])

    return Trial(_runner(job, "float32", memory_format, way), check)


def _stock(torch: Any, model: Any, job: Job) -> Any:
    return model


def _converted(torch: Any, model: Any, job: Job) -> Any:
    return importlib.import_module("tilewright.interop.torch").convert(model)


def _compiled(backend: str, torch: Any, model: Any, job: Job) -> Any:
    if backend == "tilewright":
        importlib.import_module("tilewright.interop.torch")
    return torch.compile(model, backend=backend)


def _frozen(torch: Any, model: Any, job: Job) -> Any:
    if job.is_step:
        raise Unavailable("it is for inference")
    importlib.import_module("tilewright.interop.torch")
    return torch.compile(model, backend="tilewright", options={"freeze": True})


def _loaded(torch: Any, model: Any, job: Job) -> Any:
    if job.is_step:
        raise Unavailable("it is for inference")
    path, image = job.answer.with_suffix(".onnx"), torch.zeros(job.batch, 3, 224, 224)
    importlib.import_module("benchmarks.models.exported").write(model, {"image": image}, path)
    network = importlib.import_module("tilewright").load_model(path)
    return lambda images: next(iter(network.run(images.numpy()).values()))


def _side(name: str, way: Way, memory_format: str = "channels_last") -> Side:
    is_ours = not name.startswith(("pytorch", "inductor"))
    version = versions.tilewright if is_ours else versions.pytorch
    return Side(name, partial(_prepare, way, memory_format), version)


STOCK = _side("pytorch-nhwc", _stock), _side("pytorch-nchw", _stock, "contiguous_format")
OTHERS = (
    _side("convert", _converted),
    _side("convert-nchw", _converted, "contiguous_format"),
    _side("backend", partial(_compiled, "tilewright"), "contiguous_format"),
    _side("frozen", _frozen, "contiguous_format"),
    _side("load_model", _loaded, "contiguous_format"),
    _side("inductor", partial(_compiled, "inductor")),
)
