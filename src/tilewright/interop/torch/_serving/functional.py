"""The functions of `torch.nn.functional` that Tilewright serves, in terms of its operators.

A translation takes an algorithm and then its function's arguments. It gives the result, lying in
memory as PyTorch's does, or else the reason to leave the call to PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from tilewright.interop.torch._core.tensors import compute_type
from tilewright.interop.torch._ops.attention import attention
from tilewright.interop.torch._ops.convolution import convolve_as_stock
from tilewright.interop.torch._ops.linear import linear
from tilewright.interop.torch._ops.normalization import batch_norm, group_norm, layer_norm
from tilewright.interop.torch._ops.resize import resize
from tilewright.interop.torch._serving.gains import is_on_amx
from tilewright.operations.parameters import each_axis, is_sequence

Translation: TypeAlias = Callable[..., Any]

_TYPES = (torch.float32, torch.float64, torch.bfloat16)
_MIXED = "its tensors have different types"
REFUSED = "PyTorch has its own answer to these arguments"
LIES_OTHERWISE = "a tensor is not contiguous, and the result would lie otherwise than PyTorch's"
_RESIZE_MODES = {("linear", 1): "linear", ("bilinear", 2): "linear", ("trilinear", 3): "linear"}
_RESIZE_MODES |= {("bicubic", 2): "cubic", **{("nearest", n): "nearest" for n in (1, 2, 3)}}


def translate(
    translation: Translation, algorithm: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """A translation's answer, for arguments whose tensors are dense and on the CPU."""
    tensors = [value for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)]
    for tensor in tensors:
        if tensor.dtype not in _TYPES and tensor.dtype != torch.bool:
            return f"it is in {tensor.dtype}"
        if tensor.numel() == 0:
            return "a tensor is empty"
    if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") != torch.bfloat16:
        return f"autocast is to {torch.get_autocast_dtype('cpu')}"
    return translation(algorithm, *arguments, **keywords)


def _factors(*tensors: Any) -> Any:
    """The tensors of a product, in the one type that autocast gives them, or a reason."""
    if torch.is_autocast_enabled("cpu"):
        tensors = tuple(
            t.bfloat16() if t is not None and t.dtype == torch.float32 else t for t in tensors
        )
    if any(t is not None and t.dtype != tensors[0].dtype for t in tensors):
        return _MIXED
    if is_on_amx(tensors[0]):
        return "PyTorch multiplies bfloat16 with AMX on this processor"
    return tensors


def batched(rank: int, x: Tensor, compute: Callable[[Tensor], Any]) -> Any:
    """A function of a batch with so many spatial axes, for x with or without the batch."""
    if x.ndim != rank + 1:
        return compute(x) if x.ndim == rank + 2 else REFUSED
    results = compute(x.unsqueeze(0))
    return (
        results.squeeze(0) if isinstance(results, Tensor) else tuple(y.squeeze(0) for y in results)
    )


def for_all_axes(value: Any) -> Any:
    """A parameter with a sequence of one unwrapped, since PyTorch applies that to every axis."""
    return value[0] if is_sequence(value) and len(value) == 1 else value


def _convolve(
    rank: int, algorithm: str, tensors: Sequence[Any], is_transposed: bool, *window: Any
) -> Any:
    if isinstance(factors := _factors(*tensors), str):
        return factors
    x, w, bias = factors
    if rank == 1 and not w.is_contiguous():
        return LIES_OTHERWISE
    window = tuple(map(for_all_axes, window))
    stride, padding = (each_axis("a window", value, rank) for value in window[-4:-2])
    if any(
        step != 1 if pad == "same" else pad != "valid" and pad < 0
        for step, pad in zip(stride, padding, strict=True)
    ):
        return REFUSED
    return batched(
        rank, x, lambda x: convolve_as_stock(x, w, bias, algorithm, is_transposed, *window)
    )


