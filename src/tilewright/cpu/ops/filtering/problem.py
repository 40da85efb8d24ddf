"""A filter in the one form that its kernel knows, however its axes were spelled."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from tilewright.kernels.axes import Axis, by_stride, merge_in_order, nests
from tilewright.kernels.lines import Line
from tilewright.language.module import DType
from tilewright.language.target import Target
from tilewright.operations.specs import Shape

_SHORT_VECTORS = 4  # a fastest axis of fewer vectors than this is no row by itself
_MOST_COLOURS = 8
_MARGINS = 4  # times its size, beyond which a row is mostly margin


class Problem(NamedTuple):
    """Axes in the order [*planes, *columns, row]. Planes have no window.

    A step along the row passes a pixel of `unit` elements, such as three colours, and the row's
    strides are those between its elements. There is always a column, if only of one element.
    """

    planes: Shape
    columns: tuple[Line, ...]
    row: Line
    unit: int
    origins: Shape  # the caller's axis behind each column and the row, or -1
    strides: Mapping[str, Shape]
    dtype: DType  # in which the passes work

    @classmethod
    def of(
        cls,
        lines: Sequence[Line],
        strides: Mapping[str, Shape],
        dtype: DType,
        target: Target,
        planes: Collection[int] = (),
        apart: Collection[int] = (),
    ) -> Problem:
        """The problem for some lines, and the strides along them of each array, the source first.

        No vector lies along the axes in `planes`. Those in `apart` count as having a window.
        """
        windowed = {i for i, line in enumerate(lines) if i in apart or not line.is_plain}
        steps, shape = list(strides.values()), [line.size for line in lines]
        axes = merge_in_order(
            shape, steps, by_stride(steps[0], range(len(lines))), {*windowed, *planes}
        )
        usable = [axis for axis in axes if axis.origin not in planes]
        row, pixel = _choose_row(usable, lines, windowed, target.lanes(dtype))
        others = [axis for axis in axes if axis not in (row, pixel)]
        outer = [axis for axis in others if axis.origin not in windowed]
        columns = [axis for axis in others if axis.origin in windowed]
        columns = columns or [Axis(1, (0,) * len(steps), -1)]
        row = row._replace(strides=pixel.strides) if pixel else row
        *column_lines, row_line = (
            lines[axis.origin] if axis.origin in windowed else Line(axis.size, axis.size)
            for axis in (*columns, row)
        )
        by_array = zip(*(axis.strides for axis in (*outer, *columns, row)), strict=True)
        return cls(
            planes=tuple(axis.size for axis in outer),
            columns=tuple(column_lines),
            row=row_line,
            unit=pixel.size if pixel else 1,
            origins=tuple(a.origin if a.origin in windowed else -1 for a in (*columns, row)),
            strides=dict(zip(strides, by_array, strict=True)),
            dtype=dtype,
        )

    @property
    def lines(self) -> tuple[Line, ...]:
        return (*self.columns, self.row)


def stages_copies(line: Line) -> bool:
    """Whether wrapped positions are staged like elements, since their originals lie far off."""
    return line.wraps and sum(line.margins) <= line.size


def most_slots(line: Line, outputs: int) -> int:
    """The most elements along a line that are staged for so many neighbouring outputs."""
    positions = line.positions(outputs)
    if line.wraps:
        return positions if stages_copies(line) else line.size
    return min(line.size, max(positions, *(margin + 1 for margin in line.margins)))


def _choose_row(
    axes: Sequence[Axis], lines: Sequence[Line], windowed: Collection[int], lanes: int
) -> tuple[Axis, Axis | None]:
    """The fastest axis that suits vectors, and the short one within its pixels if there is one."""

    def is_mostly_margin(axis: Axis) -> bool:
        return axis.origin in windowed and sum(lines[axis.origin].margins) > _MARGINS * axis.size

    for outer, inner in reversed(list(pairwise(axes))):
        if inner.origin in windowed:
            is_poor = inner.size <= _MOST_COLOURS or is_mostly_margin(inner)
            if not is_poor or outer.size < lanes or is_mostly_margin(outer):
                return inner, None
            continue  # gathering along the next axis costs less than setting up each such row
        if inner.size >= _SHORT_VECTORS * lanes:
            return inner, None
        if outer.origin in windowed and nests(outer, inner):
            return outer, inner
        if inner.size >= lanes:
            return inner, None
    return axes[0], None
