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
_NAMES = """
    x nc ncw nwc nchw nhwc chwn ncdhw ndhwc
    oi io oiw wio oihw ihwo hwio iohw oidhw dhwio
    goiw wigo goihw hwigo giohw goidhw dhwigo
    nCw8c nCw16c nChw8c nChw16c nCdhw8c nCdhw16c
    oIhw8i oIhw16i oIdhw8i oIdhw16i Goihw8g Goihw16g
"""
# Each of these has a form for groups too, with a g in front.
_BLOCKED_WEIGHTS = """
    Owi8o Owi16o Oiw16o OIw8i8o OIw8o8i OIw16i16o OIw16o16i IOw16o16i OIw8i16o2i OIw8o16i2o
    Ohwi8o Ohwi16o Oihw8o Oihw16o OIhw8i8o OIhw8o8i OIhw16i16o OIhw16o16i IOhw16o16i
    OIhw8i16o2i OIhw8o16i2o OIhw4i16o4i OhIw16o4i
    Odhwi8o Odhwi16o Oidhw16o OIdhw8i8o OIdhw8o8i OIdhw16i16o OIdhw16o16i OIdhw8i16o2i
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
        return tuple(size + -size % self._block(axis) for axis, size in enumerate(dims))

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
        return [*((axis, -(-dims[axis] // self._block(axis))) for axis in self.order), *self.blocks]

    def _block(self, axis: int) -> int:
        return math.prod(size for other, size in self.blocks if other == axis)


@cache
def layout_of(named: format) -> Layout:
    letters = re.split(r"\d", named.name)[0].lower()
    axes = sorted(letters, key=_LOGICAL_ORDER.index)
    blocks = [(axes.index(axis), int(size)) for size, axis in re.findall(r"(\d+)(.)", named.name)]
    return Layout(tuple(map(axes.index, letters)), tuple(blocks))


def best_for_data(rank: int) -> format:
    return format[("x", "nc", "nwc", "nhwc", "ndhwc")[min(rank, 5) - 1]]


def best_for_weights(spatial_axes: int, is_grouped: bool, is_constant: bool) -> format:
    """The format for `any` weights. Kernels pack from any, so changing ones keep the usual.

    For constant ones, a reorder is welcome: its result can be packed once.
    """
    window, groups = "dhw"[-spatial_axes:], "g" * is_grouped
    return format[f"{window}i{groups}o" if is_constant else f"{groups}oi{window}"]
