"""Changes of memory order, activations and padding, as each library runs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Side, Trial, relative_error
from benchmarks.peers import versions
from benchmarks.sweeps.tensors import Sweep
from tilewright import reference

_SHAPES = {
    "stem": (8, 64, 112, 112),
    "large": (32, 256, 56, 56),
    "small-maps": (64, 2048, 7, 7),
    "photographs": (8, 3, 480, 640),
}
_WIDTHS = ((0, 0), (0, 0), (1, 1), (1, 1))
_WORK = (
    ("reorder", "forward"),
    ("relu", "forward"),
    ("relu", "backward"),
    ("silu", "forward"),
    ("reflect", "forward"),
    ("reflect", "backward"),
)


@dataclass(frozen=True, kw_only=True)
class Movement(Sweep):
    """Its group is "reorder", an activation, or a mode of padding."""

    @property
    def y(self) -> Sweep:
        if self.group == "reflect":
            pairs = zip(self.dims, _WIDTHS, strict=True)
            return replace(self, dims=tuple(size + sum(widths) for size, widths in pairs))
        return replace(self, channels_last=self.channels_last != (self.group == "reorder"))

    @property
    def traffic(self) -> tuple[int, int]:
        if self.direction == "forward":
            return self.size, self.y.size
        return self.y.size + self.size * (self.group != "reflect"), self.size

    def call(self) -> tuple[type[tw.Operation], list[Array], dict[str, Any]]:
        """The operation, its arrays and its keywords."""
        is_forward = self.direction == "forward"
        first = self.tensor(seed=1) if is_forward else self.y.tensor(seed=2)
        if self.group == "reflect":
            keywords = {"widths": _WIDTHS, "mode": self.group}
            return tw.Pad if is_forward else tw.PadBackward, [first], keywords
        keywords = {"post_ops": () if self.group == "reorder" else self.group}
        if is_forward:
            return tw.Elementwise, [first], keywords
        return tw.ElementwiseBackward, [first, self.tensor(seed=1)], keywords


def cases() -> list[Movement]:
    return [
        Movement(group=group, name=name, direction=direction, dims=dims, channels_last=last)
        for name, dims in _SHAPES.items()
        for last in (False, True)
        for group, direction in _WORK
    ]


def _trial(case: Movement, prepare: Callable[..., Callable[[], Any]]) -> Trial:
    kind, arrays, keywords = case.call()

    def error(result: Any) -> float:
        """In the last plane."""
        planes = [array[-1:, -1:] for array in arrays]
        (wanted,) = reference.evaluate(kind(*planes, **keywords), *planes)
        return relative_error(np.asarray(result)[-1:, -1:], wanted)

    out = (case.y if case.direction == "forward" else case).tensor(seed=3)
    return Trial(prepare(kind, arrays, keywords, out), error)


def _tilewright(case: Movement) -> Trial:
    def prepare(kind: Any, arrays: list[Array], keywords: dict[str, Any], out: Array) -> Any:
        return partial(tw.plan(kind(*arrays, **keywords, out=out)).compile(), *arrays, out=out)

    return _trial(case, prepare)


def _pytorch(case: Movement) -> Trial:
    import torch

    aten, widths = torch.ops.aten, [width for pair in _WIDTHS[:1:-1] for width in pair]
    functions = {
        ("reorder", "forward"): lambda x, out: out.copy_(x),
        ("relu", "forward"): lambda x, out: torch.clamp_min(x, 0, out=out),
        ("relu", "backward"): lambda dy, x, out: aten.threshold_backward(dy, x, 0, grad_input=out),
        ("silu", "forward"): lambda x, out: aten.silu(x, out=out),
        ("reflect", "forward"): lambda x, out: aten.reflection_pad2d(x, widths, out=out),
        ("reflect", "backward"): lambda dy, out: aten.reflection_pad2d_backward(
            dy, out, widths, grad_input=out
        ),
    }

    def prepare(kind: Any, arrays: list[Array], keywords: dict[str, Any], out: Array) -> Any:
        tensors = map(torch.from_numpy, (*arrays, out))
        return partial(functions[case.group, case.direction], *tensors)

    return _trial(case, prepare)


TILEWRIGHT = Side("tilewright", _tilewright, versions.tilewright)
PYTORCH = Side("pytorch", _pytorch, versions.pytorch)
