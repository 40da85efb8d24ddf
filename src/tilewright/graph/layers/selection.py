"""Layers with which detectors choose among candidates."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from tilewright.errors import ShapeError
from tilewright.graph.layers.base import Bound, Layer, Specs, as_axis, as_scalar, resized
from tilewright.graph.layers.checks import widened
from tilewright.operations.elements import is_float
from tilewright.operations.intake import Array
from tilewright.operations.parameters import integer
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.engine import Engine


class TopK(Layer):
    """The `k` largest or smallest values along an axis, in order, and their positions.

    NaN ranks above every number.
    """

    k: int = 1
    axis: int = -1
    largest: bool = True

    def infer(self, *inputs: TensorSpec) -> Specs:
        (x,) = inputs
        axis, k = as_axis(self.axis, x.ndim), integer("k", as_scalar("k", self.k), least=0)
        if k > x.shape[axis]:
            raise ShapeError(f"k is {k}, but axis {axis} of shape {x.shape} has fewer elements")
        shape = resized(x.shape, axis, k)
        return [TensorSpec(shape, x.dtype), TensorSpec(shape, np.int64)]

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        return Bound(self._select, "NumPy", inputs)

    def _select(self, x: Array, values: Array, positions: Array) -> None:
        if positions.size:
            best = self._best(np.moveaxis(x, self.axis, -1), positions.shape[self.axis])
            positions[...] = np.moveaxis(best, -1, self.axis)
            values[...] = np.take_along_axis(x, positions, self.axis)

    def _best(self, x: Array, k: int) -> Array:
        """The positions of the first k along the last axis."""
        x = widened(x)  # bfloat16 does not sort its NaN
        # Negating would overflow the lowest integer.
        keys = x if not self.largest else -x if is_float(x.dtype) else ~x
        if self.largest and (is_nan := np.isnan(x)).any():  # NumPy sorts NaN last
            return np.lexsort((keys, ~is_nan))[..., :k]
        # Sort only those that reach the k-th, but all that tie with it, since the first ones win.
        kth = np.partition(keys, k - 1)[..., k - 1 : k]
        count = np.max(np.count_nonzero(~(keys > kth), axis=-1))
        candidates = np.sort(np.argpartition(keys, count - 1)[..., :count])
        ranks = np.argsort(np.take_along_axis(keys, candidates, -1), kind="stable")[..., :k]
        return np.take_along_axis(candidates, ranks, -1)


class DataDependent(Layer):
    """A layer whose results have no shapes until it has run."""

    is_data_dependent = True

    def infer(self, *inputs: TensorSpec) -> Specs:
        raise ShapeError("the shape of its result depends on the values of its inputs")


class NonZero(DataDependent):
    """The coordinates of the elements that are not zero, a row for each axis."""

    def evaluate(self, engine: Engine, *arrays: Array) -> Sequence[Array]:
        (x,) = arrays
        return [np.argwhere(x).T.astype(np.int64)]


class Unique(DataDependent):
    """The distinct elements, or slices along an axis: `ascending`, or in the order of appearance.

    Its other results are where each first appears, which of them each of x is, and their counts.
    """

    axis: int | None = None
    ascending: bool = True

    def evaluate(self, engine: Engine, *arrays: Array) -> Sequence[Array]:
        (x,) = arrays
        x, axis = (x.ravel(), 0) if self.axis is None else (x, as_axis(self.axis, x.ndim))
        _, firsts, which, counts = np.unique(widened(x), True, True, True, axis)
        order = np.arange(len(firsts)) if self.ascending else np.argsort(firsts)
        numbers = firsts[order], np.argsort(order)[which.ravel()], counts[order]
        return [x.take(firsts[order], axis), *(each.astype(np.int64) for each in numbers)]


class NonMaxSuppression(DataDependent):
    """A row of (image, class, box) for each box that no better one overlaps too much.

    It takes boxes (images, boxes, 4), as opposite corners or `centred` with their sizes, and
    scores (images, classes, boxes).
    """

    most_per_class: int = 0
    overlap_threshold: float = 0.0
    score_threshold: float | None = None
    centred: bool = False

    def evaluate(self, engine: Engine, *arrays: Array) -> Sequence[Array]:
        boxes, scores = arrays
        if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ShapeError(f"boxes {boxes.shape} do not fit scores {scores.shape}")
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.centred:
            first, second = first - second / 2, first + second / 2
        low, high = np.minimum(first, second), np.maximum(first, second)
        rows = [
            (image, label, box)
            for image, label in np.ndindex(scores.shape[:2])
            for box in self._survivors(low[image], high[image], scores[image, label])
        ]
        return [np.array(rows, np.int64).reshape(-1, 3)]

    def _survivors(self, low: Array, high: Array, scores: Array) -> list[int]:
        most = as_scalar("most_per_class", self.most_per_class)
        limit = as_scalar("overlap_threshold", self.overlap_threshold)
        least = as_scalar("score_threshold", self.score_threshold)
        left = np.arange(len(scores)) if least is None else np.flatnonzero(scores > least)
        left = left[np.argsort(-scores[left], kind="stable")]
        areas, chosen = (high - low).prod(-1), list[int]()
        while len(left) and len(chosen) < most:
            best, left = left[0], left[1:]
            chosen.append(best)
            sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
            shared = np.maximum(sides, 0).prod(-1)
            left = left[~(shared / (areas[best] + areas[left] - shared) > limit)]
        return chosen
