"""Padding policies, which size the destinations that kernels make, and place their windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from tilewright.compat._members import member
from tilewright.compat.mps.enums import MPSImageEdgeMode, MPSNNPaddingMethod
from tilewright.compat.mps.images import MPSImage, MPSImageDescriptor
from tilewright.errors import ArgumentError
from tilewright.operations.parameters import flag
from tilewright.planning import saving

_Method = MPSNNPaddingMethod


class MPSNNPadding(Protocol):
    """A policy. If its method has the flag `custom`, it has the last word on a destination."""

    def padding_method(self) -> MPSNNPaddingMethod: ...

    def destination_image_descriptor(
        self,
        source_images: Sequence[MPSImage],
        source_states: Sequence[Any] | None,
        kernel: Any,
        suggested_descriptor: MPSImageDescriptor,
    ) -> MPSImageDescriptor:
        """The destination to make. This may also set the kernel's offsets and edge mode."""
        return suggested_descriptor


@dataclass(frozen=True)
class MPSNNDefaultPadding:
    """The policy of a method."""

    method: MPSNNPaddingMethod
    clamps: bool = False  # whether it sets the kernel's edge mode to clamp

    def __post_init__(self) -> None:
        vars(self)["method"] = _plain_method("MPSNNDefaultPadding: method", self.method)
        vars(self)["clamps"] = flag("MPSNNDefaultPadding: clamps", self.clamps)

    @classmethod
    def for_tensorflow_average_pooling(cls) -> Self:
        return cls(_Method.size_same | _Method.add_remainder_to_bottom_right, clamps=True)

    @classmethod
    def for_tensorflow_average_pooling_valid_only(cls) -> Self:
        return cls(_Method.size_valid_only | _Method.align_bottom_right, clamps=True)

    def padding_method(self) -> MPSNNPaddingMethod:
        return self.method | _Method.custom if self.clamps else self.method

    def destination_image_descriptor(
        self,
        source_images: Sequence[MPSImage],
        source_states: Sequence[Any] | None,
        kernel: Any,
        suggested_descriptor: MPSImageDescriptor,
    ) -> MPSImageDescriptor:
        if self.clamps:
            kernel.edge_mode = MPSImageEdgeMode.clamp
        return suggested_descriptor


saving.register("mps.MPSNNDefaultPadding", MPSNNDefaultPadding, vars)


def as_padding(name: str, value: Any) -> MPSNNPaddingMethod | MPSNNPadding | None:
    if value is None or callable(getattr(value, "padding_method", None)):
        policy: MPSNNPadding | None = value
        return policy
    return _plain_method(name, value)


def method_of(name: str, padding: MPSNNPaddingMethod | MPSNNPadding) -> MPSNNPaddingMethod:
    if isinstance(padding, _Method):
        return padding
    return _method(f"{name}.padding_method()", padding.padding_method())


def _method(name: str, value: Any) -> MPSNNPaddingMethod:
    method = member(_Method, name, value)
    for pair in (
        _Method.align_top_left | _Method.align_bottom_right,
        _Method.size_same | _Method.size_full,
    ):
        if pair in method:
            raise ArgumentError(f"{name} cannot be both {pair.name}")
    return method


def _plain_method(name: str, value: Any) -> MPSNNPaddingMethod:
    if _Method.custom in (method := _method(name, value)):
        raise ArgumentError(f"{name} can be custom only as an object that follows MPSNNPadding")
    return method


def growth(method: MPSNNPaddingMethod) -> int:
    """How often a result is larger than its source by a window less one pixel: -1, 0 or 1."""
    return 1 if _Method.size_full in method else 0 if _Method.size_same in method else -1


def automatic_size(method: MPSNNPaddingMethod, size: int, span: int, stride: int) -> int:
    return -(-(size + growth(method) * (span - 1)) // stride)


def automatic_offset(
    method: MPSNNPaddingMethod, axis: str, size: int, span: int, stride: int
) -> int:
    missing = (automatic_size(method, size, span, stride) - 1) * stride + span - size
    if _Method.align_top_left in method:
        return span // 2 - missing
    if _Method.align_bottom_right in method:
        return span // 2
    late = {"x": _Method.add_remainder_to_top_right, "y": _Method.add_remainder_to_bottom_left}
    return span // 2 - int((missing + (late[axis] not in method)) / 2)  # toward zero, as in C
