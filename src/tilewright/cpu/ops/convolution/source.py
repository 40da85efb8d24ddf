"""How a task reads an array: in place, or from a patch that it stages in its own scratch.

A patch is one box with its halo. Staging pads it with zeros and puts it in the order that the
kernel wants, so that any strides and either memory order cost one pass through the cache.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from tilewright.cpu.blocks.transfer import clear, transfer
from tilewright.cpu.gemm.panels import padded_pitch
from tilewright.cpu.ops.convolution.problem import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    C,
    N,
    Problem,
    X,
    Y,
    Z,
)
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, round_up
from tilewright.kernels.views import View, dot
from tilewright.kernels.windows import Axis, Phase, indices_within
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, DType
from tilewright.language.tails import as_mask, load_first, store_first
from tilewright.language.values import Int, Value, minimum
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape, dense_strides
from tilewright.symbolic.traces import nominal


class PatchAxis(NamedTuple):
    """One axis of a patch: runs of source elements `step` apart, each from its own start.

    One dense run suits most windows. A run for each remainder by the stride puts neighbouring
    cells side by side, and a run for each tap leaves out the gaps of a wide dilation.
    """

    starts: Sequence[int]
    step: int
    pitch: int  # positions from one cell to the next
    halo: int
    places: dict[int, tuple[int, int]]  # for each tap's offset: its run, and its position there

    @classmethod
    def choose(cls, axis: Axis, cells: int, *, dense: bool, adjacent: bool) -> PatchAxis:
        offsets, down = axis.offsets, axis.down
        low = offsets[0]
        common = 1 if dense else gcd(down, *(offset - low for offset in offsets))
        options = [] if adjacent else [cls._of(axis, common, [low] * len(offsets))]
        if not dense:
            options.append(cls._of(axis, down, [low + (o - low) % down for o in offsets]))
            options.append(cls._of(axis, down, offsets))
        return min(options, key=lambda s: len(s.starts) * (s.length(nominal(cells)) + s.pitch))

    @classmethod
    def _of(cls, axis: Axis, step: int, start_of_each: Sequence[int]) -> PatchAxis:
        runs = {start: run for run, start in enumerate(sorted(set(start_of_each)))}
        pairs = zip(axis.offsets, start_of_each, strict=True)
        places = {offset: (runs[start], (offset - start) // step) for offset, start in pairs}
        return cls(list(runs), step, axis.down // step, max(p for _, p in places.values()), places)

    def length(self, cells: int) -> int:
        return (cells - 1) * self.pitch + 1 + self.halo


class Runs(NamedTuple):
    """A `PatchAxis` for kernels: place i of a run holds the array's position `start + i * step`."""

    sources: Int
    down: Int
    step: Int
    pitch: Int
    halo: Int
    runs: Int
    starts: Pointer
    stride: Int  # in the patch, from run to run

    def length(self, cells: Int) -> Int:
        return (cells - 1) * self.pitch + 1 + self.halo

    def start(self, run: Int, first_cell: Int) -> Value:
        """The position in the array at which a run of a box starts. It may lie on padding."""
        return self.starts[run] + first_cell * self.down


@dataclass(frozen=True)
class Patch(ABC):
    """The runs that hold some channels of an array, for boxes of `steps` cells."""

    problem: Problem
    name: str
    steps: Shape
    channels: int
    dense: bool = False  # one run along each axis, of every element
    has_adjacent_cells: ClassVar[bool] = False

    @cached_property
    def patch_axes(self) -> list[PatchAxis]:
        return [
            PatchAxis.choose(axis, step, dense=self.dense, adjacent=self.has_adjacent_cells)
            for axis, step in zip(self.problem.axes_of(self.name), self.steps, strict=True)
        ]

    @cached_property
    @abstractmethod
    def strides(self) -> Shape:
        """The strides along n, z, y, x and the channels, then between runs along z, y and x."""

    @property
    def size(self) -> int:
        return self.strides[N] * self.steps[N]

    def offset(self, axis: int, tap_offset: int) -> int:
        """The number of elements from a cell to one of its taps."""
        run, position = self.patch_axes[axis].places[tap_offset]
        return run * self.strides[C + axis] + position * self.strides[axis]

    def runs(self, program: Program, i: int) -> Runs:
        """The runs along z, y or x."""
        axis = self.problem.axes_of(self.name)[i]
        starts, step, pitch, halo, _ = self.patch_axes[i]
        table, stride = program.table(starts), self.strides[C + i]
        return Runs(axis.sources, axis.down, step, pitch, halo, len(starts), table, stride)


