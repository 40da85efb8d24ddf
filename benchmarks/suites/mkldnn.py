"""Single MKL-DNN primitives of about a millisecond, and the functions that do the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
import tilewright.compat.mkldnn as dnn
from benchmarks.harness import (
    Array,
    Case,
    Comparison,
    Side,
    Trial,
    random_array,
    relative_error,
    unwritten,
)
from benchmarks.peers import versions
from tilewright.compat.mkldnn import memory

Shape = tuple[int, ...]

_MAPS, _HALVED = (8, 64, 112, 112), (8, 64, 56, 56)
_WINDOW = (2, 2), (1, 1), (1, 1), dnn.padding_kind.zero


class Problem(NamedTuple):
    shapes: Sequence[Shape]  # of the inputs, and then of the result
    function: Callable[..., Any]
    kind: Any
    arguments: Callable[..., Sequence[Any]]  # of `kind.desc`, from the tensors' descriptors


_PROBLEMS = {
    "convolution": Problem(
        [_HALVED, (64, 64, 3, 3), (8, 64, 28, 28)],
        partial(tw.conv, stride=2, padding=1),
        dnn.convolution_forward,
        lambda *tensors: (dnn.convolution_auto, *tensors, *_WINDOW),
    ),
    "deconvolution": Problem(
        [(8, 64, 28, 28), (64, 64, 4, 4), _HALVED],
        lambda x, w, out=None: tw.conv_transpose(
            x, w.swapaxes(0, 1), stride=2, padding=1, algorithm="direct", out=out
        ),
        dnn.deconvolution_forward,
        lambda *tensors: (dnn.deconvolution_direct, *tensors, *_WINDOW),
    ),
    "inner-product": Problem(
        [(64, 2048), (1000, 2048), (64, 1000)],
        lambda x, w, out=None: tw.matmul(x, w.T, out=out),
        dnn.inner_product_forward,
        lambda *tensors: tensors,
    ),
    "pooling": Problem(
        [_MAPS, _HALVED],
        partial(tw.pool, kind="max", size=3, stride=2, padding=1, convention="onednn"),
        dnn.pooling_forward,
        lambda x, y: (dnn.pooling_max, x, y, (2, 2), (3, 3), (1, 1)),
    ),
    "softmax": Problem([(4096, 1000)] * 2, tw.softmax, dnn.softmax_forward, lambda x, y: (x, 1)),
    "eltwise": Problem(
        [_MAPS] * 2,
        partial(tw.elementwise, post_ops="relu"),
        dnn.eltwise_forward,
        lambda x, y: (dnn.eltwise_relu, x),
    ),
}


@dataclass(frozen=True, kw_only=True)
class Call(Case):
    @property
    def shape(self) -> str:
        return "x".join(map(str, _PROBLEMS[self.name].shapes[0]))


def _cases() -> list[Call]:
    return [Call(group="mkldnn", name=name) for name in _PROBLEMS]


def _function(case: Call) -> Trial:
    *inputs, y = arrays = _arrays(case)
    return _trial(case, partial(_PROBLEMS[case.name].function, *inputs, out=y), arrays)


def _interface(case: Call) -> Trial:
    (*_, kind, arguments), cpu = _PROBLEMS[case.name], dnn.engine(dnn.engine.cpu, 0)
    arrays = _arrays(case)
    descs = [memory.desc(a.shape, memory.f32, "nhwc" if a.ndim == 4 else "nc") for a in arrays]
    pd = kind.primitive_desc(kind.desc(dnn.forward_inference, *arguments(*descs)), cpu)
    net = [kind(pd, *(memory((desc, cpu), a) for desc, a in zip(descs, arrays, strict=True)))]
    return _trial(case, lambda: dnn.stream(dnn.stream.kind.eager).submit(net).wait(), arrays)


def _arrays(case: Call) -> list[Array]:
    """The inputs and the result, with their second axes last in memory."""
    *inputs, result = ((n, *space, c) for n, c, *space in _PROBLEMS[case.name].shapes)
    arrays = [*(random_array(shape, seed) for seed, shape in enumerate(inputs)), unwritten(result)]
    return [np.moveaxis(array, -1, 1) for array in arrays]


def _trial(case: Call, run: Callable[[], Any], arrays: Sequence[Array]) -> Trial:
    """It is checked on the last sample, by the function in float64."""
    x, *weights, y = arrays
    wide = [array.astype(np.float64) for array in (x[-1:], *weights)]
    return Trial(run, lambda _: relative_error(y[-1:], _PROBLEMS[case.name].function(*wide)))


SUITE = Comparison(
    title="What the MKL-DNN interface adds to a call",
    cases=_cases,
    sides=(
        Side("interface", _interface, versions.tilewright),
        Side("function", _function, versions.tilewright),
    ),
)
