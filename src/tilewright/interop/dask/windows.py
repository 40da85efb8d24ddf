"""Which inputs a run of outputs reads along one axis, and the other way round."""

from __future__ import annotations

from typing import TypeAlias

from tilewright.interop.dask.boxes import Cuts, cut_at, edges_of
from tilewright.operations.pooling.geometry import Axis
from tilewright.operations.windows import Slide, extent

Window: TypeAlias = Slide | Axis


def output_cuts(window: Window, inputs: Cuts) -> Cuts:
    """Output chunks that follow the input's. With padding "same" at stride 1 they are equal."""
    edges = (-((-edge - _shift(window)) // window.stride) for edge in edges_of(inputs))
    return cut_at(edges, window.outputs)


def input_cuts(window: Window, outputs: Cuts) -> Cuts:
    return cut_at(
        (edge * window.stride - _shift(window) for edge in edges_of(outputs)), window.size
    )


def read_by(window: Window, outputs: range, size: int) -> range:
    """The inputs under some windows, or the nearest one if they lie wholly on padding."""
    return _within(_reach(window, outputs), size)


def readers_of(window: Window, inputs: range) -> range:
    """The outputs whose windows reach some inputs, or else the nearest one."""
    first = -((window.span - 1 - inputs.start - window.before) // window.stride)
    last = (inputs.stop - 1 + window.before) // window.stride
    return _within(range(first, last + 1), window.outputs)


def padding_between(window: Window, inputs: range, outputs: range) -> tuple[int, int]:
    """The padding, perhaps negative, with which just these inputs give just these outputs."""
    reach = _reach(window, outputs)
    return inputs.start - reach.start, reach.stop - inputs.stop


def _reach(window: Window, outputs: range) -> range:
    start = outputs[0] * window.stride - window.before
    return range(start, start + extent(len(outputs), window.stride, window.span))


def _within(part: range, size: int) -> range:
    start = max(0, min(part.start, size - 1))
    return range(start, min(size, max(part.stop, start + 1)))


def _shift(window: Window) -> int:
    """How far the first window lies from covering the first input."""
    return window.before - min(max(window.before, 0), window.span - 1)
