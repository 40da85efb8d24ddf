"""Folds arithmetic on shapes, whose elements may be symbolic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.graph.algorithms import DIRECT
from tilewright.graph.layers.arithmetic import Arithmetic, Cast
from tilewright.graph.layers.base import Layer, View
from tilewright.graph.layers.indexing import Gather, Numbers, ShapeOf
from tilewright.graph.layers.movement import Concat
from tilewright.graph.layers.reduction import Reduce
from tilewright.graph.structure import Graph, Node
from tilewright.operations.elements import DType, is_float, range_of
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec
from tilewright.symbolic.arrays import row
from tilewright.symbolic.sizes import call, is_size
from tilewright.symbolic.trees import filled, sizes_in

MOST_NUMBERS = 64  # in a tensor that is followed element by element


def _toward_zero(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ON_INTEGERS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "absolute": abs,
    "minimum": min,
    "maximum": max,
    "divide": _toward_zero,
    "remainder": operator.mod,
    "fmod": lambda a, b: a - _toward_zero(a, b) * b,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "where": lambda condition, a, b: a if condition else b,
}


def fold_sizes(graph: Graph, node: Node) -> list[Numbers] | None:
    """A node's results, if they are small and follow from sizes and constants."""
    layer, specs = node.layer, graph.specs
    if isinstance(layer, ShapeOf) and node.outputs[0] in specs:
        shape = specs[node.inputs[0]].shape[layer.start : layer.end]
        return [Numbers(shape, (len(shape),), "int64")]
    known = graph._known
    if not (any(t in graph._numbers for t in node.inputs) and all(t in known for t in node.inputs)):
        return None
    if node.outputs[0] not in specs or sizes_in(layer) or not layer.is_foldable:
        return None
    inputs, outputs = ([specs[name] for name in side] for side in (node.inputs, node.outputs))
    if any(is_size(spec.size) or spec.size > MOST_NUMBERS for spec in (*inputs, *outputs)):
        return None
    arrays = [known[name] for name in node.inputs]
    results = (
        _moved(layer, arrays)
        or _in_integers(layer, arrays, inputs, outputs[0].dtype)
        or _in_each_run(layer, arrays, inputs, outputs)
    )
    pairs = zip(results, outputs, strict=True)
    return [Numbers(tuple(elements), y.shape, y.dtype.name) for elements, y in pairs]


def _moved(layer: Layer, arrays: Sequence[Array]) -> list[list[Any]] | None:
    """The results of a layer that only moves elements, found by letting it move their numbers."""
    if isinstance(layer, Gather) and arrays[1].dtype != object:
        data, indices = arrays[:1], arrays[1:]
    elif isinstance(layer, View | Concat):
        data, indices = arrays, ()
    else:
        return None
    elements, numbered = list[Any](), []
    for array in data:
        numbered.append(np.arange(len(elements), len(elements) + array.size).reshape(array.shape))
        elements += array.ravel().tolist()
    return [[elements[i] for i in y.flat] for y in layer.evaluate(DIRECT, *numbered, *indices)]


def _in_integers(
    layer: Layer, arrays: Sequence[Array], inputs: Sequence[TensorSpec], dtype: DType
) -> list[list[Any]] | None:
    """The result of exact arithmetic, whose formulas rewrites can see through."""
    if is_float(dtype) or any(is_float(spec.dtype) for spec in inputs):
        return None
    columns = [array.ravel().tolist() for array in np.broadcast_arrays(*arrays)]
    if isinstance(layer, Cast):
        elements = columns[0]
    elif isinstance(layer, Reduce) and layer.kind == "product" and arrays[0].ndim == 1:
        is_whole = layer.axis != () or layer.empty_axis_means_all
        elements = [math.prod(columns[0])] if is_whole else columns[0]
    elif isinstance(layer, Arithmetic) and layer.kind in _ON_INTEGERS:
        if layer.kind in ("divide", "remainder", "fmod") and not all(columns[1]):
            return None
        elements = list(map(_ON_INTEGERS[layer.kind], *columns))
    else:
        return None
    elements = list(map(operator.pos, elements))  # a bool is no size, but 0 or 1 is
    least, most = range_of(dtype)
    return [elements] if all(least <= element <= most for element in elements) else None


def _in_each_run(
    layer: Layer,
    arrays: Sequence[Array],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> list[list[Any]]:
    """Any other results, as sizes that a run gets by evaluating the layer."""
    given = [array.ravel().tolist() for array in arrays]
    sizes = sizes_in(given)

    @lru_cache(maxsize=8)  # since many formulas may ask
    def evaluate(*values: Any) -> list[list[Any]]:
        pairs = zip(filled(given, sizes, values), inputs, strict=True)
        with np.errstate(all="ignore"):
            results = layer.evaluate(DIRECT, *(row(x, s.dtype).reshape(s.shape) for x, s in pairs))
        return [result.ravel().tolist() for result in results]

    def element(results: list[list[Any]], result: int, position: int) -> Any:
        return +results[result][position]  # never a bool

    results = call(evaluate, *sizes, kind=list)
    _ = call(len, results) > 0  # a guard, so that values which the layer refuses are never run
    return [
        [
            call(element, results, r, i, kind=float if is_float(y.dtype) else int)
            for i in range(y.size)
        ]
        for r, y in enumerate(outputs)
    ]
