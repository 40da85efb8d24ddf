"""Layers that only rewrites add, to bring a tensor to the place and the order that it needs."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.graph.layers.arithmetic import Cast, Elementwise
from tilewright.graph.layers.base import Bound, Layer, Specs, like
from tilewright.graph.layers.movement import Concat
from tilewright.operations.elements import is_float
from tilewright.operations.quantization import Quantization
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.engine import Engine

_WHOLE_NUMBERS = Quantization(scales=(1.0,), zero_points=(0,))


class Copy(Layer, is_saved=False):
    """A reorder: a copy of a tensor in the memory order of the result's spec."""

    def infer(self, *inputs: TensorSpec) -> Specs:
        (x,) = inputs
        return [like(x, x.shape)]

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        (x,) = inputs
        if is_float(x.dtype):  # however small, since NumPy would end its neighbours' native call
            return Elementwise().bind(engine, inputs, outputs, ())
        if x.dtype.kind in "iu" and x.dtype.itemsize <= 2:
            x, y = (spec._changed(quantization=_WHOLE_NUMBERS) for spec in (x, *outputs))
            return Elementwise().bind(engine, [x], [y], ())
        return Cast(x.dtype.name).bind(engine, inputs, outputs, constant)


class Joined(Layer, is_saved=False):
    """A concatenation whose inputs were written straight to their places in its result."""

    axis: int = 0

    def infer(self, *inputs: TensorSpec) -> Specs:
        return Concat(self.axis).infer(*inputs)
