"""Fills a patch from an array of any type and strides, with any mode of padding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.cpu.blocks.transfer import clear, transfer
from tilewright.cpu.ops.convolution.planar.patch import RowPatch, is_shuffled
from tilewright.cpu.ops.convolution.problem import C, N, X, Y, Z
from tilewright.cpu.ops.convolution.source import Runs
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box
from tilewright.kernels.padding import Repeats
from tilewright.kernels.views import View
from tilewright.kernels.windows import indices_within
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, I64
from tilewright.language.values import Int, Value, ceil_div, is_known, maximum, minimum, select
from tilewright.runtime.arrays import CACHE_LINE


class _Rows(NamedTuple):
    """The rows of a box that hold data, in all its planes."""

    array: View
    patch: View
    images: Int
    channels: Int
    offsets: Pointer  # two words for each row: its offsets in the array and in the patch
    words: Int

    def each(
        self, k: Kernel, along_array: Int, along_patch: Int
    ) -> Iterator[tuple[Pointer, Pointer]]:
        """Loop over the rows. Yield one place of each, in the array and in the patch."""
        with k.loops(self.images, self.channels) as (n, c):
            source = self.array.at(n, 0, 0, along_array, c)
            target = self.patch.at(n, 0, 0, 0, c) + along_patch
            with k.loop(0, self.words, 2) as word:
                yield source + self.offsets[word], target + self.offsets[word + 1]


class Stager(NamedTuple):
    """Copies a box with its halo from an array to a patch."""

    array: View
    cells: View  # the patch
    axes: tuple[Runs, ...]  # z, y and x
    repeats: tuple[Repeats, ...]  # along those, unless the padding is zeros
    unit: Int  # the elements of a pixel along x
    pitch: Int  # the stride in the array along a run
    is_transposed: bool
    offsets: Pointer
    ahead: Int

    @classmethod
    def of(cls, program: Program, patch: RowPatch, ahead: int, slack: int = 0) -> Stager:
        """Reserve the patch and `slack` more elements. The next box lies `ahead` in the array."""
        p, pitch = patch.problem, patch.pitch
        mode = p.operation.geometry.padding_mode if patch.name == p.source else "zeros"
        array = View(program.array(patch.name), patch.array_strides)
        cells = View(program.local(p.dtype, patch.size + slack), patch.strides[: C + 1])
        units = zip(p.axes[Z:], (1, 1, p.unit), strict=True)
        repeats = (Repeats.of(a.sources // n, mode, -a.offsets[0] // n) for a, n in units)
        return cls(
            array=array.fixing(C) if patch.is_transposed else array,
            cells=cells.fixing(X),
            axes=tuple(patch.runs(program, i) for i in (Z, Y, X)),
            repeats=() if mode == "zeros" else tuple(repeats),
            unit=Fixed(1) if p.unit == 1 or mode == "zeros" else p.unit,
            pitch=Fixed(pitch) if is_shuffled(pitch) else pitch,
            is_transposed=patch.is_transposed,
            offsets=program.local(I64, 2 * patch.rows),
            ahead=ahead,
        )

    def open(self, k: Kernel, box: Box, channel: Int, channels: Int) -> View:
        """Fill the patch, and return its view by cells from the box's first cell and `channel`."""
        axis, lanes = self.axes[-1], k.lanes(self.cells.base.dtype)
        with k.outlined():
            array = self.array.shifted(box.start[N], 0, 0, 0, channel)
            words = self._list_rows(k, box, channels)
            rows = _Rows(array, self.cells, box.extent[N], channels, self.offsets, words)
            length = box.extent[X] + axis.halo
            with k.loop(axis.runs) as number:
                offset, start = number * axis.stride, axis.start(number, box.start[X])
                run = rows._replace(
                    array=array.shifted(0, 0, 0, start), patch=self.cells.moved(offset)
                )
                low, high = indices_within(start, axis.step, length, 0, axis.sources)
                # A shuffled load reads up to the element after its last.
                reach = maximum(high - int(self._shuffled > 1), 0)
                first = ceil_div(low, lanes) * lanes
                stop = maximum(reach - reach % lanes, first)
                if not self.is_transposed:
                    self._copy_whole_vectors(k, run, first, stop)
                with k.loop(0, length - (stop - first), lanes) as place:
                    self._copy_edge(k, run, _skipping(place, first, stop), low, high)
                if self.is_transposed:
                    self._transpose(k, run, low, high)
                if self.repeats:
                    with k.loop(length - (high - low)) as margin:
                        place = _skipping(margin, low, high)
                        element = self._repeated(k, start + place * axis.step)
                        for source, target in run.each(k, element - start, place):
                            target.store(source.read(target.dtype, 1))
        return self.cells

    def prefetch(
        self, k: Kernel, corner: Sequence[Int], channels: Int, rows: int, cells: Int
    ) -> None:
        """Prefetch what some cells of the next box read, so that its staging need not wait."""
        n, z, y, x, channel = corner
        depth, height, width = self.axes
        origin = self.array.shifted(n, z * depth.down, y * height.down, x * width.down, channel)
        line = CACHE_LINE // self.array.base.dtype.itemsize
        with (
            k.loop(0, cells * self.pitch, line) as offset,
            k.loops(channels, rows * height.down) as (c, row),
        ):
            (origin.at(0, 0, row, 0, c) + offset + self.ahead).prefetch(level=2)

    def _repeated(self, k: Kernel, position: Value) -> Value:
        """The element of a row that a position on its padding repeats."""
        repeats, unit = self.repeats[-1], self.unit
        if is_known(unit, 1):
            return repeats.element(k, position)
        lifted = position + repeats.lift * unit
        return repeats.element(k, lifted // unit - repeats.lift) * unit + lifted % unit

    def _list_rows(self, k: Kernel, box: Box, channels: Int) -> Value:
        """List the rows that hold data, and clear the others. Give the length of the list."""
        (depth, height, _), words = self.axes, k.variable(0)

        def places(i: int, axis: Runs) -> Iterator[tuple[Value, Value]]:
            with k.loop(axis.runs) as run, k.loop(box.extent[i] + axis.halo) as place:
                position = axis.start(run, box.start[i]) + place * axis.step
                element = self.repeats[i - Z].element(k, position) if self.repeats else position
                yield run * axis.stride + place * self.cells.strides[i], element

        for outer, z in places(Z, depth):
            for inner, y in places(Y, height):
                for has_data in k.cases(z.within(depth.sources) & y.within(height.sources)):
                    if has_data:
                        strides, word = self.array.strides, words.value
                        self.offsets[word] = z * strides[Z] + y * strides[Y]
                        self.offsets[word + 1] = outer + inner
                        words.value = word + 2
                    else:
                        with k.loops(box.extent[N], channels) as (n, c):
                            row = self.cells.at(n, 0, 0, 0, c) + outer + inner
                            clear(k, row, self.cells.strides[Y])
        return words.value

    @property
    def _shuffled(self) -> int:
        """The number of vectors that are loaded to shuffle one out of."""
        return max(self.pitch, 1) if isinstance(self.pitch, int) else 1

    def _copy_whole_vectors(self, k: Kernel, run: _Rows, first: Int, stop: Int) -> None:
        lanes = k.lanes(run.patch.base.dtype)
        with k.when(first < stop):
            for source, target in run.each(k, 0, 0):
                with k.loop(first, stop, lanes) as place:
                    self._copy(k, source + place * self.pitch, target + place, None)

    def _copy_edge(self, k: Kernel, run: _Rows, place: Value, low: Int, high: Int) -> None:
        """Copy one vector of each row, with zeros outside range(low, high)."""
        lanes, wide = k.lanes(run.patch.base.dtype), self._shuffled
        if self.is_transposed:
            for _, target in run.each(k, 0, place):
                target.store(k.zeros(target.dtype))
            return
        first, stop = (minimum(maximum(n - place, 0), lanes) * wide for n in (low, high))
        numbers = k.vector(range(lanes << (wide - 1).bit_length()), I32)
        mask = (numbers >= first.cast(I32)) & (numbers <= (stop - wide).cast(I32))
        for source, target in run.each(k, place * self.axes[-1].step, place):
            self._copy(k, source, target, mask)

    def _copy(self, k: Kernel, source: Pointer, target: Pointer, mask: Value | None) -> None:
        lanes, wide = k.lanes(target.dtype), self._shuffled
        if wide == 1:
            stored = source.load(lanes, mask, self.pitch)
        else:
            stored = source.load(lanes * wide if mask is None else mask.lanes, mask)
            stored = stored.shuffle(range(0, lanes * wide, wide))
        target.store(source.decode(stored, target.dtype))
        (source + self.ahead).prefetch(level=2)

    def _transpose(self, k: Kernel, run: _Rows, low: Int, high: Int) -> None:
        across = self.array.strides[C], self.cells.strides[C]
        for source, target in run._replace(channels=1).each(k, low * self.axes[-1].step, low):
            by_pixels = View(source, (self.pitch, across[0]), (0, 1))
            by_rows = View(target, (1, across[1]), (1, 0))
            extents, ahead = (high - low, run.channels), (self.pitch * k.lanes(target.dtype), None)
            transfer(k, extents, by_pixels, by_rows, order=by_pixels.order, ahead=ahead)


def next_outputs(output: Value, step: int, outputs: Int, target: View, next_box: Int) -> Value:
    """The offset in the target of what a task writes next, at `step` outputs a time."""
    along = target.strides[C]
    return select(output + step < outputs, step * along, next_box - output * along)


def _skipping(number: Value, first: Int, stop: Int) -> Value:
    """The place with this number among those outside range(first, stop)."""
    return select(number < first, number, number + (stop - first))
