"""Scaled dot-product attention and its gradient."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.elements import FLOAT64, DType, compute_type, is_float
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation, Results, each_out, result_spec
from tilewright.operations.parameters import flag, real
from tilewright.operations.promotion import first_input, fits_float32, later_input, usual_result
from tilewright.operations.specs import (
    Shape,
    TensorSpec,
    broadcast_shapes,
    check_broadcast,
    describe,
)


class Attended(NamedTuple):
    y: Array
    log_sum: Array


class AttentionGradients(NamedTuple):
    dq: Array
    dk: Array
    dv: Array


class Sizes(NamedTuple):
    """The sizes of an attention."""

    batch: Shape  # the result's axes before the queries; the last of them counts the heads
    group: int  # the number of adjacent heads of q that share a head of k and v
    queries: int
    keys: int
    key_size: int
    value_size: int

    @classmethod
    def of(cls, name: str, q: Shape, k: Shape, v: Shape) -> Sizes:
        shapes = f"q has shape {q}, k {k} and v {v}"
        if min(map(len, (q, k, v))) < 2:
            raise ShapeError(f"{name}: arrays must be (..., heads, length, size), but {shapes}")
        if q[-1] != k[-1]:
            raise ShapeError(f"{name}: q and k need the same size in their last axis, but {shapes}")
        heads, key_heads, value_heads = (math.prod(shape[-3:-2]) for shape in (q, k, v))
        if (key_heads, k[-2]) != (value_heads, v[-2]):
            raise ShapeError(f"{name}: k and v need the same heads and length, but {shapes}")
        group = heads // key_heads if key_heads else 1
        if heads != group * key_heads:
            raise ShapeError(
                f"{name}: the {heads} heads of q are no multiple of the {key_heads} of k and v: "
                f"{shapes}. If those are (..., length, heads, size), pass their swapaxes(-2, -3)."
            )
        try:
            batch = broadcast_shapes(q[:-3], k[:-3], v[:-3])
        except ValueError:
            raise ShapeError(f"{name}: the batches do not broadcast: {shapes}") from None
        batch += (heads,) * (max(map(len, (q, k, v))) > 2)
        return cls(batch, group, q[-2], k[-2], k[-1], v[-1])

    @property
    def rows(self) -> Shape:
        """The shape of log_sum, which has a number for each query."""
        return (*self.batch, self.queries)

    @property
    def result(self) -> Shape:
        return (*self.rows, self.value_size)


class DotProductAttention(Operation):
    """The base of attention and its gradient."""

    sizes: Sizes
    causal: bool
    scale: float
    _exact = ("mask",)
    _zeroes_nan_rows = False  # if so, a GPU gives zeros for a query whose weights are NaN

    def _shared_arguments(
        self, q: TensorSpec, k: Any, v: Any, mask: Any, causal: Any, scale: Any
    ) -> dict[str, Any]:
        k = later_input(f"{self.name}: k", k, self.compute_type)
        v = later_input(f"{self.name}: v", v, self.compute_type)
        self.sizes = sizes = Sizes.of(self.name, q.shape, k.shape, v.shape)
        self.causal = flag(f"{self.name}: causal", causal)
        usual = 1 / math.sqrt(sizes.key_size or 1)
        self.scale = usual if scale is None else real(f"{self.name}: scale", scale)
        if not math.isfinite(self.scale):
            raise ArgumentError(f"{self.name}: scale must be finite, got {self.scale}")
        if not fits_float32(abs(self.scale)):
            self.compute_type = FLOAT64
        mask = None if mask is None else self._checked_mask(mask)
        return {"q": q, "k": k, "v": v, "mask": mask, "causal": self.causal, "scale": self.scale}

    def _checked_mask(self, mask: Any) -> TensorSpec:
        spec = describe(label := f"{self.name}: mask", mask)
        if spec.dtype.kind in "iu":
            raise DTypeError(
                f"{label} has type {spec.dtype}, so its meaning is unclear. Pass booleans, which "
                "keep what is true, or floats, which are added to the scores."
            )
        compute_type(label, spec.dtype)  # which refuses floats that no kernel reads
        check_broadcast(label, spec.shape, (*self.sizes.rows, self.sizes.keys), "scores'")
        return spec

    def _may_convert(self, name: str, dtype: DType) -> bool:
        return name != "mask" or is_float(dtype) == is_float(self.inputs[name].dtype)


class Attention(DotProductAttention):
    """y = softmax(q @ k.T * scale + mask) @ v, and the logarithm of that softmax's sum."""

    name = "attention"
    _arrays = ("q", "k", "v", "mask")
    _named_results = Attended

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        mask: Any = None,
        causal: bool = False,
        scale: float | None = None,
        out: Any = None,
    ) -> None:
        q, dtype = first_input(f"{self.name}: q", q)
        self.compute_type = dtype
        arguments = self._shared_arguments(q, k, v, mask, causal, scale)
        y, log_sum = each_out(self.name, out, 2)
        outputs = {
            "y": result_spec(self.name, self.sizes.result, usual_result(q, dtype), q, y),
            "log_sum": result_spec(self.name, self.sizes.rows, dtype, None, log_sum),
        }
        self._define(outputs, **arguments)


class AttentionBackward(DotProductAttention):
    """The gradients of `Attention` for q, k and v, each summed over the heads that share it."""

    name = "attention_backward"
    _arrays = ("dy", "q", "k", "v", "y", "log_sum", "mask")
    _named_results = AttentionGradients

    def __init__(
        self,
        dy: Any,
        q: Any,
        k: Any,
        v: Any,
        *,
        y: Any,
        log_sum: Any,
        mask: Any = None,
        causal: bool = False,
        scale: float | None = None,
        results: Results = AttentionGradients._fields,
        out: Any = None,
    ) -> None:
        dy, self.compute_type = first_input(f"{self.name}: dy", dy)
        element = usual_result(dy, self.compute_type)
        if y is None or log_sum is None:
            raise ArgumentError(
                f"{self.name}: y and log_sum must be those that attention returned, not None"
            )
        q, y, log_sum = (
            later_input(f"{self.name}: {name}", value, self.compute_type)
            for name, value in {"q": q, "y": y, "log_sum": log_sum}.items()
        )
        arguments = self._shared_arguments(q, k, v, mask, causal, scale)
        for name, spec in {"dy": dy, "y": y, "log_sum": log_sum}.items():
            if spec.shape != (shape := self.sizes.rows if name == "log_sum" else self.sizes.result):
                raise ShapeError(
                    f"{self.name}: {name} has shape {spec.shape}, but must have {shape} to go with "
                    f"q {q.shape} and v {arguments['v'].shape}"
                )
        outputs = {}
        for name, given in self._asked_for(results, out).items():
            like = arguments[name.removeprefix("d")]
            outputs[name] = result_spec(self.name, like.shape, element, like, given)
        self._define(outputs, dy=dy, **arguments, y=y, log_sum=log_sum, results=tuple(outputs))
