"""Gives its name to the attention that exporters spell out: softmax(q @ k.T * scale + mask) @ v."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilewright.graph.layers.arithmetic import Arithmetic
from tilewright.graph.layers.attention import Attention, GuardedAttention
from tilewright.graph.layers.reduction import Reduce
from tilewright.graph.layers.views import Reshape, Transpose
from tilewright.graph.rewrites.patterns import Substitute, Term, substituted
from tilewright.graph.structure import Graph
from tilewright.operations.elements import is_float
from tilewright.symbolic.sizes import is_same_shape

# Adding a number this low to a score gives that number, so it is the same as selecting it.
_ABSORBING = np.float64(-1e30)
_ROW_MAXIMA = Reduce("max", -1, keepdims=True)


class _Masked(NamedTuple):
    """The input of a softmax, seen as scores plus a mask."""

    scores: Term
    mask: Term | None = None
    sources: tuple[Term, ...] = ()  # the graph's tensors that the mask is made from


def recognize_attention(graph: Graph) -> Graph:
    return substituted(graph, _attention)


def _attention(y: Term) -> Substitute | None:
    if y.kind != "MatMul" or not is_float(y.spec.dtype):
        return None
    weights, v = y.inputs
    softmax = _unguarded(weights)
    if not _is_softmax_of_rows(softmax):
        return None
    for scores, mask, sources in _masked(softmax.inputs[0]):
        product, scale = _unscaled(scores)
        if product.kind != "MatMul":
            continue
        (q, q_scale), (k, k_scale) = map(_unscaled, product.inputs)
        is_typed_alike = all(term.spec.dtype == y.spec.dtype for term in (q, k, v, mask) if term)
        if not is_typed_alike or not y.can_absorb_steps_from(q, k, v, *sources):
            continue
        is_guarded, is_causal = softmax != weights, bool(mask and _is_causal(mask, weights))
        inputs = [q, _transposed(k), v]
        if mask and not is_causal:
            inputs.append(mask if is_guarded else _nan_if_all_masked(mask))
        kind = GuardedAttention if is_guarded else Attention
        return _with_heads_apart(y, kind(is_causal, scale * q_scale * k_scale), inputs)
    return None


def _is_softmax_of_rows(term: Term) -> bool:
    if term.kind != "Softmax" or (rank := len(term.shape)) < 2:
        return False
    return not term.layer.log and term.layer.axes(rank) == (rank - 1,)


def _unguarded(weights: Term) -> Term:
    """The weights before PyTorch's exporters zero the rows that have nothing to attend to."""
    match weights:
        case Term("where", [Term("isnan", [tested]), Term(number=0), kept]):
            if tested == kept and kept.spec == weights.spec:
                return kept
    return weights


def _masked(term: Term) -> Iterator[_Masked]:
    """Each way to see a term as scores plus a mask."""
    yield _Masked(term)
    match term:
        case Term("add", [a, b]):
            yield from [_Masked(a, b, (b,)), _Masked(b, a, (a,))]
        case Term("where", [condition, a, b]):
            for scores, fill in ((a, b), (b, a)):
                if fill.number is not None and fill.number <= _ABSORBING:
                    zero = term.terms.constant(0, term.spec.dtype)
                    choices = (zero, fill) if scores == a else (fill, zero)
                    yield _Masked(scores, _selecting(condition, *choices), (condition,))


def _selecting(condition: Term, a: Term, b: Term) -> Term:
    """a or b, lowered to -inf in the rows that keep anything, so that it hides even NaN."""
    apply, where = condition.terms.apply, Arithmetic("where")
    mask = apply(where, condition, a, b)
    is_hidden = apply(Arithmetic("less"), mask, apply(_ROW_MAXIMA, mask))
    return apply(where, is_hidden, mask.terms.constant(-math.inf, mask.spec.dtype), mask)


def _unscaled(term: Term) -> tuple[Term, float]:
    """A tensor, and the constant factor that takes it to the term."""
    scale = 1.0
    while term.kind in ("multiply", "divide") and term.terms.reads[term.name] == 1:
        x, factor = term.inputs
        if not factor.number or x.spec != term.spec:
            break
        term, scale = x, scale * factor.number if term.kind == "multiply" else scale / factor.number
    return term, scale


def _is_causal(mask: Term, weights: Term) -> bool:
    if mask.array is None or not is_same_shape(mask.shape[-2:], weights.shape[-2:]):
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
            if batch and heads % batch == 0 and y.shape[:-2] == (heads,):
                split = [_with_batch(term, batch, heads) for term in inputs]
                return Reshape(y.shape), [y.terms.apply(layer, *split)]
    return layer, inputs


def _with_batch(term: Term, batch: int, heads: int) -> Term:
    """The term with its heads divided among a batch, unless all heads share it."""
    if term.shape[:-2] != (heads,):
        return term
    return term.terms.apply(Reshape((batch, heads // batch, *term.shape[1:])), term)
