"""Windows as operators take them: a list for each keyword, with the pads in one flat list.

Sizes may be symbols here, so the checks that need their values are left to the operations.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.interop.torch._core.tensors import ShapeError, require_tensor
from tilewright.operations.parameters import per_axis
from tilewright.operations.windows import Padding, flat, resolve_padding, window_span


def spatial_rank(name: str, x: Tensor) -> int:
    require_tensor(f"{name}: x", x)
    if not 3 <= x.ndim <= 5:
        raise ShapeError(
            f"{name}: x has shape {tuple(x.shape)}, but needs a batch, channels "
            "and 1 to 3 spatial axes"
        )
    return int(x.ndim - 2)


def as_window(
    name: str, x: Tensor, taps: Sequence[int], stride: Any, padding: Padding, dilation: Any
) -> tuple[list[int], list[int], list[int]]:
    """The strides, the flat pads and the dilations."""
    strides = per_axis(f"{name}: stride", stride, len(taps), least=1)
    dilations = per_axis(f"{name}: dilation", dilation, len(taps), least=1)
    pads = resolve_padding(
        f"{name}: padding", padding, x.shape[2:], spans(taps, dilations), strides
    )
    return list(strides), flat(pads), list(dilations)


def spans(taps: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [window_span(n, dilation) for n, dilation in zip(taps, dilations, strict=True)]


def paired(pads: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(pads[::2], pads[1::2], strict=True))


def window_counts(
    sizes: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    ceil: bool = False,
) -> list[int]:
    counts = []
    axes = zip(sizes, spans(taps, dilations), strides, paired(pads), strict=True)
    for size, span, stride, (before, after) in axes:
        last = (size + before + after - span + (stride - 1 if ceil else 0)) // stride
        starts_past_data = ceil and last * stride >= size + before + min(after, 0)
        counts.append(last if starts_past_data else last + 1)
    return counts
