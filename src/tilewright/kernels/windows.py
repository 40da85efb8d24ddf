"""Window geometry along one axis: which taps of which outputs fall on data.

`indices_within` and `Windows` are closed forms. Their numbers may be ints or run-time values, so
planners and kernels run the same arithmetic. `Axis` lists a convolution's taps for planners.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import NamedTuple, overload

from tilewright.kernels.padding import Repeats, with_mirror_images
from tilewright.language.arguments import Fixed, known
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, Value, ceil_div, is_known, maximum, minimum, select
from tilewright.operations.pooling import geometry
from tilewright.operations.windows import Slide
from tilewright.symbolic.sizes import is_same


@overload
def indices_within(start: int, step: int, count: int, low: int, high: int) -> tuple[int, int]: ...
@overload
def indices_within(start: Int, step: Int, count: Int, low: Int, high: Int) -> tuple[Int, Int]: ...
def indices_within(start: Int, step: Int, count: Int, low: Int, high: Int) -> tuple[Int, Int]:
    """The range of those i in range(count) for which `start + i * step` is in range(low, high)."""
    first = minimum(_steps_below(low, start, step), count)
    return first, minimum(_steps_below(high, start, step), count)


def _steps_below(limit: Int, start: Int, step: Int) -> Int:
    return ceil_div(maximum(limit - start, 0), step)


class Margins(NamedTuple):
    """The positions outside the data that windows cover, where those hold copies of the data."""

    mode: str
    repeats: Repeats
    uncopied: tuple[Int, Int]  # a range of the elements that have no copy there


class Windows(NamedTuple):
    """Tap j of output o lies at `o * stride + j * dilation - before`. Data lies in range(size).

    An adaptive window covers floor(o * size / outputs) up to ceil((o + 1) * size / outputs).
    Every range is a start and a stop.
    """

    size: Int
    outputs: Int
    taps: Int
    stride: Int
    dilation: Int
    before: Int
    is_adaptive: bool = False
    margins: Margins | None = None  # with none, a tap outside the data reads nothing

    @classmethod
    def of(cls, axis: Slide | geometry.Axis) -> Windows:
        """The evenly spaced windows of an axis of a convolution or a pooling."""
        return cls(axis.size, axis.outputs, axis.taps, axis.stride, axis.dilation, axis.before)

    def repeating(self, mode: str) -> Windows:
        """For planners: the same windows, whose taps outside the data read through a mode."""
        size, (front, back) = known(self.size), map(known, self.overhangs)
        if not (mode in geometry.REPEATING_MODES and (front or back)):
            return self
        mode = mode if size > 1 else "edge"
        head, tail = {
            "edge": (min(front, 1), min(back, 1)),
            "reflect": (front and front + 1, back and back + 1),
            "symmetric": (front, back),
            "wrap": (back, front),
        }[mode]
        margins = Margins(mode, Repeats.of(size, mode, front), (head, size - tail))
        return self._replace(margins=margins)

    @property
    def overhangs(self) -> tuple[Int, Int]:
        """How far evenly spaced windows reach before the data, and past it."""
        return maximum(self.before, 0), maximum(self.bounds(self.outputs - 1)[1] - self.size, 0)

    @property
    def is_periodic(self) -> bool:
        """Whether the margins run through the data, so that later taps may read lesser elements."""
        return self.margins is not None and self.margins.mode != "edge"

    @property
    def wraps(self) -> bool:
        """Whether a margin holds the data's far end."""
        return self.margins is not None and self.margins.mode == "wrap"

    @property
    def span(self) -> Int:
        """The number of positions from a window's first tap to its last, both included."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_dense(self) -> bool:
        """Whether each window is one run of neighbours, each of which it reads once."""
        return is_known(self.dilation, 1) and self.margins is None

    def extent(self, outputs: Int) -> Int:
        """The number of positions, data or padding, under so many neighbouring windows."""
        return (outputs - 1) * self.stride + self.span

    # Forward: from outputs to the positions that they read.

    def bounds(self, output: Int) -> tuple[Int, Int]:
        """The range of positions under a window, data or padding."""
        if self.is_adaptive:
            low = output * self.size
            return low // self.outputs, ceil_div(low + self.size, self.outputs)
        low = output * self.stride - self.before
        return low, low + self.span

    def nearest(self, position: Int) -> Int:
        """The element of the data that is nearest to a position."""
        return minimum(maximum(position, 0), self.size - 1)

    def element(self, k: Kernel, position: Value) -> Value:
        """The element that a position holds a copy of. If it holds none, the nearest."""
        if self.margins is None or not self.is_periodic:
            return k.integer(self.nearest(position))
        return self.margins.repeats.element(k, position)

    def first_read(self, output: Int) -> Int:
        """The first element that a window reads, if it reads any. The margins are not periodic."""
        low, _ = self.bounds(output)
        if self.margins is not None:
            return self.nearest(low)
        if self.is_dense:
            return maximum(low, 0)
        return low + _steps_below(0, low, self.dilation) * self.dilation

    def count_taps(self, output: Int, start: Int, stop: Int) -> Int:
        """The number of a window's taps that lie in range(start, stop)."""
        low, high = self.bounds(output)
        if self.is_dense:
            return maximum(minimum(high, stop) - maximum(low, start), 0)
        below_stop = _steps_below(minimum(high, stop), low, self.dilation)
        return maximum(below_stop - _steps_below(start, low, self.dilation), 0)

    def inputs_of(self, start: Int, stop: Int) -> tuple[Int, Int]:
        """A range of the data that holds every element that a range of outputs reads."""
        low, high = self.bounds(start)[0], self.bounds(stop - 1)[1]
        if self.wraps:
            leaves = _is_positive(maximum(-low, high - self.size))
            low, high = low * (1 - leaves), maximum(high, self.size * leaves)
        elif self.is_periodic:
            low, high = with_mirror_images(low, high, self.size)
        elif self.margins is not None:
            low, high = minimum(low, self.size - 1), maximum(high, 1)
        return maximum(low, 0), minimum(high, self.size)

    # The adjoint: from positions to the outputs that read them.

    def covering(self, position: Int) -> tuple[Int, Int]:
        """The range of windows whose bounds hold a position. It may pass the last output."""
        if self.is_adaptive:  # such windows cover a position just as it would cover them
            return self._replace(size=self.outputs, outputs=self.size).bounds(position)
        shifted = position + (self.before + self.stride)
        low, high = maximum(shifted - self.span, 0), maximum(shifted, 0)
        return low // self.stride, high // self.stride

    def outputs_of(self, start: Int, stop: Int) -> tuple[Int, Int]:
        """A range of outputs that holds every window that reads a range of the data."""
        low, high = self.covering(start)[0], minimum(self.covering(stop - 1)[1], self.outputs)
        if self.margins is None:
            return low, high
        first, last = self.margins.uncopied
        front, back = _is_positive(first - start), _is_positive(stop - last)
        if self.wraps:
            front, back = back, front
        return low * (1 - front), maximum(high, self.outputs * back)

    @contextmanager
    def readers(self, k: Kernel, element: Value, once: bool) -> Iterator[tuple[Value, Int]]:
        """Loop over the windows that may read an element, each with how often it counts.

        A window counts for each of its taps on the element or a copy, or else `once` for them all.
        """
        if not self.is_periodic:
            low, high = self.outputs_of(element, element + 1)
            with k.loop(low, select(element < self.size, k.integer(high), 0)) as output:
                reads = 1 if self.is_dense else self._count_reads(output, element)
                yield output, minimum(reads, 1) if once else reads
            return
        done = k.variable(0)
        with self._copies(k, element) as position:
            low, high = self.covering(position)
            if once:
                low, done.value = maximum(low, done.value), high
            with k.loop(low, minimum(high, self.outputs)) as output:
                if is_known(self.dilation, 1):
                    yield output, 1
                elif once:
                    yield output, self.reads(k, output, element).cast(k.index_type)
                else:
                    yield output, self.count_taps(output, position, position + 1)

    @contextmanager
    def ranges_reading(self, k: Kernel, start: Int, stop: Int) -> Iterator[tuple[Int, Int]]:
        """Loop over rising ranges of outputs, which hold every window that reads a range of data.

        Where windows wrap, this leaves out those between the two ends that `outputs_of` joins.
        """
        if not self.wraps:
            yield self.outputs_of(start, stop)
            return
        done = k.variable(0)
        with self._periods(k, 0, self.outputs - 1) as shift:
            low, high = self.covering(start + shift)[0], self.covering(stop - 1 + shift)[1]
            low, done.value = maximum(low, done.value), high
            yield low, minimum(high, self.outputs)

    def reads(self, k: Kernel, outputs: Value, elements: Value) -> Value:
        """Whether any tap of a window reads an element. In a vector, the windows must rise."""
        if not self.is_periodic:
            return (k.integer(self._count_reads(outputs, elements)) > 0) & (elements < self.size)
        assert self.margins is not None
        copies = [elements] if self.wraps else [elements, self.margins.repeats.mirror - elements]
        taps = k.variable(k.constant(0, elements.dtype, elements.lanes))
        with self._periods(k, outputs.lane(0), outputs.lane(outputs.lanes - 1)) as shift:
            for position in (copy + shift for copy in copies):
                taps.value += self.count_taps(outputs, position, position + 1)
        return (taps.value > 0) & (elements < self.size)

    def _periods(self, k: Kernel, first: Int, last: Int) -> AbstractContextManager[Value]:
        """Loop over the first position of each period that some windows reach into."""
        assert self.margins is not None
        _, period, _, lift = self.margins.repeats
        start = (self.bounds(first)[0] + lift) // period * period - lift
        return k.loop(start, self.bounds(last)[1], period)

    def _count_reads(self, output: Int, element: Value) -> Int:
        """The number of a window's taps that read an element. The margins are not periodic."""
        start, stop = element, element + 1
        if self.margins is not None:
            low, high = self.bounds(output)
            start, stop = select(start > 0, start, low), select(stop < self.size, stop, high)
        return self.count_taps(output, start, stop)

    @contextmanager
    def _copies(self, k: Kernel, element: Value) -> Iterator[Value]:
        """Loop in rising order over positions of an element: all those under any window."""
        assert self.margins is not None
        _, period, mirror, lift = self.margins.repeats
        is_copied, twin = self._is_copied(element), mirror - element
        position = k.variable(select(is_copied, element - lift, element))
        stop = select(is_copied, k.integer(self.bounds(self.outputs - 1)[1]), element + 1)
        stop = select(element < self.size, stop, position.value)
        # Where a period holds the element twice, the steps to the next copy alternate.
        step = k.variable(select((twin >= self.size) & (twin < period), twin - element, period))
        with k.repeat_while(lambda: position.value < stop):
            yield position.value
            position.value += step.value
            step.value = select(step.value < period, period - step.value, step.value)

    def _is_copied(self, element: Value) -> Value:
        assert self.margins is not None
        first, last = self.margins.uncopied
        return (element < first) | (element >= last)


