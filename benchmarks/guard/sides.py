"""A layer's best fast plan, the same with its checks cut out, and its best direct plan."""

from __future__ import annotations

from typing import Any
from unittest import mock

from benchmarks.convolution.layers import Layer
from benchmarks.convolution.sides import plans, tilewright_plan
from benchmarks.harness import Side, Trial
from benchmarks.peers import versions
from tilewright.cpu.ops.convolution.winograd import gradient, guard, redo


def _fast(layer: Layer) -> Trial:
    return tilewright_plan(layer, next(p for p in plans(layer) if p.algorithm != "direct"))


def _direct(layer: Layer) -> Trial:
    return tilewright_plan(layer, next(p for p in plans(layer) if p.algorithm == "direct"))


def _unchecked(layer: Layer) -> Trial:
    """Tilewright has no such setting, so this changes its kernels as they are traced."""

    def keep_every_tile(self: Any, k: Any, reader: Any, box: Any, *_: Any) -> Any:
        with self.walk.tiles(k, box) as (number, _):
            self.kept[number] = 1
        return k.integer(0) > 0

    def no_error(self: Any, k: Any, points: Any, taps: Any) -> Any:
        return k.zeros(taps.base.dtype), k.zeros(taps.base.dtype)

    with (
        mock.patch.object(guard.Guard, "check", keep_every_tile),
        mock.patch.object(gradient._WinogradGradient, "_measure_error", no_error),
        mock.patch.object(redo.Redo, "is_worth_trying", lambda self: True),
        mock.patch.object(redo.Redo, "failures", lambda *_: ()),
    ):
        return _fast(layer)


CHECKED = Side("tilewright", _fast, versions.tilewright)
DIRECT = Side("direct", _direct, versions.tilewright)
# Its kernels must not reach the cache, where they would pass for the real ones.
UNCHECKED = Side("unchecked", _unchecked, versions.tilewright, {"TILEWRIGHT_CACHE": "off"})
