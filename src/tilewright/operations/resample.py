"""Resampling along one axis, from which networks build every kind of resizing. Private."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.errors import ShapeError
from tilewright.operations.operation import Operation, each_out, result_spec
from tilewright.operations.parameters import integer
from tilewright.operations.promotion import first_input
from tilewright.operations.specs import TensorSpec, describe


class Resample(Operation):
    """y[..., o, ...] = the sum over t of weights[t, o] * x[..., indices[t, o], ...]

    An index outside the axis stands for its nearer end.
    """

    name = "resample"
    _arrays = ("x", "indices", "weights")
    _exact = ("indices",)

    def __init__(self, x: Any, indices: Any, weights: Any, axis: int, *, out: Any = None) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        weights = describe(f"{self.name}: weights", weights)
        indices = describe(f"{self.name}: indices", indices)
        self.axis = axis = integer(f"{self.name}: axis", axis, least=0)
        if axis >= x.ndim or not x.shape[axis]:
            raise ShapeError(f"{self.name}: shape {x.shape} has nothing along axis {axis}")
        if indices.ndim != 2 or indices.shape != weights.shape:
            raise ShapeError(
                f"{self.name}: indices {indices.shape} and weights {weights.shape} must both "
                "have the shape (taps, outputs)"
            )
        shape = (*x.shape[:axis], indices.shape[1], *x.shape[axis + 1 :])
        y = result_spec(self.name, shape, self.compute_type, x, *each_out(self.name, out, 1))
        self._define(
            {"y": y},
            x=x,
            indices=TensorSpec(indices.shape, np.int64),
            weights=TensorSpec(weights.shape, self.compute_type),
            axis=axis,
        )
