"""What layers ask of their inputs' types and of their numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.errors import DTypeError
from tilewright.graph.layers.base import as_scalar
from tilewright.operations.elements import is_float, is_half
from tilewright.operations.intake import Array
from tilewright.operations.parameters import integer
from tilewright.operations.specs import TensorSpec


def as_count(name: str, value: Any, least: int = 1) -> int:
    return integer(name, as_scalar(name, value), least=least)


def require_reals(name: str, spec: TensorSpec) -> None:
    if not is_float(spec.dtype):
        raise DTypeError(f"{name} must hold real numbers, got type {spec.dtype}")


def require_integers(name: str, spec: TensorSpec) -> None:
    if spec.dtype.kind not in "iu":
        raise DTypeError(f"{name} must be integers, got type {spec.dtype}")


def widened(x: Array) -> Array:
    """x in a type to compute in: float32 if it has 16-bit floats, or else its own."""
    return x.astype(np.float32) if is_half(x.dtype) else x
