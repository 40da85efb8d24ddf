"""The parameters of concatenations and splitters: views, which are boxes in a larger tensor."""

# The calls in these classes make dataclass fields, not shared defaults.
# ruff: noqa: RUF009

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

from tilewright.compat.armnn.descriptors.base import BaseDescriptor, stringified
from tilewright.compat.armnn.errors import InvalidArgumentException, expect
from tilewright.compat.armnn.infos import TensorShape, checked_index
from tilewright.compat.armnn.structs import (
    MOST_DIMENSIONS,
    MOST_SLOTS,
    as_list,
    as_uint32,
    member,
    unsigned,
)


def _rows() -> Any:
    """A member with a row for each view, and in it a number for each axis."""
    return member(partial(as_list, check=partial(as_list, check=as_uint32), most=MOST_SLOTS), ())


@dataclass(init=False)
class Views(BaseDescriptor):
    """What concatenations and splitters share: where each view starts."""

    m_NumDimensions: int = unsigned()
    m_ViewOrigins: list[list[int]] = _rows()

    def __init__(self, numViews: int | None = None, numDimensions: int = 4) -> None:
        count, rank = as_uint32("numViews", numViews or 0), as_uint32("the rank", numDimensions)
        if count > MOST_SLOTS or rank > MOST_DIMENSIONS:
            raise InvalidArgumentException(
                f"{count} views of {rank} axes are over the limit of {MOST_SLOTS} views "
                f"of {MOST_DIMENSIONS} axes"
            )
        self.m_NumDimensions = 0 if numViews is None else rank
        self.m_ViewOrigins = [[0] * rank] * count

    def GetNumViews(self) -> int:
        return len(self.m_ViewOrigins)

    def GetNumDimensions(self) -> int:
        return self.m_NumDimensions

    def GetViewOrigin(self, idx: int) -> list[int]:
        return list(_row(self.m_ViewOrigins, idx))

    def SetViewOriginCoord(self, view: int, coord: int, value: int) -> None:
        _set(self.m_ViewOrigins, view, coord, value)


@dataclass(init=False)
class ConcatDescriptor(Views):
    """Where each input lies in the result. The origins alone decide that, and not the axis."""

    m_ConcatAxis: int = unsigned(1)

    def GetConcatAxis(self) -> int:
        return self.m_ConcatAxis

    def SetConcatAxis(self, concatAxis: int) -> None:
        self.m_ConcatAxis = concatAxis

    def _stringified(self) -> dict[str, str]:
        return {"ConcatAxis": str(self.m_ConcatAxis)} | _numbered("MergeTo", self.m_ViewOrigins)


@dataclass(init=False)
class SplitterDescriptor(Views):
    """Where each result lies in the input, and its shape."""

    m_ViewSizes: list[list[int]] = _rows()

    def __init__(self, numViews: int | None = None, numDimensions: int = 4) -> None:
        super().__init__(numViews, numDimensions)
        self.m_ViewSizes = self.m_ViewOrigins

    def GetViewSizes(self, idx: int) -> list[int]:
        return list(_row(self.m_ViewSizes, idx))

    def SetViewSize(self, view: int, coord: int, value: int) -> None:
        _set(self.m_ViewSizes, view, coord, value)

    def GetOrigins(self) -> ConcatDescriptor:
        origins = ConcatDescriptor(0, self.m_NumDimensions)
        origins.m_ViewOrigins = self.m_ViewOrigins
        return origins

    def _stringified(self) -> dict[str, str]:
        return _numbered("ViewSizes", self.m_ViewSizes) | self.GetOrigins()._stringified()


def CreateDescriptorForConcatenation(
    shapes: Sequence[TensorShape], concatenationDimension: int
) -> ConcatDescriptor:
    """The descriptor that lays inputs of these shapes one after another along an axis."""
    sizes = as_list("shapes", shapes, lambda n, s: list(expect(n, s, TensorShape)), MOST_SLOTS)
    if len(sizes) < 2:
        raise InvalidArgumentException(f"a concatenation needs 2 or more shapes, got {sizes}")
    axis = checked_index("dimension", concatenationDimension, rank := len(sizes[0]))
    if len({(len(shape), *shape[:axis], *shape[axis + 1 :]) for shape in sizes}) > 1:
        raise InvalidArgumentException(f"the shapes {sizes} differ off axis {axis}")
    descriptor = ConcatDescriptor(len(sizes), rank)
    descriptor.SetConcatAxis(axis)
    for view, start in enumerate(accumulate((shape[axis] for shape in sizes[:-1]), initial=0)):
        descriptor.SetViewOriginCoord(view, axis, start)
    return descriptor


def _row(rows: list[list[int]], view: int) -> list[int]:
    return rows[checked_index("view", view, len(rows))]


def _set(rows: list[list[int]], view: int, axis: int, value: int) -> None:
    row = _row(rows, view)
    row[checked_index("dimension", axis, len(row))] = as_uint32("a view's number", value)


def _numbered(key: str, rows: list[list[int]]) -> dict[str, str]:
    return {f"{key}#{view}": stringified(tuple(row)) for view, row in enumerate(rows)}
