"""A matrix product or one of its gradients, as sizes and the strides of each array along them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from tilewright.kernels.axes import merge_axes
from tilewright.operations.matmul import MatrixProduct
from tilewright.operations.specs import Shape

# The product's rows, columns and depth, which follow its batch.
_M, _N, _K = -3, -2, -1
# For each result: its two factors, and which of those axes are its own rows, columns and depth.
_FORMS = {
    "y": ("a", "b", (_M, _N, _K)),
    "da": ("dy", "b", (_M, _K, _N)),
    "db": ("a", "dy", (_K, _N, _M)),
}
# Strides for an array that has a number for each of the product's columns.
BY_COLUMN = "by column"


class Contraction(NamedTuple):
    """result[batch, row, column] = sum over the depth of left[batch, row] * right[batch, column]

    The batch and the depth have one axis or more.
    """

    left: str
    right: str
    result: str
    batch: Shape
    rows: int
    columns: int
    depth: Shape
    strides: Mapping[str, Shape]  # of each array, along (*batch, rows, columns, *depth)

    @property
    def shape(self) -> Shape:
        return (*self.batch, self.rows, self.columns, *self.depth)

    def steps(self, name: str) -> tuple[int, int, int]:
        """An array's strides along the rows, the columns and the last axis of the depth."""
        strides, row = self.strides[name], len(self.batch)
        return strides[row], strides[row + 1], strides[-1]


def contraction_of(operation: MatrixProduct, result: str, transposed: bool = False) -> Contraction:
    """The product that gives one result or, with the factors swapped, its transpose.

    Batch axes that the result lacks join the depth. Those that the right factor lacks join the
    rows, where the strides allow.
    """
    left, right, (row, column, inner) = _FORMS[result]
    if transposed:
        left, right, row, column = right, left, column, row
    sizes = operation.sizes
    shape = (*sizes.batch, prod(sizes.rows), prod(sizes.columns), sizes.depth)
    names = [left, right, result, *(list(operation.inputs)[2:] if result == "y" else ())]
    strides = {name: _strides(operation, name) for name in names}
    strides[BY_COLUMN] = (*[0] * len(sizes.batch), 0, 1, 0)

    def merged(axes: Sequence[int]) -> list[tuple[int, Shape]]:
        picked = [tuple(each[axis] for axis in axes) for each in strides.values()]
        found = merge_axes(tuple(shape[axis] for axis in axes), picked)
        return [(size, steps if size > 1 else (0,) * len(steps)) for size, steps, *_ in found]

    summed = [axis for axis in range(len(sizes.batch)) if not strides[result][axis]]
    kept = [axis for axis in range(len(sizes.batch)) if axis not in summed]
    shared = [axis for axis in kept if not strides[right][axis]]
    *more_rows, rows = sorted(merged([*shared, row]), key=lambda axis: axis[0])
    own = [axis for axis in kept if axis not in shared]
    batch = [*(merged(own) if own or not more_rows else ()), *more_rows]
    depth = sorted(merged([*summed, inner]), key=lambda axis: axis[0])
    axes = [*batch, rows, *merged([column]), *depth]
    return Contraction(
        left,
        right,
        result,
        batch=tuple(size for size, _ in batch),
        rows=rows[0],
        columns=shape[column],
        depth=tuple(size for size, _ in depth),
        strides=dict(zip(strides, zip(*(steps for _, steps in axes), strict=True), strict=True)),
    )


def _strides(operation: MatrixProduct, name: str) -> Shape:
    """An array's strides along the product's batch, rows, columns and depth."""
    sizes, spec = operation.sizes, operation._specs[name]
    rows, columns = [_M] * len(sizes.rows), [_N] * len(sizes.columns)
    own = [*rows, _K] if name in ("a", "da") else [*rows, *columns]
    own = [_K, *columns] if name in ("b", "db") else own
    axes = [*range(len(sizes.batch)), *own]
    strides = [0] * (len(sizes.batch) + 3)
    for axis, stride in zip(axes[::-1], spec.steps[::-1], strict=False):
        strides[axis] = stride
    return tuple(strides)
