"""Layers that only rewrites add, to bring a tensor to the place and the order that it needs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tilewright.engines.lookup import CPU
from tilewright.graph.layers.arithmetic import Elementwise
from tilewright.graph.layers.base import Bound, Layer, Specs, like
from tilewright.graph.layers.movement import Concat
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.engine import Engine

# Below this, NumPy is as quick as a kernel, and needs no compiling.
_SMALLEST_FOR_A_KERNEL = 4096


@dataclass(frozen=True)
class Copy(Layer, is_saved=False):
    """Its input, laid out as its result's spec says."""

    def infer(self, *inputs: TensorSpec) -> Specs:
        (x,) = inputs
        return [like(x, x.shape)]

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        (x,) = inputs
        if x.dtype in (np.float32, np.float64) and x.size >= _SMALLEST_FOR_A_KERNEL:
            return Elementwise().bind(CPU, inputs, outputs, ())
        return Bound(lambda source, target: np.copyto(target, source), "NumPy", inputs)


@dataclass(frozen=True)
class Joined(Layer, is_saved=False):
    """A concatenation whose inputs were written straight to their places in its result."""

    axis: int = 0

    def infer(self, *inputs: TensorSpec) -> Specs:
        return Concat(self.axis).infer(*inputs)

    def offsets(self, pieces: Specs, whole: TensorSpec) -> list[int]:
        """Where each piece starts within the whole, in bytes."""
        step = whole.steps[self.axis] * whole.dtype.itemsize
        return [0, *accumulate(piece.shape[self.axis] * step for piece in pieces[:-1])]
