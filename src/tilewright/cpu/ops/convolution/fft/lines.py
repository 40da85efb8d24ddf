"""One spatial axis as a correlation, and how a block is filled along such axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tilewright.kernels.padding import repeated_elements
from tilewright.kernels.windows import indices_within
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape
from tilewright.operations.windows import Slide, window_span

Slices = tuple[slice, ...]  # a box, as an index for NumPy


class Line(NamedTuple):
    """Tap j of target t reads position t * down + j * dilation - before.

    Source i lies at position i * up, with zeros in between.
    """

    sources: int
    targets: int
    taps: int
    dilation: int
    before: int
    down: int = 1
    up: int = 1
    mode: str = "zeros"  # the others need `up` to be 1

    @classmethod
    def forward(cls, s: Slide, mode: str) -> Line:
        return cls(s.size, s.outputs, s.taps, s.dilation, s.before, down=s.stride, mode=mode)

    @classmethod
    def adjoint(cls, s: Slide) -> Line:
        """The axis of the gradient of the data, which takes the taps in reverse."""
        return cls(s.outputs, s.size, s.taps, s.dilation, s.span - 1 - s.before, up=s.stride)

    @property
    def span(self) -> int:
        return window_span(self.taps, self.dilation)

    def reach(self, targets: int) -> int:
        """The number of positions that this many neighbouring targets read."""
        return (targets - 1) * self.down + self.span

    def window(self, target: int) -> slice:
        """The places in a block that one of its targets reads."""
        return slice(target * self.down, target * self.down + self.span, self.dilation)

    def pieces(self, targets: slice) -> Iterator[tuple[slice, slice | Array]]:
        """The places in a block that hold data, and the sources that go there."""
        start = targets.start * self.down - self.before
        stop = start + self.reach(targets.stop - targets.start)
        first, end = indices_within(0, self.up, self.sources, start, stop)
        if first < end:
            places = slice(first * self.up - start, (end - 1) * self.up + 1 - start, self.up)
            yield places, slice(first, end)
        if self.mode != "zeros":
            for margin in range(start, min(stop, 0)), range(max(start, self.sources), stop):
                if margin:
                    places = slice(margin.start - start, margin.stop - start)
                    yield places, repeated_elements(margin, self.sources, self.mode)


def shape_of(box: Slices) -> Shape:
    return tuple(each.stop - each.start for each in box)


def fill(block: Array, source: Array, lines: Sequence[Line], box: Slices) -> None:
    """Put what a box of targets reads at the start of the block's last axes, and zeros after."""
    along = (line.pieces(targets) for line, targets in zip(lines, box, strict=True))
    block.fill(0)
    for piece in product(*along):
        places, elements = zip(*piece, strict=True)
        block[..., *places] = source[..., *_as_index(elements)]


def _as_index(elements: Sequence[slice | Array]) -> tuple[Any, ...]:
    """NumPy would pair several arrays of positions off, and not cross them."""
    if sum(not isinstance(each, slice) for each in elements) < 2:
        return tuple(elements)
    return np.ix_(*(np.r_[each] for each in elements))
