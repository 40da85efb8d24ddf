"""Which inputs a run of outputs reads along one axis, and the other way round."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.interop.dask.boxes import Cuts, Kept, cut_at, edges_of
from tilewright.kernels.windows import Windows
from tilewright.language.arguments import known
from tilewright.operations.pooling.geometry import Axis
from tilewright.operations.windows import Slide


class Share(NamedTuple):
    """Along one axis, a block's inputs and windows, and the padding before the first of them."""

    inputs: Kept
    outputs: Kept
    before: int = 0


class Sliding:
    """An axis of evenly spaced windows, of a convolution or a pooling."""

    def __init__(self, axis: Slide | Axis, padding_mode: str = "ignore") -> None:
        self._axis, self._stop = axis, axis.stop if isinstance(axis, Axis) else axis.size
        self._windows = Windows.of(axis)._replace(size=self._stop).repeating(padding_mode)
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
        return _within(start, stop, self._axis.outputs)

    def padding_between(self, inputs: range, outputs: range) -> tuple[int, int]:
        """The padding, perhaps negative, with which just these inputs give just these outputs."""
        (low, _), (_, high) = map(self._windows.bounds, (outputs[0], outputs[-1]))
        return inputs.start - known(low), known(high) - inputs.stop

    def share_of(self, outputs: range) -> Share:
        """What a block needs to compute some outputs."""
        inputs = Kept(self.read_by(outputs))
        low, high = known(self._windows.bounds(outputs[0])[0]), self._windows.bounds(outputs[-1])[1]
        if self._wraps(inputs.hull) and (gap := self._gap_beside(range(low, known(high)))):
            inputs = Kept(range(self._axis.size), gap)
        return Share(inputs, Kept(outputs), -inputs.place(low))

    def share_for_gradient(self, own: range) -> Share:
        """What a block needs for the gradient of some inputs. It gets those of others wrong."""
        axis, outputs = self._axis, self.readers_of(own)
        inputs = _hull(self.read_by(outputs), own)
        if self._wraps(inputs) and (gap := self._gap_beside(own)):
            # Leave out as many strides as windows, so that the later windows keep their places.
            first = -(-(gap.start + axis.before) // axis.stride)
            if (count := min(len(gap) // axis.stride, axis.outputs - first - 1)) > 0:
                return Share(
                    Kept(range(axis.size), gap[: count * axis.stride]),
                    Kept(range(axis.outputs), range(first, first + count)),
                    axis.before,
                )
        return Share(Kept(inputs), Kept(outputs), self.padding_between(inputs, outputs)[0])

    def _wraps(self, inputs: range) -> bool:
        """Whether these inputs run from end to end, perhaps only because the padding wraps."""
        return self._windows.wraps and inputs.start == 0 and inputs.stop >= self._stop

    def _gap_beside(self, own: range) -> range:
        """The longest run of inputs that has no bearing on some positions, nor on the padding."""
        span = self._axis.span
        end = max(span, *map(known, self._windows.overhangs))
        low, high = max(end, -self._axis.before), self._stop - end
        sides = range(low, min(high, own.start - span)), range(max(low, own.stop + span), high)
        return max(sides, key=len)


def _hull(first: range, second: range) -> range:
    return range(min(first.start, second.start), max(first.stop, second.stop))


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

    def share_of(self, outputs: range) -> Share:
        return Share(Kept(_whole_periods(outputs, self._outputs, self._inputs)), Kept(outputs))

    def share_for_gradient(self, own: range) -> Share:
        return self.share_of(_whole_periods(own, self._inputs, self._outputs))


def _whole_periods(part: range, period: int, other_period: int) -> range:
    return range(part.start // period * other_period, -(-part.stop // period) * other_period)
