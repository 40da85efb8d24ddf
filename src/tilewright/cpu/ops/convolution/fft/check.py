"""The kernel that checks the results of a forward pass or its adjoint.

All results of one block and filter share one bound on their error. A result passes if the
magnitudes of its products add up to enough beside that. Its own size is the first lower bound on
that sum, and the products of the largest weights are the second. Whole results are rounded.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import inf, prod
from operator import add, mul
from typing import NamedTuple

import numpy as np

from tilewright.cpu.gemm.accuracy import least_magnitude, tolerance
from tilewright.cpu.ops.convolution.fft.blocks import Blocks
from tilewright.cpu.ops.convolution.fft.errors import MOST_ROUNDED_ERROR, relative_error
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid, round_up
from tilewright.kernels.views import View, dot
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import any_lane, fold
from tilewright.language.maths import is_whole
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE, F64, I64, DType
from tilewright.language.target import Target
from tilewright.language.values import Int, Value, fma, maximum, select
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape, dense_strides

SAMPLES = 8
_RANK = 3
_WEIGHTS_AT_ONCE, _MOST_WEIGHTS = 8, 512
_SUMMED_SHARE = 1 / 32  # of a filter's weights, so that a failed check costs far less than a sum


class FilterSummary(NamedTuple):
    """What the check needs of one call's filters, each as [group, output, ...]."""

    norms: Array  # L2, for each input
    are_whole: Array
    largest: Array  # the magnitudes of some weights, falling
    offsets: Array  # where those read in a block's data

    @classmethod
    def of(cls, filters: Array, blocks: Blocks) -> FilterSummary:
        by_input = abs(filters.reshape(*filters.shape[:3], -1))
        sizes, count = by_input.reshape(*filters.shape[:2], -1), _weights_to_try(blocks)
        norms = np.sqrt(np.einsum("...t,...t", by_input, by_input, dtype=F64))
        some = np.argpartition(-sizes, min(count, sizes.shape[-1]) - 1)[..., :count]
        order = np.take_along_axis(some, np.argsort(-np.take_along_axis(sizes, some, -1)), -1)
        channel, *taps = np.unravel_index(order, filters.shape[2:])
        places = (tap * line.dilation for tap, line in zip(taps, blocks.lines, strict=True))
        largest, offsets = (np.zeros((*sizes.shape[:2], count), t) for t in (filters.dtype, I64))
        used = np.s_[..., : order.shape[-1]]
        largest[used] = np.take_along_axis(sizes, order, -1)
        offsets[used] = np.ravel_multi_index(
            (channel, *places), (filters.shape[2], *blocks.lengths)
        )
        are_whole = (sizes == np.rint(sizes)).all(-1)
        norms = np.maximum(norms, by_input.max(-1))  # in case the squares underflow
        return cls(norms, np.asarray(are_whole), largest, offsets)

    def of_groups(self, groups: slice) -> FilterSummary:
        return FilterSummary(*(field[groups] for field in self))


def _weights_to_try(blocks: Blocks) -> int:
    terms = blocks.channels[0] * prod(line.taps for line in blocks.lines)
    return min(round_up(int(terms * _SUMMED_SHARE) + 1, 2 * _WEIGHTS_AT_ONCE), _MOST_WEIGHTS)


