"""The strides and the padding that convolution and pooling share."""

from __future__ import annotations

from typing import Any, ClassVar

from tilewright.compat._members import member
from tilewright.compat.mkldnn.descriptors import PairDesc
from tilewright.compat.mkldnn.enums import padding_kind
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.parameters import LARGEST_INTEGER, is_sequence, per_axis, show
from tilewright.operations.specs import Shape
from tilewright.operations.windows import Pads


class WindowDesc(PairDesc):
    """The base of windowed operations."""

    strides: Shape
    padding_l: Shape
    padding_r: Shape

    _is_transposed: ClassVar[bool] = False  # whether the windows slide over dst, rather than src

    @property
    def _spans(self) -> Shape:
        raise NotImplementedError

    @property
    def _sides(self) -> list[tuple[str, Shape]]:
        """The name and dims of the tensor that the windows slide over, and then of the other."""
        sides = [("src", self._src.dims), ("dst", self._dst.dims)]
        return sides[::-1] if self._is_transposed else sides

    def _define_window(self, strides: Any, padding_l: Any, padding_r: Any, kind: Any) -> None:
        member(padding_kind, "padding_kind", kind)
        src, dst = self._src.dims, self._dst.dims
        if not 3 <= len(src) <= 5 or len(dst) != len(src) or dst[0] != src[0]:
            raise ShapeError(
                f"src and dst must both have dims (N, C) and 1 to 3 more, with the same N; "
                f"got {src} and {dst}"
            )
        self._define(
            strides=self._per_axis("strides", strides, 1),
            padding_l=self._per_axis("padding_l", padding_l, 0),
            padding_r=self._per_axis("padding_r", padding_l if padding_r is None else padding_r),
        )
        if any(pad <= -stride for pad, stride in zip(self.padding_r, self.strides, strict=True)):
            raise ArgumentError(
                f"padding_r is {self.padding_r}, but must crop less than the strides {self.strides}"
            )

    def _per_axis(self, name: str, value: Any, least: int = -LARGEST_INTEGER) -> Shape:
        rank = self._src.ndims - 2
        if not is_sequence(value):
            raise ArgumentError(f"{name} must list {rank} integers, got {show(value)}")
        return per_axis(name, value, rank, least)

    def _check_windows(self, remark: str = "") -> None:
        # MKL-DNN divides toward zero, so a window may be a little larger than the padded input.
        sizes = [
            1 + (room // stride if room >= 0 else -(-room // stride))
            for room, stride in zip(self._rooms, self.strides, strict=True)
        ]
        (covered, covered_dims), (other, other_dims) = self._sides
        dims = (*other_dims[:2], *sizes)
        if dims != other_dims or min(sizes) < 1:
            outcome = f"give {dims}" if min(sizes) > 0 else "leave no room for a window"
            raise ShapeError(
                f"{other} has dims {other_dims}, but {covered} {covered_dims}, windows that span "
                f"{self._spans}, strides {self.strides} and padding {self.padding_l}, "
                f"{self.padding_r} {outcome}.{remark}"
            )

    def _check_channels(self, channels: int) -> None:
        if self._dst.dims[1] != channels:
            raise ShapeError(f"dst has dims {self._dst.dims}, but needs {channels} channels")

    @property
    def _rooms(self) -> list[int]:
        """How far the window can move along each axis."""
        (_, covered), _ = self._sides
        axes = zip(covered[2:], self.padding_l, self.padding_r, self._spans, strict=True)
        return [size + left + right - span for size, left, right, span in axes]

    @property
    def _pads(self) -> Pads:
        axes = zip(self.padding_l, self.padding_r, self._rooms, strict=True)
        return tuple((left, right - min(room, 0)) for left, right, room in axes)

    def _problem(self) -> dict[str, Any]:
        dims = {"src dims": self._src.dims, "dst dims": self._dst.dims}
        return dims | {"strides": self.strides, "padding_l": self.padding_l}
