"""The weights, and the sums of their gradient, as [vector, rotation, tap, lane]."""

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
from tilewright.kernels.grids import Box, Grid
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, ceil_div

_ENTRY_WORDS = 3
_TASK_WEIGHTS = 8192


class WeightRun(NamedTuple):
    """Weights that adjoin in both the given and the packed form, and whose outputs adjoin."""

    given: Int
    packed: Int
    output: Int
    length: Int


class Packing(NamedTuple):
    """The map between the given weights and the packed ones."""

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
        places = product(range(groups.width), range(groups.rotations))
        lanes, rotations, inputs, outputs = np.transpose(
            [(*at, *groups.pair(*at)) for at in places]
        )
        given = np.add.outer(inputs * input_stride + outputs * output_stride, taps)
        packed = (
            np.add.outer(rotations * len(taps), range(len(taps))) * groups.lanes + lanes[:, None]
        )
        table = np.stack(np.broadcast_arrays(given, packed, outputs[:, None]), axis=-1)
        size, width = vector_size(problem, groups), packing_lanes(problem)
        return cls(groups, program.table(table), given.size, group_stride, size, Fixed(width))

    def runs(self, k: Kernel, first: Int, groups: Int) -> Iterator[WeightRun]:
        """Loop over the weights of some groups. The `first` starts a vector, at packed offset 0."""
        per_vector = self.groups.per_vector
        for group, count in k.strips(groups, self.lanes):
            given = (first + group) * self.group_stride
            packed = group // per_vector * self.vector_size + group % per_vector * self.groups.width
            output = (first + group) * self.groups.outputs
            with k.loop(0, self.entries * _ENTRY_WORDS, _ENTRY_WORDS) as at:
                entry = self.table + at
                yield WeightRun(given + entry[0], packed + entry[1], output + entry[2], count)


def packing_lanes(problem: Problem) -> int:
    """The number of weights that move at once: 1, unless groups are adjacent single channels."""
    is_adjacent = problem.inputs == problem.outputs == problem.weight_strides[-1] == 1
    return problem.lanes if is_adjacent else 1


def vector_size(problem: Problem, groups: Groups) -> int:
    """The number of packed weights for one vector of groups."""
    return groups.rotations * prod(problem.window) * groups.lanes


def pack_weights(program: Program, problem: Problem, groups: Groups) -> Pointer:
    """Add the step that packs the weights. Quantised ones lose their zero points."""
    weights, zero_points = program.array(problem.weights), None
    if sums := problem.operation.sums:
        weights = weights.quantized(None)
        zero_points = program.constants(sums.w_zero_points, groups.dtype)
    size, vectors = vector_size(problem, groups), ceil_div(problem.groups, groups.per_vector)
    blocks = Grid((problem.groups,), (ceil_div(_TASK_WEIGHTS, size) * groups.per_vector,))
    packing = Packing.of(program, problem, groups)
    with program.packing(problem.weights, groups.dtype, vectors * size) as packed:
        program.step(_emit_packing, blocks, packing, weights, zero_points, packed)
    return packed


def _emit_packing(
    k: Kernel,
    block: Box,
    packing: Packing,
    weights: Pointer,
    zero_points: Pointer | None,
    packed: Pointer,
) -> None:
    per_vector, lanes = packing.groups.per_vector, packing.lanes
    (first,), (groups,) = block
    packed += first // per_vector * packing.vector_size
    clear(k, packed, ceil_div(groups, per_vector) * packing.vector_size)
    for run in packing.runs(k, first, groups):
        value = (weights + run.given).read(packed.dtype, lanes, run.length)
        if zero_points is not None:
            value -= (zero_points + run.output).load(lanes, run.length)
        (packed + run.packed).store(value)
