"""Checks and rearrangements that the expansions share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.compat.armnn import descriptors
from tilewright.compat.armnn.enums import DataLayout
from tilewright.errors import ArgumentError, ShapeError
from tilewright.graph import layers
from tilewright.graph.layers.base import Apply

_Expansion = Callable[..., Any]

LAYOUTS = {DataLayout.NCHW: "channels_first", DataLayout.NHWC: "channels_last"}


def image_axes(layout: DataLayout) -> tuple[int, int]:
    """The axes of the height and the width."""
    return (2, 3) if layout == DataLayout.NCHW else (1, 2)


def written_for(layout: DataLayout) -> Callable[[_Expansion], _Expansion]:
    """Make an expansion for images of one layout serve the layout of its descriptor."""
    first, last = layers.Transpose((0, 3, 1, 2)), layers.Transpose((0, 2, 3, 1))
    there, back = (first, last) if layout == DataLayout.NCHW else (last, first)

    def in_any_layout(
        expand: _Expansion, apply: Apply, descriptor: Any, x: Any, **options: Any
    ) -> Any:
        require_4d("the input", x)
        if descriptor.m_DataLayout == layout:
            return expand(apply, descriptor, x, **options)
        return apply(back, expand(apply, descriptor, apply(there, x), **options))

    return lambda expand: partial(in_any_layout, expand)


def with_axes(apply: Apply, y: Any) -> Any:
    """A result as Arm NN has it, where a scalar has the shape (1,)."""
    return y if y.shape else apply(layers.Reshape((1,)), y)


def require_4d(what: str, tensor: Any) -> None:
    if len(tensor.shape) != 4:
        raise ShapeError(f"{what} must have 4 axes, got shape {tensor.shape}")


def require_positive(descriptor: descriptors.BaseDescriptor, *members: str) -> None:
    if zeros := [name for name in members if not getattr(descriptor, name)]:
        raise ArgumentError(f"{' and '.join(zeros)} must be at least 1, got 0")
