"""How the first input of an operation decides the types of its other arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.errors import ArgumentError
from tilewright.operations.elements import FLOAT32, DType, compute_type, is_half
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


def later_input(name: str, value: Any, dtype: DType) -> TensorSpec:
    """Narrow data stays as it is, to be widened in registers. Other data takes the given type."""
    spec = describe(name, value)
    return spec if spec.quantization or spec.dtype.itemsize <= 2 else converted(spec, dtype)


def parameter(name: str, value: Any, dtype: DType) -> TensorSpec:
    """Weights, biases and statistics take the given type, unless they are quantised."""
    spec = describe(name, value)
    return spec if spec.quantization else converted(spec, dtype)


def usual_result(first: TensorSpec, dtype: DType) -> Element:
    """16-bit floats keep their type. Everything else gives that of the arithmetic."""
    return Element(first.dtype if is_half(first.dtype) else dtype)


def kept_result(first: TensorSpec, dtype: DType) -> Element:
    """For results that are elements of the input, which keep one scale but not several."""
    if first.quantization and first.quantization.axis is not None:
        return Element(dtype)
    return Element(first.dtype, first.quantization)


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
