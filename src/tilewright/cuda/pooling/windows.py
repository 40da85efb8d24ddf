"""Where a pooling's windows lie, as a thread works it out."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tilewright.cuda.program import Program
from tilewright.cuda.views import Cursor, Divisor, Iota
from tilewright.kernels.views import dot
from tilewright.language.maths import clamp, sqrt
from tilewright.language.module import BOOL, DType
from tilewright.language.values import Int, Value, maximum, minimum, select
from tilewright.operations.pooling.geometry import Axis, PoolGeometry
from tilewright.operations.specs import dense_strides


class Window(NamedTuple):
    """Along one axis: so many taps from a start."""

    start: Value
    taps: Int
    dilation: Divisor

    def count_taps(self, low: Int, high: Int) -> Value:
        """Of the taps from `low` up to `high`."""
        return maximum(self._below(high) - self._below(low), 0)

    def _below(self, limit: Int) -> Value:
        distance = maximum(limit - self.start, 0) + (self.dilation.value - 1)
        return minimum(self.dilation.quotient(distance), self.taps)


class Slider(NamedTuple):
    """The windows of one axis. An adaptive one has a stride of size / outputs."""

    position: Iota  # of a thread's result: its window, or its element of dx
    size: Divisor
    outputs: Divisor
    is_adaptive: bool
    stop: Int
    taps: Int
    stride: Divisor
    dilation: Divisor
    before: Int
    counted: tuple[Int, Int]  # the range that the "padded" divisor counts
    pitch: Int  # in the numbering of a plane

    def window(self, output: Value) -> Window:
        if not self.is_adaptive:
            return Window(output * self.stride.value - self.before, self.taps, self.dilation)
        first, last = _covering(output, self.size, self.outputs)
        return Window(first, last - first, self.dilation)

    def readers(self, low: Value, high: Value) -> tuple[Value, Value]:
        """The range of the windows that reach into the range from `low` up to `high`."""
        if self.is_adaptive:
            return _covering(low, self.outputs, self.size)
        stride, reach = self.stride, (self.taps - 1) * self.dilation.value
        first, stop = (
            stride.quotient(maximum(edge + self.before, 0) + (stride.value - 1))
            for edge in (low - reach, high)
        )
        return first, minimum(stop, self.outputs.value)

    def copies(self, place: Value, mode: str) -> tuple[Value, Value]:
        """The range of the positions at which a tap reads this element."""
        low, high = place, select(place < self.stop, place + 1, place)
        if mode != "edge":
            return low, high
        end = self.outputs.value * self.stride.value + self.taps * self.dilation.value - self.before
        return (
            select(place.equals(0), minimum(low - self.before, 0), low),
            select(high.equals(self.stop) & (low < high), maximum(high, end), high),
        )


class Windows(NamedTuple):
    """All the axes, and the rules of a pooling that bear on where its taps lie."""

    sliders: tuple[Slider, ...]
    kind: str
    padding_mode: str
    divisor: str
    l2: str

    @classmethod
    def of(cls, program: Program, geometry: PoolGeometry, rank: int) -> Windows:
        """For a problem of so many axes, whose first are the logical ones of its result."""
        sizes = [axis.size for axis in geometry.axes]
        pitches = dense_strides(sizes, range(len(sizes)))
        program.reaches(prod(axis.taps for axis in geometry.axes), *map(_reach, geometry.axes))
        sliders = tuple(
            _slider(axis, Iota.coordinate(2 + i, rank), pitches[i])
            for i, axis in enumerate(geometry.axes)
        )
        return cls(sliders, geometry.kind, geometry.padding_mode, geometry.divisor, geometry.l2)

    def at(self, cursor: Cursor) -> list[Window]:
        return [slider.window(slider.position.value(cursor)) for slider in self.sliders]

    def tap(
        self, cursor: Cursor, windows: Sequence[Window], taps: Sequence[Iota]
    ) -> tuple[list[Value], Value]:
        """The nearest place in the data, and whether the tap reads it."""
        places, reads = [], cursor.k.constant(1, BOOL)
        for slider, window, iota in zip(self.sliders, windows, taps, strict=True):
            number = iota.value(cursor)
            position = window.start + number * window.dilation.value
            places.append(clamp(position, 0, maximum(slider.stop - 1, 0)))
            if slider.is_adaptive:
                reads &= number < window.taps
            elif self.padding_mode != "edge":
                reads &= position.within(slider.stop)
        return places, reads

    def number(self, places: Sequence[Value]) -> Value:
        """The flat position in a plane."""
        number = dot(places, [slider.pitch for slider in self.sliders])
        assert isinstance(number, Value)
        return number

    def count_taps(self, cursor: Cursor, windows: Sequence[Window], divisor: str) -> Value:
        total = cursor.k.integer(1)
        for slider, window in zip(self.sliders, windows, strict=True):
            bounds = (0, slider.stop) if divisor == "valid" else slider.counted
            total *= window.taps if divisor == "kernel" else window.count_taps(*bounds)
        return total

    def has_data(self, cursor: Cursor, windows: Sequence[Window]) -> Value:
        return (
            self.count_taps(cursor, windows, "valid" if self.padding_mode == "ignore" else "kernel")
            > 0
        )

    def divisor_of(self, cursor: Cursor, windows: Sequence[Window], dtype: DType) -> Value:
        """What a window's sum, of values or of squares, is divided by."""
        if self.kind == "l2" and self.l2 == "sum":
            return cursor.k.constant(1, dtype)
        count = self.count_taps(cursor, windows, self.divisor).cast(dtype)
        if self.kind == "l2" and self.l2 == "rescaled":
            return count / self.count_taps(cursor, windows, "kernel").cast(dtype)
        return count

    def result(self, total: Value, divisor: Value) -> Value:
        return sqrt(total / divisor) if self.kind == "l2" else total / divisor


def _slider(axis: Axis, position: Iota, pitch: int) -> Slider:
    return Slider(
        position=position,
        size=Divisor.of(axis.size),
        outputs=Divisor.of(axis.outputs),
        is_adaptive=axis.is_adaptive,
        stop=axis.stop,
        taps=axis.taps,
        stride=Divisor.of(axis.stride),
        dilation=Divisor.unless_one(axis.dilation),
        before=axis.before,
        counted=(-axis.counted[0], axis.stop + axis.counted[1]),
        pitch=pitch,
    )


def _reach(axis: Axis) -> int:
    if axis.is_adaptive:
        return (axis.size + 1) * (axis.outputs + 1)
    slid = (axis.outputs + 1) * axis.stride + axis.span + axis.dilation
    return slid + axis.size + 2 * abs(axis.before) + max(axis.counted)


def _covering(cell: Value, other: Divisor, own: Divisor) -> tuple[Value, Value]:
    """A length is cut into `own` cells and into `other`: the range of those that meet this one."""
    start = cell * other.value
    return own.quotient(start), own.quotient(start + other.value + own.value - 1)
