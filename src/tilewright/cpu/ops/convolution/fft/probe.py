"""A trial of the check on a few targets of a block, which predicts whether it will pass.

It decides only how the results are found, so a wrong guess costs time and no accuracy.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.cpu.gemm.accuracy import tolerance
from tilewright.cpu.ops.convolution.fft.blocks import Blocks
from tilewright.cpu.ops.convolution.fft.check import SAMPLES, Check, FilterSummary
from tilewright.cpu.ops.convolution.fft.errors import relative_error
from tilewright.cpu.ops.convolution.fft.filling import Slices
from tilewright.language.module import DType
from tilewright.language.target import Target
from tilewright.operations.intake import Array

_SAMPLE_SIZE = 61


class Block(NamedTuple):
    """One box of one image and group."""

    data: Array  # with zeros for what is not finite
    given: Array | None  # the data as it was, if its stack had any such values
    results: Array  # its targets alone
    box: Slices
    filters: Array
    summary: FilterSummary  # from its group on

    @property
    def targets(self) -> Slices:
        return tuple(slice(0, size) for size in self.results.shape[1:])


def is_outlier(peak: float, data: Array) -> bool:
    """Whether the peak's error could drown most of a sample. If not, no probe is needed."""
    sample = abs(data.reshape(-1)[:: data.size // _SAMPLE_SIZE | 1])
    resolved = sample >= peak * (relative_error(data.dtype) / tolerance(data.dtype))
    return bool(2 * np.count_nonzero(resolved) < sample.size)


class Probe:
    """Sums a few results directly, and checks them as if a transform in some type had made them."""

    def __init__(self, blocks: Blocks, dtype: DType, target: Target) -> None:
        diagonal = tuple(step // SAMPLES for step in blocks.steps)
        self._check, self._dtype = Check(blocks, dtype, target, diagonal), dtype
        self._windows = [
            [line.window(i * step) for line, step in zip(blocks.lines, diagonal, strict=True)]
            for i in range(SAMPLES)
        ]

    def failing_share(self, block: Block) -> float:
        """The share of the first filter's results that would fail. Zeros do not count."""
        sums = [(block.data[:, *window] * block.filters[0]).sum() for window in self._windows]
        data, results = block.data[None, None, None], np.array([[[[sums]]]], self._dtype)
        _, failed = self._check(data, results, [(SAMPLES, 1)], block.summary)
        return float((failed[..., 0] & (results != 0)).mean())
