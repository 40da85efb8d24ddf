"""The gradient of the weights: the spectra of the blocks are summed, and transformed back once.

A block joins that sum only if its error is small beside its own products at the middle tap. The
others are done one by one, in float64 or directly.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.cpu.gemm.accuracy import least_magnitude, tolerance
from tilewright.cpu.ops.convolution.fft.errors import MOST_ROUNDED_ERROR, relative_error
from tilewright.cpu.ops.convolution.fft.filling import Slices
from tilewright.cpu.ops.convolution.fft.patches import correlate_in_float64, windows_holding
from tilewright.cpu.ops.convolution.fft.routine import FftRoutine, Stack
from tilewright.cpu.ops.convolution.fft.threads import share
from tilewright.kernels.lines import Line
from tilewright.language.module import F64
from tilewright.operations.intake import Array

_SAMPLE_STEP = 61  # a sample shows at once that most data is not whole


class Gradient(FftRoutine):
    def run(self, *arrays: Any) -> None:
        """Write dw. A task sums one split of the stacks, for some groups."""
        blocks, (dy, x) = self._blocks, map(self._by_groups, arrays[:2])
        dw, splits, count = self._filters(arrays[2]), blocks.splits, blocks.groups.boxes
        # dy stands where the weights would, dilated by the stride.
        dilated = [Line(a.outputs, a.outputs, stride=a.stride, up=a.stride) for a in blocks.lines]
        parts = np.zeros((splits, *dw.shape))

        def work(tasks: Iterator[tuple[int, ...]]) -> None:
            with self._workspace() as stack_of:
                for split, first in tasks:
                    stacks = self._stacks[first::count]  # those of the same groups
                    start, stop = (i * len(stacks) // splits for i in (split, split + 1))
                    part = parts[split, stacks[0][2]]
                    sums = np.zeros(part.shape[:3] + blocks.spectrum, np.complex128)
                    for stack in map(stack_of, stacks[start:stop]):
                        stack.fill(stack.data, x, blocks.lines)
                        stack.fill(stack.results, dy, dilated)
                        self._recompute_failures(stack, part)
                        self._add(stack, sums)
                    lags = np.fft.irfftn(sums, blocks.lengths, range(3, sums.ndim), "ortho")
                    part += lags[:, :, :, *blocks.taps] * self._scale

        share(list(np.ndindex(splits, count)), work)
        with np.errstate(all="ignore"):
            dw[...] = parts.sum(0)

    def _add(self, stack: Stack, sums: Array) -> None:
        self._transform(stack.data, stack.sources)
        self._transform(stack.results, stack.targets)
        np.conjugate(stack.targets, stack.targets)
        for i in range(self._blocks.channels[0]):
            np.multiply(stack.sources[:, :, :, i : i + 1], stack.targets, stack.products)
            each = stack.products.reshape(-1, *stack.products.shape[2:])
            sums[:, :, i] += each[0] if len(each) == 1 else each.sum(0)

    def _recompute_failures(self, stack: Stack, part: Array) -> None:
        """Add the share of the blocks that fail to the part, and leave zeros in their place."""
        x, dy = self._rows(stack.data), self._rows(stack.results)
        errors, passes = self._estimate(x, dy)
        is_whole = _are_whole(dy[..., ::_SAMPLE_STEP])
        if is_whole.any():
            is_whole = _are_whole(dy) & _are_whole(x) & errors.any((-2, -1))
        for at in map(tuple, np.argwhere(~passes | is_whole)):
            part[at[2]] += self._block_gradient(
                stack.data[at], stack.results[at], stack.boxes[at[0]]
            )
            x[at] = dy[at] = 0

    def _estimate(self, x: Array, dy: Array) -> tuple[Array, Array]:
        """The transforms' errors in the rows' type, [..., output, input], and which blocks pass.

        The errors are NaN where the magnitudes are too extreme to tell.
        """
        errors = relative_error(x.dtype) * _norms(dy)[..., None] * _norms(x)[..., None, :]
        middle = [line.taps // 2 * line.dilation for line in self._blocks.lines]
        lag = int(np.ravel_multi_index(middle, self._blocks.lengths))
        sums = np.einsum(
            "...op,...ip->...oi", abs(dy[..., : dy.shape[-1] - lag]), abs(x[..., lag:])
        )
        return errors, (errors <= tolerance(self._blocks.dtype) * sums).all((-2, -1))

    def _block_gradient(self, x: Array, dilated_dy: Array, box: Slices) -> Array:
        """One block's share, as [output, input, ...]. It overwrites the arrays."""
        blocks, patches = self._blocks, self._patches
        dy = dilated_dy[:, *blocks.places(box)]
        total = np.zeros((len(dy), len(x), *(line.taps for line in blocks.lines)))

        def sum_directly(targets: Array) -> None:
            for patch in patches.covering(targets):
                np.add(total, patches.gradient(x, dy, patch), total)
                dy[:, *patch] = 0

        is_not_finite = ~np.isfinite(x)
        sum_directly(windows_holding(is_not_finite, blocks.lines, dy.shape[1:]) | ~np.isfinite(dy))
        x[is_not_finite] = 0
        if (lags := self._try_in_float64(x, dilated_dy)) is not None:
            return total + lags
        sum_directly(dy != 0)
        return total

    def _try_in_float64(self, x: Array, dy: Array) -> Array | None:
        """One block's share by a transform in float64, or None if even that is too rough."""
        x_rows, dy_rows = (self._rows(each).astype(F64) for each in (x, dy))
        errors, passes = self._estimate(x_rows, dy_rows)
        is_whole = _are_whole(x_rows) and _are_whole(dy_rows)
        if not ((errors <= MOST_ROUNDED_ERROR).all() if is_whole else passes):
            return None
        taps = self._blocks.taps
        lags = [[correlate_in_float64(i[None], o[None])[*taps] for i in x] for o in dy]
        return np.rint(lags) if is_whole else np.array(lags)

    def _rows(self, blocks: Array) -> Array:
        """A view of some blocks with each channel as one row."""
        return blocks.reshape(*blocks.shape[: -len(self._blocks.lengths)], -1)


def _are_whole(rows: Array) -> Array:
    """Whether each block holds only whole numbers, in all its channels."""
    return np.asarray((rows == np.rint(rows)).all((-2, -1)))


def _norms(rows: Array) -> Array:
    """The L2 norm of each channel's row, or NaN if its squares are not well in range."""
    squares, limit = np.einsum("...p,...p", rows, rows), np.finfo(rows.dtype).max ** 0.9
    fits = (squares > least_magnitude(rows.dtype)) & (squares < limit)
    if not fits.all():
        fits |= ~rows.any(-1)
    return np.where(fits, np.sqrt(squares, dtype=F64), np.nan)
