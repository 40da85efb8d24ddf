"""Gives its name to the attention that exporters spell out: softmax(q @ k.T * scale + mask) @ v."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tilewright.graph.layers.arithmetic import Arithmetic
from tilewright.graph.layers.attention import Attention
from tilewright.graph.layers.reduction import Reduce
from tilewright.graph.layers.views import Reshape, Transpose
from tilewright.graph.rewrites.patterns import Substitute, Term, substituted
from tilewright.graph.structure import Graph
from tilewright.operations.elements import is_float

# Adding a number this low to a score gives that number, so it is the same as selecting it.
_ABSORBING = np.float64(-1e30)
_ROW_MAXIMA = Reduce("max", -1, keepdims=True)


def recognize_attention(graph: Graph) -> Graph:
    return substituted(graph, _attention)


def _attention(y: Term) -> Substitute | None:
    if y.kind != "MatMul" or not is_float(dtype := y.spec.dtype):
        return None
    weights, v = y.inputs
    softmax, last = _unguarded(weights), len(weights.shape) - 1
    if softmax.kind != "Softmax" or softmax.layer.log or softmax.layer.axes(last + 1) != (last,):
        return None
    for scores, mask, mask_source in _masked(softmax.inputs[0]):
        product, scale = _unscaled(scores)
        if product.kind != "MatMul":
            continue
        (q, q_scale), (k, k_scale) = map(_unscaled, product.inputs)
        is_typed_alike = all(term.spec.dtype == dtype for term in (q, k, v, mask or v))
        if is_typed_alike and y.hides_all_after(q, k, v, mask_source or v):
            causal = mask is not None and _is_causal(mask, weights)
            inputs = [q, _transposed(k), v]
            if mask is not None and not causal:
                inputs.append(_nan_if_all_masked(mask) if softmax == weights else mask)
            return _with_heads_apart(y, Attention(causal, scale * q_scale * k_scale), inputs)
    return None


def _unguarded(weights: Term) -> Term:
    """The weights before PyTorch's exporters zero the rows that have nothing to attend to."""
    match weights:
        case Term("where", [Term("isnan", [tested]), Term(number=0), kept]):
            if tested == kept and kept.spec == weights.spec:
                return kept
    return weights


def _masked(term: Term) -> Iterator[tuple[Term, Term | None, Term | None]]:
    """Each way to see a term as scores plus a mask, with the tensor that the mask is made from."""
    yield term, None, None
    match term:
        case Term("add", [a, b]):
            yield from [(a, b, b), (b, a, a)]
        case Term("where", [condition, a, b]):
            for scores, fill in ((a, b), (b, a)):
                if fill.number is not None and fill.number <= _ABSORBING:
                    zero = term.terms.constant(0, term.spec.dtype)
                    choices = (zero, fill) if scores == a else (fill, zero)
                    yield scores, _selecting(condition, *choices), condition


def _selecting(condition: Term, a: Term, b: Term) -> Term:
    """a or b, lowered to -inf in the rows that keep anything, so that it hides even NaN."""
    apply, where = condition.terms.apply, Arithmetic("where")
    mask = apply(where, condition, a, b)
    is_hidden = apply(Arithmetic("less"), mask, apply(_ROW_MAXIMA, mask))
    return apply(where, is_hidden, mask.terms.constant(-math.inf, mask.spec.dtype), mask)


def _unscaled(term: Term) -> tuple[Term, float]:
    """A tensor, and the constant factor that takes it to the term."""
    scale = 1.0
    while True:
        match term:
            case Term("multiply" | "divide", [x, Term(number=float(number))]) if (
                number and x.spec == term.spec and term.terms.reads[term.name] == 1
            ):
                term, scale = x, scale * number if term.kind == "multiply" else scale / number
            case _:
                return term, scale


def _is_causal(mask: Term, weights: Term) -> bool:
    if mask.array is None or mask.shape[-2:] != weights.shape[-2:]:
        return False
    queries, keys = np.ogrid[: mask.shape[-2], : mask.shape[-1]]
    return bool(np.where(keys <= queries, mask.array == 0, mask.array <= _ABSORBING).all())


def _nan_if_all_masked(mask: Term) -> Term:
    """The mask with NaN for each row of -inf, where softmax gives NaN but attention gives zeros."""
    largest = mask.terms.apply(_ROW_MAXIMA, mask)
    zero_or_nan = mask.terms.apply(Arithmetic("subtract"), largest, largest)
    return mask.terms.apply(Arithmetic("add"), mask, zero_or_nan)


def _transposed(k: Term) -> Term:
    axes = list(range(len(k.shape)))
    return k.terms.apply(Transpose(axes[:-2] + axes[-2:][::-1]), k)


def _with_heads_apart(y: Term, layer: Attention, inputs: list[Term]) -> Substitute:
    """`nn.MultiheadAttention` merges the batch with the heads, which would copy q, k and v."""
    match inputs[0]:
        case Term("Transpose", [Term("Reshape", [Term(shape=(_, batch, _))])], shape=(heads, _, _)):
            if heads % batch == 0 and y.shape[:-2] == (heads,):
                split = [
                    y.terms.apply(Reshape((batch, -1, *term.shape[1:])), term)
                    if term.shape[:-2] == (heads,)
                    else term
                    for term in inputs
                ]
                return Reshape(y.shape), [y.terms.apply(layer, *split)]
    return layer, inputs
