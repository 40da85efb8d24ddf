"""Padding, and its gradient, in which each element gathers from all its copies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.cuda.divisors import Divisor
from tilewright.cuda.epilogue import Destination
from tilewright.cuda.offers import Context, Offer, arithmetic_type, bound_by_memory
from tilewright.cuda.program import Program
from tilewright.cuda.sweeps import add_sweep
from tilewright.cuda.views import Cursor, Iota, View
from tilewright.kernels import padding
from tilewright.language.kernel import nested
from tilewright.language.maths import clamp
from tilewright.language.module import BOOL, DType
from tilewright.language.values import Int, Number, Value, maximum, minimum, select
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.specs import Shape
from tilewright.operations.windows import Pads


class Border(NamedTuple):
    """One padded axis."""

    mode: str
    position: Iota  # the coordinate of the element that a thread makes
    size: Int
    padded: Int
    before: Int
    period: Int  # the distance after which a mode that repeats the data starts again
    phase: Int  # `before`, modulo the period

    def source(self, cursor: Cursor) -> tuple[Value, Value]:
        """The nearest place in x, and whether it is the element's own."""
        place = cursor.position(self.position)
        is_inside = (place - self.before).within(self.size)
        if self.mode in ("zeros", "edge"):
            return clamp(place - self.before, 0, self.size - 1), is_inside
        folded = (place + self.period - self.phase) % self.period
        return select(folded < self.size, folded, self._mirrored(folded)), is_inside

    @contextmanager
    def copies(self, cursor: Cursor) -> Iterator[Value]:
        """A loop over the places in y that hold the element."""
        k, own = cursor.k, cursor.position(self.position)
        if self.mode in ("zeros", "edge"):
            first, stop = own + self.before, own + self.before + 1
            if self.mode == "edge":
                first = select(own.equals(0), 0, first)
                stop = select(own.equals(self.size - 1), self.padded, stop)
            with k.loop(maximum(first, 0), minimum(stop, self.padded)) as place:
                yield place
            return
        # Each period holds the element and perhaps its mirror image, so two gaps take turns.
        twin = own if self.mode == "wrap" else self._mirrored(own)
        period = self.period
        a, b = (own + self.phase) % period, (twin + self.phase) % period
        both_gaps = select(a.equals(b), period * 2, period)
        at, gap = k.variable(minimum(a, b)), k.variable(select(a.equals(b), period, abs(a - b)))
        with k.repeat_while(lambda: at.value < self.padded):
            yield at.value
            at.value, gap.value = at.value + gap.value, both_gaps - gap.value

    def _mirrored(self, place: Value) -> Value:
        return self.period - place - int(self.mode == "symmetric")


class PadBody(NamedTuple):
    x: View
    y: View
    borders: tuple[Border, ...]
    filler: Number | None
    dtype: DType

    def compute(self, cursor: Cursor) -> None:
        places, is_inside = [], cursor.k.constant(1, BOOL)
        for border in self.borders:
            place, is_own = border.source(cursor)
            places.append(place)
            is_inside &= is_own
        value = cursor.read(self.x, self.dtype, *places)
        if isinstance(self.filler, Value):
            value = select(is_inside, value, self.filler.cast(self.dtype))
        cursor.write(self.y, value)


class PadGradientBody(NamedTuple):
    dy: View
    dx: Destination
    borders: tuple[Border, ...]
    dtype: DType

    def compute(self, cursor: Cursor) -> None:
        total = cursor.k.variable(cursor.k.constant(0, self.dtype, cursor.lanes))
        with nested(border.copies(cursor) for border in self.borders) as places:
            total.value += cursor.read(self.dy, self.dtype, *places)
        self.dx.write(cursor, total.value)


class Padding(NamedTuple):
    """The shape of an unpadded array, and what is added around it."""

    shape: Shape
    widths: Pads
    mode: str

    def add_forward(
        self, program: Program, x: View, y: View, dtype: DType, value: float = 0.0
    ) -> None:
        """Add the launch that pads x into y."""
        x, borders = self._borders(program, x)
        padded = [size + sum(pair) for size, pair in zip(self.shape, self.widths, strict=True)]
        filler = value if self.mode == "zeros" else None
        add_sweep(program, PadBody(x, y, borders, filler, dtype), padded, y)

    def add_backward(self, program: Program, dy: View, dx: Destination, dtype: DType) -> None:
        dy, borders = self._borders(program, dy)
        add_sweep(program, PadGradientBody(dy, dx, borders, dtype), self.shape, dx.view)

    def _borders(self, program: Program, source: View) -> tuple[View, tuple[Border, ...]]:
        """The source with its padded axes as inner ones, and a border for each of those."""
        shape, widths, mode = self
        axes = [axis for axis, pair in enumerate(widths) if any(pair)]
        borders = []
        for axis in axes:
            size, (before, after) = shape[axis], widths[axis]
            period = Divisor(max(1, padding.period(size, mode)))
            program.reaches(2 * period + abs(before) + abs(after))
            position, padded = Iota.coordinate(axis, len(shape)), size + before + after
            borders.append(Border(mode, position, size, padded, before, period, before % period))
        outer = source.along([None if axis in axes else axis for axis in range(len(shape))])
        return outer._replace(inner=source.along(axes).strides), tuple(borders)


def propose(operation: Pad | PadBackward, context: Context) -> list[Offer]:
    def lay_out(program: Program) -> None:
        (source, target), dtype = map(program.view, program.specs), arithmetic_type(operation)
        plain = program.specs["x" if isinstance(operation, Pad) else "dx"]
        borders = Padding(plain.shape, operation.widths, operation.mode)
        if isinstance(operation, Pad):
            dtype = plain.dtype if operation._exact else dtype
            borders.add_forward(program, source, target, dtype, operation.value)
        else:
            borders.add_backward(program, source, Destination(target), dtype)

    return bound_by_memory("gather", operation, context, lay_out)
