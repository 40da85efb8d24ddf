"""Elementwise steps that are applied to a result before it is stored."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from tilewright.errors import ArgumentError
from tilewright.operations.elements import DType
from tilewright.operations.parameters import choice, real, show
from tilewright.operations.promotion import fits_float32, later_input, widest_type
from tilewright.operations.specs import TensorSpec, check_broadcast, describe

MOST_POST_OPS = 16

# Each kind's numbers, with their defaults. One with no default must be given.
KINDS: Mapping[str, Mapping[str, float | None]] = {
    "add": {"scale": 1.0},
    "multiply": {},
    "divide": {},
    "minimum": {},
    "maximum": {},
    "linear": {"scale": 1.0, "shift": 0.0},
    "relu": {},
    "leaky_relu": {"slope": 0.01},
    "prelu": {},
    "bounded_relu": {"limit": None, "slope": 0.0},
    "clip": {"low": None, "high": None},
    "elu": {"alpha": 1.0},
    "sigmoid": {},
    "hard_sigmoid": {"scale": 1 / 6, "shift": 0.5},
    "tanh": {"outer": 1.0, "inner": 1.0},
    "softplus": {"outer": 1.0, "inner": 1.0},
    "softsign": {},
    "silu": {},
    "hard_swish": {},
    "mish": {},
    "gelu": {},
    "gelu_tanh": {},
    "erf": {},
    "abs": {},
    "square": {},
    "sqrt": {},
    "rectified_sqrt": {},
    "reciprocal": {},
    "exp": {},
    "log": {},
    "power": {"exponent": None, "scale": 1.0, "shift": 0.0},
    "exponential": {"base": math.e, "scale": 1.0, "shift": 0.0},
    "logarithm": {"base": math.e, "scale": 1.0, "shift": 0.0},
}
_BINARY = ("add", "multiply", "divide", "minimum", "maximum", "prelu")
# For each other kind, the post-op that takes a gradient back through it. That has the same
# numbers, and the other's input as its array. Only the rewrites for training use these.
GRADIENTS = {kind: f"{kind}_gradient" for kind in KINDS if kind not in _BINARY}
WITH_OPERAND = (*_BINARY, *GRADIENTS.values())
# The kinds whose numbers or array only bound the value, and so may overflow or underflow freely.
_BOUNDS = ("minimum", "maximum", "clip", "clip_gradient")


@dataclass(frozen=True)
class PostOp:
    """One elementwise step. `operand` is a spec in an operation, and may be an array in a call."""

    kind: str
    numbers: tuple[float, ...] = ()
    operand: Any = None

    def __post_init__(self) -> None:
        forward = self.kind.removesuffix("_gradient") if self.kind in WITH_OPERAND else self.kind
        names = KINDS[choice("a post-op", forward, KINDS)]
        if len(self.numbers) != len(names):
            raise ArgumentError(f"{self.kind} takes ({', '.join(names)}), got {show(self.numbers)}")
        if (self.operand is None) == (self.kind in WITH_OPERAND):
            raise ArgumentError(f"{self.kind} takes {'an' if self.operand is None else 'no'} array")
        pairs = zip(names, self.numbers, strict=True)
        vars(self)["numbers"] = tuple(real(f"{self.kind}: {name}", n) for name, n in pairs)

    def __reduce__(self) -> tuple[type[PostOp], tuple[Any, ...]]:
        return PostOp, (self.kind, self.numbers, self.operand)


PostOps: TypeAlias = str | PostOp | Sequence[str | PostOp] | None


def as_post_ops(name: str, given: Any) -> tuple[PostOp, ...]:
    """A caller's `post_ops` as a tuple. Each may be a `PostOp` or the name of a kind."""
    steps = given if isinstance(given, list | tuple) else () if given is None else (given,)
    if len(steps) > MOST_POST_OPS:
        raise ArgumentError(f"{name}: at most {MOST_POST_OPS} post-ops fit, got {len(steps)}")
    return tuple(step if isinstance(step, PostOp) else _named(name, step) for step in steps)


def resolve_post_ops(name: str, given: Any, result: TensorSpec, dtype: DType) -> tuple[PostOp, ...]:
    """The post-ops of an operation, with each array described and checked against the result."""
    return tuple(
        step if step.operand is None else replace(step, operand=_operand(name, step, result, dtype))
        for step in as_post_ops(name, given)
    )


def type_for_operands(name: str, post_ops: Sequence[PostOp], dtype: DType) -> DType:
    """The compute type that rounds no post-op's array. A single number does not count."""
    given = (step for step in post_ops if step.operand is not None)
    specs = (describe(_label(name, step), step.operand) for step in given)
    return widest_type(dtype, (spec for spec in specs if spec.ndim))


def numbers_fit_float32(post_ops: Sequence[PostOp]) -> bool:
    steps = (step for step in post_ops if step.kind not in _BOUNDS)
    return all(fits_float32(abs(number)) for step in steps for number in step.numbers)


def bounds(post_ops: Sequence[PostOp]) -> list[str]:
    """The names of the post-ops' arrays that only bound the value."""
    return [operand_name(i) for i, step in enumerate(post_ops) if step.kind in _BOUNDS]


def operands(post_ops: Sequence[PostOp]) -> dict[str, Any]:
    """The post-ops' arrays, under the names that they have among an operation's inputs."""
    return {operand_name(i): op.operand for i, op in enumerate(post_ops) if op.operand is not None}


def with_operands(post_ops: Sequence[PostOp], arrays: Mapping[str, Any]) -> list[PostOp]:
    """The same post-ops with other arrays, which are named as `operands` names them."""
    return [replace(op, operand=arrays.get(operand_name(i))) for i, op in enumerate(post_ops)]


def operand_name(position: int) -> str:
    return f"post_ops[{position}]"


def _named(name: str, kind: Any) -> PostOp:
    if getattr(kind, "__module__", None) == "tilewright.post":
        raise ArgumentError(f"{name}: a post-op must be called: use tw.post.{kind.__name__}(...)")
    defaults = KINDS[choice(f"{name}: a post-op that is not from tw.post", kind, KINDS)].values()
    if kind in WITH_OPERAND or None in defaults:
        raise ArgumentError(f"{name}: post-op {kind!r} needs arguments: use tw.post.{kind}(...)")
    return PostOp(kind, tuple(number for number in defaults if number is not None))


def _label(name: str, step: PostOp) -> str:
    return f"{name}: the array of post-op {step.kind}"


def _operand(name: str, step: PostOp, result: TensorSpec, dtype: DType) -> TensorSpec:
    spec = later_input(_label(name, step), step.operand, dtype)
    check_broadcast(_label(name, step), spec.shape, result.shape)
    return spec
