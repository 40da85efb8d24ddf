"""timm's models on a GPU, from a NumPy array to a new one."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tilewright as tw
from benchmarks.harness import Array, Case, Trial, random_array, relative_error
from benchmarks.models.catalogue import ARCHITECTURES


@dataclass(frozen=True, kw_only=True)
class Network(Case):
    """Its group is the name of its architecture."""

    batch: int


def cases() -> list[Case]:
    names = ("resnet50", "mobilenet_v2", "convnext", "vit")
    return [Network(group=n, name=f"batch {b}", batch=b) for n in names for b in (1, 32)]


def _built(case: Network) -> tuple[Any, Array, Callable[[Array], float]]:
    """The model on the GPU, its input, and the check of a result against float64."""
    import torch

    exported = importlib.import_module("benchmarks.models.exported")
    torch.manual_seed(0)
    x = random_array((case.batch, 3, 224, 224), seed=1)
    model, images = (
        exported.from_timm(ARCHITECTURES[case.group].model).cuda(),
        torch.tensor(x).cuda(),
    )
    with torch.no_grad():
        exported.calibrate(model, images)
        exact = deepcopy(model).double()(images.double()).cpu().numpy()
    return model, x, lambda y: relative_error(y, exact)


def tilewright(case: Network) -> Trial:
    import torch

    module, x, check = _built(case)
    with TemporaryDirectory() as folder:
        path, inputs = Path(folder) / "model.onnx", {"image": torch.tensor(x).cuda()}
        importlib.import_module("benchmarks.models.exported").write(module, inputs, path)
        model = tw.load_model(path, engine="cuda").prepare()
    return Trial(
        lambda: next(iter(model.run(x).values())), check, f"{str(model).count('NumPy')} in NumPy"
    )


def pytorch(case: Network) -> Trial:
    import torch

    model, x, check = _built(case)
    return Trial(torch.no_grad()(lambda: model(torch.from_numpy(x).cuda()).cpu().numpy()), check)
