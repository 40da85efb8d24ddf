"""Attention and its gradient, as products around a softmax, for a slab of the queries at a time.

A problem's axes are the batch's, the heads of k, those of q in each, the queries, the keys, and the
size of a head.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.offers import Context, Offer, bound_by_memory
from tilewright.cuda.products.direct import add_direct
from tilewright.cuda.products.matrices import Matrix, Product
from tilewright.cuda.products.methods import methods
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import add_passes, add_reduction, are_cached_rows
from tilewright.cuda.statistics import BroadcastBody, StatisticBody
from tilewright.cuda.sweeps import add_sweep
from tilewright.cuda.views import Cursor, Iota, View
from tilewright.kernels import passes
from tilewright.kernels.epilogue import Epilogue, Stage
from tilewright.kernels.passes import Parameters
from tilewright.kernels.reducers import Extreme, Item, State, Sum
from tilewright.language.maths import exp_of_negative, log
from tilewright.language.module import BOOL, F32
from tilewright.language.values import Number, Value, maximum, select
from tilewright.operations.attention import Attention, DotProductAttention
from tilewright.operations.elements import is_half
from tilewright.operations.specs import TensorSpec

_MOST_SCORES = 1 << 26  # in a slab
_FEWEST_QUERIES = 128  # of each head in a slab, however many scores that makes
_GROUP, _QUERY, _KEY, _SIZE = range(-4, 0)


class Scores(NamedTuple):
    """q @ k.T * scale + mask, or -inf for a key that the query cannot see."""

    products: View
    scale: Number
    mask: View | None
    lead: Iota | None  # if it is causal: the key's number less the query's

    def at(self, cursor: passes.Cursor) -> Value:
        dtype = self.products.base.dtype
        score = cursor.read(self.products) * cursor.k.real(self.scale, dtype)
        if self.mask is not None and self.mask.base.dtype == BOOL:
            score = select(cursor.read(self.mask), score, -math.inf)
        elif self.mask is not None:
            added = cursor.read(self.mask, dtype)
            score = select(added.equals(-math.inf), added, score + added)
        if self.lead is not None:
            score = select(cursor.position(self.lead) > 0, -math.inf, score)
        return score


class LargestScore(NamedTuple):
    scores: Scores
    largest: View
    reducer: Extreme

    def parameters(self, results: passes.Cursor) -> Parameters:
        return []

    def item(self, elements: passes.Cursor, parameters: Parameters) -> Item:
        return [self.scores.at(elements)]

    def finish(self, state: State, results: passes.Cursor, parameters: Parameters) -> None:
        results.write(self.largest, maximum(state[0], float(np.finfo(state[0].dtype).min)))


class PowersSum(NamedTuple):
    """The sum of exp(score - largest), and the logarithm of that of exp(score)."""

    first: LargestScore
    total: View
    log_sum: View | None
    reducer: Sum

    def parameters(self, results: passes.Cursor) -> Parameters:
        return [results.read(self.first.largest)]

    def item(self, elements: passes.Cursor, parameters: Parameters) -> Item:
        return [exp_of_negative(self.first.scores.at(elements) - parameters[0])]

    def finish(self, state: State, results: passes.Cursor, parameters: Parameters) -> None:
        results.write(self.total, state[0])
        if self.log_sum is not None:
            results.write(self.log_sum, parameters[0] + log(state[0]))


class Weights(NamedTuple):
    """The softmax of the scores, in the products' place."""

    sums: PowersSum
    zeroes_nan_rows: bool

    def parameters(self, results: passes.Cursor) -> Parameters:
        return [*self.sums.parameters(results), 1 / results.read(self.sums.total)]

    def apply(self, elements: passes.Cursor, parameters: Parameters) -> None:
        (largest, factor), scores = parameters, self.sums.first.scores
        score = scores.at(elements)
        is_zero = score.equals(-math.inf)
        if self.zeroes_nan_rows:
            is_zero |= factor.differs(factor)
        weight = select(is_zero, 0, exp_of_negative(score - largest) * factor)
        elements.write(scores.products, weight)


class ScoresGradient(NamedTuple):
    """weights * (dweights - level) * scale, in the place of dweights."""

    weights: View
    dweights: View
    level: View
    scale: Number

    def compute(self, cursor: Cursor) -> None:
        weight, dweight, level = map(cursor.read, self[:3])
        gradient = weight * (dweight - level) * cursor.k.real(self.scale, weight.dtype)
        cursor.write(self.dweights, select(weight.equals(0), 0, gradient))


def propose(operation: DotProductAttention, context: Context) -> list[Offer]:
    def lay_out(program: Program) -> None:
        planner = _Planner(operation, context, program)
        for first in range(0, operation.sizes.queries, planner.slab):
            with program.passing_scratch():
                planner.start(first)
                planner.forward() if isinstance(operation, Attention) else planner.backward()

    return bound_by_memory("slabs", operation, context, lay_out)


