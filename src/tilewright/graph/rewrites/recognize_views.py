"""Finds views among the layers that would copy, as exporters use them to split off heads."""

from __future__ import annotations

from bisect import bisect_left
from itertools import accumulate
from operator import mul

import numpy as np

from tilewright.graph.layers.views import Reshape, Slice, Squeeze, Transpose
from tilewright.graph.rewrites.patterns import Substitute, Term, substituted
from tilewright.graph.structure import Graph


def recognize_views(graph: Graph) -> Graph:
    return substituted(graph, lambda y: _one_index(y) or _split_before_transposing(y))


def _one_index(y: Term) -> Substitute | None:
    """A gather of one constant index is a slice."""
    match y:
        case Term("Gather", [x, Term(number=float(index), shape=())]):
            axis = y.layer.axis
            if -x.shape[axis] <= index < x.shape[axis]:
                start = int(index) % x.shape[axis]
                return Squeeze((axis,)), [y.terms.apply(Slice((start,), (start + 1,), (axis,)), x)]
    return None


def _split_before_transposing(y: Term) -> Substitute | None:
    """Axes that a reshape merges, only for one after a transpose to split them, stay apart."""
    if y.kind != "Reshape" or (turned := y.inputs[0]).kind != "Transpose":
        return None
    merged, axes = turned, np.arange(len(turned.shape))
    while merged.kind == "Transpose":
        axes = np.ravel(merged.layer.axes or range(len(axes))[::-1])[axes] % len(axes)
        (merged,) = merged.inputs
    whole, parts = (list(accumulate(term.shape, mul)) for term in (turned, y))
    if merged.kind != "Reshape" or not whole or not {*whole} <= {*parts}:
        return None
    (x,) = merged.inputs
    order = np.argsort([axes[bisect_left(whole, part)] for part in parts], kind="stable")
    split = y.terms.apply(Reshape([y.shape[axis] for axis in order]), x)
    return (Transpose(np.argsort(order).tolist()), [split]) if y.hides_all_after(x) else None
