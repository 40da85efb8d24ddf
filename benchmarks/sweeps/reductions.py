"""Reductions and their gradients as plain function calls, as each library runs them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Side, Trial, Unavailable, random_array, relative_error
from benchmarks.peers import versions
from benchmarks.sweeps.tensors import Sweep

_IMAGES, _MAPS = (8, 64, 112, 112), (64, 2048, 7, 7)
# The shape, whether the channels lie last, and the axes to reduce.
_PROBLEMS = {
    "all": (_IMAGES, False, (0, 1, 2, 3)),
    "per-channel": (_IMAGES, False, (0, 2, 3)),
    "per-channel-last": (_IMAGES, True, (0, 2, 3)),
    "across-channels": (_IMAGES, False, (1,)),
    "across-channels-last": (_IMAGES, True, (1,)),
    "per-map": (_MAPS, False, (2, 3)),
    "per-map-last": (_MAPS, True, (2, 3)),
    "rows": ((5000, 5000), False, (1,)),
    "columns": ((5000, 5000), False, (0,)),
    "per-colour": ((1_000_000, 3), False, (0,)),
    "across-colours": ((1_000_000, 3), False, (1,)),
}


@dataclass(frozen=True, kw_only=True)
class Reduction(Sweep):
    """Its group is its kind, or "moments"."""

    axes: tuple[int, ...]

    @property
    def kept_dims(self) -> list[int]:
        return [1 if axis in self.axes else n for axis, n in enumerate(self.dims)]

    @property
    def traffic(self) -> tuple[int, int]:
        results = math.prod(self.kept_dims)
        if self.direction == "backward":
            return results + self.size * (self.group == "max"), self.size
        return self.size, results * (2 if self.group in ("argmax", "moments") else 1)

    @property
    def axis(self) -> Any:
        """As the peers' argmax takes it."""
        is_all = len(self.axes) == len(self.dims)
        return None if is_all else self.axes[0] if len(self.axes) == 1 else self.axes

    def dy(self) -> Array:
        return random_array(self.kept_dims, seed=2)


def cases() -> list[Reduction]:
    kinds = [(kind, "forward") for kind in ("mean", "max", "argmax", "moments")]
    kinds += [("mean", "backward"), ("max", "backward")]
    return [
        # The tolerance leaves room for the peers' float32 sums.
        Reduction(
            group=kind,
            name=name,
            direction=direction,
            dims=dims,
            channels_last=last,
            axes=axes,
            tolerance=1e-3,
        )
        for kind, direction in kinds
        for name, (dims, last, axes) in _PROBLEMS.items()
    ]


def error(case: Reduction, x: Array, result: Any) -> float:
    """Against float64, for a few of the results. Of moments, the variance is checked."""
    results = math.prod(case.kept_dims)
    sampled = np.linspace(0, results - 1, min(results, 8), dtype=int)

    def as_rows(array: Any) -> Array:
        moved = np.moveaxis(np.asarray(array), case.axes, range(-len(case.axes), 0))[None]
        index = np.unravel_index(sampled, moved.shape[: -len(case.axes)])
        return moved[index].reshape(len(sampled), -1)

    rows = as_rows(x).astype(np.float64)
    if case.direction == "forward":
        wanted = getattr(np, "var" if case.group == "moments" else case.group)(rows, axis=1)
        return relative_error(np.ravel(result)[sampled], wanted)
    # Libraries share a gradient among tied extremes differently, so each row's total is checked.
    dx = as_rows(result)
    counted = dx if case.group == "mean" else np.where(rows == rows.max(1)[:, None], dx, -dx)
    return relative_error(counted.sum(1, np.float64), case.dy().ravel()[sampled])


def _trial(case: Reduction, x: Array, run: Callable[[], Any]) -> Trial:
    return Trial(run, partial(error, case, x))


def _tilewright(case: Reduction) -> Trial:
    x = case.tensor(seed=1)
    if case.direction == "backward":
        return _trial(case, x, partial(tw.reduce_backward, case.dy(), x, case.group, case.axes))
    if case.group == "moments":
        return _trial(case, x, lambda: tw.moments(x, case.axes).variance)
    return _trial(case, x, partial(tw.reduce, x, case.group, case.axes))


def _numpy(case: Reduction) -> Trial:
    x = case.tensor(seed=1)
    if case.direction == "backward":
        raise Unavailable("NumPy has no gradients")
    _require_one_axis_for_argmax(case)
    function = getattr(np, "var" if case.group == "moments" else case.group)
    return _trial(case, x, partial(function, x, axis=case.axis))


def _pytorch(case: Reduction) -> Trial:
    import torch

    _require_one_axis_for_argmax(case)
    x = case.tensor(seed=1)
    tensor = torch.from_numpy(x)
    if case.group == "moments":
        return _trial(case, x, lambda: torch.var_mean(tensor, case.axes, correction=0)[0])
    function = getattr(torch, "amax" if case.group == "max" else case.group)
    if case.direction == "forward":
        return _trial(case, x, partial(function, tensor, case.axis))
    y, dy = function(tensor.requires_grad_(), case.axes, True), torch.from_numpy(case.dy())
    return _trial(case, x, lambda: torch.autograd.grad(y, tensor, dy, retain_graph=True)[0])


def _require_one_axis_for_argmax(case: Reduction) -> None:
    if case.group == "argmax" and isinstance(case.axis, tuple):
        raise Unavailable("its argmax takes one axis or all")


TILEWRIGHT = Side("tilewright", _tilewright, versions.tilewright)
NUMPY = Side("numpy", _numpy, partial(versions.of_module, "numpy"), obeys_isa_cap=False)
PYTORCH = Side("pytorch", _pytorch, versions.pytorch)
