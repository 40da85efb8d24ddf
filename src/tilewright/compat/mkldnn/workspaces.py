"""The workspace of max pooling.

MKL-DNN keeps where each maximum lies within its window, and our kernels where it lies in its
plane. A workspace holds the kernels' form until somebody asks for its bytes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tilewright.compat.mkldnn.enums import data_type
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape
from tilewright.runtime.residence import recall

_EMPTY = -1  # 255 as a byte


class Windows(NamedTuple):
    sizes: Shape  # of a plane of the source
    kernel: Shape
    strides: Shape
    padding_l: Shape

    @property
    def index_type(self) -> data_type:
        return data_type.u8 if math.prod(self.kernel) < 255 else data_type.s32

    def to_windows(self, indices: Array) -> Array:
        return self._moved(indices, self.sizes, self.kernel, -1)

    def to_planes(self, indices: Array) -> Array:
        return self._moved(indices, self.kernel, self.sizes, 1)

    def _moved(self, indices: Array, box: Shape, other_box: Shape, direction: int) -> Array:
        """Flat positions in one box as positions in the other. Any outside either are empty."""
        rest, moved, step = indices.astype(np.int64), np.zeros(indices.shape, np.int64), 1
        is_inside = (rest >= 0) & (rest < math.prod(box))
        for axis in range(-1, -1 - len(box), -1):
            starts = np.arange(indices.shape[axis]) * self.strides[axis] - self.padding_l[axis]
            rest, place = np.divmod(rest, max(box[axis], 1))
            place += direction * starts.reshape(-1, *[1] * (-1 - axis))
            is_inside &= (place >= 0) & (place < other_box[axis])
            moved += place * step
            step *= other_box[axis]
        return np.where(is_inside, moved, _EMPTY)


class Maxima(NamedTuple):
    """What a forward pass found, as positions in the planes."""

    windows: Windows
    buffer: Array
    indices: Array  # a view of the buffer

    def write(self, array: Array) -> None:
        recall(self.buffer)
        np.copyto(array, self.windows.to_windows(self.indices), casting="unsafe")