class Check:
    """The check of a stack's results, whose type may be wider than the data's.

    Results lie in their blocks as the data does. But with a `diagonal`, which leads from one target
    to the next, a block has only a list of `SAMPLES` results of the first filter.
    """

    def __init__(
        self, blocks: Blocks, dtype: DType, target: Target, diagonal: Shape | None = None
    ) -> None:
        self.program, size = Program(blocks.operation, target), prod(blocks.lengths)
        types = (I64, blocks.dtype, dtype, BYTE, BYTE, F64, BYTE, blocks.dtype, I64)
        table, data, results, failed, has_failed, norms, are_whole, largest, offsets = (
            self.program.argument(*pair) for pair in enumerate(types)
        )
        strides = dense_strides(blocks.lengths, range(len(blocks.lines)))
        steps = [stride * line.stride for stride, line in zip(strides, blocks.lines, strict=True)]
        shape, result_steps, (inputs, outputs) = blocks.steps, steps, blocks.channels
        if diagonal:
            shape, result_steps, outputs = (SAMPLES, 1), [1, steps[-1]], 1
            steps = [sum(map(mul, diagonal, steps)), steps[-1]]
        self._shape = (*shape[:-1], round_up(shape[-1], target.lanes(dtype)))
        kernel = _Kernel(
            data=View(data, _in_rank(steps, 0)).fixing(_RANK - 1),
            results=View(results, _in_rank(result_steps, 0)).fixing(_RANK - 1),
            failed=View(failed, dense_strides(_in_rank(self._shape, 1), range(_RANK))),
            norms=norms,
            are_whole=are_whole,
            largest=largest,
            offsets=offsets,
            peaks=self.program.local(F64, inputs),
            inputs=inputs,
            outputs=outputs,
            data_size=size,
            results_size=SAMPLES if diagonal else size,
            failed_size=prod(self._shape),
            tries=_weights_to_try(blocks),
        )
        self.program.step(_emit, Grid.each(1), kernel, table, has_failed)

    def __call__(
        self, data: Array, results: Array, extents: Iterable[Shape], summary: FilterSummary
    ) -> tuple[Array, Array]:
        """Check a stack, given the shapes of its boxes and the summary of its groups' filters.

        The arrays are dense, as [box, image, group, channel, ...]. Returns which blocks have
        failures, and which targets those are. Their rows are padded.
        """
        table = [*results.shape[:3], *(n for extent in extents for n in _in_rank(extent, 1))]
        has_failed = np.zeros(results.shape[:3], bool)
        failed = np.zeros(results.shape[:4] + self._shape, bool)
        self.program.run(np.array(table, I64), data, results, failed, has_failed, *summary)
        return has_failed, failed


def _in_rank(numbers: Sequence[int], filler: int) -> Shape:
    return (*[filler] * (_RANK - len(numbers)), *numbers)