@dataclass(frozen=True)
class PatchLayout(Patch):
    """A patch in which a pixel's channels lie side by side."""

    is_padded: bool = True  # else the kernel reads no padding, and nothing is put there
    # A type that holds the elements undecoded, each pixel's in whole 32-bit words.
    raw: DType | None = None

    @property
    def _dtype(self) -> DType:
        return self.problem.dtype if self.raw is None else self.raw

    @property
    def _spare_channels(self) -> int:
        return 0 if self.raw is None else -self.channels % (I32.itemsize // self.raw.itemsize)

    @cached_property
    def strides(self) -> Shape:
        lengths = list(map(PatchAxis.length, self.patch_axes, self.steps))
        runs = [len(along.starts) for along in self.patch_axes[Z:]]
        return dense_strides([*lengths, self._pixel_pitch, *runs], (N, 5, 6, 7, Z, Y, X, C))

    @property
    def _pixel_pitch(self) -> int:
        return padded_pitch(self.channels + self._spare_channels, self._dtype)

    @property
    def pixels(self) -> int:
        return self.size // self._pixel_pitch

    @property
    def cell_strides(self) -> Shape:
        pitches = (*(along.pitch for along in self.patch_axes), 1)
        return tuple(stride * pitch for stride, pitch in zip(self.strides, pitches, strict=False))

    def source(self, program: Program) -> Staged:
        problem, strides = self.problem, self.problem.strides[self.name]
        stepped = [stride * s.step for stride, s in zip(strides, self.patch_axes, strict=False)]
        size = round_up(self.size, problem.machine.target.lanes(self._dtype))
        base, array = program.local(self._dtype, size), program.array(self.name)
        are_adjacent = strides[C] == 1 and stepped[X] == self.channels == problem.channels(
            self.name
        )
        spreads = are_adjacent and self.channels < self.strides[X] == 4 // self._dtype.itemsize
        spreads = spreads and array.dtype == self._dtype
        clears: Any = "padding" if self.is_padded else None
        return Staged(
            array=View.of(
                array if self.raw is None else array.quantized(None),
                (*stepped, strides[C]),
                problem.order(self.name),
            ),
            array_strides=strides,
            patch=View.of(base, self.strides[: C + 1], CHANNELS_LAST),
            size=size,
            axes=tuple(self.runs(program, i) for i in (Z, Y, X)),
            cells=View(base, self.cell_strides).fixing(C),
            ahead=prefetch_distance(problem, self.name),
            clears="always" if self._spare_channels and not spreads else clears,
            joins_rows=are_adjacent and self.channels == self.strides[X],
            spread_channels=Fixed(self.channels) if spreads else None,
        )


@dataclass(frozen=True)
class ArrayLayout:
    """An array as it lies, with the same face as a `PatchLayout`. Nothing pads it."""

    problem: Problem
    name: str

    @property
    def cell_strides(self) -> Shape:
        *strides, along_channels = self.problem.strides[self.name]
        axes = self.problem.axes_of(self.name)
        along_cells = (s * axis.down for s, axis in zip(strides, axes, strict=True))
        return (*along_cells, along_channels or int(self.problem.has_adjacent_channels(self.name)))

    def offset(self, axis: int, tap_offset: int) -> int:
        return tap_offset * self.problem.strides[self.name][axis]

    def source(self, program: Program) -> InPlace:
        return InPlace(View(program.array(self.name), self.cell_strides).fixing(C))


def prefetch_distance(problem: Problem, name: str) -> int:
    """How many elements ahead to prefetch in a box, whose runs are too short for the hardware.

    It is a vector's worth of channels where each has a plane, and else a row or some pixels.
    """
    strides = problem.strides[name]
    if problem.order(name) == CHANNELS_FIRST:
        return strides[C] * problem.lanes
    pixels, row = strides[X] * problem.lanes, strides[Y] if problem.axes[Y].sources > 1 else 0
    return max(pixels, row, key=lambda distance: abs(nominal(distance)))


def tap_offsets(layout: ArrayLayout | PatchLayout, phases: Sequence[Phase]) -> Array:
    """The offsets from a cell to each tap of a window, given the phase along each axis."""
    along = ([layout.offset(axis, tap) for tap in phases[axis].offsets] for axis in (Z, Y, X))
    z, y, x = np.ix_(*(np.array(offsets, np.int64) for offsets in along))
    return np.ravel(z + y + x)


def halo_depths(axes: Sequence[Axis], times: int = 2) -> Shape:
    """How deep a box should be along each axis for its halo to be a small part of the patch."""
    return tuple(1 + times * ((len(axis.offsets) - 1) // axis.down) for axis in axes)


class InPlace(NamedTuple):
    cells: View

    def open(self, k: Kernel, box: Box, channel: Int, channels: Int) -> View:
        """A view by cells, whose origin is the box's first cell and the given channel."""
        return self.cells.shifted(*box.start, channel)


class Staged(NamedTuple):
    array: View  # its strides take one step of a run
    array_strides: tuple[Int, ...]
    patch: View
    size: Int
    axes: tuple[Runs, ...]  # z, y and x
    cells: View
    ahead: Int
    clears: Literal["always", "padding"] | None
    joins_rows: bool  # a row's pixels adjoin in both, so few channels still fill the vectors
    # The number of channels, if a row's pixels adjoin in the array and each becomes one word.
    spread_channels: int | None = None

    def open(self, k: Kernel, box: Box, channel: Int, channels: Int) -> View:
        """Stage the box, and give a view like that of `InPlace`."""
        if self.clears is not None:
            with k.when(self.clears == "always" or self._has_padding(k, box)):
                clear(k, self.patch.base, self.size)
        with k.loops(*(axis.runs for axis in self.axes)) as runs:
            spans = map(_span, self.axes, runs, box.start[Z:], box.extent[Z:])
            first, skipped, extent = zip((box.start[N], 0, box.extent[N]), *spans, strict=True)
            source = self.array.moved(dot([*first, channel], self.array_strides))
            target = self.patch.moved(dot(runs, [a.stride for a in self.axes])).shifted(*skipped)
            if self.joins_rows:
                extent, channels = (*extent[:X], 1), extent[X] * channels
            extents = (*extent, channels)
            if self.spread_channels:
                _spread(k, extent, source, target, self.spread_channels)
            else:
                transfer(k, extents, source, target, order=source.order, ahead=(self.ahead, None))
        return self.cells

    def _has_padding(self, k: Kernel, box: Box) -> Value:
        margin = k.integer(0)
        for axis, first, cells in zip(self.axes, box.start[Z:], box.extent[Z:], strict=True):
            highest = axis.start(axis.runs - 1, first) + (axis.length(cells) - 1) * axis.step
            margin = minimum(margin, minimum(axis.start(0, first), axis.sources - 1 - highest))
        return margin < 0


def _spread(k: Kernel, extent: Sequence[Int], source: View, target: View, channels: int) -> None:
    """Copy pixels of a few narrow channels to a word each, whose spare channels get zeros."""
    lanes, pixels = k.lanes(source.base.dtype), k.lanes(I32)
    places = (divmod(lane, lanes // pixels) for lane in range(lanes))
    picks = [pixel * channels + c if c < channels else lanes for pixel, c in places]
    with k.outlined(), k.loops(*extent[:X]) as row:
        for first, count in k.whole_strips(extent[X], pixels):
            read = load_first(k, source.at(*row, first), lanes, as_mask(k, count * channels))
            store_first(
                k, target.at(*row, first).cast(I32), read.shuffle(picks).bitcast(I32), count
            )


def _span(axis: Runs, run: Value, first_cell: Int, cells: Int) -> tuple[Int, Int, Int]:
    """Where a run's data starts in the array and in the patch, and how long it is."""
    start = axis.start(run, first_cell)
    low, high = indices_within(start, axis.step, axis.length(cells), 0, axis.sources)
    return start + low * axis.step, low, high - low
