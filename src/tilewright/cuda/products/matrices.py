"""A product: result[row, column] = the sum over the depth of a[row, depth] * b[depth, column].

There is one for each group. Group, row, column and depth each stand for some of a problem's axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.views import Iota, View
from tilewright.language.values import Int, Value, fma, select


class Bound(NamedTuple):
    """A limit on one position. Where that lies outside range(size), the matrix holds zero."""

    position: Iota
    size: Int


class Matrix(NamedTuple):
    view: View
    bounds: tuple[Bound, ...] = ()
    masks: bool = False  # whether its zeros pass over even a NaN in the other factor


class Sizes(NamedTuple):
    groups: int
    rows: int
    columns: int
    depth: int


class Product(NamedTuple):
    a: Matrix
    b: Matrix
    result: Destination
    shape: tuple[int, ...]
    groups: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    depth: tuple[int, ...]

    def size(self, axes: Sequence[int]) -> int:
        return prod(self.shape[axis] for axis in axes)

    @property
    def sizes(self) -> Sizes:
        return Sizes(*map(self.size, (self.groups, self.rows, self.columns, self.depth)))

    def transposed(self) -> Product:
        return self._replace(a=self.b, b=self.a, rows=self.columns, columns=self.rows)


def multiply_add(a: Value, b: Value, total: Value, masks: tuple[bool, bool]) -> Value:
    """total + a * b, where `masks` says of each factor whether its zeros pass over the other."""
    result = fma(a, b, total) if total.dtype.kind == "f" else a * b + total
    for factor, is_mask in zip((a, b), masks, strict=True):
        result = select(factor.equals(0), total, result) if is_mask else result
    return result
