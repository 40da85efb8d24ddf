"""Each kind of case as tensors, a call of Tilewright, and a call of PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tilewright as tw
from benchmarks.convolution.layers import Layer, in_all_directions, network_layers
from benchmarks.harness import Case, Unavailable
from benchmarks.sweeps import normalization, pooling, reductions
from benchmarks.sweeps.tensors import Sweep

Call = Callable[[], Any]

CONVOLUTION_BATCH = 32
TINY = "tiny"
_LEAST_ELEMENTS = 1 << 26  # so that no GPU's cache holds a tensor
_HALF_TOLERANCE = 1e-3  # a few roundings to float16

# Functions of tensors of one shape: their number, ours, and one of PyTorch's `nn.functional`.
_FUNCTIONS: dict[str, tuple[int, Callable[..., Any], Callable[..., Any]]] = {
    "softmax": (1, tw.softmax, lambda f, x: f.softmax(x, -1)),
    "layer_norm": (1, lambda x: tw.layer_norm(x).y, lambda f, x: f.layer_norm(x, x.shape[-1:])),
    "group_norm": (1, lambda x: tw.group_norm(x, 32).y, lambda f, x: f.group_norm(x, 32)),
    "resize": (
        1,
        lambda x: tw.resize(x, [2 * size for size in x.shape[2:]]),
        lambda f, x: f.interpolate(x, scale_factor=2, mode="bilinear"),
    ),
    "matmul": (2, tw.matmul, lambda f, a, b: a @ b),
    "attention": (
        3,
        lambda *qkv: tw.attention(*qkv).y,
        lambda f, *qkv: f.scaled_dot_product_attention(*qkv),
    ),
}


@dataclass(frozen=True, kw_only=True)
class HalfLayer(Layer):
    @property
    def shape(self) -> str:
        return f"{super().shape} float16"


@dataclass(frozen=True, kw_only=True)
class Function(Sweep):
    """Its group is one of `_FUNCTIONS`, and its direction the name of a type."""


@dataclass(frozen=True)
class Problem:
    """Each library's function takes the tensors, and gives its call."""

    tensors: Sequence[Any]
    tilewright: Callable[..., Call]
    pytorch: Callable[..., Call]


