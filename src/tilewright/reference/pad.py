"""Padding, as a look-up of the element that each place of the result copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.specs import Shape
from tilewright.reference.convolution import source_positions


def forward(operation: Pad, inputs: Mapping[str, Array]) -> list[Array]:
    x = inputs["x"]
    y = np.full(operation.outputs["y"].shape, operation.value, x.dtype)
    if x.size and y.size:
        sources, places = _copies(operation, x.shape)
        y[places] = x[sources]
    return [y]


def backward(operation: PadBackward, inputs: Mapping[str, Array]) -> list[Array]:
    dy, dx = inputs["dy"], np.zeros(operation.outputs["dx"].shape)
    if dx.size and dy.size:
        sources, places = _copies(operation, dx.shape)
        np.add.at(dx, sources, dy[places])
    return [dx]


def _copies(operation: Pad | PadBackward, shape: Shape) -> tuple[Any, Any]:
    """Two indices: of elements of x, and of the places in y that they go to."""
    sources, places = [], []
    for size, (before, after) in zip(shape, operation.widths, strict=True):
        positions = np.arange(-before, size + after)
        if operation.mode == "zeros":
            positions = positions[(positions >= 0) & (positions < size)]
            sources.append(positions)
        else:
            sources.append(source_positions(positions, size, operation.mode))
        places.append(positions + before)
    return np.ix_(*sources), np.ix_(*places)
