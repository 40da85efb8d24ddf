"""Each kind of case as arrays, a call of Tilewright, a call of PyTorch, and a check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tilewright as tw
from benchmarks.convolution import check
from benchmarks.convolution.layers import Layer, in_all_directions, network_layers
from benchmarks.harness import Array, Case, Unavailable
from benchmarks.sweeps import normalization, pooling, reductions

Call = Callable[[], Any]

CONVOLUTION_BATCH = 32
_LEAST_ELEMENTS = 1 << 26  # so that no GPU's cache holds a tensor


@dataclass(frozen=True)
class Problem:
    """Each library's function takes the arrays, once they are on the GPU, and gives its call."""

    arrays: list[Array]
    tilewright: Callable[..., Call]
    pytorch: Callable[..., Call]  # which takes the module `torch` first
    error: Callable[[Array], float]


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


def layers() -> list[Case]:
    return [*in_all_directions(network_layers(), batch=CONVOLUTION_BATCH)]


def problem_of(case: Case) -> Problem:
    if isinstance(case, Layer):
        return _convolution(case)
    if isinstance(case, pooling.Pooling):
        return _pooling(case)
    if isinstance(case, normalization.Norm):
        return _batch_norm(case)
    assert isinstance(case, reductions.Reduction)
    return _reduction(case)


def _gradient(torch: Any, forward: Callable[[Any], Any], x: Any, dy: Any) -> Call:
    y = forward(x.requires_grad_())
    return lambda: torch.autograd.grad(y, x, dy, retain_graph=True)[0]


def _convolution(layer: Layer) -> Problem:
    """All three tensors are channels last, as cuDNN likes them."""
    inputs = layer.inputs()
    arrays = {**inputs, layer.result: layer.output()}
    last = [arrays[name].transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2) for name in "xwy"]

    def ours(x: Any, w: Any, y: Any) -> Call:
        if layer.result == "y":
            return partial(tw.conv, x, w, **layer.options)
        if layer.result == "x":
            return partial(tw.conv_backward_data, y, w, x.shape, **layer.options)
        return partial(tw.conv_backward_weights, y, x, w.shape, **layer.options)

    def theirs(torch: Any, x: Any, w: Any, y: Any) -> Call:
        if layer.result == "y":
            return partial(torch.conv2d, x, w, **layer.options)
        wanted = [layer.result == "x", layer.result == "w", False]
        window = layer.stride, layer.padding, layer.dilation, False, [0, 0], layer.groups
        backward = torch.ops.aten.convolution_backward.default
        return lambda: backward(y, x, w, None, *window, wanted)[wanted.index(True)]

    return Problem(last, ours, theirs, partial(check.error, layer, inputs))


def _pooling(case: pooling.Pooling) -> Problem:
    data, keywords = pooling.Data(case), case.keywords

    def ours(x: Any, dy: Any) -> Call:
        if case.direction == "forward":
            return partial(tw.pool, x, **keywords)
        if case.direction == "indexed":
            indices = tw.pool(x, return_indices=True, **keywords).indices
            return partial(tw.pool_backward, dy, case.dims, indices=indices, **keywords)
        return partial(tw.pool_backward, dy, x, **keywords)

    def theirs(torch: Any, x: Any, dy: Any) -> Call:
        functions, rank = torch.nn.functional, len(case.dims) - 2
        if (case.kind, case.direction) == ("max", "backward"):
            raise Unavailable("its gradient of a max always reads indices")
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
        backward, margin = _gradient(torch, forward, x, dy), case.padding * (case.kind == "l2")
        inner = (..., *(slice(margin, margin + size) for size in case.dims[2:]))
        return lambda: backward()[inner]

    return Problem([data.x, data.dy], ours, theirs, data.error)


def _batch_norm(case: normalization.Norm) -> Problem:
    data, training = normalization.Data(case), case.direction != "inference"

    def ours(x: Any, dy: Any, mean: Any, variance: Any, scale: Any, shift: Any) -> Call:
        given = {} if case.direction == "training" else {"mean": mean, "variance": variance}
        if case.direction == "backward":
            return lambda: tw.batch_norm_backward(dy, x, scale=scale, training=True, **given).dx
        return lambda: tw.batch_norm(x, scale=scale, shift=shift, **given).y

    def theirs(torch: Any, x: Any, dy: Any, *vectors: Any) -> Call:
        def forward(x: Any) -> Any:
            return torch.nn.functional.batch_norm(x, *vectors, training, eps=normalization.EPSILON)

        is_backward = case.direction == "backward"
        return _gradient(torch, forward, x, dy) if is_backward else partial(forward, x)

    arrays = [data.x, data.dy, data.mean, data.variance, data.scale, data.shift]
    return Problem(arrays, ours, theirs, data.error)


def _reduction(case: reductions.Reduction) -> Problem:
    kind, tensor = case.group, case.tensor(seed=1)

    def ours(x: Any, dy: Any) -> Call:
        if case.direction == "backward":
            return partial(tw.reduce_backward, dy, x, kind, case.axes)
        if kind == "moments":
            return lambda: tw.moments(x, case.axes).variance
        return partial(tw.reduce, x, kind, case.axes)

    def theirs(torch: Any, x: Any, dy: Any) -> Call:
        if kind == "moments":
            return lambda: torch.var_mean(x, case.axes, correction=0)[0]
        if kind == "argmax" and isinstance(case.axis, tuple):
            raise Unavailable("its argmax takes one axis or all")
        function = getattr(torch, "amax" if kind == "max" else kind)
        if case.direction == "forward":
            return partial(function, x, case.axis)
        return _gradient(torch, lambda x: function(x, case.axes, True), x, dy)

    return Problem([tensor, case.dy()], ours, theirs, partial(reductions.error, case, tensor))
