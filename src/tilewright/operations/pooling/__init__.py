"""Pooling and its gradient."""

from __future__ import annotations

from typing import Any, NamedTuple, Unpack

import numpy as np

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.elements import is_float
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation, each_out, result_spec
from tilewright.operations.parameters import flag
from tilewright.operations.pooling.conventions import CONVENTIONS, Convention
from tilewright.operations.pooling.geometry import EXTREMES, PoolGeometry, PoolOptions, resolve
from tilewright.operations.post_ops import PostOps, as_post_ops
from tilewright.operations.promotion import (
    chosen_result,
    first_input,
    forward_input,
    kept_result,
    usual_result,
)
from tilewright.operations.quantization import Quantize
from tilewright.operations.specs import Shape, TensorSpec, as_shape, converted, describe
from tilewright.operations.windows import PerAxis

_INDEX = np.dtype(np.int64)


class Pooled(NamedTuple):
    y: Array
    indices: Array


class Pooling(Operation):
    """The base of pooling and its gradient."""

    geometry: PoolGeometry

    def _best_order(self, name: str, rank: int) -> Shape:
        layout = self.geometry.layout
        return layout.channels_last if rank == layout.ndim else super()._best_order(name, rank)


class Pool(Pooling):
    """y[n, c, p] = the maximum, minimum, average or L2 norm of x[n, c] over window p."""

    name = "pool"
    _arrays = ("x",)
    _named_results = Pooled

    def __init__(
        self,
        x: Any,
        kind: str,
        size: PerAxis | None = None,
        *,
        return_indices: bool = False,
        post_ops: PostOps = (),
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        post_ops = as_post_ops(self.name, post_ops)
        return_indices = flag(f"{self.name}: return_indices", return_indices)
        outs = each_out(self.name, out, 1 + return_indices)
        is_extreme = isinstance(kind, str) and kind in EXTREMES
        selects = is_extreme and not post_ops
        usual = (kept_result if selects else usual_result)(x, self.compute_type)
        element = chosen_result(self.name, usual, quantize, outs[0])
        is_plain_integer = not (is_float(x.dtype) or x.quantization)
        is_exact = selects and is_plain_integer and element == usual
        self._exact = ("x", "y", "indices") if is_exact else ("indices",)
        self.geometry, arguments = resolve(self.name, x.shape, element.dtype, kind, size, **options)
        if return_indices and not is_extreme:
            raise ArgumentError(f"{self.name}: only max and min pooling have indices, not {kind!r}")
        if not is_float(element.dtype) and np.isnan(self.geometry.empty):
            raise ArgumentError(
                f"{self.name}: empty is NaN, which a result of {element.dtype} lacks"
            )
        shape = self.geometry.y_shape
        outputs = {"y": result_spec(self.name, shape, element, x, outs[0])}
        if return_indices:
            outputs["indices"] = result_spec(self.name, shape, _INDEX, x, outs[1])
        convention = CONVENTIONS.get(options.get("convention") or "", Convention())
        self._define(
            outputs,
            x=x,
            **arguments,
            return_indices=return_indices,
            post_ops=post_ops,
            rounding=convention.rounding if rounding is None else rounding,
        )


class PoolBackward(Pooling):
    """The gradient of `Pool` for x. Where x is given as a shape, it is not among the inputs."""

    name = "pool_backward"
    _arrays = ("dy", "x", "indices")
    _shapes = ("x",)
    _exact = ("indices",)

    def __init__(
        self,
        dy: Any,
        x: Any,
        kind: str,
        size: PerAxis | None = None,
        *,
        indices: Any = None,
        out: Any = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        dy, self.compute_type = first_input(f"{self.name}: dy", dy)
        element = usual_result(dy, self.compute_type)
        if isinstance(x, tuple):
            x = x_shape = as_shape(f"{self.name}: x", x)
        else:
            x, self.compute_type = forward_input(f"{self.name}: x", x, self.compute_type)
            x_shape = x.shape
        self.geometry, arguments = resolve(self.name, x_shape, element.dtype, kind, size, **options)
        self._check_like_y("dy", dy)
        if indices is not None:
            indices = self._indices(indices)
        elif kind != "average" and not isinstance(x, TensorSpec):
            other = ", or else indices" if self.geometry.is_extreme else ""
            raise ArgumentError(
                f"{self.name}: the gradient of {kind!r} needs the values of x{other}; "
                f"got only the shape {x}"
            )
        like = x if isinstance(x, TensorSpec) and _may_lie_like(dy, x) else dy
        dx = result_spec(self.name, x_shape, element, like, *each_out(self.name, out, 1))
        self._define({"dx": dx}, dy=dy, x=x, **arguments, indices=indices)

    def _indices(self, given: Any) -> TensorSpec:
        if not self.geometry.is_extreme:
            raise ArgumentError(
                f"{self.name}: only max and min pooling have indices, not {self.geometry.kind!r}"
            )
        spec = describe(f"{self.name}: indices", given)
        if spec.dtype.kind not in "iu" or spec.quantization:
            raise DTypeError(f"{self.name}: indices must be integers, got type {spec.dtype}")
        self._check_like_y("indices", spec)
        return converted(spec, _INDEX)

    def _check_like_y(self, name: str, spec: TensorSpec) -> None:
        if spec.shape != self.geometry.y_shape:
            raise ShapeError(
                f"{self.name}: {name} has shape {spec.shape}, but pooling x of shape "
                f"{self.geometry.x_shape} gives {self.geometry.y_shape}"
            )


def _may_lie_like(dy: TensorSpec, x: TensorSpec) -> bool:
    """Whether dy's strides fit the memory order of x. After global pooling they fit several."""
    if dy.strides is None or x.strides is None:
        return False
    steps = [abs(dy.strides[axis]) for axis in x.order if dy.strides[axis]]
    return steps == sorted(steps, reverse=True)
