"""A kernel with its arguments, as the programs of every engine record it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from tilewright.language.arguments import Address, Fixed, Leaf
from tilewright.language.quantizer import Quantizer
from tilewright.operations.quantization import WHOLE
from tilewright.operations.specs import TensorSpec
from tilewright.symbolic.sizes import call


@dataclass(frozen=True, eq=False)
class KernelCall:
    emit: Callable[..., None]
    skeleton: Hashable  # the part of the arguments that is compiled in
    leaves: Sequence[Leaf]  # the part that is passed at run time

    @property
    def name(self) -> str:
        return f"{self.emit.__module__}.{self.emit.__qualname__}"


def address_of(region: int, spec: TensorSpec, rounding: str) -> Address:
    """The first element of an array, with its quantizer unless that varies along an axis."""
    if spec.quantization == WHOLE:
        return Address(region, spec.dtype, quantizer=Quantizer(None, Fixed(0), rounding))
    if spec.quantization is None or spec.quantization.axis is not None:
        return Address(region, spec.dtype)
    (scale,), (zero_point,) = spec.quantization.scales, spec.quantization.zero_points
    return Address(region, spec.dtype, quantizer=Quantizer(scale, zero_point, rounding))


def as_word(number: float) -> int:
    """A run-time number as an int64: an integer itself, or the bits of a float64."""
    return number if isinstance(number, int) else call(_bits, number)


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)
