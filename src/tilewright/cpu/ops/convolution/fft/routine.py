"""What all directions share: stacks of blocks, each read with its halo and transformed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from tilewright.cpu.context import Context
from tilewright.cpu.ops.convolution.fft.blocks import Blocks, slices
from tilewright.cpu.ops.convolution.fft.filling import Slices, fill, shape_of
from tilewright.cpu.ops.convolution.fft.patches import Patches
from tilewright.cpu.threading.pool import pool
from tilewright.kernels.lines import Line
from tilewright.operations.intake import Array
from tilewright.runtime import scratch
from tilewright.runtime.routine import Routine


class Stack(NamedTuple):
    """Some boxes, images and groups, with room for them: [box, image, group, channel, ...]."""

    boxes: list[Slices]
    planes: Slices  # the images and the groups
    data: Array
    results: Array  # or dy, for the gradient of the weights
    sources: Array  # this and the rest are spectra
    targets: Array
    products: Array

    def fill(self, reals: Array, array: Array, lines: Sequence[Line]) -> None:
        for block, box in zip(reals, self.boxes, strict=True):
            fill(block, array[self.planes], lines, box)


class FftRoutine(Routine):
    def __init__(self, blocks: Blocks, context: Context) -> None:
        self._blocks, self._context, self._patches = blocks, context, Patches(blocks, context)
        self._boxes, self._stacks = slices(blocks.boxes), slices(blocks.stacks)
        self._geometry = blocks.operation.geometry
        self._logical_axes = (0, 1, *(2 + axis for axis in blocks.axes))
        self._outer_axes = [i for i in range(-len(blocks.axes), -1) if blocks.lengths[i] > 1]
        self._complex = np.result_type(blocks.dtype, np.complex64)
        # Each transform divides by this: only with `norm="ortho"` does NumPy stay in float32.
        self._scale = sqrt(prod(blocks.lengths))

    @property
    def scratch_bytes(self) -> int:
        return self._blocks.shared_bytes + pool.threads * self._blocks.thread_bytes

    @contextmanager
    def _workspace(self) -> Iterator[Callable[[Slices], Stack]]:
        """One thread's memory, as a function from a box of `Blocks.stacks` to its stack."""
        blocks, (inputs, outputs) = self._blocks, self._blocks.channels
        kinds = [(count, blocks.lengths, blocks.dtype) for count in (inputs, outputs)]
        kinds += [(count, blocks.spectrum, self._complex) for count in (inputs, outputs, outputs)]
        room = blocks.stacks.volume * prod(blocks.spectrum) * self._complex.itemsize
        memory = scratch.borrow(room * sum(channels for channels, _, _ in kinds))

        def stack_of(chosen: Slices) -> Stack:
            arrays, offset = list[Array](), 0
            for channels, space, dtype in kinds:
                shape = (*shape_of(chosen), channels, *space)
                arrays.append(np.ndarray(shape, dtype, memory, offset))
                offset += room * channels
            if inputs == outputs == 1 and not blocks.is_gradient:  # in place, to spare the cache
                arrays[3] = arrays[2]
            return Stack(self._boxes[chosen[0]], chosen[1:], *arrays)

        yield stack_of
        scratch.give_back(memory)

    def _transform(self, reals: Array, spectra: Array) -> None:
        np.fft.rfft(reals, norm="ortho", out=spectra)
        for axis in self._outer_axes:
            np.fft.fft(spectra, axis=axis, norm="ortho", out=spectra)

    def _by_groups(self, data: Array) -> Array:
        """A view of the data as [image, group, channel, ...]."""
        view = self._geometry.layout.view(data).transpose(self._logical_axes)
        return view.reshape(len(view), self._geometry.groups, -1, *view.shape[2:])

    def _filters(self, w: Array) -> Array:
        """A view of the weights as [group, output, input, ...]."""
        view = self._geometry.weights_layout.view(w).transpose(self._logical_axes)
        return view.reshape(self._geometry.groups, -1, *view.shape[1:])