class _Kernel(NamedTuple):
    data: View  # the strides of these three go from target to target
    results: View
    failed: View
    norms: Pointer
    are_whole: Pointer
    largest: Pointer
    offsets: Pointer
    peaks: Pointer  # the largest magnitude in each input of one block
    inputs: Int
    outputs: Int
    data_size: Int  # elements in one channel of a block
    results_size: Int
    failed_size: Int
    tries: Int  # how many of the largest weights to try

    def scan(self, k: Kernel, values: Pointer, elements: Int) -> tuple[Value, Value]:
        """One channel's largest magnitude in float64, or NaN, and whether all of it is whole."""
        zeros = k.zeros(values.dtype)
        largest, fractions = k.variable(zeros), k.variable(zeros)
        for i, count in k.whole_strips(elements, zeros.lanes):
            size = abs((values + i).load(zeros.lanes, count))
            largest.value = maximum(largest.value, size)
            fractions.value += select(is_whole(size), zeros, size)
        fraction = fold(fractions.value, add)
        peak = select(fraction.equals(fraction), fold(largest.value, maximum), fraction)
        return peak.cast(F64), fraction.equals(0)

    def needed_sum(
        self, k: Kernel, data_is_whole: Value, results: Pointer, filter_: Value
    ) -> Value:
        """The sum of magnitudes with which a result passes. It is 0 if they can be made exact."""
        dtype, noise = results.dtype, k.variable(k.constant(0, F64))

        def unless_tiny(size: Value) -> Value:
            return select((size > 0) & (size < least_magnitude(dtype)), inf, size)

        with k.loop(self.inputs) as i:
            peak, norm = self.peaks[i], self.norms[filter_ * self.inputs + i]
            term = unless_tiny(unless_tiny(peak) * unless_tiny(norm))
            noise.value += select(peak.equals(0), 0, term)
        error = relative_error(dtype) * (noise.value + self.scan(k, results, self.results_size)[0])
        are_whole = data_is_whole & (self.are_whole[filter_] > 0)
        with k.when(can_round := are_whole & (error < MOST_ROUNDED_ERROR)):
            shift = 1.5 / float(np.finfo(dtype).eps)  # beside it, only whole numbers exist
            for i, count in k.whole_strips(self.results_size, k.lanes(dtype)):
                (results + i).store(
                    (results + i).load(k.lanes(dtype), count) + shift - shift, count
                )
        past_exact = select(are_whole, error + 2 / float(np.finfo(self.data.base.dtype).eps), 0)
        return select(can_round, 0, maximum(error / tolerance(self.data.base.dtype), past_exact))

    def mark(
        self,
        k: Kernel,
        data: Pointer,
        channel: Value,
        filter_: Value,
        extent: Sequence[Value],
        needed: Value,
    ) -> Value:
        """Set the bytes of the targets that fail, and tell whether there are any."""
        results, has_failed = self.results.moved(channel * self.results_size), k.variable(0)
        dtype, pitch = results.base.dtype, results.strides[-1]
        lanes, needed = k.lanes(dtype), needed.cast(dtype)
        needed = select(needed < inf, needed, float("nan"))  # which nothing reaches
        with k.loops(*extent[:-1]) as row:
            for x, count in k.strips(extent[-1], lanes):
                own = abs(results.at(*row, x).load(lanes, count, pitch))
                undecided = ~(own >= needed) & k.first_lanes(lanes, count)
                with k.when(any_lane(undecided)):
                    window = data + dot((*row, x), self.data.strides)
                    failures = self._sum_largest(k, window, count, filter_, undecided, needed)
                    with k.when(any_lane(failures)):
                        place = self.failed.at(*row, x) + channel * self.failed_size
                        place.store(failures.cast(BYTE))
                        has_failed.value = 1
        return has_failed.value > 0

    def _sum_largest(
        self, k: Kernel, data: Pointer, count: Int, filter_: Value, undecided: Value, needed: Value
    ) -> Value:
        """Add up the largest weights' products until all lanes pass. Return those that fail."""
        dtype, lanes, pitch = needed.dtype, undecided.lanes, self.results.strides[-1]
        sums, weight = k.variable(k.zeros(dtype)), k.variable(filter_ * self.tries)
        stop = select(needed < inf, weight.value + self.tries, 0)

        def left() -> Value:
            return undecided & ~(sums.value >= needed)

        with k.repeat_while(lambda: (weight.value < stop) & any_lane(left())):
            total = k.zeros(dtype)
            for i in (weight.value + n for n in range(_WEIGHTS_AT_ONCE)):
                size = abs((data + self.offsets[i]).read(dtype, lanes, count, pitch))
                total = fma(size, self.largest[i].cast(dtype), total)
            sums.value += total
            weight.value += _WEIGHTS_AT_ONCE
        return left()


def _emit(k: Kernel, _: Box, kernel: _Kernel, table: Pointer, has_failed: Pointer) -> None:
    """A stack is one task, since Python's threads already share out the stacks."""
    (boxes, images, groups), size = (table[i] for i in range(3)), kernel.data_size
    with k.loops(boxes, images, groups) as (box, image, group):
        block, are_whole = (box * images + image) * groups + group, k.variable(1)
        data = kernel.data.base + block * kernel.inputs * size
        with k.loop(kernel.inputs) as i:
            kernel.peaks[i], channel_is_whole = kernel.scan(k, data + i * size, size)
            are_whole.value &= channel_is_whole.cast(I64)
        with k.loop(kernel.outputs) as output:
            channel, filter_ = (n * kernel.outputs + output for n in (block, group))
            results = kernel.results.base + channel * kernel.results_size
            needed = kernel.needed_sum(k, are_whole.value > 0, results, filter_)
            extent = [table[3 + box * _RANK + axis] for axis in range(_RANK)]
            with k.when(needed.differs(0)):
                is_failure = kernel.mark(k, data, channel, filter_, extent, needed)
                has_failed[block] |= is_failure.cast(BYTE)
