"""Resizing, by PyTorch's conventions. It is linear, so each operator is the other's gradient."""

from __future__ import annotations

from collections.abc import Sequence

from torch import SymInt, Tensor, sym_int

import tilewright as tw
from tilewright.errors import ArgumentError
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.operators import Call, Gradients, Operator, differentiate
from tilewright.interop.torch._core.tensors import Form, empty, is_channels_last
from tilewright.interop.torch._ops.windows import spatial_rank
from tilewright.operations.parameters import LARGEST_INTEGER, each_axis, integer, real
from tilewright.operations.windows import PerAxis


def resize(
    x: Tensor,
    size: PerAxis | None = None,
    *,
    mode: str = "linear",
    align_corners: bool = False,
    antialias: bool = False,
    scales: float | Sequence[float] | None = None,
) -> Tensor:
    """`tw.resize` with convention="pytorch", for x of (N, C, ...).

    `scales` is PyTorch's `scale_factor`. "linear" and "cubic" serve any number of axes.
    """
    rank = spatial_rank("resize", x)
    if scales is not None:
        scales = [real("resize: scales", s) for s in each_axis("resize: scales", scales, rank)]
    if size is None:
        if scales is None or not all(0 < scale < LARGEST_INTEGER for scale in scales):
            raise ArgumentError(f"resize needs a size, or else positive scales, got {scales}")
        size = [sym_int(x.shape[2 + i] * scale) for i, scale in enumerate(scales)]
    sizes = [  # `integer` would turn a symbol into its present value
        n if isinstance(n, int | SymInt) else integer("resize: size", n)
        for n in each_axis("resize: size", size, rank)
    ]
    return _resize(x, sizes, mode, align_corners, antialias, scales)


@Operator
def _resize(
    x: Tensor,
    size: Sequence[int],
    mode: str,
    align_corners: bool,
    antialias: bool,
    scales: Sequence[float] | None,
) -> Tensor:
    return fill(empty(x, [*x.shape[:2], *size], is_channels_last(x)), tw.Resize, **locals())


@Operator
def _resize_backward(
    dy: Tensor,
    x_shape: Sequence[int],
    channels_last: bool,
    mode: str,
    align_corners: bool,
    antialias: bool,
    scales: Sequence[float] | None,
) -> Tensor:
    rules = {"mode": mode, "align_corners": align_corners, "antialias": antialias, "scales": scales}
    return fill(empty(dy, x_shape, channels_last), tw.ResizeBackward, dy, x_shape, **rules)


@differentiate(_resize)
def _(call: Call, dy: Tensor) -> Gradients:
    x, _, *rules = call.arguments
    return {"x": lambda: _resize_backward(dy, *Form.of(x), *rules)}


@differentiate(_resize_backward)
def _(call: Call, ddx: Tensor) -> Gradients:
    dy, _, _, *rules = call.arguments
    return {"dy": lambda: _resize(ddx, dy.shape[2:], *rules)}
