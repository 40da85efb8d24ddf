"""The passes of dynamic quantisation, for both engines: the range, and then the bytes."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.passes import Cursor, Parameters, Planner
from tilewright.kernels.reducers import Extreme, Identity, Item, State
from tilewright.kernels.views import AnyView
from tilewright.language.module import BYTE, F32
from tilewright.language.quantizer import Quantizer
from tilewright.language.values import select
from tilewright.operations.dynamic_quantization import STEPS, DynamicQuantize


class RangeWithZero(NamedTuple):
    """The least and the greatest of the items and 0. A NaN takes the place of the greatest."""

    low: Extreme = Extreme(F32, is_max=False, propagates_nan=False)
    high: Extreme = Extreme(F32)

    @property
    def identity(self) -> Identity:
        return [(0, F32)] * 2

    def add(self, state: State, item: Item) -> State:
        return self.merge(state, [*item, *item])

    def merge(self, a: State, b: State) -> State:
        return [*self.low.merge(a[:1], b[:1]), *self.high.merge(a[1:], b[1:])]


class ScaleAndZeroPoint(NamedTuple):
    x: AnyView
    scale: AnyView
    zero_point: AnyView
    reducer: RangeWithZero = RangeWithZero()

    def parameters(self, results: Cursor) -> Parameters:
        return []

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        return [elements.read(self.x)]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        low, high = state
        step = (high - low) / STEPS
        scale = select(step.equals(0), 1, step)
        results.write(self.scale, scale)
        results.write(self.zero_point, Quantizer(scale).encode(-low, BYTE))


class Bytes(NamedTuple):
    """q = round(x / scale) + zero_point"""

    found: ScaleAndZeroPoint
    q: AnyView

    def parameters(self, results: Cursor) -> Parameters:
        return [results.read(view, F32) for view in (self.found.scale, self.found.zero_point)]

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        scale, zero_point = parameters
        elements.write(
            self.q, Quantizer(scale, zero_point).encode(elements.read(self.found.x), BYTE)
        )


def dynamic_quantize(operation: DynamicQuantize, planner: Planner) -> None:
    planner.follow(["x", "q"], F32)
    results = planner.results("scale"), planner.results("zero_point")
    found = ScaleAndZeroPoint(planner.elements("x"), *results)
    planner.reduce(found)
    planner.broadcast(Bytes(found, planner.elements("q")))