def sweeps() -> list[Case]:
    families = {"pooling": pooling, "batch-norm": normalization, "reduction": reductions}
    return [
        replace(
            case,
            name=f"{family}-{case.name}",
            dims=(case.dims[0] * -(-_LEAST_ELEMENTS // case.size), *case.dims[1:]),
        )
        for family, module in families.items()
        for case in module.cases()
    ]


def layers() -> list[Layer]:
    return in_all_directions(network_layers(), batch=CONVOLUTION_BATCH)


def half_layers() -> list[Case]:
    return [HalfLayer(**vars(layer) | {"tolerance": _HALF_TOLERANCE}) for layer in layers()]


def tiny_calls() -> list[Case]:
    layer = replace(layers()[0], group="conv", name=TINY, batch=1, size=(8, 8), filters=8)
    return [layer, Function(group="softmax", name=TINY, dims=(4, 8), direction="float32")]


def functions() -> list[Case]:
    rows = [(_LEAST_ELEMENTS // size, size) for size in (49, 128, 768, 4096, 32_000)]
    maps = [(64, 128, 64, 64)]
    shapes = {"softmax": rows, "layer_norm": rows, "group_norm": maps, "resize": maps}
    shapes["matmul"] = [(64, 256, 256), (1000, 1000), (4096, 4096)]
    shapes["attention"] = [(32, 12, 128, 64), (4, 12, 1024, 64), (1, 16, 4096, 128)]
    return [
        Function(
            group=name, name="", dims=dims, channels_last=last, direction=dtype, tolerance=limit
        )
        for name, each in shapes.items()
        for dims in each
        for last in (False, True)[: 1 + (each is maps)]
        for dtype, limit in (("float32", Case.tolerance), ("float16", _HALF_TOLERANCE))
    ]


def problem_of(case: Case, device: str) -> Problem:
    """Its random tensors are the same in every process."""
    import torch

    generator = torch.Generator(device).manual_seed(0)

    def random(dims: Sequence[int], channels_last: bool = False, dtype: str = "float32") -> Any:
        order = [0, *range(2, len(dims)), 1] if channels_last else [*range(len(dims))]
        tensor = torch.empty_permuted(dims, order, dtype=getattr(torch, dtype), device=device)
        return tensor.normal_(generator=generator)

    kinds: dict[type, Callable[..., Problem]] = {
        Layer: _convolution,
        HalfLayer: _convolution,
        pooling.Pooling: _pooling,
        normalization.Norm: _batch_norm,
        reductions.Reduction: _reduction,
        Function: _function,
    }
    return kinds[type(case)](case, torch, random)


def _gradient(torch: Any, forward: Callable[[Any], Any], x: Any, dy: Any) -> Call:
    y = forward(x := x.detach().requires_grad_())
    return lambda: torch.autograd.grad(y, x, dy, retain_graph=True)[0]


def _convolution(layer: Layer, torch: Any, random: Callable[..., Any]) -> Problem:
    """All three tensors are channels last, as cuDNN likes them."""

    def ours(x: Any, w: Any, y: Any) -> Call:
        if layer.result == "y":
            return partial(tw.conv, x, w, **layer.options)
        if layer.result == "x":
            return partial(tw.conv_backward_data, y, w, x.shape, **layer.options)
        return partial(tw.conv_backward_weights, y, x, w.shape, **layer.options)

    def theirs(x: Any, w: Any, y: Any) -> Call:
        if layer.result == "y":
            return partial(torch.conv2d, x, w, **layer.options)
        wanted = [layer.result == "x", layer.result == "w", False]
        window = layer.stride, layer.padding, layer.dilation, False, [0, 0], layer.groups
        backward = torch.ops.aten.convolution_backward.default
        return lambda: backward(y, x, w, None, *window, wanted)[wanted.index(True)]

    dtype = "float16" if isinstance(layer, HalfLayer) else "float32"
    return Problem([random(layer.shapes[name], True, dtype) for name in "xwy"], ours, theirs)


def _pooling(case: pooling.Pooling, torch: Any, random: Callable[..., Any]) -> Problem:
    keywords = case.keywords

    def ours(x: Any, dy: Any) -> Call:
        if case.direction == "forward":
            return partial(tw.pool, x, **keywords)
        if case.direction == "indexed":
            indices = tw.pool(x, return_indices=True, **keywords).indices
            return partial(tw.pool_backward, dy, case.dims, indices=indices, **keywords)
        return partial(tw.pool_backward, dy, x, **keywords)

    def theirs(x: Any, dy: Any) -> Call:
        functions, rank = torch.nn.functional, len(case.dims) - 2
        window = {"kernel_size": case.window, "stride": case.stride}
        if case.kind == "l2":  # which takes no padding, so that is added before the timing
            x = functions.pad(x, [case.padding] * 2 * rank)
            window["norm_type"] = 2
        else:
            window["padding"] = case.padding
            window |= {"count_include_pad": False} if case.kind == "average" else {}
        name = {"max": "max", "average": "avg", "l2": "lp"}[case.kind]
        forward = partial(getattr(functions, f"{name}_pool{rank}d"), **window)
        if case.direction == "forward":
            return partial(forward, x)
        if (case.kind, case.direction) == ("max", "backward"):  # which starts from x
            return lambda: _gradient(torch, forward, x, dy)()
        backward, margin = _gradient(torch, forward, x, dy), case.padding * (case.kind == "l2")
        inner = (..., *(slice(margin, margin + size) for size in case.dims[2:]))
        return lambda: backward()[inner]

    return Problem([random(each.dims, case.channels_last) for each in (case, case.y)], ours, theirs)


def _batch_norm(case: normalization.Norm, torch: Any, random: Callable[..., Any]) -> Problem:
    def ours(x: Any, dy: Any, mean: Any, variance: Any, scale: Any, shift: Any) -> Call:
        given = {} if case.direction == "training" else {"mean": mean, "variance": variance}
        if case.direction == "backward":
            return lambda: tw.batch_norm_backward(dy, x, scale=scale, training=True, **given).dx
        return lambda: tw.batch_norm(x, scale=scale, shift=shift, **given).y

    def theirs(x: Any, dy: Any, *vectors: Any) -> Call:
        def forward(x: Any) -> Any:
            training = case.direction != "inference"
            return torch.nn.functional.batch_norm(x, *vectors, training, eps=normalization.EPSILON)

        is_backward = case.direction == "backward"
        return _gradient(torch, forward, x, dy) if is_backward else partial(forward, x)

    x, dy = (random(case.dims, case.channels_last) for _ in range(2))
    variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    return Problem([x, dy, mean, variance, random(mean.shape), random(mean.shape)], ours, theirs)


def _reduction(case: reductions.Reduction, torch: Any, random: Callable[..., Any]) -> Problem:
    kind = case.group

    def ours(x: Any, dy: Any) -> Call:
        if case.direction == "backward":
            return partial(tw.reduce_backward, dy, x, kind, case.axes)
        if kind == "moments":
            return lambda: tw.moments(x, case.axes).variance
        return partial(tw.reduce, x, kind, case.axes)

    def theirs(x: Any, dy: Any) -> Call:
        if kind == "moments":
            return lambda: torch.var_mean(x, case.axes, correction=0)[0]
        if kind == "argmax" and isinstance(case.axis, tuple):
            if x.dtype != torch.float64:  # the check may take its time
                raise Unavailable("its argmax takes one axis or all")
            count = len(case.axes)
            return lambda: x.movedim(case.axes, (*range(-count, 0),)).flatten(-count).argmax(-1)
        function = getattr(torch, "amax" if kind == "max" else kind)
        if case.direction == "forward":
            return partial(function, x, case.axis)
        return _gradient(torch, lambda x: function(x, case.axes, True), x, dy)

    return Problem([random(case.dims, case.channels_last), random(case.kept_dims)], ours, theirs)


def _function(case: Function, torch: Any, random: Callable[..., Any]) -> Problem:
    count, ours, theirs = _FUNCTIONS[case.group]
    tensors = [random(case.dims, case.channels_last, case.direction) for _ in range(count)]
    return Problem(tensors, partial(partial, ours), partial(partial, theirs, torch.nn.functional))
