"""Memory formats. A name spells its layout.

The letters go from the slowest axis to the fastest. A capital is an axis that is cut into blocks,
whose sizes follow, as in nChw16c. Such an axis is padded with zeros to whole blocks.
"""

from __future__ import annotations

import math
import re
from enum import auto
from functools import cache
from typing import NamedTuple

from tilewright.compat.mkldnn.enums import Named
from tilewright.operations.specs import Shape, TensorSpec

_LOGICAL_ORDER = "gnoicdhwx"
# Among those of one rank, `concat` and `sum` prefer the later.
_NAMES = """
    x nc ncw nwc nchw nhwc chwn ncdhw ndhwc
    oi io oiw wio oihw ihwo hwio iohw oidhw dhwio
    goiw wigo goihw hwigo giohw goidhw dhwigo
    nCw4c nCw8c nCw16c nChw4c nChw8c nChw16c nCdhw4c nCdhw8c nCdhw16c
    oIhw8i oIhw16i oIdhw8i oIdhw16i Goiw16g Goihw8g Goihw16g gOIhw4o4i gOIhw2i8o4i
"""
# Each of these has a form for groups too, with a g in front.
_BLOCKED_WEIGHTS = """
    Owi4o Owi8o Owi16o Oiw4o Oiw16o OIw4i4o OIw8i8o OIw8o8i OIw16i16o OIw16o16i IOw16o16i
    OIw8i16o2i OIw8o16i2o IOw8o16i2o OIw4i16o4i
    Ohwi4o Ohwi8o Ohwi16o Oihw4o Oihw8o Oihw16o OIhw4i4o OIhw8i8o OIhw8o8i OIhw16i16o OIhw16o16i
    IOhw16o16i OIhw8i16o2i IOhw8i16o2i OIhw8o16i2o IOhw8o16i2o OIhw4i16o4i OhIw16o4i
    Odhwi4o Odhwi8o Odhwi16o Oidhw4o Oidhw16o OIdhw4i4o OIdhw8i8o OIdhw8o8i OIdhw16i16o OIdhw16o16i
    OIdhw8i16o2i OIdhw8o16i2o IOdhw8o16i2o
"""


class format(Named):
    _ignore_ = "_name"

    any = auto()
    for _name in _NAMES.split() + [g + n for n in _BLOCKED_WEIGHTS.split() for g in ("", "g")]:
        vars()[_name] = auto()


class Layout(NamedTuple):
    order: Shape  # the logical axes, from the slowest to the fastest
    blocks: tuple[tuple[int, int], ...] = ()  # the (axis, size) of each that lies inside them

    def shape(self, dims: Shape) -> Shape:
        """The shape of a C array with the same elements in the same places."""
        return tuple(size for _, size in self._pieces(dims))

    def padded(self, dims: Shape) -> Shape:
        return tuple(size + -size % self.block(axis) for axis, size in enumerate(dims))

    def split(self, plain: TensorSpec) -> tuple[TensorSpec, TensorSpec]:
        """A padded tensor with an axis for each block: as this layout has it, and as it is."""
        pieces = self._pieces(plain.shape)
        strides = [
            plain.steps[axis] * math.prod(size for other, size in pieces[i + 1 :] if other == axis)
            for i, (axis, _) in enumerate(pieces)
        ]
        blocked = plain._changed(shape=self.shape(plain.shape), order="C")
        return blocked, blocked._changed(strides=strides)

    def _pieces(self, dims: Shape) -> list[tuple[int, int]]:
        return [*((axis, -(-dims[axis] // self.block(axis))) for axis in self.order), *self.blocks]

    def block(self, axis: int) -> int:
        """The number of elements along an axis in one block."""
        return math.prod(size for other, size in self.blocks if other == axis)


@cache
def layout_of(named: format) -> Layout:
    letters = re.split(r"\d", named.name)[0].lower()
    axes = sorted(letters, key=_LOGICAL_ORDER.index)
    blocks = [(axes.index(axis), int(size)) for size, axis in re.findall(r"(\d+)(.)", named.name)]
    return Layout(tuple(map(axes.index, letters)), tuple(blocks))


def plain(rank: int) -> format:
    """The format whose axes lie in logical order."""
    return format[("x", "nc", "ncw", "nchw", "ncdhw", "goidhw")[rank - 1]]


def best_for_data(rank: int) -> format:
    return format[f"n{'dhw'[5 - rank :]}c"] if 3 <= rank <= 5 else plain(rank)


def for_weights(spatial_axes: int, is_grouped: bool, has_channels_last: bool) -> format:
    """The format that is like hwio if the channels come last, and else like oihw."""
    window, groups = "dhw"[3 - spatial_axes :], "g" * is_grouped
    return format[f"{window}i{groups}o" if has_channels_last else f"{groups}oi{window}"]
