"""How a convolution is cut into blocks that are transformed one by one, and what that costs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import log2, prod

from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.fft.filling import Slices, shape_of
from tilewright.kernels.grids import Grid, cut, even_step
from tilewright.kernels.lines import Line
from tilewright.language.module import DType
from tilewright.language.values import ceil_div
from tilewright.operations.convolution import ConvBackwardWeights, Convolution
from tilewright.operations.specs import Shape

# A block's length along each axis, in windows.
_RATIOS = (1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_MOST_SPLITS = 16
_STACK_BYTES = 1 << 19  # small blocks are stacked up to this size, so that NumPy's calls pay

# Passes of NumPy over a block, of which each round of a transform takes one: for a product of
# spectra, for its way from or to an array, and for its check.
_PRODUCT, _COPY, _CHECK = 1.5, 2, 3
_BOX, _STACK = 10, 40  # calls of NumPy for each
# Python's threads share work less well than the native pool's, and estimates may not count them.
_PYTHON_THREADS = 1.2
# Recomputing takes no time on noise, and as long as the transforms on a photograph's dark parts.
_RECOMPUTING = 1.3


@dataclass(frozen=True)
class Blocks:
    """The schedule of an FFT convolution: its blocks, and the stacks that NumPy takes at once.

    A stack holds a block for each of some boxes, images and groups, and for each channel.
    Everything follows from shapes, so the bits do not depend on the number of threads.
    """

    operation: Convolution
    axes: Shape  # the spatial ones, with those that no window lies across first
    lines: tuple[Line, ...]
    steps: Shape  # the targets of one box

    @classmethod
    def options(cls, operation: Convolution) -> Iterator[Blocks]:
        slides, mode = operation.geometry.slides, operation.geometry.padding_mode
        make_line = Line.adjoint if operation._is_adjoint else partial(Line.forward, mode=mode)
        axes = tuple(sorted(range(len(slides)), key=lambda axis: slides[axis].taps > 1))
        lines = tuple(make_line(slides[axis]) for axis in axes)
        whole = [tuple(_step(line, ratio) for line in lines) for ratio in _RATIOS]
        flat = sum(line.taps == 1 for line in lines[:-1])
        sliced = [(*[1] * flat, *steps[flat:]) for steps in whole]
        for steps in dict.fromkeys(whole + sliced):
            yield cls(operation, axes, lines, steps)

    @property
    def dtype(self) -> DType:
        return self.operation.compute_type

    @property
    def is_gradient(self) -> bool:
        return isinstance(self.operation, ConvBackwardWeights)

    @property
    def channels(self) -> tuple[int, int]:
        """The numbers of channels of one group, in the source and in the target."""
        geometry = self.operation.geometry
        pair = geometry.in_channels, geometry.out_channels
        return pair[::-1] if self.operation._is_adjoint else pair

    @cached_property
    def lengths(self) -> Shape:
        """The length of the transform along each axis."""
        return tuple(map(_fast_length, map(Line.positions, self.lines, self.steps)))

    @property
    def spectrum(self) -> Shape:
        return (*self.lengths[:-1], self.lengths[-1] // 2 + 1)

    @property
    def boxes(self) -> Grid:
        """The boxes of targets, one for each block."""
        return Grid(tuple(line.outputs for line in self.lines), self.steps)

    def places(self, box: Slices) -> list[slice]:
        """The slices of a block that hold its box's targets."""
        pairs = zip(shape_of(box), self.lines, strict=True)
        return [slice(0, targets * line.stride, line.stride) for targets, line in pairs]

    @cached_property
    def taps(self) -> list[slice]:
        """The slices of a block that hold a filter's taps."""
        return [line.window(0) for line in self.lines]

    @cached_property
    def stacks(self) -> Grid:
        """The stacks, along the numbered boxes, the images and the groups."""
        geometry, room = self.operation.geometry, _STACK_BYTES / max(self.channels)
        return cut((self.boxes.boxes, geometry.batch, geometry.groups), room / self._block_bytes)

    @property
    def groups(self) -> Grid:
        """The groups, cut as the stacks cut them."""
        return self.stacks.split(2)[1]

    @property
    def strips(self) -> Grid:
        """The columns of a filter's spectrum, cut into tasks since every block waits for it."""
        is_large = self._block_bytes > _STACK_BYTES / 2 and prod(self.lengths[:-1]) > 1
        wanted = 2 * ceil_div(self._block_bytes, 4 * _STACK_BYTES) if is_large else 1
        return Grid(self.spectrum[-1:], (ceil_div(self.spectrum[-1], wanted),))

    @property
    def splits(self) -> int:
        """The number of partial sums of a gradient. Each takes its own inverse transform."""
        summed = self.stacks.boxes // self.groups.boxes
        return min(summed, ceil_div(_MOST_SPLITS, self.groups.boxes), 2 * ceil_div(summed, 8))

    @property
    def thread_bytes(self) -> int:
        """The scratch of each thread. The sums of a gradient are complex128."""
        inputs, outputs = self.channels
        stack = self.stacks.volume * (2 * inputs + 3 * outputs)
        sums = self.is_gradient * self.groups.volume * inputs * outputs * 16 * prod(self.spectrum)
        return stack * self._block_bytes + 2 * sums

    @property
    def shared_bytes(self) -> int:
        """The scratch for the spectra of the weights, or for partial sums of their gradient."""
        if self.is_gradient:
            return 8 * self.splits * self._filters * prod(line.taps for line in self.lines)
        return self._filters * self._block_bytes

    def seconds(self, cache_bytes: int) -> float:
        """The estimated time on one core. Transforms slow down as blocks outgrow the cache."""
        spilled = log2(max(1, 2 * self._block_bytes / cache_bytes))
        axes = sum(length > 1 for length in self.lengths)
        transform = log2(prod(self.lengths)) + 1.5 * spilled + 2 * axes - 4
        transform = max(transform, _COPY) * (2 if self._is_one_row else 1)
        each = sum(self.channels) * (transform + _COPY + _CHECK) + prod(self.channels) * _PRODUCT
        filters = self._filters * (self.splits if self.is_gradient else 1)
        calls = self.stacks.boxes * (self.stacks.steps[0] * _BOX + _STACK)
        passes = prod(self.stacks.sizes) * each + filters * transform
        cycles = passes * self._block_bytes / rates.NUMPY_BYTES + calls * rates.NUMPY_CALL
        return _PYTHON_THREADS * (1 if self.is_gradient else _RECOMPUTING) * rates.seconds(cycles)

    @property
    def _is_one_row(self) -> bool:
        """Whether a stack has too few rows for NumPy, whose vectors span several."""
        return self.stacks.volume * min(self.channels) * prod(self.lengths[:-1]) < 4

    @property
    def _filters(self) -> int:
        return self.operation.geometry.groups * prod(self.channels)

    @property
    def _block_bytes(self) -> int:
        return 2 * self.dtype.itemsize * prod(self.spectrum)


def slices(grid: Grid) -> list[Slices]:
    """A grid's boxes in order, as indices for NumPy."""
    along = (
        [slice(first, min(first + step, size)) for first in range(0, size, step)]
        for size, step in zip(*grid, strict=True)
    )
    return list(product(*along))


def _step(line: Line, ratio: float) -> int:
    return even_step(line.outputs, (ratio - 1) * max(line.span, 8) / line.stride)


def _fast_length(least: int) -> int:
    """The first length from `least` on that has only small prime factors."""
    odd_parts = (1, 3, 5, 9, 15, 25, 27, 45, 75)
    return min(odd << (ceil_div(least, odd) - 1).bit_length() for odd in odd_parts)
