"""Tensors that write TOSA as they are used, much like arrays.

TOSA's windows need channels last. So a transpose is only noted, and elementwise operations work on
the data as it lies: a chain of convolutions is transposed at its two ends alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tilewright.errors import UnsupportedError
from tilewright.graph.tosa import mlir
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape, TensorSpec

Operand: TypeAlias = "Tensor | ArrayLike"

_TESTS = ("equal", "greater", "greater_equal")


@dataclass(frozen=True, eq=False)
class Tensor:
    """A TOSA value or a constant, whose `source` holds the axes in `order`.

    A constant is written only once it is read.
    """

    function: mlir.Function
    source: mlir.Value | Array
    shape: Shape
    dtype: np.dtype[Any]
    order: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype)

    @property
    def array(self) -> Array | None:
        """The elements, if it is a constant."""
        return self.source if isinstance(self.source, np.ndarray) else None

    def value(self) -> mlir.Value:
        """The tensor with its axes in their own order."""
        if isinstance(self.source, np.ndarray):
            return self.function.constant(self.source)
        if self.order == tuple(range(self.ndim)):
            return self.source
        perms = mlir.integers(inverse(self.order), "i32")
        type_ = mlir.tensor_type(self.shape, self.dtype)
        return self.function.operation("transpose", [self.source], type_, perms=perms)

    def apply(
        self,
        name: str,
        shape: Sequence[int],
        *operands: Tensor | Sequence[int],
        dtype: DTypeLike | None = None,
        **attributes: str,
    ) -> Tensor:
        """An operation on this tensor and on others, or on lists of sizes."""
        function, dtype = self.function, self.dtype if dtype is None else np.dtype(dtype)
        values = [
            operand.value() if isinstance(operand, Tensor) else function.shape(operand)
            for operand in (self, *operands)
        ]
        result = function.operation(name, values, mlir.tensor_type(shape, dtype), **attributes)
        return Tensor(function, result, tuple(shape), dtype, tuple(range(len(shape))))

    def like(self, operand: Operand) -> Tensor:
        """A tensor as it is, or numbers as a constant of this tensor's type."""
        if isinstance(operand, Tensor):
            return operand
        with np.errstate(over="ignore"):
            return constant(self.function, np.asarray(operand, self.dtype))

    def transpose(self, axes: Sequence[int]) -> Tensor:
        if self.array is not None:
            return self.like(self.array.transpose(axes))
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, order=tuple(axes.index(axis) for axis in self.order))

    def reshape(self, shape: Sequence[int]) -> Tensor:
        if self.array is not None:
            return self.like(self.array.reshape(shape))
        if tuple(shape) == self.shape:
            return self
        long_axes = [axis for axis in self.order if self.shape[axis] != 1]
        lies_in_order = long_axes == sorted(long_axes)
        data = self.transpose(self.order) if lies_in_order else self
        return data.apply("reshape", shape, shape)

    def with_rank(self, rank: int) -> Tensor:
        """The tensor with leading axes of size 1, which TOSA does not add when it broadcasts."""
        return self.reshape((1,) * (rank - self.ndim) + self.shape)

    def __add__(self, other: Operand) -> Tensor:
        return elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise("sub", self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise("mul", self, other)

    def __neg__(self) -> Tensor:
        return self * -1

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise("greater", self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise("greater_equal", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return self.like(other) > self

    def __le__(self, other: Operand) -> Tensor:
        return self.like(other) >= self


def narrowed(dtype: DTypeLike) -> np.dtype[Any]:
    """The type that stands for `dtype` in TOSA, whose widest integers have 32 bits."""
    return np.dtype(np.int32 if np.dtype(dtype) == np.int64 else dtype)


def argument(function: mlir.Function, name: str, shape: Shape, dtype: DTypeLike) -> Tensor:
    value = function.argument(name, mlir.tensor_type(shape, narrowed(dtype)))
    return Tensor(function, value, shape, narrowed(dtype), tuple(range(len(shape))))


def constant(function: mlir.Function, array: Array) -> Tensor:
    fitted = array.astype(narrowed(array.dtype), copy=False)
    if fitted is not array and not np.array_equal(fitted, array):
        raise UnsupportedError("a constant does not fit TOSA's 32-bit integers")
    return Tensor(function, fitted, fitted.shape, fitted.dtype, tuple(range(fitted.ndim)))


def inverse(axes: Sequence[int]) -> Shape:
    return tuple(axes.index(axis) for axis in range(len(axes)))


def elementwise(
    name: str, x: Tensor, *others: Operand, dtype: DTypeLike | None = None, **attributes: str
) -> Tensor:
    """An operation on tensors that broadcast, in the order in which the largest one lies."""
    operands = [x, *map(x.like, others)]
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    operands = [operand.with_rank(len(shape)) for operand in operands]
    order = max(operands, key=lambda t: (t.array is None, np.prod(t.shape))).order
    first, *rest = (operand.transpose(order) for operand in operands)
    if name == "mul":  # its last operand shifts an integer product
        rest.append(constant(x.function, np.zeros(1, np.int8)))
    dtype = bool if name in _TESTS else dtype
    result = first.apply(name, [shape[axis] for axis in order], *rest, dtype=dtype, **attributes)
    return result.transpose(inverse(order))


def where(condition: Tensor | Array, x: Tensor, other: Operand) -> Tensor:
    mask = condition if isinstance(condition, Tensor) else constant(x.function, condition)
    return elementwise("select", mask, x, x.like(other), dtype=x.dtype)


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Convert as NumPy does. TOSA's cast rounds to nearest, and takes no reals to booleans."""
    dtype = narrowed(dtype)
    if x.dtype == dtype:
        return x
    if x.array is not None:
        with np.errstate(all="ignore"):
            return constant(x.function, x.array.astype(dtype))
    if x.dtype.kind == "f" and dtype.kind == "b":
        return elementwise("logical_not", elementwise("equal", x, 0))
    if x.dtype.kind == "b" and dtype.kind == "f":
        return where(x, constant(x.function, np.ones((), dtype)), 0)
    if x.dtype.kind == "f" and dtype.kind == "i":
        x = where(x < 0, elementwise("ceil", x), elementwise("floor", x))
    return elementwise("cast", x, dtype=dtype)


def widened(x: Tensor) -> Tensor:
    """The tensor with integers as int32, the only type of TOSA's integer arithmetic."""
    return x if x.dtype.kind == "f" else cast(x, np.int32)