def _conv(
    rank: int,
    algorithm: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    window = stride, padding, dilation, groups
    return _convolve(rank, algorithm, (input, weight, bias), False, *window)


def _conv_transpose(
    rank: int,
    algorithm: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    window = output_padding, stride, padding, dilation, groups
    return _convolve(rank, algorithm, (input, weight, bias), True, *window)


def _linear(algorithm: str, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2 or input.ndim < 1 or (bias is not None and bias.shape != weight.shape[:1]):
        return REFUSED
    factors = _factors(input, weight, bias)
    return factors if isinstance(factors, str) else linear(*factors, algorithm)


def _attention(
    _: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Only where PyTorch would fuse it too, since its unfused form has second derivatives."""
    if dropout_p:
        return "it has dropout"
    is_usual = query.ndim == key.ndim == 4 and key.shape == value.shape
    is_usual = is_usual and query.shape[0] == key.shape[0]
    if not (is_usual and (enable_gqa or query.shape[1] == key.shape[1])):
        return "q, k and v are not all of (batch, heads, length, size)"
    if any(tensor.stride(-1) != 1 for tensor in (query, key, value)):
        return "the rows of q, k or v are not contiguous"
    if not torch._C._get_flash_sdp_enabled():
        return "fused attention is turned off"
    if attn_mask is not None and (
        attn_mask.requires_grad or is_causal or attn_mask.ndim not in (2, 4)
    ):
        return (
            "its mask needs a gradient"
            if attn_mask.requires_grad
            else "PyTorch would not fuse its mask"
        )
    is_added = attn_mask is not None and attn_mask.is_floating_point()
    if isinstance(factors := _factors(query, key, value, attn_mask if is_added else None), str):
        return factors
    mask = factors[3] if is_added else attn_mask
    return attention(*factors[:3], mask=mask, causal=is_causal, scale=scale).y


def _fit(x: Tensor, *vectors: Tensor | None) -> bool:
    """Whether a norm's vectors have the type of x, or are all float32 beside bfloat16."""
    types = {vector.dtype for vector in vectors if vector is not None}
    return types <= {x.dtype} or (x.dtype == torch.bfloat16 and types == {torch.float32})


def _batch_norm(
    _: str,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not _fit(input, running_mean, running_var, weight, bias):
        return _MIXED
    running = [vector for vector in (running_mean, running_var) if vector is not None]
    is_odd = any(vector.requires_grad or vector.shape != input.shape[1:2] for vector in running)
    if is_odd or input.ndim < 2 or len(running) not in ((0, 2) if training else (2,)):
        return REFUSED
    options: dict[str, Any] = {"scale": weight, "shift": bias, "epsilon": eps}
    if not training:
        return batch_norm(input, mean=running_mean, variance=running_var, **options).y
    if (count := input.numel() // input.shape[1]) < 2 or eps <= 0:
        return REFUSED
    y, mean, variance = batch_norm(input, **options)
    if running:
        _track(running[0], mean, momentum)
        _track(running[1], variance * count / (count - 1), momentum)
    return y


def _track(running: Tensor, measured: Tensor, momentum: float) -> None:
    """Like PyTorch, leave the version as it is: another call of the layer may have saved it."""
    is_eager = type(running) is Tensor and not torch.compiler.is_dynamo_compiling()
    (running.data if is_eager else running).mul_(1 - momentum).add_(measured, alpha=momentum)


def _layer_norm(
    center: bool,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Any:
    if not _fit(input, weight, bias):
        return _MIXED
    shape = tuple(normalized_shape) if is_sequence(normalized_shape) else ()
    if not shape or tuple(input.shape[-len(shape) :]) != shape:
        return REFUSED
    x, axes = input.contiguous(), tuple(range(-len(shape), 0))
    return layer_norm(x, scale=weight, shift=bias, axis=axes, epsilon=eps, center=center).y


def _centered_norm(
    _: str,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Any:
    return _layer_norm(True, input, normalized_shape, weight, bias, eps)


def _rms_norm(
    _: str, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    if not input.is_contiguous():
        return LIES_OTHERWISE
    least = torch.finfo(compute_type(input)).eps
    return _layer_norm(False, input, normalized_shape, weight, None, least if eps is None else eps)


def _group_norm(
    _: str, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    if not _fit(input, weight, bias):
        return _MIXED
    if input.ndim < 2 or input.numel() <= num_groups:
        return REFUSED
    return group_norm(input, num_groups, scale=weight, shift=bias, epsilon=eps).y


def _interpolate(
    _: str,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    if (ours := _RESIZE_MODES.get((mode, input.ndim - 2))) is None or recompute_scale_factor:
        return "it recomputes its scale" if ours else f"its mode is {mode!r}"
    if (size is None) == (scale_factor is None) or (
        ours == "nearest" and align_corners is not None
    ):
        return REFUSED
    if antialias and mode not in ("bilinear", "bicubic"):
        return REFUSED
    options = {"align_corners": bool(align_corners), "antialias": antialias, "scales": scale_factor}
    y = resize(input, size, mode=ours, **options)
    if scale_factor is not None:
        # Where the sizes have a ratio of 1 or 2, some of PyTorch's kernels go by that alone.
        scales = each_axis("scale_factor", scale_factor, input.ndim - 2)
        for scale, old, new in zip(scales, input.shape[2:], y.shape[2:], strict=True):
            if scale % 1 and (new == old or new == 2 * old):
                return REFUSED
    return y if y.numel() > 0 else REFUSED


# By the names of the functions. The products are those whose tensors autocast narrows.
PRODUCTS: Mapping[str, Translation] = {
    "linear": _linear,
    "scaled_dot_product_attention": _attention,
    **{f"conv{rank}d": partial(_conv, rank) for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": partial(_conv_transpose, rank) for rank in (1, 2, 3)},
}
OTHERS: Mapping[str, Translation] = {
    "batch_norm": _batch_norm,
    "layer_norm": _centered_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "interpolate": _interpolate,
}
