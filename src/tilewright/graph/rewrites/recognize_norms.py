"""Gives their names to the layer, RMS and group norms that exporters spell out."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilewright.graph.layers.normalization import LayerNormKernel
from tilewright.graph.rewrites.patterns import Substitute, Term, substituted
from tilewright.graph.structure import Graph
from tilewright.operations.elements import is_float


def recognize_norms(graph: Graph) -> Graph:
    return substituted(graph, lambda y: _layer_norm(y) or _group_norm(y) or _scaled_group_norm(y))


def _layer_norm(y: Term) -> Substitute | None:
    """d / sqrt(mean(d * d) + epsilon), where d is x - mean(x), or x itself for an RMS norm.

    The scale and the shift that follow will become post-ops.
    """
    match _quotient(y):
        case d, Term("sqrt", [Term("add", [Term("mean", [square]) as variance, epsilon])]):
            if (
                epsilon.number is None
                or epsilon.number < 0
                or _base(square) != d
                or d.spec != y.spec
            ):
                return None
        case _:
            return None
    if not is_float(d.spec.dtype) or not variance.layer.keepdims:
        return None
    axes = tuple(axis for axis, size in enumerate(d.shape) if size != variance.shape[axis])
    match d:
        case Term("subtract", [x, Term("mean", [averaged]) as mean]):
            if averaged == x and mean.spec == variance.spec and y.can_absorb_steps_from(x):
                return LayerNormKernel(axes, epsilon.number), [x]
    rms_norm = LayerNormKernel(axes, epsilon.number, center=False)
    return (rms_norm, [d]) if y.can_absorb_steps_from(d) else None


def _quotient(y: Term) -> tuple[Term, Term] | None:
    """The dividend and the divisor."""
    match y:
        case Term("divide", [dividend, divisor]):
            return dividend, divisor
        case Term("multiply", [a, b]):
            for dividend, factor in ((a, b), (b, a)):
                match factor:
                    case Term("reciprocal", [divisor]) | Term("divide", [Term(number=1), divisor]):
                        return dividend, divisor
    return None


def _base(square: Term) -> Term | None:
    """The term that this one is the square of."""
    match square:
        case Term("square", [x]) | Term("power", [x, Term(number=2)]) if x.spec == square.spec:
            return x
        case Term("multiply", [x, other]) if x == other:
            return x
    return None


def _group_norm(y: Term) -> Substitute | None:
    """An instance norm of x reshaped to (batch, groups, -1), and reshaped back."""
    match y:
        case Term("Reshape", [Term("GroupNorm", [Term("Reshape", [x]), *vectors]) as norm]):
            is_instance_norm = norm.layer.groups is None
            keeps_samples = len(x.shape) > 1 and x.shape == y.shape and x.shape[0] == norm.shape[0]
            if is_instance_norm and keeps_samples and y.can_absorb_steps_from(x, *vectors):
                return replace(norm.layer, groups=norm.shape[1]), [x, *vectors]
    return None


def _scaled_group_norm(y: Term) -> Substitute | None:
    """A group norm with a neutral scale and shift, followed by those of each channel."""
    match y:
        case Term("add", [Term("multiply", [plain, scale]), shift]) if found := _group_norm(plain):
            layer, (x, ones, zeros) = found
            per_channel = (x.shape[1], *[1] * (len(x.shape) - 2))
            is_neutral = np.all(ones.array == 1) and np.all(zeros.array == 0)
            is_per_channel = scale.shape == shift.shape == per_channel
            if is_neutral and is_per_channel and y.can_absorb_steps_from(x, scale, shift):
                return layer, [x, scale, shift]
    return None
