"""A block of scores: some rows of queries by some keys, with -inf where they are masked."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tilewright.cpu.ops.attention.matrices import Matrix, Rows
from tilewright.cpu.ops.attention.products import KeysInPlace, PackedKeys
from tilewright.kernels.grids import Box
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import any_lane
from tilewright.language.maths import clamp
from tilewright.language.memory import Pointer
from tilewright.language.module import BOOL, F32, F64
from tilewright.language.tails import load_first
from tilewright.language.values import Int, Number, Value, maximum, minimum, select


class Scores(NamedTuple):
    """What a task needs to make blocks of scores. A block is a box of rows and keys."""

    queries: Rows
    keys: PackedKeys | KeysInPlace
    mask: Rows | None
    is_causal: bool
    scale: Number
    block: Matrix

    def reach(self, stop: Int, keys: Int) -> Int:
        """How many of the first keys the rows before `stop` may attend to."""
        return minimum((stop - 1) // self.queries.group + 1, keys) if self.is_causal else keys

    def visible(self, k: Kernel, box: Box) -> Box:
        """The box less the keys that follow all its rows, or with no keys if all are masked."""
        (first, first_key), (rows, keys) = box
        keys = k.integer(self.reach(first + rows, first_key + keys) - first_key)
        if self.mask is not None:
            row, is_kept = k.variable(first), k.variable(k.constant(0, BOOL))
            with k.repeat_while(lambda: (row.value < first + rows) & (keys > 0) & ~is_kept.value):
                place, lanes = self.mask.at(row.value), self.keys.panels.lanes
                for key, count in k.whole_strips(keys, lanes):
                    kept, _ = self._read_mask(k, place, first_key + key, count)
                    is_kept.value |= any_lane(kept & k.first_lanes(lanes, count))
                row.value += 1
            keys = select(is_kept.value, keys, 0)
        return Box(box.start, (rows, keys))

    def compute(self, k: Kernel, box: Box, queries: Matrix) -> None:
        """Fill the block from the box's scaled queries, and from keys that are loaded already."""
        (first, first_key), (rows, keys) = box
        self.keys.multiply(k, queries, box, self.block)
        lanes = self.keys.panels.lanes
        with k.loop(rows) as row:
            scores = self.block.at(row)
            reach = maximum(self.reach(first + row + 1, first_key + keys) - first_key, 0)
            if self.mask is not None:
                place = self.mask.at(first + row)
                for key, count in k.whole_strips(reach, lanes):
                    is_kept, bias = self._read_mask(k, place, first_key + key, count)
                    score = (scores + key).load(lanes)
                    score = score if bias is None else score + bias
                    (scores + key).store(select(is_kept, score, -math.inf))
            with k.loop(reach - reach % lanes, (keys + lanes - 1) & -lanes, lanes) as key:
                score = (scores + key).load(lanes)
                (scores + key).store(select(k.first_lanes(lanes, reach - key), score, -math.inf))

    def _read_mask(
        self, k: Kernel, place: Pointer, key: Int, count: Int
    ) -> tuple[Value, Value | None]:
        """Which of a vector of scores the mask keeps, and what it adds to them."""
        assert self.mask is not None
        dtype, stride = self.block.base.dtype, self.mask.step
        stored = load_first(k, place + key * stride, k.lanes(dtype), count, stride)
        if stored.dtype == BOOL:
            return stored, None
        if stored.dtype == F64 and dtype == F32:  # a finite bias stays finite
            most = float(np.finfo(F32).max)
            stored = select(abs(stored) < math.inf, clamp(stored, -most, most), stored)
        return (bias := stored.cast(dtype)).differs(-math.inf), bias
