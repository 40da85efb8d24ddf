"""The training step as MKL-DNN users write it: `any` formats, and reorders where they differ."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilewright.compat.mkldnn as dnn
from benchmarks.harness import Array, Trial
from benchmarks.interfaces.training import EPSILON, Data, Layer, Step
from tilewright.compat.mkldnn import memory

Backward = Callable[[memory], memory]  # from the gradient of a result to that of its source

_FLAGS = dnn.use_scale_shift | dnn.fuse_bn_relu


def trial(step: Step) -> Trial:
    data, net, backwards = Data(step), _Net(), list[Backward]()
    dws = [np.full_like(w, np.nan) for w in data.weights]
    flowing = net.wrap(data.images, "nchw")
    for layer, w, dw, affine in zip(data.layers, data.weights, dws, data.affines, strict=True):
        parts = [partial(net.convolve, w=w, dw=dw), partial(net.normalize, affine=affine)]
        for part in parts + [net.pool] * layer.stage.pools:
            flowing, backward = part(layer, flowing)
            backwards.append(backward)
    flowing = net.wrap(data.gradient, "nchw")
    for backward in reversed(backwards):
        flowing = backward(flowing)

    def run() -> None:
        dnn.stream(dnn.stream.kind.eager).submit(net.primitives).wait()

    reorders = sum(isinstance(primitive, dnn.reorder) for primitive in net.primitives)
    note = f"{len(net.primitives)} primitives, {reorders} of them reorders"
    return Trial(run, data.checker(lambda: dws), note)


class _Net:
    def __init__(self) -> None:
        self.engine, self.primitives = dnn.engine(dnn.engine.cpu, 0), list[Any]()

    def wrap(self, array: Array, layout: str, dims: Any = None) -> memory:
        return memory(((dims or array.shape, memory.f32, layout), self.engine), array)

    def convolve(self, layer: Layer, src: memory, w: Array, dw: Array) -> tuple[memory, Backward]:
        is_first, groups = not self.primitives, layer.groups
        dims = (groups, layer.w[0] // groups, *layer.w[1:]) if groups > 1 else layer.w
        given, wanted = (self.wrap(a, "goihw" if groups > 1 else "oihw", dims) for a in (w, dw))
        strides, padding = [layer.stage.stride] * 2, [layer.stage.size // 2] * 2
        tensors = map(_any, (layer.x, dims, layer.y))
        problem = dnn.convolution_auto, *tensors, strides, padding, padding, dnn.padding_kind.zero
        kind = dnn.convolution_forward
        hint = kind.primitive_desc(kind.desc(dnn.forward_training, *problem), self.engine)
        src = self._reordered(src, hint.src_primitive_desc())
        weights = self._reordered(given, hint.weights_primitive_desc())
        (dst,) = self._add(kind, hint, [src, weights], "dst")

        def backward(diff_dst: memory) -> memory:
            kind = dnn.convolution_backward_weights
            pd = kind.primitive_desc(kind.desc(*problem), self.engine, hint)
            diff_dst = self._reordered(diff_dst, pd.diff_dst_primitive_desc())
            if pd.diff_weights_primitive_desc() == wanted.get_primitive_desc():
                self.primitives.append(kind(pd, src, diff_dst, wanted))
            else:
                (diff_weights,) = self._add(kind, pd, [src, diff_dst], "diff_weights")
                self.primitives.append(dnn.reorder(diff_weights, wanted))
            if is_first:  # the images need no gradient
                return diff_dst
            kind = dnn.convolution_backward_data
            pd = kind.primitive_desc(kind.desc(*problem), self.engine, hint)
            return self._add(kind, pd, [diff_dst, weights], "diff_src")[0]

        return dst, backward

    def normalize(self, layer: Layer, src: memory, affine: Array) -> tuple[memory, Backward]:
        kind, problem = dnn.batch_normalization_forward, (_desc(src), EPSILON, _FLAGS)
        hint = kind.primitive_desc(kind.desc(dnn.forward_training, *problem), self.engine)
        weights, results = self.wrap(affine, "nc"), ("dst", "mean", "variance", "workspace")
        dst, mean, variance, workspace = self._add(kind, hint, [src, weights], *results)

        def backward(diff_dst: memory) -> memory:
            kind = dnn.batch_normalization_backward
            desc = kind.desc(dnn.backward, _any(layer.y), *problem)
            pd = kind.primitive_desc(desc, self.engine, hint)
            diff_dst = self._reordered(diff_dst, pd.diff_dst_primitive_desc())
            inputs = [src, mean, variance, diff_dst, weights, workspace]
            return self._add(kind, pd, inputs, "diff_src", "diff_weights")[0]

        return dst, backward

    def pool(self, layer: Layer, src: memory) -> tuple[memory, Backward]:
        window = (2, 2), (2, 2), (0, 0), (0, 0), dnn.padding_kind.zero
        kind, problem = dnn.pooling_forward, (dnn.pooling_max, _desc(src), _any(layer.z), *window)
        hint = kind.primitive_desc(kind.desc(dnn.forward_training, *problem), self.engine)
        dst, workspace = self._add(kind, hint, [src], "dst", "workspace")

        def backward(diff_dst: memory) -> memory:
            kind = dnn.pooling_backward
            pd = kind.primitive_desc(kind.desc(*problem), self.engine, hint)
            diff_dst = self._reordered(diff_dst, pd.diff_dst_primitive_desc())
            return self._add(kind, pd, [diff_dst, workspace], "diff_src")[0]

        return dst, backward

    def _add(self, kind: Any, pd: Any, inputs: list[memory], *results: str) -> list[memory]:
        outputs = [memory(getattr(pd, f"{name}_primitive_desc")()) for name in results]
        self.primitives.append(kind(pd, *inputs, *outputs))
        return outputs

    def _reordered(self, source: memory, pd: memory.primitive_desc) -> memory:
        if source.get_primitive_desc() == pd:
            return source
        self.primitives.append(dnn.reorder(source, target := memory(pd)))
        return target


def _any(dims: tuple[int, ...]) -> memory.desc:
    return memory.desc(dims, memory.f32, memory.any)


def _desc(held: memory) -> memory.desc:
    return held.get_primitive_desc().desc()
