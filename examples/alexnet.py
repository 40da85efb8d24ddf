"""AlexNet through the MKL-DNN interface: it classifies a batch of random images, then learns it.

Each layer leaves its formats to the library with `any`, and reorders what lies otherwise. The
caller keeps images in nchw and weights in oihw, as NumPy arrays.
"""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tilewright.compat.mkldnn as dnn
from tilewright.compat.mkldnn import memory

Array = NDArray[np.float32]
Backward = Callable[[memory], memory]  # from the gradient of a layer's result to that of its source

CPU = dnn.engine(dnn.engine.cpu, 0)
IMAGE, CLASSES = (3, 227, 227), 1000
LRN = 5, 1e-4, 0.75, 2.0  # local size, alpha, beta and k
WEIGHTS_FORMATS = {1: memory.x, 2: memory.oi, 4: memory.oihw, 5: memory.goihw}


class AlexNet:
    """The lists of primitives for one batch size, and the arrays that they read and write."""

    def __init__(self, batch: int, prop_kind: dnn.prop_kind, seed: int = 0) -> None:
        self.prop_kind, self.rng = prop_kind, np.random.default_rng(seed)
        self.is_training = prop_kind is dnn.forward_training
        self.parameters: list[Array] = []
        self.gradients: list[Array] = []
        self.images = np.zeros((batch, *IMAGE), np.float32)
        self.probabilities, self.diff_probabilities = np.zeros((2, batch, CLASSES), np.float32)
        self.loading, self.forward, self.backward = ([] for _ in range(3))
        self._backwards: list[Backward] = []

        x = wrap(self.images, memory.nchw)
        x = self.pool(self.lrn(self.relu(self.convolution(x, 96, 11, stride=4))))
        x = self.pool(self.lrn(self.relu(self.convolution(x, 256, 5, padding=2, groups=2))))
        x = self.relu(self.convolution(x, 384, 3, padding=1))
        x = self.relu(self.convolution(x, 384, 3, padding=1, groups=2))
        x = self.pool(self.relu(self.convolution(x, 256, 3, padding=1, groups=2)))
        x = self.relu(self.inner_product(x, 4096))
        x = self.relu(self.inner_product(x, 4096))
        x = self.softmax(self.inner_product(x, CLASSES))
        self.forward.append(dnn.reorder(x, wrap(self.probabilities, memory.nc)))
        if self.is_training:
            dy = wrap(self.diff_probabilities, memory.nc)
            for backward in reversed(self._backwards):
                dy = backward(dy)
        else:
            run(self.loading)

    def classify(self, images: Array) -> Array:
        self.images[...] = images
        run(self.loading + self.forward if self.is_training else self.forward)
        return self.probabilities

    def learn(self, images: Array, labels: NDArray[np.int64], rate: float) -> float:
        """Take one step of gradient descent, and return the cross-entropy before it."""
        right = np.arange(len(labels)), labels
        likelihoods = self.classify(images)[right].clip(1e-30)
        self.diff_probabilities[...] = 0
        self.diff_probabilities[right] = -1 / (likelihoods * len(labels))
        run(self.backward)
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter -= rate * gradient
        return float(-np.log(likelihoods).mean())

    def convolution(
        self,
        src: memory,
        filters: int,
        size: int,
        stride: int = 1,
        padding: int = 0,
        groups: int = 1,
    ) -> memory:
        batch, channels, side, _ = desc_of(src).dims
        side = (side + 2 * padding - size) // stride + 1
        outer = (groups, filters // groups) if groups > 1 else (filters,)
        weights, dst = (*outer, channels // groups, size, size), (batch, filters, side, side)
        window = [stride] * 2, [padding] * 2, [padding] * 2, dnn.padding_kind.zero
        kinds = (
            dnn.convolution_forward,
            dnn.convolution_backward_weights,
            dnn.convolution_backward_data,
        )
        return self._with_weights(
            kinds, src, weights, dst, lambda *tensors: (dnn.convolution_auto, *tensors, *window)
        )

    def inner_product(self, src: memory, outputs: int) -> memory:
        batch, *features = desc_of(src).dims
        kinds = (
            dnn.inner_product_forward,
            dnn.inner_product_backward_weights,
            dnn.inner_product_backward_data,
        )
        return self._with_weights(
            kinds, src, (outputs, *features), (batch, outputs), lambda *tensors: tensors
        )

    def relu(self, src: memory) -> memory:
        data = desc_of(src)
        hint = self._forward_pd(dnn.eltwise_forward, dnn.eltwise_relu, data)
        self.forward.append(
            dnn.eltwise_forward(hint, src, dst := memory(hint.dst_primitive_desc()))
        )
        self._on_the_way_back(dnn.eltwise_backward, hint, (dnn.eltwise_relu, data, data), [src], [])
        return dst

    def lrn(self, src: memory) -> memory:
        problem = dnn.lrn_across_channels, desc_of(src)
        hint = self._forward_pd(dnn.lrn_forward, *problem, *LRN)
        dst, workspace = memory(hint.dst_primitive_desc()), self._workspace(hint)
        self.forward.append(dnn.lrn_forward(hint, src, *workspace, dst))
        self._on_the_way_back(
            dnn.lrn_backward, hint, (*problem, desc_of(src), *LRN), [src], workspace
        )
        return dst

    def pool(self, src: memory) -> memory:
        batch, channels, side, _ = desc_of(src).dims
        pooled = any_format((batch, channels, *[(side - 3) // 2 + 1] * 2))
        window = (2, 2), (3, 3), (0, 0), (0, 0), dnn.padding_kind.zero
        problem = dnn.pooling_max, desc_of(src), pooled, *window
        hint = self._forward_pd(dnn.pooling_forward, *problem)
        dst, workspace = memory(hint.dst_primitive_desc()), self._workspace(hint)
        self.forward.append(dnn.pooling_forward(hint, src, dst, *workspace))
        self._on_the_way_back(dnn.pooling_backward, hint, problem, [], workspace)
        return dst

    def softmax(self, src: memory) -> memory:
        data = desc_of(src)
        hint = self._forward_pd(dnn.softmax_forward, data, 1)
        self.forward.append(
            dnn.softmax_forward(hint, src, dst := memory(hint.dst_primitive_desc()))
        )
        self._on_the_way_back(dnn.softmax_backward, hint, (data, data, 1), [dst], [])
        return dst

    def _with_weights(
        self,
        kinds: Sequence[Any],
        src: memory,
        weights_dims: Sequence[int],
        dst_dims: Sequence[int],
        problem: Callable[..., Sequence[Any]],
    ) -> memory:
        """A layer with weights and a bias. `problem` turns its tensors into `desc`'s arguments."""
        forward, for_weights, for_data = kinds
        is_first, fan_in = not self.parameters, math.prod(weights_dims) // dst_dims[1]
        given, wanted = self._parameter(weights_dims, math.sqrt(2 / fan_in))
        bias, diff_bias = self._parameter(dst_dims[1:2], 0.01)
        x, w, b, y = map(any_format, (desc_of(src).dims, weights_dims, dst_dims[1:2], dst_dims))
        hint = self._forward_pd(forward, *problem(x, w, b, y))
        src = reordered(src, hint.src_primitive_desc(), self.forward)
        weights = reordered(given, hint.weights_primitive_desc(), self.loading)
        self.forward.append(
            forward(hint, src, weights, bias, dst := memory(hint.dst_primitive_desc()))
        )

        def backward(diff_dst: memory) -> memory:
            pd = for_weights.primitive_desc(for_weights.desc(*problem(x, w, b, y)), CPU, hint)
            diff_dst = reordered(diff_dst, pd.diff_dst_primitive_desc(), self.backward)
            is_as_wanted = pd.diff_weights_primitive_desc() == wanted.get_primitive_desc()
            found = wanted if is_as_wanted else memory(pd.diff_weights_primitive_desc())
            self.backward.append(for_weights(pd, src, diff_dst, found, diff_bias))
            self.backward += [] if is_as_wanted else [dnn.reorder(found, wanted)]
            if is_first:  # the images need no gradient
                return diff_dst
            return self._add_backward(for_data, hint, problem(x, w, y), [], diff_dst, [weights])

        self._backwards.append(backward)
        return dst

    def _parameter(self, dims: Sequence[int], deviation: float) -> tuple[memory, memory]:
        """The memory of a new parameter, and that of its gradient."""
        self.parameters.append(values := self.rng.standard_normal(dims, np.float32))
        values *= deviation
        self.gradients.append(gradient := np.zeros(dims, np.float32))
        return wrap(values, WEIGHTS_FORMATS[len(dims)]), wrap(gradient, WEIGHTS_FORMATS[len(dims)])

    def _forward_pd(self, kind: Any, *problem: Any) -> Any:
        return kind.primitive_desc(kind.desc(self.prop_kind, *problem), CPU)

    def _workspace(self, pd: Any) -> list[memory]:
        return [memory(pd.workspace_primitive_desc())] if self.is_training else []

    def _on_the_way_back(
        self,
        kind: Any,
        hint: Any,
        problem: Sequence[Any],
        before: list[memory],
        after: list[memory],
    ) -> None:
        self._backwards.append(
            lambda dy: self._add_backward(kind, hint, problem, before, dy, after)
        )

    def _add_backward(
        self,
        kind: Any,
        hint: Any,
        problem: Sequence[Any],
        before: list[memory],
        diff_dst: memory,
        after: list[memory],
    ) -> memory:
        """Add a pass that reads diff_dst between some other inputs, and return its diff_src."""
        pd = kind.primitive_desc(kind.desc(*problem), CPU, hint)
        diff_dst = reordered(diff_dst, pd.diff_dst_primitive_desc(), self.backward)
        diff_src = memory(pd.diff_src_primitive_desc())
        self.backward.append(kind(pd, *before, diff_dst, *after, diff_src))
        return diff_src


def wrap(array: Array, format: memory.format) -> memory:
    return memory(((array.shape, memory.f32, format), CPU), array)


def any_format(dims: Sequence[int]) -> memory.desc:
    return memory.desc(dims, memory.f32, memory.any)


def desc_of(held: memory) -> memory.desc:
    return held.get_primitive_desc().desc()


def reordered(source: memory, pd: memory.primitive_desc, net: list[dnn.primitive]) -> memory:
    """The source if it lies as wanted, and else a memory that a reorder in the net fills."""
    if source.get_primitive_desc() == pd:
        return source
    net.append(dnn.reorder(source, target := memory(pd)))
    return target


def run(net: list[dnn.primitive]) -> None:
    dnn.stream(dnn.stream.kind.eager).submit(net).wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10)
    options, rng = parser.parse_args(), np.random.default_rng(1)
    if options.batch < 1:
        parser.error("--batch must be at least 1")
    images = rng.standard_normal((options.batch, *IMAGE), np.float32)
    labels = rng.integers(CLASSES, size=options.batch)

    print("labels:   ", labels)
    print("untrained:", AlexNet(options.batch, dnn.forward_inference).classify(images).argmax(1))
    net = AlexNet(options.batch, dnn.forward_training)
    for step in range(options.steps):
        start = time.perf_counter()
        loss = net.learn(images, labels, rate=3e-4)
        print(f"step {step}: loss {loss:.3f} in {(time.perf_counter() - start) * 1e3:.0f} ms")
    print("trained:  ", net.classify(images).argmax(1))


if __name__ == "__main__":
    main()
