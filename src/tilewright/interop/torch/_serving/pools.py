"""The translations of PyTorch's pooling functions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.interop.torch._ops.pooling import pool
from tilewright.interop.torch._serving.functional import (
    LIES_OTHERWISE,
    REFUSED,
    Translation,
    batched,
    for_all_axes,
)
from tilewright.operations.parameters import each_axis


def _pool(rank: int, x: Tensor, kind: str, size: Any = None, **options: Any) -> Any:
    if rank == 3 and torch.is_autocast_enabled("cpu"):
        return "autocast widens it"
    if rank == 1 and not x.is_contiguous():
        return LIES_OTHERWISE
    # Of PyTorch's pools of volumes, only one keeps channels last, and models count on `view`.
    x = x if rank < 3 or (kind == "max" and size is not None) else x.contiguous()
    size, options = for_all_axes(size), {name: for_all_axes(v) for name, v in options.items()}
    if size is not None:
        pads, taps = (each_axis("a window", n, rank) for n in (options.get("padding", 0), size))
        if not all(0 <= pad <= n // 2 for pad, n in zip(pads, taps, strict=True)):
            return REFUSED
    return batched(rank, x, lambda x: _unnamed(pool(x, kind, size, **options)))


def _unnamed(results: Any) -> Any:
    return results if isinstance(results, Tensor) else (results[0], results[1])


def _max_pool(
    rank: int,
    has_indices: bool,
    _: str,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    window = {"stride": stride or None, "padding": padding, "dilation": dilation, "ceil": ceil_mode}
    return _pool(
        rank, input, "max", kernel_size, return_indices=has_indices or return_indices, **window
    )


def _avg_pool(
    rank: int,
    _: str,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    window = {"stride": stride or None, "padding": padding, "ceil": ceil_mode}
    average = partial(_pool, rank, input, "average", kernel_size, **window)
    if divisor_override is None:
        return average(divisor="padded" if count_include_pad else "valid")
    if not divisor_override or isinstance(y := average(divisor="kernel"), str):
        return REFUSED
    area = math.prod(each_axis("kernel_size", for_all_axes(kernel_size), rank))
    return y * (area / divisor_override)


def _lp_pool(
    rank: int,
    _: str,
    input: Tensor,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Any:
    if norm_type != 2:
        return f"its norm is {norm_type:g}"
    return _pool(rank, input, "l2", kernel_size, stride=stride or None, ceil=ceil_mode)


def _adaptive_pool(
    rank: int,
    kind: str,
    has_indices: bool,
    _: str,
    input: Tensor,
    output_size: Any,
    return_indices: bool = False,
) -> Any:
    has_indices = has_indices or return_indices
    return _pool(rank, input, kind, output_size=output_size, return_indices=has_indices)


def _of_rank(rank: int) -> dict[str, Translation]:
    return {
        f"max_pool{rank}d": partial(_max_pool, rank, False),
        f"max_pool{rank}d_with_indices": partial(_max_pool, rank, True),
        f"avg_pool{rank}d": partial(_avg_pool, rank),
        f"lp_pool{rank}d": partial(_lp_pool, rank),
        f"adaptive_avg_pool{rank}d": partial(_adaptive_pool, rank, "average", False),
        f"adaptive_max_pool{rank}d": partial(_adaptive_pool, rank, "max", False),
        f"adaptive_max_pool{rank}d_with_indices": partial(_adaptive_pool, rank, "max", True),
    }


POOLS: Mapping[str, Translation] = _of_rank(1) | _of_rank(2) | _of_rank(3)