class _Planner:
    def __init__(self, operation: DotProductAttention, context: Context, program: Program) -> None:
        self.operation, self.context, self.program = operation, context, program
        self.dtype, sizes = operation.compute_type, operation.sizes
        *batch, heads = sizes.batch or (1,)
        self.outer = (*batch, heads // sizes.group, sizes.group)
        fitting = _MOST_SCORES // (math.prod(self.outer) * sizes.keys)
        self.slab = min(sizes.queries, max(_FEWEST_QUERIES, fitting - fitting % _FEWEST_QUERIES))
        self.weights, self.largest, self.total = map(self._scratch, (sizes.keys, 1, 1))
        if not isinstance(operation, Attention):
            self.dscores, self.level = self._scratch(sizes.keys), self._scratch(1)
        shared = [n for n in ("dk", "dv") if n in program.specs and self.slab < sizes.queries]
        self.sums = {
            n: program.scratch(TensorSpec(program.specs[n].shape, self.dtype)) for n in shared
        }

    def start(self, first: int) -> None:
        """Begin the slab from one query on, and add the launches that give its weights."""
        operation, program, sizes = self.operation, self.program, self.operation.sizes
        self.first, self.queries = first, min(self.slab, sizes.queries - first)
        self._compare(self._view("q"), self._view("k"), self.weights, sizes.key_size)
        shape, rank = self._shape(1), len(self.outer) + 3
        lead = Iota((*[0] * len(self.outer), -1, 1, 0), -first, is_scalar=False)
        mask, log_sum = (
            self._view(name) if name in names else None
            for name, names in (("mask", operation.inputs), ("log_sum", operation.outputs))
        )
        scores = Scores(self.weights, operation.scale, mask, lead if operation.causal else None)
        largest = LargestScore(scores, self.largest, Extreme(self.dtype))
        sums = PowersSum(largest, self.total, log_sum, Sum(self.dtype))
        bodies = [StatisticBody(each, (), each.reducer) for each in (largest, sums)]
        writer, keys = BroadcastBody(Weights(sums, operation._zeroes_nan_rows), ()), [rank + _KEY]
        if are_cached_rows(shape, keys, self.weights):
            add_passes(program, bodies, writer, shape, keys, self.weights)
            return
        for body in bodies:
            add_reduction(program, body, shape, keys, self.weights)
        add_sweep(program, writer, shape, self.weights)

    def forward(self) -> None:
        self._over_keys(self.weights, "v", "y")

    def backward(self) -> None:
        operation, wanted, dy = self.operation, self.operation.outputs, self._view("dy")
        if "dv" in wanted:
            self._over_queries(self.weights, "dy", "dv")
        if "dq" in wanted or "dk" in wanted:
            size, rows = operation.sizes.value_size, (_GROUP, _QUERY)
            level = Destination(self.level)
            dots = self._product(
                Matrix(dy), Matrix(self._view("y")), level, size, rows, (), (_SIZE,)
            )
            add_direct(self.program, dots._replace(shape=(*dots.shape[:_KEY], 1, size)), self.dtype)
            self._compare(dy, self._view("v"), self.dscores, size)
            body = ScoresGradient(self.weights, self.dscores, self.level, operation.scale)
            add_sweep(self.program, body, self._shape(1), self.weights)
        if "dq" in wanted:
            self._over_keys(self.dscores, "k", "dq")
        if "dk" in wanted:
            self._over_queries(self.dscores, "q", "dk")

    def _compare(self, queries: View, keys: View, result: View, size: int) -> None:
        a, b, axes = Matrix(queries), Matrix(keys), ((_GROUP, _QUERY), (_KEY,), (_SIZE,))
        self._add(self._product(a, b, Destination(result), size, *axes))

    def _over_keys(self, weights: View, name: str, result: str) -> None:
        a, b, size = Matrix(weights, masks=True), Matrix(self._view(name)), self._size(name)
        axes = (_GROUP, _QUERY), (_SIZE,), (_KEY,)
        self._add(self._product(a, b, Destination(self._view(result)), size, *axes))

    def _over_queries(self, weights: View, name: str, result: str) -> None:
        """Each slab but the last leaves its sums for the next to add."""
        a, b, target = Matrix(weights, masks=True), Matrix(self._view(name)), self._view(result)
        stages = []
        if result in self.sums:
            sums = self._view(result, self.sums[result])
            stages = [Stage("add", (1.0,), sums)] if self.first else []
            target = sums if self.first + self.queries < self.operation.sizes.queries else target
        destination, axes = Destination(target, Epilogue(tuple(stages))), ((_KEY,), (_SIZE,))
        self._add(self._product(a, b, destination, self._size(name), *axes, (_GROUP, _QUERY)))

    def _product(
        self, a: Matrix, b: Matrix, result: Destination, size: int, *axes: Sequence[int]
    ) -> Product:
        """A product by its rows, columns and depth. Axes that the result lacks join the last."""
        shape, outer = self._shape(size), range(len(self.outer) - 1)
        rows, columns, depth = (tuple(axis % len(shape) for axis in each) for each in axes)
        groups = tuple(axis for axis in outer if result.view.strides[axis])
        summed = (axis for axis in outer if axis not in groups)
        return Product(a, b, result, shape, groups, rows, columns, (*summed, *depth))

    def _add(self, product: Product) -> None:
        a, b = product.a.view.base.dtype, product.b.view.base.dtype
        are_halves = a == b and is_half(a) and self.dtype == F32
        found = methods(product.sizes, a if are_halves else self.dtype, self.context, are_halves)
        found[0].add(self.program, product)

    def _shape(self, size: int) -> tuple[int, ...]:
        return *self.outer, self.queries, self.operation.sizes.keys, size

    def _size(self, name: str) -> int:
        return self.program.specs[name].shape[-1]

    def _scratch(self, keys: int) -> View:
        return self.program.scratch(TensorSpec((*self.outer, self.slab, keys, 1), self.dtype))

    def _view(self, name: str, own: View | None = None) -> View:
        """An array along the problem's axes, from the slab's first query on."""
        own = own or self.program.view(name)
        strides = [*own.strides, 0] if name == "log_sum" else list(own.strides)
        *batch, head, row, column = [0] * (len(self.outer) + 1 - len(strides)) + strides
        if name in ("k", "v", "dk", "dv"):
            return own._replace(strides=(*batch, head, 0, 0, row, column))
        last = (column, 0) if name == "mask" else (0, column)
        strides = [*batch, head * self.outer[-1], head, row, *last]
        return own._replace(strides=tuple(strides), origin=self.first * row)
