"""How the first input of an operation decides the types of its other arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.operations.elements import FLOAT32, FLOAT64, DType, compute_type, is_half
from tilewright.operations.intake import Array
from tilewright.operations.parameters import choice
from tilewright.operations.quantization import ROUNDINGS, Quantization, Quantize, as_quantize
from tilewright.operations.specs import TensorSpec, converted, describe


class Element(NamedTuple):
    """The type in which a result is stored, with its quantisation if it has one."""

    dtype: DType
    quantization: Quantization | None = None


def first_input(name: str, value: Any) -> tuple[TensorSpec, DType]:
    """The spec of the first input, which is never converted, and the compute type that it sets."""
    spec = describe(name, value)
    return spec, FLOAT32 if spec.quantization else compute_type(name, spec.dtype)


def widest_type(dtype: DType, specs: Iterable[TensorSpec]) -> DType:
    """The compute type that rounds none of these arrays, and is no narrower than `dtype`."""
    plain = (spec.dtype for spec in specs if not spec.quantization)
    return FLOAT64 if any(own.itemsize > 2 and own != FLOAT32 for own in plain) else dtype


def fits_float32(magnitude: float) -> bool:
    """Whether a magnitude can be rounded to float32 without overflow or underflow."""
    limits = np.finfo(FLOAT32)
    is_normal = float(limits.smallest_normal) <= magnitude <= float(limits.max)
    return is_normal or not 0 < magnitude < np.inf


def check_range(name: str, array: Array) -> None:
    """Refuse to round an array to float32 if its largest element would overflow or underflow."""
    largest = np.max(abs(array), initial=0, where=np.isfinite(array))
    if not fits_float32(largest):
        raise ArgumentError(
            f"{name} has a largest magnitude of {largest:.3g}, outside the range of float32, which "
            "the arithmetic is in. Convert the first input to float64."
        )


def later_input(name: str, value: Any, dtype: DType) -> TensorSpec:
    """The spec of a secondary input: of `dtype`, unless it is quantised or at most 16 bits wide.

    Kernels widen such data in registers.
    """
    spec = describe(name, value)
    return spec if spec.quantization or spec.dtype.itemsize <= 2 else converted(spec, dtype)


def forward_input(name: str, value: Any, dtype: DType) -> tuple[TensorSpec, DType]:
    """The spec of a gradient's x, and a compute type that sees x as the forward call did."""
    spec = describe(name, value)
    dtype = widest_type(dtype, [spec])
    return later_input(name, spec, dtype), dtype


def parameter(name: str, value: Any, dtype: DType) -> TensorSpec:
    """The spec of weights, a bias or statistics: of `dtype`, unless they are quantised."""
    spec = describe(name, value)
    return spec if spec.quantization else converted(spec, dtype)


def weights(name: str, value: Any, data: TensorSpec, dtype: DType) -> TensorSpec:
    """The spec of weights: of the data's 16-bit float type if that is exact, else of `dtype`."""
    spec = describe(name, value)
    follows = is_half(data.dtype) and np.can_cast(spec.dtype, data.dtype)
    return parameter(name, spec, data.dtype if follows else dtype)


def usual_result(first: TensorSpec, dtype: DType) -> Element:
    """The default type of a result: the first input's if a 16-bit float, else the compute type."""
    return Element(first.dtype if is_half(first.dtype) else dtype)


def kept_result(first: TensorSpec, dtype: DType) -> Element:
    """The type of a result made of the input's elements. A per-axis scale is not kept."""
    if first.quantization and first.quantization.axis is not None:
        return Element(dtype)
    return Element(first.dtype, first.quantization)


def safer_result(name: str, safer: DType, usual: Element, out: Any) -> Element:
    """The wider type `safer` for a result, unless `out` has the default type `usual`."""
    if out is not None and describe(f"{name}: out", out).dtype == usual.dtype:
        return usual
    return Element(safer)


def chosen_result(name: str, usual: Element, quantize: Quantize, out: Any) -> Element:
    """The type of result that `quantize=` or an `out` of integers asks for, or else `usual`.

    Plain integers of the usual type take its quantisation, if it has one.
    """
    if quantize is not None:
        return Element(*as_quantize(f"{name}: quantize", quantize))
    if out is None:
        return usual
    spec = describe(f"{name}: out", out)
    if spec.quantization or (spec.dtype.kind in "iu" and spec.dtype != usual.dtype):
        return Element(spec.dtype, spec.quantization)
    return usual


def as_rounding(name: str, given: Any) -> str:
    """The `rounding` keyword in normal form."""
    return "half_even" if given is None else choice(f"{name}: rounding", given, ROUNDINGS)


def check_quantization(name: str, given: Quantization | None, wanted: Quantization | None) -> None:
    """Refuse an array that is quantised otherwise than planned. Plain integers are accepted."""
    if given is not None and given is not wanted and given != wanted:
        other = f"needs {wanted}" if wanted else "cannot be quantised here"
        raise ArgumentError(f"{name} has {given}, but {other}")
