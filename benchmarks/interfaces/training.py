"""One training step of a stack of convolution, batch norm, ReLU and max pooling.

The caller has its images and the last gradient in nchw and its weights in oihw, and wants each
weight's gradient in oihw. The weights change between steps, so nothing is prepared.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Case, random_array, relative_error

EPSILON = 1e-5
Shape = tuple[int, ...]


class Stage(NamedTuple):
    filters: int
    size: int = 3
    stride: int = 1
    pools: bool = False  # 2 x 2
    is_depthwise: bool = False


class Layer(NamedTuple):
    """A stage with its shapes: x is convolved to y, which is pooled to z."""

    stage: Stage
    x: Shape
    w: Shape
    y: Shape
    z: Shape

    @property
    def groups(self) -> int:
        return self.x[1] // self.w[1]

    @property
    def options(self) -> dict[str, int]:
        return {"stride": self.stage.stride, "padding": self.stage.size // 2, "groups": self.groups}


@dataclass(frozen=True, kw_only=True)
class Step(Case):
    images: Shape
    stages: tuple[Stage, ...]

    @property
    def shape(self) -> str:
        return "x".join(map(str, self.images))

    def layers(self) -> Iterator[Layer]:
        x = self.images
        for stage in self.stages:
            w = (stage.filters, 1 if stage.is_depthwise else x[1], stage.size, stage.size)
            y = (x[0], stage.filters, *(-(-size // stage.stride) for size in x[2:]))
            z = (*y[:2], *(size // (1 + stage.pools) for size in y[2:]))
            yield Layer(stage, x, w, y, z)
            x = z


def cases() -> list[Step]:
    depthwise = Stage(144, is_depthwise=True)
    small = [Stage(n, pools=is_last) for n in (32, 64, 128) for is_last in (False, True)]
    networks = {
        "resnet-stem": ((8, 3, 224, 224), [Stage(64, 7, 2, True), Stage(64), Stage(64)]),
        "bottleneck": ((8, 512, 28, 28), [Stage(128, 1), Stage(128), Stage(512, 1)]),
        "small-maps": ((8, 256, 14, 14), [Stage(256), Stage(512, 3, 2), Stage(512)]),
        "inverted-residual": ((8, 24, 56, 56), [Stage(144, 1), depthwise, Stage(24, 1)]),
        "cifar": ((32, 3, 32, 32), small),
        "digits": ((32, 1, 28, 28), [Stage(16, pools=True), Stage(32, pools=True)]),
    }
    # Rounding moves a few inputs across a ReLU's corner, which the tolerance allows for.
    shared = {"group": "mkldnn", "direction": "training", "tolerance": 1e-2}
    return [
        Step(name=name, images=images, stages=tuple(stages), **shared)
        for name, (images, stages) in networks.items()
    ]


class Data:
    def __init__(self, step: Step) -> None:
        self.layers = list(step.layers())
        self.images, self.gradient = (
            random_array(step.images, 1),
            random_array(self.layers[-1].z, 2),
        )
        self.weights = [random_array(layer.w, 3 + i) for i, layer in enumerate(self.layers)]
        for w in self.weights:
            w /= math.sqrt(w[0].size)
        self.affines = [1 + random_array((2, layer.y[1]), 0) / 4 for layer in self.layers]

    def checker(self, dws: Callable[[], Sequence[Array]]) -> Callable[[object], float]:
        return lambda _: max(map(relative_error, dws(), self._exact_gradients()))

    def _exact_gradients(self) -> list[Array]:
        """By the one-call functions in float64."""
        x, kept, dws = self.images.astype(np.float64), [], []
        for layer, w, (scale, shift) in zip(self.layers, self.weights, self.affines, strict=True):
            y = tw.conv(x, w, algorithm="direct", **layer.options)
            norm = {"scale": scale, "shift": shift, "post_ops": "relu"}
            active, norm["mean"], norm["variance"] = tw.batch_norm(y, **norm)
            kept.append((layer, x, w, y, active, norm))
            x = tw.pool(active, "max", 2) if layer.stage.pools else active
        dy = self.gradient.astype(np.float64)
        for layer, x, w, y, active, norm in reversed(kept):
            dy = tw.pool_backward(dy, active, "max", 2) if layer.stage.pools else dy
            dy = tw.batch_norm_backward(dy, y, training=True, **norm).dx
            options = {"algorithm": "direct", **layer.options}
            dws.insert(0, tw.conv_backward_weights(dy, x, w.shape, **options))
            dy = tw.conv_backward_data(dy, w, x.shape, **options)
        return dws
