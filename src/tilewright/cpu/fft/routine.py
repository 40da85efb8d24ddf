"""Overlap-save: each block is read with its halo, transformed, multiplied and transformed back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np

from tilewright.cpu import scratch
from tilewright.cpu.fft.blocks import Blocks
from tilewright.cpu.fft.lines import Line, fill
from tilewright.cpu.fft.threads import share
from tilewright.cpu.pool import pool
from tilewright.language.values import ceil_div
from tilewright.lazy import lazy
from tilewright.operations.intake import Array
from tilewright.runtime.routine import Routine


class _NotFinite(Exception):
    """One NaN or infinity spoils its whole block, where the definition spoils only its windows."""


class _Stack(NamedTuple):
    """Some boxes, images and groups, with room for them: [box, image, group, channel, ...]."""

    boxes: list[list[range]]
    planes: tuple[slice, slice]
    reals: Array
    sources: Array  # this and the rest are spectra
    targets: Array
    products: Array


class FftRoutine(Routine):
    def __init__(self, blocks: Blocks, exact: Callable[[], Routine]) -> None:
        """`exact` builds what runs instead when a result is not finite."""
        self._blocks, self._build_exact = blocks, exact
        self._geometry = blocks.operation.geometry
        self._logical_axes = (0, 1, *(2 + axis for axis in blocks.axes))
        self._outer_axes = [i for i in range(-len(blocks.axes), -1) if blocks.lengths[i] > 1]
        self._complex = np.result_type(blocks.dtype, np.complex64)
        self._taps = [slice(0, line.span, line.dilation) for line in blocks.lines]
        # Each transform divides by this: only with `norm="ortho"` does NumPy stay in float32.
        self._scale = sqrt(prod(blocks.lengths))

    @property
    def scratch_bytes(self) -> int:
        return self._blocks.shared_bytes + pool.threads * self._blocks.own_bytes

    def run(self, *arrays: Any) -> None:
        try:
            (self._find_gradient if self._blocks.is_gradient else self._correlate)(*arrays)
        except _NotFinite:
            self._exact.run(*arrays)

    @lazy
    def _exact(self) -> Routine:
        routine = self._build_exact()
        routine.load()
        return routine

    def _correlate(self, source: Array, w: Array, target: Array) -> None:
        blocks, source, target = self._blocks, self._by_groups(source), self._by_groups(target)
        filters_memory = scratch.borrow(blocks.shared_bytes)
        filters = self._spectra_of_filters(w, filters_memory)

        def work(numbers: Iterator[int]) -> None:
            with self._workspace() as stack_of:
                for stack in map(stack_of, numbers):
                    self._read(stack, source, blocks.lines, stack.sources)
                    _multiply(stack, filters[stack.planes[1]])
                    self._write(stack, target)

        share(prod(blocks.stacks), work)
        scratch.give_back(filters_memory)

    def _spectra_of_filters(self, w: Array, memory: Array) -> Array:
        """[group, output, input, ...], conjugated so that products correlate.

        Each axis transforms only the lines that are not still zero.
        """
        blocks, w = self._blocks, self._filters(w)
        if blocks.operation._is_adjoint:
            w = np.flip(w.swapaxes(1, 2), tuple(range(3, w.ndim)))
        spectra: Array = np.ndarray(w.shape[:3] + blocks.spectrum, self._complex, memory)
        (*across, along), tasks = self._taps, (blocks.stacks[2], w.shape[2], blocks.filter_strips)
        step, width = blocks.stack[2], ceil_div(blocks.spectrum[-1], blocks.filter_strips)

        def work(numbers: Iterator[int]) -> None:
            for part, i, strip in (np.unravel_index(number, tasks) for number in numbers):
                chosen = np.s_[part * step : (part + 1) * step, :, i]
                columns = np.s_[..., strip * width : (strip + 1) * width]
                rows = np.zeros((*w[chosen].shape[:-1], blocks.lengths[-1]), blocks.dtype)
                rows[..., along] = w[chosen]
                rows = np.fft.rfft(rows * self._scale, norm="ortho")
                spectrum = spectra[chosen][columns]
                spectrum.fill(0)
                spectrum[:, :, *across] = rows[columns].conj()
                for axis in reversed(self._outer_axes):
                    lines = spectrum[:, :, *self._taps[:axis]]
                    np.fft.ifft(lines, axis=axis, norm="ortho", out=lines)

        share(prod(tasks), work)
        return spectra

    def _find_gradient(self, dy: Array, x: Array, dw: Array) -> None:
        """A task sums the spectra of one split of the stacks, for some groups."""
        blocks, dy, x, dw = self._blocks, self._by_groups(dy), self._by_groups(x), self._filters(dw)
        # dy stands where the weights would, spread out by the stride.
        spread = [Line(a.targets, a.targets, 1, 1, 0, a.down, a.down) for a in blocks.lines]
        parts, splits = np.empty((blocks.splits, *dw.shape)), blocks.splits
        summed, apart = prod(blocks.stacks[:2]), blocks.stacks[2]

        def work(tasks: Iterator[int]) -> None:
            with self._workspace() as stack_of:
                for split, rest in (divmod(task, apart) for task in tasks):
                    groups = stack_of(rest).planes[1]
                    sums = np.zeros(dw[groups].shape[:3] + blocks.spectrum, np.complex128)
                    for number in range(split * summed // splits, (split + 1) * summed // splits):
                        add(stack_of(number * apart + rest), sums)
                    lags = np.fft.irfftn(sums, blocks.lengths, range(3, sums.ndim), "ortho")
                    parts[split, groups] = _finite(lags[:, :, :, *self._taps]) * self._scale

        def add(stack: _Stack, sums: Array) -> None:
            self._read(stack, x, blocks.lines, stack.sources)
            self._read(stack, dy, spread, stack.targets)
            np.conjugate(stack.targets, stack.targets)
            for i in range(blocks.channels[0]):
                np.multiply(stack.sources[:, :, :, i : i + 1], stack.targets, stack.products)
                each = stack.products.reshape(-1, *stack.products.shape[2:])
                sums[:, :, i] += each[0] if len(each) == 1 else each.sum(0)

        share(splits * apart, work)
        with np.errstate(over="ignore"):
            dw[...] = parts.sum(0)

    @contextmanager
    def _workspace(self) -> Iterator[Callable[[int], _Stack]]:
        """One thread's memory, as a function from a stack's number to the stack."""
        blocks, (inputs, outputs) = self._blocks, self._blocks.channels
        kinds = [(max(inputs, outputs), blocks.lengths, blocks.dtype)]
        kinds += [(count, blocks.spectrum, self._complex) for count in (inputs, outputs, outputs)]
        room = prod(blocks.stack) * prod(blocks.spectrum) * self._complex.itemsize
        memory = scratch.borrow(room * sum(channels for channels, _, _ in kinds))

        def stack_of(number: int) -> _Stack:
            places = zip(np.unravel_index(number, blocks.stacks), blocks.stack, strict=True)
            boxes, *planes = (slice(place * step, (place + 1) * step) for place, step in places)
            chosen = [
                range(size)[s] for size, s in zip(blocks.whole, (boxes, *planes), strict=True)
            ]
            arrays, offset = list[Array](), 0
            for channels, space, dtype in kinds:
                shape = (*map(len, chosen), channels, *space)
                arrays.append(np.ndarray(shape, dtype, memory, offset))
                offset += room * channels
            if inputs == outputs == 1 and not blocks.is_gradient:  # in place, to spare the cache
                arrays[2] = arrays[1]
            return _Stack(list(map(blocks.box, chosen[0])), (planes[0], planes[1]), *arrays)

        yield stack_of
        scratch.give_back(memory)

    def _read(self, stack: _Stack, array: Array, lines: Sequence[Line], spectra: Array) -> None:
        reals = stack.reals[:, :, :, : spectra.shape[3]]
        for block, box in zip(reals, stack.boxes, strict=True):
            fill(block, array[stack.planes], lines, box)
        np.fft.rfft(reals, norm="ortho", out=spectra)
        for axis in self._outer_axes:
            np.fft.fft(spectra, axis=axis, norm="ortho", out=spectra)

    def _write(self, stack: _Stack, target: Array) -> None:
        """Transform back. Each axis drops the places that wrapped around before the next starts."""
        blocks, spectra = self._blocks, stack.targets
        reals = stack.reals[:, :, :, : spectra.shape[3]]
        kept = [
            slice(0, n * a.down, a.down) for n, a in zip(blocks.steps, blocks.lines, strict=True)
        ]
        for axis in self._outer_axes:
            np.fft.ifft(spectra, axis=axis, norm="ortho", out=spectra)
            index: Any = (..., kept[axis], *[slice(None)] * (-1 - axis))
            spectra, reals = spectra[index], reals[index]
        np.fft.irfft(spectra, blocks.lengths[-1], norm="ortho", out=reals)
        for block, box in zip(_finite(reals)[..., kept[-1]], stack.boxes, strict=True):
            place = target[*stack.planes, :, *(slice(each.start, each.stop) for each in box)]
            place[...] = block[..., *map(slice, map(len, box))]

    def _by_groups(self, data: Array) -> Array:
        """A view as [image, group, channel, ...]."""
        view = self._geometry.layout.view(data).transpose(self._logical_axes)
        return view.reshape(len(view), self._geometry.groups, -1, *view.shape[2:])

    def _filters(self, w: Array) -> Array:
        """A view as [group, output, input, ...]."""
        view = self._geometry.weights_layout.view(w).transpose(self._logical_axes)
        return view.reshape(self._geometry.groups, -1, *view.shape[1:])


def _multiply(stack: _Stack, filters: Array) -> None:
    """targets[o] = sum over i of sources[i] * filters[o, i], in each group."""
    np.multiply(stack.sources[:, :, :, :1], filters[:, :, 0], stack.targets)
    for i in range(1, filters.shape[2]):
        np.multiply(stack.sources[:, :, :, i : i + 1], filters[:, :, i], stack.products)
        np.add(stack.targets, stack.products, stack.targets)


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise _NotFinite
    return values
