"""Softmax, layer norm and group norm with their gradients, as plain calls on NumPy's own arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Comparison, Side, Trial, relative_error
from benchmarks.peers import autograd, versions
from benchmarks.peers.traffic import MOVING
from benchmarks.sweeps.tensors import Sweep

_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class Norm(Sweep):
    """The group is the function. The name says along which axis it works."""

    groups: int = 0
    tolerance: float = 1e-4  # leaves room for PyTorch's float32 sums

    @property
    def axis(self) -> int:
        return 1 if self.name == "channels" else -1

    @property
    def traffic(self) -> tuple[int, int]:
        return self.size * (2 if self.direction == "backward" else 1), self.size

    def arrays(self) -> tuple[Array, Array, Array, Array]:
        """x, dy, the scale and the shift."""
        scale, shift = np.random.default_rng(0).random((2, self.dims[self.axis]), np.float32)
        return self.tensor(seed=1).copy("K"), self.tensor(seed=2).copy("K"), scale, shift

    def error(self, results: Any) -> float:
        """Of y or dx, against float64, for the last sample."""
        x, dy, scale, shift = (a[-1:] if a.ndim > 1 else a for a in self.arrays())
        axis, is_log = self.axis, self.group == "log_softmax"
        x, along = x.astype(np.float64), (-1, *[1] * (x.ndim - 2)) if axis == 1 else -1
        if "softmax" in self.group:
            p = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
            y, dy = (np.log(p), dy / p) if is_log else (p, dy)
            dx = p * (dy - (dy * p).sum(axis, keepdims=True))
        else:
            shape, axis = ((self.groups, -1), 1) if self.groups else (x.shape, axis)
            mean = partial(np.mean, axis=axis, keepdims=True)
            centre = mean if self.group != "rms_norm" else lambda _: 0
            distance = x.reshape(shape) - centre(x.reshape(shape))
            z = distance / (deviation := np.sqrt(mean(distance**2) + _EPSILON))
            y = z.reshape(x.shape) * scale.reshape(along)
            y += shift.reshape(along) * (self.group != "rms_norm")
            dz = (dy * scale.reshape(along)).reshape(shape)
            dx = ((dz - centre(dz) - z * mean(dz * z)) / deviation).reshape(x.shape)
        first = results[0] if isinstance(results, tuple) else results
        return relative_error(np.asarray(first)[-1:], y if self.direction == "forward" else dx)


def cases() -> list[Norm]:
    rows = {
        "softmax": [(4096, 1024), (8, 12, 197, 197), (512, 6, 49, 49), (64, 50257), (128, 1000)],
        "log_softmax": [(4096, 1000)],
        "layer_norm": [(8, 197, 768), (16, 3136, 96), (2048, 4096), (197, 384)],
        "rms_norm": [(1024, 4096)],
    }
    maps = [
        ("softmax", (2, 21, 256, 256), 0),
        ("layer_norm", (8, 192, 56, 56), 0),
        ("group_norm", (2, 320, 64, 64), 32),
        ("group_norm", (32, 128, 28, 28), 8),
        ("group_norm", (32, 1024, 7, 7), 32),
        ("group_norm", (1, 512, 16, 16), 32),
        ("instance_norm", (4, 64, 128, 128), 64),
    ]
    directions = ("forward", "backward")
    found = [
        Norm(group=group, name="rows", dims=dims, direction=direction)
        for group, shapes in rows.items()
        for dims, direction in product(shapes, directions)
    ]
    return found + [
        Norm(group=group, name="channels", dims=dims, groups=n, channels_last=last, direction=way)
        for (group, dims, n), last, way in product(maps, (False, True), directions)
    ]


def _tilewright(case: Norm, reuses: bool = False) -> Trial:
    x, dy, scale, shift = case.arrays()
    forward: Callable[..., Any]
    if "softmax" in case.group:
        options: dict[str, Any] = {"axis": case.axis, "log": case.group == "log_softmax"}
        forward = partial(tw.softmax, x, **options)
        backward = partial(tw.softmax_backward, dy, forward(), **options)
    else:
        name = "group_norm" if case.groups else "layer_norm"
        options = {"groups": case.groups} if case.groups else {"axis": case.axis}
        options |= {"center": False} if case.group == "rms_norm" else {"shift": shift}
        forward = partial(getattr(tw, name), x, scale=scale, **options)
        _, mean, variance = forward()
        function = getattr(tw, f"{name}_backward")
        backward = partial(function, dy, x, mean=mean, variance=variance, scale=scale, **options)
    run = forward if case.direction == "forward" else backward
    return Trial(partial(run, out=run()) if reuses else run, case.error)


def _pytorch(case: Norm) -> Trial:
    """Its layer norm takes only the last axis, so channels are moved there as a view."""
    from torch.nn import functional

    def forward(x: Any, scale: Any, shift: Any) -> Any:
        if "softmax" in case.group:
            return getattr(functional, case.group)(x, case.axis)
        if case.groups:
            return functional.group_norm(x, case.groups, scale, shift)
        if case.group == "rms_norm":
            return functional.rms_norm(x, scale.shape, scale, _EPSILON)
        y = functional.layer_norm(x.movedim(case.axis, -1), scale.shape, scale, shift)
        return y.movedim(-1, case.axis)

    x, dy, scale, shift = case.arrays()
    return Trial(autograd.timed(forward, (x, scale, shift), dy, case.direction), case.error)


SUITE = Comparison(
    title="softmax and the norms with their gradients, as plain calls on NumPy's own arrays",
    cases=cases,
    sides=(
        Side("tilewright", _tilewright, versions.tilewright),
        Side("pytorch", _pytorch, versions.pytorch, obeys_isa_cap=False),
        Side("with out", partial(_tilewright, reuses=True), versions.tilewright),
        MOVING,
    ),
    bound=("with out", "moving"),
)
