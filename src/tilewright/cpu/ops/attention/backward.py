"""The gradients of attention: a task takes blocks of keys past one block of rows after another.

It works the weights p out again, and then, with ds = p * (dy @ v.T - sum(dy * y)):

    dv += p.T @ dy        dk += ds.T @ q * scale        dq += ds @ k * scale

Where heads are few, the blocks of keys and of rows are each dealt out to several parts. In each
turn, a part of the keys meets another part of the rows, so no two tasks add to the same gradients.
"""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from tilewright.cpu.blocks.transfer import clear
from tilewright.cpu.ops.attention.forward import RunningSoftmax
from tilewright.cpu.ops.attention.matrices import Matrix, Rows, of_head
from tilewright.cpu.ops.attention.products import PackedKeys, Sums, Weights
from tilewright.cpu.ops.attention.scores import Scores
from tilewright.kernels.grids import Box
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import fold
from tilewright.language.maths import exp_to_one, log
from tilewright.language.values import Int, fma, maximum, minimum, select

# A larger log sum has lost too many digits, as under a mask of -1e9 along a whole row.
_LARGEST_LOG_SUM = 256


class Gradient(NamedTuple):
    """One of the results, with the scratch that its blocks are summed in."""

    rows: Rows
    sums: Sums
    adds: bool  # whether several blocks add to each row, which then starts as zeros

    def store(self, k: Kernel, first: Int, count: Int) -> None:
        self.sums.matrix.store(k, self.rows, first, count, self.adds)


class Backward(NamedTuple):
    """What a task needs to take keys past rows."""

    scores: Scores
    values: PackedKeys
    dy: Rows
    statistics: Rows  # for each row, a pivot, the log sum above that, and sum(dy * y)
    dq: Gradient | None
    dk: Gradient | None
    dv: Gradient | None
    sizes: tuple[Int, Int]  # all the rows and the keys
    steps: tuple[Int, Int]  # those of a block
    staged_keys: Matrix
    staged_queries: Matrix
    staged_dy: Matrix
    slopes: Matrix  # dy @ v.T, and then ds

    def run(self, k: Kernel, key_part: Int, row_part: Int, parts: Int) -> None:
        scores, (rows, all_keys), (height, width) = self.scores, self.sizes, self.steps
        with k.loop(key_part * width, all_keys, parts * width) as first_key:
            keys = minimum(all_keys - first_key, width)
            scores.keys.load(k, first_key, keys)
            if self.dq or self.dk:
                self.values.load(k, first_key, keys)
            scaled_keys = self.staged_keys
            if self.dq:
                scaled_keys = scaled_keys.load(k, scores.keys.rows, first_key, keys, scores.scale)
            for gradient in filter(None, (self.dk, self.dv)):
                clear(k, gradient.sums.matrix.base, keys * gradient.sums.matrix.pitch)

            with k.loop(row_part * height, rows, parts * height) as first:
                extent = minimum(rows - first, height), keys
                box = scores.visible(k, Box((first, first_key), extent))
                with k.when(box.extent[1] > 0):
                    self._add_block(k, box, scaled_keys)

            for gradient in filter(None, (self.dk, self.dv)):
                gradient.store(k, first_key, keys)

    def _add_block(self, k: Kernel, box: Box, scaled_keys: Matrix) -> None:
        scores, first, rows = self.scores, box.start[0], box.extent[0]
        scaled_queries = self.staged_queries.load(k, scores.queries, first, rows, scores.scale)
        dy = self.staged_dy.load(k, self.dy, first, rows)
        scores.compute(k, box, scaled_queries)
        if self.dq or self.dk:
            self.values.multiply(k, dy, box, self.slopes)
        with k.outlined():
            self._weigh(k, box)

        p, ds = Weights.of(scores.block, box), Weights.of(self.slopes, box)
        if self.dv:
            p.transposed.combine(k, dy, self.dv.sums)
        if self.dk:
            ds.transposed.combine(k, scaled_queries, self.dk.sums)
        if self.dq:
            ds.combine(k, scaled_keys, self.dq.sums, adds=False)
            self.dq.store(k, first, rows)

    def _weigh(self, k: Kernel, box: Box) -> None:
        """Turn the block's scores into p, and its slopes into ds. Both are 0 where it is masked."""
        lanes, (rows, keys) = k.lanes(self.slopes.base.dtype), box.extent
        with k.loop(rows) as row:
            statistics = self.statistics.at(box.start[0] + row)
            pivot, log_sum, level = (statistics[i] for i in range(3))
            with k.loop(0, keys, lanes) as key:
                score = (place := self.scores.block.at(row) + key).load(lanes)
                weight = select(score.equals(-math.inf), 0, exp_to_one(score - pivot - log_sum))
                place.store(weight)
                if self.dq or self.dk:
                    slope = (place := self.slopes.at(row) + key).load(lanes)
                    place.store(select(weight.equals(0), 0, weight * (slope - level)))


def add_gradients(
    k: Kernel, box: Box, backward: Backward, shared: tuple[Int, ...], parts: Int, turn: Int
) -> None:
    """Take one part of a head's keys. `shared` are the sizes of batch axes that share gradients."""
    *head, part = box.start
    with k.loops(*shared) as inner:
        of_head(backward, [*head, *inner]).run(k, part, (part + turn) % parts, parts)


def measure_rows(
    k: Kernel, box: Box, softmax: RunningSoftmax, arrays: tuple[Rows, Rows, Rows, Rows]
) -> None:
    """Write the statistics of a box of heads, which has one, and of rows."""
    (*head, first), rows = box.start, box.extent[-1]
    softmax, (dy, y, log_sums, statistics) = of_head((softmax, arrays), head)
    dtype = statistics.view.base.dtype
    largest = k.variable(k.constant(0, dtype))
    with k.loop(first, first + rows) as row:
        total, places = k.variable(k.zeros(dtype)), (dy.at(row), y.at(row))
        for column, count in k.whole_strips(y.size, k.lanes(dtype)):
            pairs = zip((dy, y), places, strict=True)
            a, b = (array.read(k, place, dtype, column, count) for array, place in pairs)
            total.value = fma(a, b, total.value)
        log_sum, place = log_sums.at(row).read(dtype, 1), statistics.at(row)
        place[0], place[1], place[2] = log_sum, 0, fold(total.value, operator.add)
        largest.value = maximum(largest.value, select(log_sum > -math.inf, abs(log_sum), 0))

    with k.when(largest.value > _LARGEST_LOG_SUM):
        softmax.run(k, first, rows)
        with k.loop(rows) as row:
            place = statistics.at(first + row)
            place[0], place[1] = softmax.pivots[row], log(softmax.totals[row])
