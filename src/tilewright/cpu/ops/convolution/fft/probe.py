"""A trial of the check on a few targets of a block, which predicts whether it will pass.

It decides only how the results are found, so a wrong guess costs time and no accuracy.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.cpu.gemm.accuracy import tolerance
from tilewright.cpu.ops.convolution.fft.blocks import Blocks
from tilewright.cpu.ops.convolution.fft.check import FilterSummary
from tilewright.cpu.ops.convolution.fft.errors import MOST_ROUNDED_ERROR, relative_error
from tilewright.cpu.ops.convolution.fft.patches import Patch
from tilewright.language.module import DType
from tilewright.operations.intake import Array

_TARGETS = 8
_SAMPLE_SIZE = 61


class Block(NamedTuple):
    """One box of one image and group."""

    data: Array  # with zeros for what is not finite
    given: Array | None  # the data as it was, if its stack had any such values
    results: Array  # its targets alone
    box: Sequence[range]
    group: int
    filters: Array
    summary: FilterSummary

    @property
    def targets(self) -> Patch:
        return tuple(slice(0, size) for size in self.results.shape[1:])


def is_outlier(peak: float, data: Array) -> bool:
    """Whether the peak's error could drown most of a sample. If not, no probe is needed."""
    sample = abs(data.reshape(-1)[:: data.size // _SAMPLE_SIZE | 1])
    resolved = sample >= peak * (relative_error(data.dtype) / tolerance(data.dtype))
    return bool(2 * np.count_nonzero(resolved) < sample.size)


class Probe:
    def __init__(self, blocks: Blocks) -> None:
        self._lines = blocks.lines
        # A Latin hypercube: along every axis, each target lies in a stretch of its own.
        stretches = np.outer(range(_TARGETS), range(1, 2 * len(blocks.lines), 2)) % _TARGETS
        targets = (2 * stretches + 1) * blocks.steps // (2 * _TARGETS)
        self._corners = targets * [line.down for line in blocks.lines]
        self._starts = np.ravel_multi_index(tuple(self._corners.T), blocks.lengths)[:, None]

    def failing_share(self, block: Block, dtype: DType) -> float:
        """The share of the first filter's results that would fail in a type, zeros aside."""
        norms, is_whole, largest, offsets = (field[block.group, 0] for field in block.summary)
        channels = block.data.reshape(len(block.data), -1)
        peaks = np.maximum(channels.max(-1), -channels.min(-1))
        error = relative_error(dtype) * (peaks * norms).sum()
        sizes = abs(channels.take(self._starts + offsets))
        if is_whole and error < MOST_ROUNDED_ERROR and (sizes == np.rint(sizes)).all():
            return 0
        sums, needed = (sizes * largest).sum(-1), error / tolerance(block.data.dtype)
        undecided = self._corners[(sums > 0) & (sums < needed)]
        return sum(abs(self._result(block, corner)) < needed for corner in undecided) / _TARGETS

    def _result(self, block: Block, corner: Array) -> float:
        lines = zip(corner, self._lines, strict=True)
        window = (slice(first, first + line.span, line.dilation) for first, line in lines)
        return float((block.data[:, *window] * block.filters[0]).sum())
