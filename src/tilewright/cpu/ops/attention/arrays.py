"""Attention's arrays as batches of matrices, with one matrix for each head of k and v."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from tilewright.cpu.ops.attention.matrices import Rows
from tilewright.kernels.axes import merge_in_order
from tilewright.kernels.views import View
from tilewright.language.arguments import Address, Fixed
from tilewright.operations.attention import Sizes
from tilewright.operations.specs import Shape, TensorSpec

_OF_KEYS = ("k", "v", "dk", "dv")  # the arrays whose rows are keys


class Placed(NamedTuple):
    """An array of the operation, or one in scratch."""

    base: Address
    spec: TensorSpec


class Batches:
    """The arrays with their batch axes merged.

    Attributes:
        apart: The sizes of the axes whose heads may go to different tasks.
        shared: Those of the last axes, along which one of the `written` arrays is broadcast.
    """

    def __init__(
        self, sizes: Sizes, arrays: Mapping[str, Placed], written: Collection[str] = ()
    ) -> None:
        self._sizes, self._arrays = sizes, arrays
        *batch, heads = sizes.batch or (1,)
        shape = self._shape = (*batch, heads // sizes.group)
        strides = {name: self._strides(name) for name in arrays}
        is_shared = [n > 1 and not all(strides[w][a] for w in written) for a, n in enumerate(shape)]
        shared = [axis for axis in range(len(shape)) if is_shared[axis]]
        apart = [axis for axis in range(len(shape)) if not is_shared[axis]]
        outer = merge_in_order(shape, list(strides.values()), apart)
        outer[:0] = [outer[0]._replace(size=1)] * (2 - len(outer))  # so most problems share code
        inner = merge_in_order(shape, list(strides.values()), shared) if shared else []
        self.apart, self.shared = (tuple(axis.size for axis in axes) for axes in (outer, inner))
        columns = zip(*(axis.strides for axis in (*outer, *inner)), strict=True)
        self._batch_strides = dict(zip(arrays, columns, strict=True))

    def rows(self, name: str) -> Rows:
        (base, spec), (position, head, column) = self._arrays[name], self._strides(name)[-3:]
        size = 1 if name == "log_sum" else self._sizes.keys if name == "mask" else spec.shape[-1]
        strides = *self._batch_strides[name], position, head, column if size > 1 else 1
        view = View(base, strides, (Fixed(0), Fixed(1))).fixing(len(strides) - 1)
        if name in _OF_KEYS and 0 < abs(position) < abs(column):  # given as a transpose
            view = view.fixing(len(strides) - 3)._replace(order=view.order[::-1])
        is_grouped = name not in _OF_KEYS and self._sizes.group > 1
        return Rows(view, self._sizes.group if is_grouped else Fixed(1), size)

    def _strides(self, name: str) -> Shape:
        """An array's strides along the batch axes, then the position, the group and the column."""
        steps = self._arrays[name].spec.steps + (0,) * (name == "log_sum")
        *batch, head, position, column = (0,) * (len(self._shape) + 2 - len(steps)) + steps
        if name in _OF_KEYS:
            return (*batch, head, position, 0, column)
        return (*batch, head * self._sizes.group, position, head, column)
