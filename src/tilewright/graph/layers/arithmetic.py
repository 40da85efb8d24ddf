"""Elementwise layers: activations, broadcasting arithmetic and changes of type."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, DTypeError
from tilewright.graph.layers.base import (
    Apply,
    Bound,
    Composite,
    Fusable,
    Glue,
    Kernel,
    Specs,
    Step,
    as_results,
    as_scalar,
    bundled,
    like,
)
from tilewright.operations import elementwise
from tilewright.operations.elements import FLOAT32, is_float, is_half, range_of
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import choice
from tilewright.operations.post_ops import KINDS
from tilewright.operations.specs import TensorSpec, broadcast_shapes
from tilewright.runtime.engine import Engine
from tilewright.symbolic.sizes import is_same, is_same_shape

# Below this, NumPy converts as quickly as a kernel, and needs no compiling.
_SMALLEST_FOR_A_KERNEL = 4096


def step(kind: str, *numbers: float) -> Step:
    """A post-op whose remaining numbers have their defaults."""
    defaults = list(KINDS[choice("an activation", kind, KINDS)].items())[len(numbers) :]
    if missing := [name for name, default in defaults if default is None]:
        raise ArgumentError(f"{kind} needs numbers for {' and '.join(missing)}")
    return kind, (*numbers, *(default for _, default in defaults if default is not None))


class Elementwise(Fusable, kw_only=True):
    """A chain of post-ops on its own, as in `tw.elementwise`."""

    def operation_with(self, x: Any, **options: Any) -> Operation:
        return elementwise.Elementwise(x, **options)

    def infer(self, *inputs: TensorSpec) -> Specs:
        """A broadcast x has no memory order to pass on, so the result follows an array that has."""
        (y,) = super().infer(*inputs)
        whole = (x for x in inputs if is_same_shape(x.shape, y.shape) and not _is_broadcast(x))
        return [y._changed(order=next(whole, y).order) if _is_broadcast(inputs[0]) else y]


def _is_broadcast(x: TensorSpec) -> bool:
    return any(
        is_same(step, 0) and not is_same(n, 1) for n, step in zip(x.shape, x.steps, strict=True)
    )


def chain(*steps: Step | str) -> Elementwise:
    return Elementwise(post_ops=tuple(step(s) if isinstance(s, str) else s for s in steps))


SUBTRACT = step("add", -1.0)


class Activation(Composite):
    """A post-op by name, with its numbers. One that takes an array has it as a second input."""

    kind: str = "relu"
    numbers: tuple[float, ...] = ()

    def expand(self, apply: Apply, x: Any, *operand: Any) -> Any:
        post_op = step(self.kind, *self.numbers)
        is_integer = not is_float(x.dtype) and all(other.dtype == x.dtype for other in operand)
        if is_integer and (y := _in_integers(apply, post_op, x, *operand)) is not None:
            return y
        return typed_like(apply, apply(chain(post_op), x, *operand), x)


def _in_integers(apply: Apply, post_op: Step, x: Any, *operand: Any) -> Any:
    """The exact result of a post-op that takes integers to integers, or None for any other."""

    def computed(kind: str, *values: Any) -> Any:
        arrays = (np.array(v).astype(x.dtype) if isinstance(v, int) else v for v in values)
        return apply(Arithmetic(kind), *arrays)

    kind, numbers = post_op
    whole = [int(number) for number in numbers if number % 1 == 0 and abs(number) < 1 << 63]
    match kind, len(numbers), (*whole, *operand):
        case "relu", 0, ():
            return apply(Clip(low=0), x)
        case "clip", 2, _ if not operand:
            return apply(Clip(*numbers), x)
        case "abs", 0, ():
            return computed("absolute", x)
        case "square", 0, ():
            return computed("multiply", x, x)
        case (("multiply" | "minimum" | "maximum"), 0, (other,)):
            return computed(kind, x, other)
        case "add", 1, (int(scale), other):
            return computed("add", x, computed("multiply", other, scale))
        case "linear", 2, (int(scale), int(shift)):
            return computed("add", computed("multiply", x, scale), shift)
        case ("prelu", 0, (slope,)) | ("leaky_relu", 1, (int(slope),)):
            return computed("where", computed("less", x, 0), computed("multiply", x, slope), x)
    return None


class Clip(Composite):
    """x limited to [low, high]. Where low is above high, high wins."""

    low: float | None = None
    high: float | None = None

    def expand(self, apply: Apply, x: Any) -> Any:
        low, high = as_scalar("low", self.low), as_scalar("high", self.high)
        if is_float(x.dtype):
            high = math.inf if high is None else high
            return apply(chain(step("clip", min(-math.inf if low is None else low, high), high)), x)
        least, most = range_of(x.dtype)
        for kind, limit in (("maximum", low), ("minimum", high)):
            if limit is not None:
                x = apply(Arithmetic(kind), x, np.array(min(max(limit, least), most), x.dtype))
        return x


class ZeroDivisorError(ArgumentError):
    """A division of integers by zero, for which they have no infinity to give."""


def _divide(a: Array, b: Array, out: Array | None = None) -> Any:
    """a / b. A quotient of integers rounds toward zero."""
    if is_float(np.result_type(a, b)):
        return np.divide(a, b, out=out)
    return np.floor_divide(a - np.fmod(a, b), b, out=out)


def _power(a: Array, b: Array, out: Array | None = None) -> Any:
    """a ** b, in the type of a."""
    out = np.empty(np.broadcast_shapes(a.shape, b.shape), a.dtype) if out is None else out
    if is_float(a.dtype):
        return np.power(a, b, out=out, casting="unsafe")
    # Products wrap alike in every integer type, and uint64 holds any whole exponent's magnitude.
    whole = b if b.dtype == np.uint64 else b.astype(np.int64)
    exact = np.power(a.astype(np.uint64), abs(whole).astype(np.uint64))
    np.copyto(out, np.where((whole >= 0) | (abs(a) == 1), exact, 0), casting="unsafe")
    if is_float(b.dtype):
        np.copyto(out, np.power(a, b, dtype=np.float64), casting="unsafe", where=whole != b)
    return out


def _where(condition: Array, a: Array, b: Array, out: Array | None = None) -> Any:
    return np.where(condition, a, b) if out is None else np.copyto(out, np.where(condition, a, b))


_UFUNCS = (
    "add subtract multiply minimum maximum remainder fmod negative absolute sign floor ceil rint "
    "sin cos tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh expm1 log1p "
    "isnan isinf equal less less_equal greater greater_equal "
    "logical_and logical_or logical_xor logical_not "
    "bitwise_and bitwise_or bitwise_xor bitwise_not left_shift right_shift"
)
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _UFUNCS.split()},
    "divide": _divide,
    "power": _power,
    "where": _where,
}


class Arithmetic(Glue):
    """NumPy's function of this name, such as "add", on inputs that broadcast.

    Sums, products and the like of real numbers become post-ops when the graph is optimised.
    """

    kind: str = "add"

    def result(self, *inputs: TensorSpec) -> TensorSpec:
        function = _FUNCTIONS[choice("kind", self.kind, _FUNCTIONS)]
        count = getattr(function, "nin", 3 if self.kind == "where" else 2)
        if len(inputs) != count:
            raise ArgumentError(f"it takes {count} inputs, got {len(inputs)}")
        shape = broadcast_shapes(*(spec.shape for spec in inputs))
        dtype = function(*(np.empty(0, spec.dtype) for spec in inputs)).dtype
        return like(max(inputs, key=lambda spec: spec.size), shape, dtype)

    def compute(self, *inputs: Array, out: Array) -> None:
        if out.size and not is_float(out.dtype) and self._divides_by_zero(*inputs):
            raise ZeroDivisorError(f"it divides integers of type {out.dtype} by zero")
        _FUNCTIONS[self.kind](*inputs, out=out)

    def _divides_by_zero(self, *inputs: Array) -> bool:
        if self.kind == "power":
            return bool(np.any((inputs[0] == 0) & (inputs[1] < 0)))
        return self.kind in ("divide", "remainder", "fmod") and not inputs[1].all()


class Cast(Glue):
    """x in another type. Real numbers round toward zero to become integers."""

    dtype: str = "float32"

    def result(self, x: TensorSpec) -> TensorSpec:
        if not isinstance(self.dtype, str):
            raise DTypeError("the type must be given by name, such as 'float32'")
        return like(x, x.shape, self.dtype)

    def compute(self, x: Array, out: Array) -> None:
        np.copyto(out, x, casting="unsafe")

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        (x,), (y,) = inputs, outputs
        rounds_once = x.dtype.itemsize <= 2 or x.dtype in (FLOAT32, y.dtype)
        if is_float(y.dtype) and rounds_once and x.size >= _SMALLEST_FOR_A_KERNEL:
            return _Conversion(self.dtype).bind(engine, inputs, outputs, ())
        return super().bind(engine, inputs, outputs, constant)


class _Conversion(Kernel, is_saved=False):
    dtype: str

    def operation(self, *inputs: Any, out: Any = None) -> Operation:
        return elementwise.Elementwise(*inputs, dtype=self.dtype, out=out)


class SaturatingCast(Glue, is_saved=False):
    """The integers of a type that are nearest to x. Halves go to the even one."""

    dtype: str

    def result(self, x: TensorSpec) -> TensorSpec:
        return like(x, x.shape, self.dtype)

    def compute(self, x: Array, out: Array) -> None:
        least, most = range_of(out.dtype)
        np.copyto(out, np.rint(np.clip(x, least, most)), casting="unsafe")
        np.copyto(out, most, where=x >= most)  # as a float, the limit may lie past the range


class BitCast(Glue):
    """The bits of x, read as another type of the same width."""

    dtype: str = "float32"

    def result(self, x: TensorSpec) -> TensorSpec:
        y = Cast(self.dtype).result(x)
        if y.dtype.itemsize != x.dtype.itemsize:
            raise DTypeError(f"types {x.dtype} and {y.dtype} differ in width")
        return y

    def compute(self, x: Array, out: Array) -> None:
        # Kernels take a boolean's byte to be 0 or 1.
        out[...] = x.view(np.uint8 if out.dtype == bool else out.dtype)


class CastLike(Composite):
    """The first input in the type of the second."""

    ignores_values_of = (1,)

    def expand(self, apply: Apply, x: Any, model: Any) -> Any:
        return typed_like(apply, x, model)


def typed_like(apply: Apply, x: Any, model: Any) -> Any:
    """x in the type of `model`. Kernels give floats for integers, but tensors keep their types."""
    return x if x.dtype == model.dtype else apply(Cast(model.dtype.name), x)


def widening_halves(expand: Callable[..., Any]) -> Callable[..., Any]:
    """Make a composite compute 16-bit floats in float32, and narrow its first result."""

    @wraps(expand)
    def expand_wide(layer: Composite, apply: Apply, x: Any, *others: Any) -> Any:
        if not is_half(x.dtype):
            return expand(layer, apply, x, *others)
        y, *rest = as_results(expand(layer, apply, apply(Cast("float32"), x), *others))
        return bundled([typed_like(apply, y, x), *rest])

    return expand_wide


class Sum(Composite):
    """The sum of any number of inputs that broadcast, or their `mean`."""

    mean: bool = False

    @widening_halves
    def expand(self, apply: Apply, total: Any, *others: Any) -> Any:
        for other in others:
            total = apply(Arithmetic("add"), total, typed_like(apply, other, total))
        count = np.array(1 + len(others), total.dtype)
        return apply(Arithmetic("divide"), total, count) if self.mean else total
