"""Convolutions, and matrix products as pointwise convolutions."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewright.errors import ShapeError
from tilewright.graph.layers.arithmetic import Activation, Arithmetic, Cast, step
from tilewright.graph.layers.base import Apply, Bound, Composite, Fusable, Glue, Specs
from tilewright.graph.layers.views import Expand, Reshape
from tilewright.operations import convolution
from tilewright.operations.convolution.geometry import ALGORITHMS
from tilewright.operations.elements import is_float, is_half
from tilewright.operations.intake import Array
from tilewright.operations.layouts import Layout, data_layout, weights_layout
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import choice
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.operations.windows import Padding, PerAxis
from tilewright.runtime.engine import Engine

# Like "same", but with the odd cell at the start.
SAME_LOWER = "same_lower"


@dataclass(frozen=True, kw_only=True)
class Convolution(Fusable):
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    layout: str = "channels_first"
    weights_layout: str | None = None
    algorithm: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        choice("algorithm", self.algorithm, ALGORITHMS)

    def infer(self, *inputs: TensorSpec) -> Specs:
        operation = self.operation(*inputs)
        (y,) = operation.outputs.values()
        return [TensorSpec(y.shape, y.dtype, operation._best_order("y", y.ndim))]

    def layouts(self, w_shape: Shape) -> tuple[Layout, Layout]:
        """Of the data and of the weights, which have as many axes."""
        data = data_layout("w", self.layout, w_shape)
        return data, weights_layout("w", self.weights_layout, data)

    def _window(self, padding: Padding) -> dict[str, Any]:
        names = ("stride", "dilation", "groups", "layout", "weights_layout", "algorithm")
        return {"padding": padding, **{name: getattr(self, name) for name in names}}


@dataclass(frozen=True, kw_only=True)
class Conv(Convolution):
    """`tw.conv` of x, w and perhaps a bias. `padding` may also be "same_lower".

    With `algorithm="auto"`, it follows the model's algorithm.
    """

    padding_mode: str = "zeros"

    def operation_with(self, x: Any, w: Any, bias: Any = None, **options: Any) -> Operation:
        padding = self.padding
        if padding == SAME_LOWER:
            slides = convolution.Conv(x, w, **self._window("same")).geometry.slides
            padding = [(slide.after, slide.before) for slide in slides]
        options |= self._window(padding)
        return convolution.Conv(x, w, bias, padding_mode=self.padding_mode, **options)


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Convolution):
    """`tw.conv_transpose` of x, w and perhaps a bias.

    With "same" or "same_lower", the result has `output_size`, by default the size times the stride.
    With `algorithm="auto"`, it follows the model's algorithm.
    """

    output_padding: PerAxis = 0
    output_size: Sequence[int] | None = None

    def operation_with(self, x: Any, w: Any, bias: Any = None, **options: Any) -> Operation:
        padding, options["output_padding"] = self.padding, self.output_padding
        if padding in ("same", SAME_LOWER):
            whole = convolution.ConvTranspose(
                x, w, output_padding=self.output_padding, **self._window(0)
            ).geometry.slides
            sizes = self.output_size or [slide.outputs * slide.stride for slide in whole]
            padding = [
                self._share(slide.size - size)
                for slide, size in zip(whole, sizes[-len(whole) :], strict=True)
            ]
        return convolution.ConvTranspose(x, w, bias, **options, **self._window(padding))

    def _share(self, excess: int) -> tuple[int, int]:
        """What to crop from each end. A result that is too short grows at its end alone."""
        before = max(0, excess - excess // 2 if self.padding == SAME_LOWER else excess // 2)
        return before, excess - before


@dataclass(frozen=True, kw_only=True)
class Dense(Fusable, is_saved=False):
    """x (..., K) of 2 to 4 axes times w (1, ..., K, N), which has as many and at least 3."""

    def operation_with(self, x: Any, w: Any, out: Any = None, **options: Any) -> Operation:
        out = out and tuple(map(_with_batch, out))
        return convolution.Conv(_with_batch(x), w, layout="channels_last", out=out, **options)

    def infer(self, *inputs: TensorSpec) -> Specs:
        (y,) = super().infer(*inputs)
        return [TensorSpec(y.shape[-inputs[0].ndim :], y.dtype)]

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        x, *others = inputs
        weights = [position for position in constant if position]
        bound = super().bind(engine, [_with_batch(x), *others], outputs, weights)

        def run_on_matrix(x: Any, *others: Any) -> None:
            bound.run(x[None], *others[:-1], others[-1][None])

        run = bound.run if x.ndim > 2 else run_on_matrix
        return bound._replace(run=run, inputs=[x, *bound.inputs[1:]])


@dataclass(frozen=True)
class MatMul(Composite):
    """The product of two matrices or stacks of them, as in `numpy.matmul`."""

    def expand(self, apply: Apply, a: Any, b: Any) -> Any:
        if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
            raise ShapeError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
        dtype = a.dtype if is_float(a.dtype) else np.result_type(a.dtype, b.dtype)
        if 0 in (shape := (*stack, *rows, *columns)):
            return np.zeros(shape, dtype)
        if a.dtype != dtype:
            a = apply(Cast(dtype.name), a)
        if not is_float(dtype):
            return apply(_IntegerProduct(shape), a, b)
        product = self._by_matrix if math.prod(b.shape[:-2]) == 1 else self._by_stack
        y = product(apply, a, b, math.prod(columns))
        return y if y.shape == shape else apply(Reshape(shape), y)

    @staticmethod
    def _by_matrix(apply: Apply, a: Any, b: Any, columns: int) -> Any:
        depth = a.shape[-1]
        if not 2 <= a.ndim <= 4:
            a = apply(Reshape((math.prod(a.shape[:-1]), depth)), a)
        window = (1,) * max(1, a.ndim - 2)
        return apply(Dense(), a, apply(Reshape((*window, depth, columns)), b))

    @staticmethod
    def _by_stack(apply: Apply, a: Any, b: Any, columns: int) -> Any:
        """One group for each pair: the rows of a filter the columns of b."""
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        groups, rows, depth = math.prod(stack), math.prod(a.shape[-2:-1]), a.shape[-1]
        a, b = apply(Expand((*stack, rows, depth)), a), apply(Expand((*stack, 1, 1)), b)
        x = apply(Reshape((1, groups * depth, columns)), b)
        w = apply(Reshape((groups * rows, depth, 1)), a)
        return apply(_StackedProduct(groups=groups), x, w)


@dataclass(frozen=True)
class Gemm(Composite):
    """alpha times the product of two matrices, plus beta times a third input if there is one."""

    alpha: float = 1.0
    beta: float = 1.0

    def expand(self, apply: Apply, a: Any, b: Any, c: Any = None) -> Any:
        def scaled(x: Any, factor: float) -> Any:
            return x if factor == 1 else apply(Activation("linear", (factor,)), x)

        if is_half(a.dtype) and a.ndim == b.ndim == 2 and 0 not in (*a.shape, *b.shape):
            # One kernel, so that only the result is rounded, whether or not layers get fused.
            steps = [step("linear", self.alpha)] if self.alpha != 1 else []
            steps += [] if c is None else [step("add", self.beta)]
            w = apply(Reshape((1, *b.shape)), b)
            return apply(Dense(post_ops=tuple(steps)), a, w, *([] if c is None else [c]))
        y = scaled(apply(MatMul(), a, b), self.alpha)
        return y if c is None else apply(Arithmetic("add"), y, scaled(c, self.beta))


@dataclass(frozen=True, kw_only=True)
class _StackedProduct(Conv, is_saved=False):
    """Its channels are the rows of matrices, so they do not go last in memory."""

    def infer(self, *inputs: TensorSpec) -> Specs:
        return [TensorSpec(y.shape, y.dtype) for y in super().infer(*inputs)]


@dataclass(frozen=True)
class _IntegerProduct(Glue, is_saved=False):
    """`numpy.matmul`, since kernels would sum integers as floats."""

    shape: Shape

    def result(self, a: TensorSpec, b: TensorSpec) -> TensorSpec:
        return TensorSpec(self.shape, a.dtype)

    def compute(self, a: Array, b: Array, out: Array) -> None:
        np.matmul(a, b, out=out)


def _with_batch(spec: TensorSpec) -> TensorSpec:
    if spec.ndim > 2:
        return spec
    if (quantization := spec.quantization) and quantization.axis is not None:
        quantization = replace(quantization, axis=quantization.axis + 1)
    return spec._changed(
        shape=(1, *spec.shape), strides=(0, *spec.steps), quantization=quantization
    )
