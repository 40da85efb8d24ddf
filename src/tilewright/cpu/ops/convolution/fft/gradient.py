"""The gradient of the weights: the spectra of the blocks are summed, and transformed back once.

A block joins that sum only if its error is small beside its own products at the middle tap. The
others are done one by one, in float64 or directly.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from tilewright.cpu.gemm.accuracy import least_magnitude, tolerance
from tilewright.cpu.ops.convolution.fft.errors import MOST_ROUNDED_ERROR, relative_error
from tilewright.cpu.ops.convolution.fft.lines import Line
from tilewright.cpu.ops.convolution.fft.patches import correlate_in_float64, windows_holding
from tilewright.cpu.ops.convolution.fft.routine import FftRoutine, Stack
from tilewright.cpu.ops.convolution.fft.threads import share
from tilewright.language.module import F64
from tilewright.operations.intake import Array

_SAMPLE_STEP = 61  # a sample shows at once that most data is not whole


class Gradient(FftRoutine):
    def run(self, *arrays: Any) -> None:
        """Write dw. A task sums one split of the stacks, for some groups."""
        blocks, (dy, x), dw = (
            self._blocks,
            map(self._by_groups, arrays[:2]),
            self._filters(arrays[2]),
        )
        # dy stands where the weights would, dilated by the stride.
        dilated = [Line(a.targets, a.targets, 1, 1, 0, a.down, a.down) for a in blocks.lines]
        parts, splits = np.zeros((blocks.splits, *dw.shape)), blocks.splits
        summed, group_stacks = prod(blocks.stacks[:2]), blocks.stacks[2]

        def work(tasks: Iterator[int]) -> None:
            with self._workspace() as stack_of:
                for split, rest in (divmod(task, group_stacks) for task in tasks):
                    part = parts[split, stack_of(rest).planes[1]]
                    sums = np.zeros(part.shape[:3] + blocks.spectrum, np.complex128)
                    for number in range(split * summed // splits, (split + 1) * summed // splits):
                        stack = stack_of(number * group_stacks + rest)
                        stack.fill(stack.data, x, blocks.lines)
                        stack.fill(stack.results, dy, dilated)
                        self._recompute_failures(stack, part)
                        self._add(stack, sums)
                    lags = np.fft.irfftn(sums, blocks.lengths, range(3, sums.ndim), "ortho")
                    part += lags[:, :, :, *blocks.taps] * self._scale

        share(splits * group_stacks, work)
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
        dtype, rank = self._blocks.dtype, len(self._blocks.lengths)
        x, dy = _rows(stack.data, rank), _rows(stack.results, rank)
        (x_norms, x_fits), (dy_norms, dy_fits) = map(_norms, (x, dy))
        errors = relative_error(dtype) * dy_norms[..., None] * x_norms[..., None, :]
        passes = (errors <= tolerance(dtype) * self._middle_sums(x, dy)).all((-2, -1))
        is_whole = _are_whole(dy[..., ::_SAMPLE_STEP])
        if is_whole.any():
            is_whole = _are_whole(dy) & _are_whole(x) & errors.any((-2, -1))
        for at in map(tuple, np.argwhere(~(passes & x_fits & dy_fits) | is_whole)):
            part[at[2]] += self._block_gradient(
                stack.data[at], stack.results[at], stack.boxes[at[0]]
            )
            x[at] = dy[at] = 0

    def _middle_sums(self, x: Array, dy: Array) -> Array:
        """The sum of the magnitudes of the middle tap's products, as [..., output, input]."""
        middle = [line.taps // 2 * line.dilation for line in self._blocks.lines]
        lag = int(np.ravel_multi_index(middle, self._blocks.lengths))
        x, dy = abs(x[..., lag:]), abs(dy[..., : dy.shape[-1] - lag])
        sums: Array = np.einsum("...op,...ip->...oi", dy, x)
        return sums

    def _block_gradient(self, x: Array, dilated_dy: Array, box: Sequence[range]) -> Array:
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
        blocks, rank = self._blocks, len(self._blocks.lengths)
        x_rows, dy_rows = (_rows(each, rank).astype(F64) for each in (x, dy))
        (x_norms, x_fits), (dy_norms, dy_fits) = map(_norms, (x_rows, dy_rows))
        if not (x_fits and dy_fits):
            return None
        errors = relative_error(F64) * np.outer(dy_norms, x_norms)
        is_whole = _are_whole(x_rows) and _are_whole(dy_rows)
        sums = self._middle_sums(x_rows, dy_rows)
        if not (
            errors <= (MOST_ROUNDED_ERROR if is_whole else tolerance(blocks.dtype) * sums)
        ).all():
            return None
        lags = [[correlate_in_float64(i[None], o[None])[*blocks.taps] for i in x] for o in dy]
        return np.rint(lags) if is_whole else np.array(lags)


def _rows(blocks: Array, rank: int) -> Array:
    """A view of the blocks with each channel's last `rank` axes as one row."""
    return blocks.reshape(*blocks.shape[:-rank], -1)


def _are_whole(rows: Array) -> Array:
    """Whether each block holds only whole numbers, in all its channels."""
    return np.asarray((rows == np.rint(rows)).all((-2, -1)))


def _norms(rows: Array) -> tuple[Array, Array]:
    """The L2 norm of each channel's row, and whether all channels' squares are well in range."""
    squares, limit = np.einsum("...p,...p", rows, rows), np.finfo(rows.dtype).max ** 0.9
    fits = (squares > least_magnitude(rows.dtype)) & (squares < limit)
    if not fits.all():
        fits |= ~rows.any(-1)
    return np.sqrt(squares, dtype=F64), fits.all(-1)
