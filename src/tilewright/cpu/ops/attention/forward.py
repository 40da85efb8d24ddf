"""Attention with a running softmax: a task takes some rows past one block of keys after another."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import numpy as np

from tilewright.cpu.blocks.transfer import clear
from tilewright.cpu.ops.attention.matrices import Matrix, Rows, of_head
from tilewright.cpu.ops.attention.products import Sums, Weights
from tilewright.cpu.ops.attention.scores import Scores
from tilewright.kernels.grids import Box
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import any_lane, fold
from tilewright.language.maths import exp_to_one, log
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, maximum, minimum, select

# A row's pivot moves only when a score is this far above it, which saves most searches for maxima.
_SLACK = 8


class Values(NamedTuple):
    """The values, and the weighted sums of them that a task has so far."""

    rows: Rows
    staged: Matrix | None  # None if they are read where they lie
    sums: Sums

    def block(self, k: Kernel, first: Int, count: Int) -> Matrix:
        if self.staged is None:
            return Matrix(self.rows.at(first), self.rows.pitch)
        return self.staged.load(k, self.rows, first, count)


class RunningSoftmax(NamedTuple):
    """The state of a task's rows. A weight is exp(score - pivot), and is not yet normalised."""

    scores: Scores
    values: Values | None  # None if only the totals are wanted
    keys: Int
    steps: tuple[Int, Int]  # the rows and the keys of a block
    queries: Matrix
    pivots: Pointer
    partial_totals: Matrix  # of the weights, a vector for each row
    totals: Pointer

    def run(self, k: Kernel, first: Int, rows: Int) -> None:
        """Leave the pivots, totals and sums of some rows."""
        scores, values, dtype = self.scores, self.values, self.pivots.dtype
        self.queries.load(k, scores.queries, first, rows, scores.scale)
        clear(k, self.partial_totals.base, rows * self.partial_totals.pitch)
        if values is not None:
            clear(k, values.sums.matrix.base, rows * values.sums.matrix.pitch)
        with k.loop(rows) as row:
            self.pivots[row] = float(np.finfo(dtype).min)

        reach = scores.reach(first + rows, self.keys)
        with k.loop(0, reach, self.steps[1]) as first_key:
            keys = minimum(reach - first_key, self.steps[1])
            scores.keys.load(k, first_key, keys)
            block = values and values.block(k, first_key, keys)
            with k.loop(0, rows, self.steps[0]) as top:
                height = minimum(rows - top, self.steps[0])
                box = scores.visible(k, Box((first + top, first_key), (height, keys)))
                with k.when(box.extent[1] > 0):
                    scores.compute(k, box, self.queries.below(top))
                    with k.outlined():
                        self._raise_pivots(k, top, box)
                        self._weigh(k, top, box)
                    if values and block:
                        Weights.of(scores.block, box).combine(k, block, values.sums.below(top))
        with k.loop(rows) as row:
            self.totals[row] = fold(self.partial_totals.at(row).load(k.lanes(dtype)), operator.add)

    def _raise_pivots(self, k: Kernel, top: Int, box: Box) -> None:
        dtype, (rows, keys) = self.pivots.dtype, box.extent
        lanes = k.lanes(dtype)
        with k.loop(rows) as r:
            row, peak = top + r, k.variable(k.constant(-math.inf, dtype, lanes))
            with k.loop(0, keys, lanes) as key:
                peak.value = maximum(peak.value, (self.scores.block.at(r) + key).load(lanes))
            old = self.pivots[row]
            with k.when(any_lane(peak.value > old + _SLACK)):
                self.pivots[row] = new = fold(peak.value, maximum)
                with k.when(box.start[1] > 0):
                    factor = exp_to_one((old - new).broadcast(lanes))
                    _scale(k, self.partial_totals.at(row), lanes, factor)
                    if self.values is not None:
                        _scale(k, self.values.sums.matrix.at(row), self.values.rows.size, factor)

    def _weigh(self, k: Kernel, top: Int, box: Box) -> None:
        """Turn the block's scores into weights."""
        lanes, (rows, keys) = k.lanes(self.pivots.dtype), box.extent
        with k.loop(rows) as r:
            pivot, total = self.pivots[top + r], k.variable(k.zeros(self.pivots.dtype))
            with k.loop(0, keys, lanes) as key:
                place = self.scores.block.at(r) + key
                place.store(weight := exp_to_one(place.load(lanes) - pivot))
                total.value += weight
            place = self.partial_totals.at(top + r)
            place.store(place.load(lanes) + total.value)


def attend(k: Kernel, box: Box, softmax: RunningSoftmax, y: Rows, log_sum: Rows) -> None:
    """Write the results of a box of heads, which has one, and of rows."""
    (*head, first), rows = box.start, box.extent[-1]
    softmax, y, log_sum = of_head((softmax, y, log_sum), head)
    softmax.run(k, first, rows)

    assert softmax.values is not None
    dtype, sums = softmax.totals.dtype, softmax.values.sums.matrix
    lanes = k.lanes(dtype)
    with k.loop(0, rows, lanes) as row:  # the pivots become log sums, and the totals their inverses
        pivots, totals = softmax.pivots + row, softmax.totals + row
        total = totals.load(lanes)
        pivots.store(pivots.load(lanes) + log(total))
        totals.store(select(total.equals(0), 0, 1 / total))
    with k.loop(rows) as row:
        log_sum.at(first + row).write(softmax.pivots[row])
        target, factor = y.at(first + row), softmax.totals[row]
        for column, count in k.whole_strips(y.size, lanes):
            y.write(k, target, (sums.at(row) + column).load(lanes) * factor, column, count)


def _scale(k: Kernel, row: Pointer, size: Int, factor: Value) -> None:
    with k.loop(0, size, factor.lanes) as column:
        (row + column).store((row + column).load(factor.lanes) * factor)
