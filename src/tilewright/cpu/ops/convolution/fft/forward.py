"""The forward pass and its adjoint, by overlap-save. What fails its check is recomputed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.fft.blocks import slices
from tilewright.cpu.ops.convolution.fft.check import Check, FilterSummary
from tilewright.cpu.ops.convolution.fft.filling import Slices, shape_of
from tilewright.cpu.ops.convolution.fft.patches import correlate_in_float64, direct, windows_holding
from tilewright.cpu.ops.convolution.fft.probe import Block, Probe, is_outlier
from tilewright.cpu.ops.convolution.fft.routine import FftRoutine, Stack
from tilewright.cpu.ops.convolution.fft.threads import share
from tilewright.kernels.grids import Grid
from tilewright.language.module import F64, DType
from tilewright.lazy import lazy
from tilewright.operations.intake import Array
from tilewright.runtime import scratch
from tilewright.runtime.routine import Routine

_FLOAT64_PASSES = 60  # of NumPy over a block, for three transforms of about 20 rounds
# Transforms are left out if such a share of their results would fail: the first, and the retry.
_MOST_FAILING, _MOST_FAILING_IN_FLOAT64 = 0.5, 0.2


class Forward(FftRoutine):
    def load(self) -> None:
        self._check.program.load()

    def run(self, *arrays: Any) -> None:
        source, w, target = arrays
        blocks, w = self._blocks, self._filters(w)
        if blocks.operation._is_adjoint:
            w = np.flip(w.swapaxes(1, 2), tuple(range(3, w.ndim)))
        w = np.ascontiguousarray(w, blocks.dtype)
        if not np.isfinite(w).all():  # every block would fail
            self._all_direct.run(*arrays)
            return
        source, target = self._by_groups(source), self._by_groups(target)
        memory, summary = scratch.borrow(blocks.shared_bytes), FilterSummary.of(w, blocks)
        spectra = self._spectra_of_filters(w, memory)

        def work(tasks: Iterator[Slices]) -> None:
            with self._workspace() as stack_of:
                for stack in map(stack_of, tasks):
                    stack.fill(stack.data, source, blocks.lines)
                    self._correlate(stack, w, spectra, summary)
                    for box, results in zip(stack.boxes, stack.results, strict=True):
                        own = target[*stack.planes, :, *box]
                        self._patches.store(results[..., *blocks.places(box)], own)

        share(self._stacks, work)
        scratch.give_back(memory)

    def _correlate(self, stack: Stack, w: Array, spectra: Array, summary: FilterSummary) -> None:
        data, groups, members = stack.data, stack.planes[1], stack.data.shape[:3]
        peak = max(data.max(), -data.min())
        given = None if np.isfinite(peak) else _set_aside_what_is_not_finite(data)

        def block_at(at: tuple[int, ...]) -> Block:
            box, group = stack.boxes[at[0]], groups.start + at[2]
            results = stack.results[at][:, *self._blocks.places(box)]
            own = None if given is None else given[at]
            return Block(
                data[at], own, results, box, w[group], summary.of_groups(slice(group, None))
            )

        if is_outlier(peak, data) and all(
            self._is_predicted_to_fail(block_at(at)) for at in np.ndindex(members)
        ):
            for block in map(block_at, np.ndindex(members)):
                self._sum_directly(block, [block.targets])
            return
        self._transform(data, stack.sources)
        _multiply(stack, spectra[groups])
        self._transform_back(stack.targets, stack.results)
        extents = map(shape_of, stack.boxes)
        has_failed, failed = self._check(data, stack.results, extents, summary.of_groups(groups))
        if given is not None:
            has_failed |= ~np.isfinite(given).reshape(*members, -1).all(-1)
        for at in map(tuple, np.argwhere(has_failed).tolist()):
            self._recompute(block_at(at), failed[at])

    def _is_predicted_to_fail(self, block: Block) -> bool:
        """Whether most of a block would be summed directly, whatever transforms were tried."""
        fails = self._probes[block.data.dtype].failing_share(block) >= _MOST_FAILING
        return fails and not self._suits_float64(block, [block.targets])

    def _recompute(self, block: Block, failed: Array) -> None:
        """Recompute a block's failed results.

        Windows of zeros or with a NaN need no sums, and a wider transform may spare many.
        """
        patches, data, results = self._patches, block.data, block.results
        failed = failed[:, *block.targets]

        def reads(marked: Array) -> Array:
            return windows_holding(marked, self._blocks.lines, results.shape[1:])

        if failed.any():
            has_data = reads(data != 0)
            if self._suits_float64(block, patches.covering(failed & has_data)):
                failed = self._retry_in_float64(block)[:, *block.targets]
            failed &= has_data
            np.copyto(results, 0, where=~has_data)
        if block.given is not None:
            has_nan = reads(np.isnan(block.given))
            failed = (failed | reads(np.isinf(block.given))) & ~has_nan
            np.copyto(results, np.nan, where=has_nan)
        self._sum_directly(block, patches.covering(failed))

    def _sum_directly(self, block: Block, patches: list[Slices]) -> None:
        data = block.data if block.given is None else block.given
        for patch in patches:
            self._patches.correlate(data, block.filters, block.results, patch)

    def _suits_float64(self, block: Block, failed: list[Slices]) -> bool:
        """Whether a wider transform is quicker than summing the patches, and likely to pass."""
        transforms = _FLOAT64_PASSES * block.data[0].size * F64.itemsize / rates.NUMPY_BYTES
        return (
            block.data.dtype != F64
            and sum(map(self._patches.products, failed)) * self._patches.product_cycles > transforms
            and self._probes[F64].failing_share(block) < _MOST_FAILING_IN_FLOAT64
        )

    def _retry_in_float64(self, block: Block) -> Array:
        """Write all the results again, and return those that still fail."""
        blocks, (inputs, outputs) = self._blocks, self._blocks.channels
        filters = np.zeros((outputs, inputs, *(line.span for line in blocks.lines)))
        filters[:, :, *blocks.taps] = block.filters
        results = np.array([correlate_in_float64(block.data, own) for own in filters])
        data, stacked = block.data[None, None, None], results[None, None, None]
        _, failed = self._wide_check(data, stacked, [shape_of(block.box)], block.summary)
        block.results[...] = results[:, *blocks.places(block.box)]
        return failed.reshape(failed.shape[3:])

    @lazy
    def _check(self) -> Check:
        return Check(self._blocks, self._blocks.dtype, self._context.machine.target)

    @lazy
    def _wide_check(self) -> Check:
        return Check(self._blocks, F64, self._context.machine.target)

    @lazy
    def _probes(self) -> dict[DType, Probe]:
        blocks, target = self._blocks, self._context.machine.target
        return {dtype: Probe(blocks, dtype, target) for dtype in {blocks.dtype, F64}}

    @lazy
    def _all_direct(self) -> Routine:
        return direct(self._blocks.operation, self._context)

    def _spectra_of_filters(self, w: Array, memory: Array) -> Array:
        """The spectra as [group, output, input, ...], conjugated so that products correlate.

        Each axis transforms only the lines that are not still zero.
        """
        blocks = self._blocks
        spectra: Array = np.ndarray(w.shape[:3] + blocks.spectrum, self._complex, memory)
        *across, along = blocks.taps

        def work(tasks: Iterator[Slices]) -> None:
            for groups, inputs, strip in tasks:
                chosen, columns = np.s_[groups, :, inputs.start], np.s_[..., strip]
                rows = np.zeros((*w[chosen].shape[:-1], blocks.lengths[-1]), blocks.dtype)
                rows[..., along] = w[chosen]
                rows = np.fft.rfft(rows * self._scale, norm="ortho")
                spectrum = spectra[chosen][columns]
                spectrum.fill(0)
                spectrum[:, :, *across] = rows[columns].conj()
                for axis in reversed(self._outer_axes):
                    lines = spectrum[:, :, *blocks.taps[:axis]]
                    np.fft.ifft(lines, axis=axis, norm="ortho", out=lines)

        share(slices(blocks.groups.times(Grid.each(w.shape[2])).times(blocks.strips)), work)
        return spectra

    def _transform_back(self, spectra: Array, reals: Array) -> None:
        for axis in self._outer_axes:
            np.fft.ifft(spectra, axis=axis, norm="ortho", out=spectra)
        np.fft.irfft(spectra, reals.shape[-1], norm="ortho", out=reals)


def _set_aside_what_is_not_finite(data: Array) -> Array:
    """Replace NaN and infinity by zeros, and return a copy of the data as it was."""
    given = data.copy()
    np.copyto(data, 0, where=~np.isfinite(data))
    return given


def _multiply(stack: Stack, filters: Array) -> None:
    """targets[o] = sum over i of sources[i] * filters[o, i], in each group."""
    np.multiply(stack.sources[:, :, :, :1], filters[:, :, 0], stack.targets)
    for i in range(1, filters.shape[2]):
        np.multiply(stack.sources[:, :, :, i : i + 1], filters[:, :, i], stack.products)
        np.add(stack.targets, stack.products, stack.targets)
