"""Fills a block with what a box of targets reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from tilewright.kernels.lines import Line
from tilewright.kernels.padding import repeated_elements
from tilewright.kernels.windows import indices_within
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape

Slices = tuple[slice, ...]  # a box, as an index for NumPy


def shape_of(box: Slices) -> Shape:
    return tuple(each.stop - each.start for each in box)


def fill(block: Array, source: Array, lines: Sequence[Line], box: Slices) -> None:
    """Put what a box of targets reads at the start of the block's last axes, and zeros after."""
    along = map(_pieces, lines, box)
    block.fill(0)
    for piece in product(*along):
        places, elements = zip(*piece, strict=True)
        block[..., *places] = source[..., *_as_index(elements)]


def _pieces(line: Line, targets: slice) -> Iterator[tuple[slice, slice | Array]]:
    """The places in a block that hold data, and the sources that go there."""
    start, up = targets.start * line.stride - line.before, line.up
    stop = start + line.positions(targets.stop - targets.start)
    first, end = indices_within(0, up, line.size, start, stop)
    if first < end:
        yield slice(first * up - start, (end - 1) * up + 1 - start, up), slice(first, end)
    if line.repeats_data:
        for margin in range(start, min(stop, 0)), range(max(start, line.size), stop):
            if margin:
                places = slice(margin.start - start, margin.stop - start)
                yield places, repeated_elements(margin, line.size, line.mode)


def _as_index(elements: Sequence[slice | Array]) -> tuple[Any, ...]:
    """NumPy would pair several arrays of positions off, and not cross them."""
    if sum(not isinstance(each, slice) for each in elements) < 2:
        return tuple(elements)
    return np.ix_(*(np.r_[each] for each in elements))
