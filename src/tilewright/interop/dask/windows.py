"""Which inputs a run of outputs reads along one axis, and the other way round."""

from __future__ import annotations

import math

from tilewright.interop.dask.boxes import Cuts, cut_at, edges_of
from tilewright.kernels.windows import Windows
from tilewright.language.arguments import known
from tilewright.operations.pooling.geometry import Axis
from tilewright.operations.windows import Slide


class Sliding:
    """An axis of evenly spaced windows, of a convolution or a pooling."""

    def __init__(self, axis: Slide | Axis) -> None:
        self._axis, self._stop = axis, axis.stop if isinstance(axis, Axis) else axis.size
        self._windows = Windows.of(axis)
        # How far the first window lies from covering the first input.
        self._shift = axis.before - min(max(axis.before, 0), axis.span - 1)

    def output_cuts(self, inputs: Cuts) -> Cuts:
        """Output chunks that follow the input's. With padding "same" at stride 1 they are equal."""
        edges = (-((-edge - self._shift) // self._axis.stride) for edge in edges_of(inputs))
        return cut_at(edges, self._axis.outputs)

    def input_cuts(self, outputs: Cuts) -> Cuts:
        edges = (edge * self._axis.stride - self._shift for edge in edges_of(outputs))
        return cut_at(edges, self._axis.size)

    def read_by(self, outputs: range) -> range:
        """The inputs under some windows, or the nearest one if they lie wholly on padding."""
        start, stop = map(known, self._windows.inputs_of(outputs.start, outputs.stop))
        return _within(start, stop, self._stop)

    def readers_of(self, inputs: range) -> range:
        """The outputs whose windows reach some inputs, or else the nearest one."""
        start, stop = map(known, self._windows.outputs_of(inputs.start, inputs.stop))
        if isinstance(self._axis, Axis):  # a pooling's windows outside the data may read its ends
            start = 0 if 0 in inputs else start
            stop = self._axis.outputs if self._stop - 1 in inputs else stop
        return _within(start, stop, self._axis.outputs)

    def padding_between(self, inputs: range, outputs: range) -> tuple[int, int]:
        """The padding, perhaps negative, with which just these inputs give just these outputs."""
        (low, _), (_, high) = map(self._windows.bounds, (outputs[0], outputs[-1]))
        return inputs.start - known(low), known(high) - inputs.stop


def _within(start: int, stop: int, size: int) -> range:
    start = max(0, min(start, size - 1))
    return range(start, min(size, max(stop, start + 1)))


class Adaptive:
    """An axis of adaptive windows. They repeat with a period, and are cut only between periods."""

    def __init__(self, axis: Axis) -> None:
        periods = math.gcd(axis.size, axis.outputs)
        self._axis = axis
        self._inputs, self._outputs = axis.size // periods, axis.outputs // periods  # in a period

    def output_cuts(self, inputs: Cuts) -> Cuts:
        edges = (edge // self._inputs * self._outputs for edge in edges_of(inputs))
        return cut_at(edges, self._axis.outputs)

    def input_cuts(self, outputs: Cuts) -> Cuts:
        edges = (edge // self._outputs * self._inputs for edge in edges_of(outputs))
        return cut_at(edges, self._axis.size)

    def read_by(self, outputs: range) -> range:
        return _whole_periods(outputs, self._outputs, self._inputs)

    def readers_of(self, inputs: range) -> range:
        return _whole_periods(inputs, self._inputs, self._outputs)


def _whole_periods(part: range, period: int, other_period: int) -> range:
    return range(part.start // period * other_period, -(-part.stop // period) * other_period)
