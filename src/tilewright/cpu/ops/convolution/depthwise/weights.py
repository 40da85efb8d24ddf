"""The weights, and the sums of their gradient, as [vector, turn, tap, lane]."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.blocks.transfer import clear
from tilewright.cpu.ops.convolution.depthwise.groups import Groups
from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.cpu.threading.program import Program
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, minimum

_ENTRY_WORDS = 3
_TASK_WEIGHTS = 8192


class Match(NamedTuple):
    """Weights that lie side by side in both forms. Their outputs do too."""

    given: Int
    packed: Int
    output: Int
    length: Int


class Packing(NamedTuple):
    groups: Groups
    table: Pointer  # for each weight of a group: its two offsets, and its output
    entries: Int
    group_stride: Int
    vector_size: Int
    lanes: int

    @classmethod
    def of(cls, program: Program, problem: Problem, groups: Groups) -> Packing:
        *window_strides, input_stride, output_stride, group_stride = problem.weight_strides
        taps = np.dot(window_strides, np.indices(problem.window).reshape(3, -1))
        places = product(range(groups.width), range(groups.turns))
        lanes, turns, inputs, outputs = np.transpose([(*at, *groups.pair(*at)) for at in places])
        given = np.add.outer(inputs * input_stride + outputs * output_stride, taps)
        packed = np.add.outer(turns * len(taps), range(len(taps))) * groups.lanes + lanes[:, None]
        table = np.stack(np.broadcast_arrays(given, packed, outputs[:, None]), axis=-1)
        size, width = vector_size(problem, groups), lanes_of_packing(problem)
        return cls(groups, program.table(table), given.size, group_stride, size, Fixed(width))

    def matches(self, k: Kernel, first: Int, groups: Int) -> Iterator[Match]:
        """For some groups from the start of a vector on, where the packed offsets start too."""
        per_vector = self.groups.per_vector
        for group, count in k.strips(groups, self.lanes):
            given = (first + group) * self.group_stride
            packed = group // per_vector * self.vector_size + group % per_vector * self.groups.width
            output = (first + group) * self.groups.outputs
            with k.loop(0, self.entries * _ENTRY_WORDS, _ENTRY_WORDS) as at:
                entry = self.table + at
                yield Match(given + entry[0], packed + entry[1], output + entry[2], count)


def lanes_of_packing(problem: Problem) -> int:
    """Weights move one by one, unless the groups are single channels that lie side by side."""
    is_adjacent = problem.inputs == problem.outputs == problem.weight_strides[-1] == 1
    return problem.lanes if is_adjacent else 1


def vector_size(problem: Problem, groups: Groups) -> int:
    return groups.turns * prod(problem.window) * groups.lanes


def pack_weights(program: Program, problem: Problem, groups: Groups) -> Pointer:
    """Quantised weights are packed as steps from their zero points."""
    weights, zero_points = program.array(problem.weights), None
    if sums := problem.operation.sums:
        weights = weights.quantized(None)
        zero_points = program.constants(sums.w_zero_points, groups.dtype)
    size, vectors = vector_size(problem, groups), ceil_div(problem.groups, groups.per_vector)
    each, packing = ceil_div(_TASK_WEIGHTS, size), Packing.of(program, problem, groups)
    with program.packing(problem.weights, groups.dtype, vectors * size) as packed:
        arguments = (packing, weights, zero_points, packed, each, problem.groups)
        program.numbered_step(_emit_packing, ceil_div(vectors, each), *arguments)
    return packed


def _emit_packing(
    k: Kernel,
    task: Value,
    packing: Packing,
    weights: Pointer,
    zero_points: Pointer | None,
    packed: Pointer,
    vectors: Int,
    all_groups: Int,
) -> None:
    per_vector, lanes = packing.groups.per_vector, packing.lanes
    first, packed = task * vectors * per_vector, packed + task * vectors * packing.vector_size
    groups = minimum(all_groups - first, vectors * per_vector)
    clear(k, packed, ceil_div(groups, per_vector) * packing.vector_size)
    for match in packing.matches(k, first, groups):
        value = (weights + match.given).read(packed.dtype, lanes, match.length)
        if zero_points is not None:
            value -= (zero_points + match.output).load(lanes, match.length)
        (packed + match.packed).store(value)
