"""Matrix products and determinants."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.errors import ShapeError
from tilewright.graph.layers.arithmetic import Activation, Arithmetic, Cast, step
from tilewright.graph.layers.base import Apply, Composite, Fusable, Glue
from tilewright.graph.layers.checks import require_reals
from tilewright.graph.layers.views import Expand
from tilewright.operations.elements import is_float, is_half
from tilewright.operations.intake import Array
from tilewright.operations.matmul import Matmul, Sizes
from tilewright.operations.operation import Operation
from tilewright.operations.specs import TensorSpec


class Dense(Fusable, is_saved=False, kw_only=True):
    """`tw.matmul` of a, b and perhaps a bias."""

    def operation_with(self, a: Any, b: Any, bias: Any = None, **options: Any) -> Operation:
        return Matmul(a, b, bias, **options)


class MatMul(Composite):
    """The product of two matrices or stacks of them, as in `numpy.matmul`."""

    def expand(self, apply: Apply, a: Any, b: Any) -> Any:
        shape = Sizes.of("matmul", a.shape, b.shape).result
        dtype = a.dtype if is_float(a.dtype) else np.result_type(a.dtype, b.dtype)
        if 0 in shape:
            return apply(Expand(shape), np.zeros((), dtype))
        if a.dtype != dtype:
            a = apply(Cast(dtype.name), a)
        return apply(Dense() if is_float(dtype) else _IntegerProduct(), a, b)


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
            return apply(Dense(post_ops=tuple(steps)), a, b, *([] if c is None else [c]))
        y = scaled(apply(MatMul(), a, b), self.alpha)
        return y if c is None else apply(Arithmetic("add"), y, scaled(c, self.beta))


class Determinant(Glue):
    """The determinant of a square matrix, or of each in a stack."""

    def result(self, x: TensorSpec) -> TensorSpec:
        require_reals("the matrices", x)
        if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
            raise ShapeError(f"shape {x.shape} is not that of square matrices")
        return TensorSpec(x.shape[:-2], x.dtype)

    def compute(self, x: Array, out: Array) -> None:
        out[...] = np.linalg.det(x.astype(np.float64))


class _IntegerProduct(Glue, is_saved=False):
    """`numpy.matmul`, since kernels would sum integers as floats."""

    def result(self, a: TensorSpec, b: TensorSpec) -> TensorSpec:
        return TensorSpec(Sizes.of("matmul", a.shape, b.shape).result, a.dtype)

    def compute(self, a: Array, b: Array, out: Array) -> None:
        np.matmul(a, b, out=out)
