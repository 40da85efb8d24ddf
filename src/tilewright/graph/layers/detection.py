"""The end of an SSD detector: decoding boxes, and choosing among those that overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, ShapeError, UnsupportedError
from tilewright.graph.layers.arithmetic import Activation, Arithmetic, Cast
from tilewright.graph.layers.base import Apply, Composite, Glue
from tilewright.graph.layers.reduction import Reduce
from tilewright.graph.layers.selection import NonMaxSuppression
from tilewright.graph.layers.views import Reshape, Slice
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec


class DetectionPostProcess(Composite):
    """The `most` best boxes (1, most, 4), their classes, their scores and how many there are.

    It takes encodings (1, boxes, 4), scores (1, boxes, classes) with perhaps a first column for the
    background, and anchors (boxes, 4). Encodings, `scales` and anchors go y, x, height, width, and
    a box goes top, left, bottom, right. With `most_per_class`, overlaps are suppressed within each
    class. Without, each box stands for its best class. Rows past the last detection are zeros.
    """

    labels: int = 1  # how many classes there are
    most: int = 1
    scales: Sequence[float] = (1.0, 1.0, 1.0, 1.0)
    score_threshold: float = 0.0
    overlap_threshold: float = 0.5
    most_per_class: int | None = None
    classes_per_box: int = 1

    def expand(self, apply: Apply, encodings: Any, scores: Any, anchors: Any) -> Any:
        self._check(encodings.shape, scores.shape, anchors.shape)

        def columns(x: Any, start: int, end: int) -> Any:
            return apply(Slice((start,), (end,), (-1,)), x)

        def computed(kind: str, a: Any, b: Any) -> Any:
            return apply(Arithmetic(kind), a, b)

        encodings, anchors = (apply(Cast("float32"), x) for x in (encodings, anchors))
        steps = computed("divide", encodings, np.array(self.scales, np.float32))
        extents = columns(anchors, 2, 4)
        shifts = computed("multiply", columns(steps, 0, 2), extents)
        centres = computed("add", shifts, columns(anchors, 0, 2))
        sizes = computed("multiply", apply(Activation("exp"), columns(steps, 2, 4)), extents)
        halves = apply(Activation("linear", (0.5,)), sizes)
        corners = [computed(kind, centres, halves) for kind in ("subtract", "add")]
        chooser = _Detections(
            self.most, self.score_threshold, self.overlap_threshold, self.most_per_class
        )
        rows = apply(chooser, *corners, columns(scores, -self.labels, scores.shape[2]))
        labels, best, found = (apply(Reshape((1, -1)), columns(rows, i, i + 1)) for i in (4, 5, 6))
        return columns(rows, 0, 4), labels, best, apply(Reduce("sum", 1), found)

    def _check(self, encodings: Any, scores: Any, anchors: Any) -> None:
        if self.classes_per_box != 1:
            raise UnsupportedError(f"a box can have only 1 class, not {self.classes_per_box}")
        if min(self.labels, self.most) < 1 or not 0 < self.overlap_threshold <= 1:
            raise ArgumentError(
                f"it needs a class, a detection and an overlap threshold in (0, 1]; got "
                f"{self.labels}, {self.most} and {self.overlap_threshold}"
            )
        if len(self.scales) != 4 or not all(self.scales):
            raise ArgumentError(f"it needs 4 scales that are not 0, got {self.scales}")
        fitting = [(1, *anchors[:1], self.labels + background) for background in (0, 1)]
        if anchors[1:] != (4,) or encodings != (1, *anchors) or scores not in fitting:
            raise ShapeError(
                f"encodings {encodings}, scores {scores} and anchors {anchors} do not fit "
                f"one image with {self.labels} classes"
            )


class _Detections(Glue, is_saved=False):
    """For corners and scores, a row for each detection: its box, class and score, and then 1."""

    most: int
    score_threshold: float
    overlap_threshold: float
    most_per_class: int | None

    def result(self, low: TensorSpec, high: TensorSpec, scores: TensorSpec) -> TensorSpec:
        return TensorSpec((1, self.most, 7), np.float32)

    def compute(self, low: Array, high: Array, scores: Array, out: Array) -> None:
        (low,), (high,), (scores,) = low, high, scores.astype(np.float32, copy=False)
        if self.most_per_class is None:
            boxes = self._survivors(low, high, scores.max(1), self.most)
            labels = scores[boxes].argmax(1)
        else:
            found = [self._survivors(low, high, column, self.most_per_class) for column in scores.T]
            boxes = np.concatenate(found)
            labels = np.repeat(np.arange(len(found)), list(map(len, found)))
            best = np.argsort(-scores[boxes, labels], kind="stable")[: self.most]
            boxes, labels = boxes[best], labels[best]
        columns = low[boxes], high[boxes], labels, scores[boxes, labels], np.ones(len(boxes))
        out[...] = 0
        out[0, : len(boxes)] = np.column_stack(columns)

    def _survivors(self, low: Array, high: Array, scores: Array, most: int) -> Array:
        # Here a score that equals the threshold counts, and there it does not.
        below = np.nextafter(np.float32(self.score_threshold), np.float32(-np.inf))
        suppression = NonMaxSuppression(most, self.overlap_threshold, float(below))
        return np.array(suppression._survivors(low, high, scores), np.intp)
