"""Pooling, by PyTorch's conventions.

An operator takes either `output_size`, for adaptive windows, or the four lists after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.errors import ArgumentError, UnsupportedError
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.operators import Call, Gradients, Operator, differentiate
from tilewright.interop.torch._core.tensors import Form, empty, is_channels_last
from tilewright.interop.torch._ops.windows import as_window, paired, spatial_rank, window_counts
from tilewright.operations.parameters import each_axis, per_axis
from tilewright.operations.windows import Padding, PerAxis


class Pooled(NamedTuple):
    y: Tensor
    indices: Tensor


def pool(
    x: Tensor,
    kind: str,
    size: PerAxis | None = None,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil: bool = False,
    output_size: int | Sequence[int | None] | None = None,
    divisor: str = "padded",
    return_indices: bool = False,
) -> Tensor | Pooled:
    """`tw.pool` with convention="pytorch", for x of (N, C, ...).

    `divisor="valid"` is PyTorch's `count_include_pad=False`.
    """
    rank = spatial_rank("pool", x)
    if size is None:
        if stride is not None or padding != 0 or dilation != 1:
            raise ArgumentError("pool: stride, padding and dilation need a window size")
        wanted = each_axis("pool: output_size", 1 if output_size is None else output_size, rank)
        window: Any = [x.shape[2 + i] if n is None else n for i, n in enumerate(wanted)], *[[]] * 4
    elif output_size is not None:
        raise ArgumentError("pool: output_size asks for adaptive windows, so give no size with it")
    else:
        taps = list(per_axis("pool: size", size, rank, least=1))
        slide = as_window("pool", x, taps, taps if stride is None else stride, padding, dilation)
        window = [], taps, *slide
    y, indices = _pool(x, kind, return_indices, *window, ceil, divisor)
    return Pooled(y, indices) if return_indices else y


def _keywords(
    output_size: Sequence[int],
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil: bool,
    divisor: str,
) -> dict[str, Any]:
    rules = {"convention": "pytorch", "divisor": divisor}
    if not size:
        return {"output_size": output_size, **rules}
    slide = {"stride": stride, "padding": paired(padding), "dilation": dilation, "ceil": ceil}
    return {"size": size, **slide, **rules}


@Operator
def _pool(
    x: Tensor,
    kind: str,
    return_indices: bool,
    output_size: Sequence[int],
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil: bool,
    divisor: str,
) -> tuple[Tensor, Tensor]:
    """The pooling operator. Its second result, the indices, is empty without `return_indices`."""
    sizes = output_size or window_counts(x.shape[2:], size, stride, padding, dilation, ceil)
    y = empty(x, [*x.shape[:2], *sizes], is_channels_last(x))
    indices = empty(x, y.shape if return_indices else [0], is_channels_last(x), torch.int64)
    keywords = _keywords(output_size, size, stride, padding, dilation, ceil, divisor)
    out = (y, indices) if return_indices else y
    fill(out, tw.Pool, x, kind, return_indices=return_indices, **keywords)
    return y, indices


@Operator
def _pool_backward(
    dy: Tensor,
    x: Tensor | None,
    x_shape: Sequence[int],
    channels_last: bool,
    kind: str,
    output_size: Sequence[int],
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil: bool,
    divisor: str,
) -> Tensor:
    """The gradient operator. It finds a max again in x, which costs less than keeping indices."""
    keywords = _keywords(output_size, size, stride, padding, dilation, ceil, divisor)
    dx = empty(dy, x_shape, channels_last)
    return fill(dx, tw.PoolBackward, dy, tuple(x_shape) if x is None else x, kind, **keywords)


@differentiate(_pool, "x", linear_kinds=["average"], constants=1)
def _(call: Call, dy: Tensor, _: Tensor) -> Gradients:
    x, kind, _, *window = call.arguments
    values = None if kind == "average" else x
    return {"x": lambda: _pool_backward(dy, values, *Form.of(x), kind, *window)}


@differentiate(_pool_backward, "x")
def _(call: Call, ddx: Tensor) -> Gradients:
    _, x, _, _, kind, *window = call.arguments
    if kind == "average":
        return {"dy": lambda: _pool(ddx, kind, False, *window)[0]}
    if kind == "max":
        return {"dy": lambda: _gather(ddx, _pool(x, kind, True, *window)[1]), "x": lambda: None}
    raise UnsupportedError(f"pool: {kind!r} has no second derivative")


def _gather(planes: Tensor, indices: Tensor) -> Tensor:
    """The elements of each plane at its indices. An index of -1, for no maximum, gives 0."""
    found = planes.flatten(2).gather(2, indices.flatten(2).clamp(min=0))
    return found.reshape(indices.shape).where(indices >= 0, 0)
