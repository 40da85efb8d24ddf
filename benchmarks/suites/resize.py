"""Resizing and its gradient, in both memory orders, as plain calls on NumPy's own arrays.

`moving` allocates nothing, so compare it with the side that passes `out`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Case, Comparison, Side, Trial, random_array, relative_error
from benchmarks.peers import versions
from benchmarks.peers.traffic import MOVING
from tilewright import reference

_PYTORCH_NAMES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


@dataclass(frozen=True, kw_only=True)
class Resizing(Case):
    """The group is the memory order, and the name is the mode, perhaps after "antialiased"."""

    x_shape: tuple[int, ...]
    size: tuple[int, ...]
    tolerance: float = 2e-4  # PyTorch computes the places of its samples in float32

    @property
    def shape(self) -> str:
        return " to ".join("x".join(map(str, sizes)) for sizes in (self.x_shape, self.size))

    @property
    def keywords(self) -> dict[str, Any]:
        return {"mode": self.name.split()[-1], "antialias": "antialiased" in self.name}

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the input and of the result."""
        both = self.x_shape, (*self.x_shape[:2], *self.size)
        return both if self.direction == "forward" else both[::-1]

    @property
    def traffic(self) -> tuple[int, int]:
        reads, writes = map(math.prod, self.shapes)
        return reads, writes

    def empty(self, shape: tuple[int, ...]) -> Array:
        if self.group == "channels_first":
            return np.empty(shape, np.float32)
        return np.moveaxis(np.empty((shape[0], *shape[2:], shape[1]), np.float32), -1, 1)

    def input(self) -> Array:
        array = self.empty(self.shapes[0])
        array[...] = random_array(array.shape, seed=0)
        return array

    def error(self, result: Array) -> float:
        """Against the reference, on the last channel of the last image."""
        plane = self.input()[-1:, -1:]
        operation = (
            tw.Resize(plane, self.size, **self.keywords)
            if self.direction == "forward"
            else tw.ResizeBackward(plane, (1, 1, *self.x_shape[2:]), **self.keywords)
        )
        return relative_error(np.asarray(result)[-1:, -1:], *reference.evaluate(operation, plane))


def cases() -> list[Resizing]:
    problems = [
        ("nearest", (8, 256, 20, 20), (40, 40)),
        ("linear", (4, 64, 64, 64), (128, 128)),
        ("linear", (2, 21, 65, 65), (513, 513)),
        ("linear", (8, 96, 75, 75), (47, 47)),
        ("cubic", (4, 32, 56, 56), (150, 150)),
        ("nearest", (4, 3, 480, 640), (333, 517)),
        ("linear", (1, 3, 720, 1280), (1080, 1920)),
        ("antialiased linear", (2, 3, 1080, 1920), (224, 224)),
        ("antialiased cubic", (4, 3, 768, 1024), (384, 512)),
    ]
    kinds = product(problems, ("channels_first", "channels_last"), ("forward", "backward"))
    return [
        Resizing(group=order, name=name, x_shape=x_shape, size=size, direction=direction)
        for (name, x_shape, size), order, direction in kinds
    ]


def _tilewright(case: Resizing, reuses: bool = False) -> Trial:
    out = case.empty(case.shapes[1]) if reuses else None
    function, size = (
        (tw.resize, case.size)
        if case.direction == "forward"
        else (tw.resize_backward, case.x_shape)
    )
    return Trial(partial(function, case.input(), size, **case.keywords, out=out), case.error)


def _pytorch(case: Resizing) -> Trial:
    import torch

    torch.set_num_threads(versions.threads())
    mode, antialias = case.keywords.values()
    name = f"upsample_{_PYTORCH_NAMES[mode]}2d"
    name, arguments = f"_{name}_aa" if antialias else name, [case.size]
    if case.direction == "backward":
        name, arguments = f"{name}_backward", [case.size, case.x_shape]
    corners = [] if mode == "nearest" else [False]
    run = getattr(torch.ops.aten, name).default
    return Trial(partial(run, torch.from_numpy(case.input()), *arguments, *corners), case.error)


SUITE = Comparison(
    title="resizing and its gradient, as plain function calls on NumPy's own arrays",
    cases=cases,
    sides=(
        Side("tilewright", _tilewright, versions.tilewright),
        Side("pytorch", _pytorch, versions.pytorch, obeys_isa_cap=False),
        Side("with out", partial(_tilewright, reuses=True), versions.tilewright),
        MOVING,
    ),
    bound=("with out", "moving"),
)
