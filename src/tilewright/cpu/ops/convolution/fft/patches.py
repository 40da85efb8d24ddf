"""Slower ways to get parts of a block right: a direct kernel on patches, or a float64 transform.

A block's data is [channel, ...], with its halo and its padding. Its targets are counted from 0.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import reduce
from itertools import compress
from math import prod

import numpy as np

from tilewright.cpu.context import Context
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.fft.blocks import Blocks, slices
from tilewright.cpu.ops.convolution.fft.filling import Slices, shape_of
from tilewright.errors import UnsupportedError
from tilewright.kernels.grids import Grid
from tilewright.kernels.lines import Line
from tilewright.language.values import ceil_div
from tilewright.operations.convolution import Conv, ConvBackwardWeights, Convolution
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.intake import Array
from tilewright.operations.specs import spec_of
from tilewright.runtime.routine import Routine

_LEAST_CYCLES = 40 * rates.NUMPY_CALL  # of a patch, so that the calls around its kernel pay
_LEAST_TARGETS, _ROW = 768, 64  # enough for a few register tiles
_NEARLY_ALL = 0.6


class Patches:
    """Runs direct kernels on parts of a block."""

    def __init__(self, blocks: Blocks, context: Context) -> None:
        self._operation, self._lines, self._context = blocks.operation, blocks.lines, context
        self._routines: dict[Hashable, Routine] = {}
        self._taps = prod(line.taps for line in blocks.lines)
        self.product_cycles = rates.FMA / context.machine.target.lanes(blocks.dtype)
        target_cycles = self._taps * prod(blocks.channels) * self.product_cycles
        targets = max(_LEAST_TARGETS, int(_LEAST_CYCLES / target_cycles))
        self._steps = [min(blocks.steps[-1], _ROW), *[1] * (len(blocks.steps) - 1)][::-1]
        for axis in (*reversed(range(len(blocks.steps) - 1)), -1):
            more = ceil_div(targets, prod(self._steps))
            self._steps[axis] = min(blocks.steps[axis], self._steps[axis] * more)

    def products(self, patch: Slices) -> int:
        """The number of products in a patch's direct sums, for one input and one output."""
        return self._taps * prod(shape_of(patch))

    def covering(self, marked: Array) -> list[Slices]:
        """The patches that hold a marked target, in any channel. No two overlap.

        If nearly all do, the whole is one patch, since a kernel is quicker on a large one.
        """
        shape = marked.shape[1:]
        for axis, step in enumerate((len(marked), *self._steps)):
            starts = range(0, marked.shape[axis], step)
            parts = (marked[*[slice(None)] * axis, first : first + step] for first in starts)
            marked = np.concatenate([part.any(axis, keepdims=True) for part in parts], axis)
        if marked.mean() > _NEARLY_ALL:
            return [tuple(slice(0, size) for size in shape)]
        return list(compress(slices(Grid(shape, tuple(self._steps))), marked.flat))

    def correlate(self, data: Array, filters: Array, targets: Array, patch: Slices) -> None:
        """Write a patch of the targets."""
        x, y = data[None, :, *self._sources(patch)], targets[None, :, *patch]
        self._run(lambda **window: Conv(x, filters, out=y, **window), x, filters, y)

    def gradient(self, data: Array, targets: Array, patch: Slices) -> Array:
        """A patch's share in the gradient of the filters. Here the targets are dy."""
        x, dy = data[None, :, *self._sources(patch)], targets[None, :, *patch]
        dw = np.empty((len(targets), len(data), *(line.taps for line in self._lines)), x.dtype)
        self._run(
            lambda **window: ConvBackwardWeights(dy, x, dw.shape, out=dw, **window), dy, x, dw
        )
        return dw

    def store(self, results: Array, target: Array) -> None:
        """Write a block's results to their place, rounded to its type."""
        (whole,) = self._operation.outputs.values()
        if whole.quantization is None:
            target[...] = results
            return
        if (key := (results.shape, results.strides, target.strides)) not in self._routines:
            out = spec_of("y", target)._changed(quantization=whole.quantization)
            narrowing = Elementwise(results, rounding=self._operation.rounding, out=out)
            self._routines[key] = self._context.plan(narrowing)._routine
        self._routines[key].run(results, target)

    def _sources(self, patch: Slices) -> Iterator[slice]:
        for line, targets in zip(self._lines, patch, strict=True):
            first = targets.start * line.stride
            yield slice(first, first + line.positions(targets.stop - targets.start))

    def _run(self, describe: Callable[..., Convolution], *arrays: Array) -> None:
        key = tuple((array.shape, array.strides) for array in arrays)
        if key not in self._routines:
            stride, dilation = zip(*((a.stride, a.dilation) for a in self._lines), strict=True)
            self._routines[key] = direct(describe(stride=stride, dilation=dilation), self._context)
        self._routines[key].run(*arrays)


def direct(operation: Convolution, context: Context) -> Routine:
    """A loaded routine that sums directly: the reference, for a window that no kernel takes."""
    try:
        plan = context.engine.plans(operation._replace(algorithm="direct"))[0]
    except UnsupportedError:
        plan = context.engine.plans(operation._replace(algorithm="reference"))[0]
    plan._routine.load()
    return plan._routine


def windows_holding(marked: Array, lines: Sequence[Line], extent: Sequence[int]) -> Array:
    """A mask of the targets whose window holds a marked element of the data, in any channel."""
    marked = np.asarray(reduce(np.logical_or, marked))
    for axis, (line, count) in enumerate(zip(lines, extent, strict=True)):
        marked, taps = marked.swapaxes(0, axis), 1
        while more := min(taps, line.taps - taps):
            shift = more * line.dilation
            marked, taps = marked[:-shift] | marked[shift:], taps + more
        marked = marked[: count * line.stride : line.stride].swapaxes(0, axis)
    return marked


def correlate_in_float64(data: Array, filters: Array) -> Array:
    """The circular correlation of each channel of the data with one of the filters, summed."""
    shape, axes = data.shape[1:], range(data.ndim - 1)
    total = np.zeros((*shape[:-1], shape[-1] // 2 + 1), np.complex128)
    for x, w in zip(data, filters, strict=True):
        spectrum = np.fft.rfftn(w.astype(np.float64), shape, axes)
        np.conjugate(spectrum, spectrum)
        spectrum *= np.fft.rfftn(x.astype(np.float64), out=np.empty_like(total))
        total += spectrum
    results: Array = np.fft.irfftn(total, shape, axes)
    return results