def _is_positive(number: Int) -> Int:
    """1 or 0, for an int as for a run-time value."""
    return minimum(maximum(number, 0), 1)


class Phase(NamedTuple):
    """The taps that feed one phase of the targets: their rising offsets, and their weights."""

    offsets: range
    weights: range

    def within(self, low: int, high: int) -> range:
        """The numbers of the taps whose offsets lie in range(low, high)."""
        offsets = self.offsets
        return range(*indices_within(offsets.start, offsets.step, len(offsets), low, high))


class Band(NamedTuple):
    """Cells whose targets of one phase have the same taps on data rather than on padding."""

    first: int
    stop: int
    phase: int
    taps: range  # their numbers within the phase


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a convolution, in a form that covers the forward pass and its adjoint.

    target[cell * up + r] = sum over phase r's taps of source[cell * down + offset] * weight

    A forward pass has one phase and `down` is its stride. In the adjoint `up` is the stride, and
    each phase takes the taps that reach it, so no zeros are inserted.
    """

    sources: int = 1
    targets: int = 1
    window: int = 1
    down: int = 1
    up: int = 1
    phases: tuple[Phase, ...] = (Phase(range(1), range(1)),)

    @classmethod
    def forward(cls, slide: Slide) -> Axis:
        offsets = range(-slide.before, slide.span - slide.before, slide.dilation)
        down = slide.stride if slide.outputs > 1 else 1
        phase = Phase(offsets, range(slide.taps))
        return cls(slide.size, slide.outputs, slide.taps, down, 1, (phase,))

    @classmethod
    def adjoint(cls, slide: Slide) -> Axis:
        up, common = min(slide.stride, slide.size), gcd(slide.stride, slide.dilation)
        period = slide.stride // common  # taps this far apart feed the same phase
        phases = [Phase(range(0), range(0))] * up
        for last in range(slide.taps - 1, max(-1, slide.taps - 1 - period), -1):
            cells_ahead, phase = divmod(last * slide.dilation - slide.before, slide.stride)
            if phase < up:
                weights, step = range(last, -1, -period), slide.dilation // common
                offsets = range(-cells_ahead, len(weights) * step - cells_ahead, step)
                phases[phase] = Phase(offsets, weights)
        return cls(slide.outputs, slide.size, slide.taps, 1, up, tuple(phases))

    @classmethod
    def plain(cls, size: int) -> Axis:
        """The axis along which each target reads the source at its own position."""
        return cls(size, size)

    @property
    def cells(self) -> int:
        """The number of cells, each of which has one target of every phase."""
        return ceil_div(self.targets, self.up)

    @property
    def is_plain(self) -> bool:
        one_tap = self.window == 1 and self.phases[0].offsets == range(1)
        return one_tap and self.down == self.up == 1 and self.sources == self.targets

    @cached_property
    def offsets(self) -> list[int]:
        """The taps' offsets in all phases, in order. An axis with no taps has a nominal one."""
        return sorted({offset for phase in self.phases for offset in phase.offsets}) or [0]

    @property
    def windows(self) -> Windows:
        """For each cell, the dense window from its first tap in any phase to its last."""
        low, high = self.offsets[0], self.offsets[-1]
        return Windows(self.sources, self.cells, high - low + 1, self.down, Fixed(1), -low)

    @property
    def taps(self) -> int:
        """The number of taps in all phases."""
        return sum(len(phase.offsets) for phase in self.phases)

    @cached_property
    def bands(self) -> list[Band]:
        """With symbolic sizes, some of them may be empty."""
        bands = []
        for r, phase in enumerate(self.phases):
            cells = ceil_div(self.targets - r, self.up)
            on_data = [indices_within(o, self.down, cells, 0, self.sources) for o in phase.offsets]
            # Along the cells, the last tap is the first to reach the data, and the first to leave.
            first, low, high = 0, len(on_data), len(on_data)
            while not is_same(first, cells):
                leaves = on_data[high - 1][1] if high else cells
                is_entry = low > 0 and on_data[low - 1][0] <= leaves
                stop = on_data[low - 1][0] if is_entry else leaves
                if not is_same(first, stop):
                    bands.append(Band(first, stop, r, range(low, high)))
                first, low, high = stop, low - is_entry, high - (not is_entry)
        return bands

    @cached_property
    def products(self) -> int:
        """The number of taps that fall on data, over all targets."""
        return sum((band.stop - band.first) * len(band.taps) for band in self.bands)

    def trimmed(self) -> Axis:
        """The same axis without the outer taps that lie on padding for every target."""
        lowest, phases = (1 - self.cells) * self.down, []
        for phase in self.phases:
            kept = phase.within(lowest, self.sources)
            phases.append(Phase(*(taps[kept.start : kept.stop] for taps in phase)))
        return Axis(self.sources, self.targets, self.window, self.down, self.up, tuple(phases))
