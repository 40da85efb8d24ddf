"""ResNet-18's 3x3 layers: on what they see in a trained network, and on data that always fails."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.convolution.layers import Layer, in_all_directions
from benchmarks.harness import Array, Unavailable

_PHOTOGRAPHS = (
    "astronaut", "chelsea", "coffee", "colorwheel",
    "hubble_deep_field", "immunohistochemistry", "retina", "rocket",
)  # fmt: skip
_SIDE = 224
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class Trained(Layer):
    """Its group is the network's mode: with "frozen" statistics, the gradients are far sparser."""

    def inputs(self) -> dict[str, Array]:
        arrays = super().inputs()
        for name, array in arrays.items():
            array[...] = _recorded(self.group == "training")[self.name][name]
        return arrays


@dataclass(frozen=True, kw_only=True)
class Failing(Layer):
    """Unless its group is "whole", each tile has a fill value that dy masks out."""

    def inputs(self) -> dict[str, Array]:
        arrays, step = super().inputs(), 2 * self.window[0]
        if self.group == "whole":
            return {name: np.rint(array, array) for name, array in arrays.items()}
        filled = self.sources[self.result == "w"]
        arrays[filled][..., ::step, ::step] = -1e30
        if self.result == "w":
            marks = (arrays["x"][:1, :1] < -1e29).astype(np.float32)
            reads = tw.conv(marks, np.ones((1, 1, *self.window)), **self.options)
            arrays["y"] *= reads == 0
        return arrays


def trained_layers() -> list[Layer]:
    layers = [
        Trained(group=group, name=name, **fields)
        for group in ("training", "frozen")
        for name, fields in _shapes().items()
    ]
    return in_all_directions(layers)


def failing_layers() -> list[Layer]:
    shapes = {name: fields for name, fields in _shapes().items() if name.endswith("1.conv2")}
    layers = [Failing(group=g, name=n, **f) for g in ("whole", "fill") for n, f in shapes.items()]
    image = replace(layers[-1], group="image", batch=1, channels=1, filters=1, size=(1024, 1024))
    for taps in (31, 63):
        layers.append(replace(image, name="fill", window=(taps,) * 2, padding=(taps // 2,) * 2))
    return in_all_directions(layers)


def _shapes() -> dict[str, dict[str, Any]]:
    """Those with stride 1, by the names of their modules."""
    return {
        f"layer{stage}.{block}.conv{number}": {
            "channels": 32 << stage,
            "filters": 32 << stage,
            "size": (112 >> stage,) * 2,
            "window": (3, 3),
            **dict.fromkeys(("stride", "padding", "dilation"), (1, 1)),
        }
        for stage in (1, 2, 3, 4)
        for block, number in ((0, 1), (0, 2), (1, 1), (1, 2))
        if stage == 1 or (block, number) != (0, 1)
    }


@cache
def _recorded(is_training: bool) -> dict[str, dict[str, Array]]:
    """Each convolution's x, w and dy in one step of timm's ResNet-18 on eight photographs."""
    torch, hub, files, samples, transform = map(
        importlib.import_module,
        ("torch", "huggingface_hub", "safetensors.torch", "skimage.data", "skimage.transform"),
    )
    try:
        path = hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        raise Unavailable(f"the trained weights cannot be fetched: {error}") from None
    model = importlib.import_module("benchmarks.training.resnet").ResNet18().train(is_training)
    model.load_state_dict(files.load_file(path))
    names, found = {module: name for name, module in model.named_modules()}, {}

    def record(module: Any, inputs: Any, y: Any) -> None:
        own = {"x": inputs[0].detach().numpy(), "w": module.weight.detach().numpy()}
        y.register_hook(lambda dy: found.update({names[module]: {**own, "y": dy.numpy().copy()}}))

    for module in names:
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(record)
    images = [transform.resize(getattr(samples, name)(), (_SIDE, _SIDE)) for name in _PHOTOGRAPHS]
    batch = torch.from_numpy((np.stack(images) - _MEAN) / _DEVIATION).float().permute(0, 3, 1, 2)
    torch.nn.functional.cross_entropy(model(batch), 100 * torch.arange(len(batch))).backward()
    return found
