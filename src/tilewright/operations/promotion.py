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
    """How a result is stored."""

    dtype: DType
    quantization: Quantization | None = None


def first_input(name: str, value: Any) -> tuple[TensorSpec, DType]:
    """Its spec, which is never converted, and the type of the arithmetic."""
    spec = describe(name, value)
    return spec, FLOAT32 if spec.quantization else compute_type(name, spec.dtype)


def widest_type(dtype: DType, specs: Iterable[TensorSpec]) -> DType:
    """The type of arithmetic that rounds none of these arrays, and is no narrower than `dtype`."""
    plain = (spec.dtype for spec in specs if not spec.quantization)
    return FLOAT64 if any(own.itemsize > 2 and own != FLOAT32 for own in plain) else dtype


def fits_float32(magnitude: float) -> bool:
    """Whether rounding to float32 costs it no more than the usual relative error."""
    limits = np.finfo(FLOAT32)
    is_normal = float(limits.smallest_normal) <= magnitude <= float(limits.max)
    return is_normal or not 0 < magnitude < np.inf


def check_range(name: str, array: Array) -> None:
    """Refuse to round an array to float32 if that would overflow, or leave nothing of it."""
    largest = np.max(abs(array), initial=0, where=np.isfinite(array))
    if not fits_float32(largest):
        raise ArgumentError(
            f"{name} has a largest magnitude of {largest:.3g}, outside the range of float32, which "
            "the arithmetic is in. Convert the first input to float64."
        )


def later_input(name: str, value: Any, dtype: DType) -> TensorSpec:
    """Narrow data stays as it is, to be widened in registers. Other data takes the given type."""
    spec = describe(name, value)
    return spec if spec.quantization or spec.dtype.itemsize <= 2 else converted(spec, dtype)


def forward_input(name: str, value: Any, dtype: DType) -> tuple[TensorSpec, DType]:
    """The spec of a gradient's x, and a type of arithmetic that sees x as the forward call did."""
    spec = describe(name, value)
    dtype = widest_type(dtype, [spec])
    return later_input(name, spec, dtype), dtype


def parameter(name: str, value: Any, dtype: DType) -> TensorSpec:
    """Weights, biases and statistics take the given type, unless they are quantised."""
    spec = describe(name, value)
    return spec if spec.quantization else converted(spec, dtype)


def weights(name: str, value: Any, data: TensorSpec, dtype: DType) -> TensorSpec:
    """Weights take the type of 16-bit float data only if that holds them exactly."""
    spec = describe(name, value)
    follows = is_half(data.dtype) and np.can_cast(spec.dtype, data.dtype)
    return parameter(name, spec, data.dtype if follows else dtype)


def usual_result(first: TensorSpec, dtype: DType) -> Element:
    """16-bit floats keep their type. Everything else gives that of the arithmetic."""
    return Element(first.dtype if is_half(first.dtype) else dtype)


def kept_result(first: TensorSpec, dtype: DType) -> Element:
    """For results that are elements of the input, which keep one scale but not several."""
    if first.quantization and first.quantization.axis is not None:
        return Element(dtype)
    return Element(first.dtype, first.quantization)


def safer_result(name: str, safer: DType, usual: Element, out: Any) -> Element:
    """A type that holds the result better than the usual one, unless `out` has the usual one."""
    if out is not None and describe(f"{name}: out", out).dtype == usual.dtype:
        return usual
    return Element(safer)


def chosen_result(name: str, usual: Element, quantize: Quantize, out: Any) -> Element:
    """What `quantize=` or a quantised `out` asks for, or else the usual."""
    if quantize is not None:
        return Element(*as_quantize(f"{name}: quantize", quantize))
    if out is not None and (spec := describe(f"{name}: out", out)).quantization:
        return Element(spec.dtype, spec.quantization)
    return usual


def as_rounding(
    name: str, given: Any, result: TensorSpec, usual: str = "half_even"
) -> dict[str, str]:
    """The keyword in its normal form: only a quantised result has one."""
    rounding = usual if given is None else choice(f"{name}: rounding", given, ROUNDINGS)
    return {"rounding": rounding} if result.quantization else {}


def check_quantization(name: str, given: Quantization | None, wanted: Quantization | None) -> None:
    """Bare integers may stand for a quantised array, but one scale may not stand for another."""
    if given is not None and given is not wanted and given != wanted:
        other = f"needs {wanted}" if wanted else "cannot be quantised here"
        raise ArgumentError(f"{name} has {given}, but {other}")
