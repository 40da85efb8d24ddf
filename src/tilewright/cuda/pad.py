"""Padding, and its gradient, in which each element gathers from all its copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.offers import Context, Offer, arithmetic_type, bound_by_memory
from tilewright.cuda.program import Program
from tilewright.cuda.sweeps import add_sweep
from tilewright.cuda.views import Cursor, Divisor, Iota, View
from tilewright.kernels import padding
from tilewright.language.maths import clamp
from tilewright.language.module import BOOL, DType
from tilewright.language.values import Int, Number, Value, maximum, minimum, select
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.windows import Pads


class Border(NamedTuple):
    """One padded axis."""

    mode: str
    position: Iota  # the coordinate of the element that a thread makes
    size: Int
    padded: Int
    before: Int
    period: Divisor  # the distance after which a mode that repeats the data starts again
    phase: Int  # `before`, modulo the period

    def source(self, cursor: Cursor) -> tuple[Value, Value]:
        """The nearest place in x, and whether it is the element's own."""
        place, period = self.position.value(cursor), self.period.value
        is_inside = (place - self.before).within(self.size)
        if self.mode in ("zeros", "edge"):
            return clamp(place - self.before, 0, self.size - 1), is_inside
        folded = cursor.k.integer(self.period.divide(place + period - self.phase)[1])
        return select(folded < self.size, folded, self._mirrored(folded)), is_inside

    @contextmanager
    def copies(self, cursor: Cursor) -> Iterator[Value]:
        """A loop over the places in y that hold the element."""
        k, own = cursor.k, self.position.value(cursor)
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
        a, b = (k.integer(self.period.divide(p + self.phase)[1]) for p in (own, twin))
        period = self.period.value
        both_gaps = select(a.equals(b), period * 2, period)
        at, gap = k.variable(minimum(a, b)), k.variable(select(a.equals(b), period, abs(a - b)))
        with k.repeat_while(lambda: at.value < self.padded):
            yield at.value
            at.value, gap.value = at.value + gap.value, both_gaps - gap.value

    def _mirrored(self, place: Value) -> Value:
        return self.period.value - place - int(self.mode == "symmetric")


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
        value = self.x.read(cursor, self.dtype, *places)
        if isinstance(self.filler, Value):
            value = select(is_inside, value, self.filler.cast(self.dtype))
        self.y.write(cursor, value)


class PadGradientBody(NamedTuple):
    dy: View
    dx: Destination
    borders: tuple[Border, ...]
    dtype: DType

    def compute(self, cursor: Cursor) -> None:
        total = cursor.k.variable(cursor.k.constant(0, self.dtype, cursor.lanes))
        with ExitStack() as loops:
            places = [loops.enter_context(border.copies(cursor)) for border in self.borders]
            total.value += self.dy.read(cursor, self.dtype, *places)
        self.dx.write(cursor, total.value)


def propose(operation: Pad | PadBackward, context: Context) -> list[Offer]:
    def lay_out(program: Program) -> None:
        dtype, widths, mode = arithmetic_type(operation), operation.widths, operation.mode
        if isinstance(operation, Pad):
            x, y, shape = program.view("x"), program.view("y"), program.specs["x"].shape
            dtype = operation.inputs["x"].dtype if operation._exact else dtype
            add_pad(program, x, y, shape, widths, mode, dtype, operation.value)
        else:
            dy, dx, shape = program.view("dy"), program.view("dx"), program.specs["dx"].shape
            add_pad_backward(program, dy, Destination(dx), shape, widths, mode, dtype)

    return bound_by_memory("gather", operation, context, lay_out)


def add_pad(
    program: Program,
    x: View,
    y: View,
    shape: Sequence[int],
    widths: Pads,
    mode: str,
    dtype: DType,
    value: float = 0.0,
) -> None:
    """Add the launch that pads x into y. `shape` is that of x, here and for the gradient."""
    x, borders = _borders(program, x, shape, widths, mode)
    body = PadBody(x, y, borders, value if mode == "zeros" else None, dtype)
    add_sweep(program, body, [n + sum(pair) for n, pair in zip(shape, widths, strict=True)], y)


def add_pad_backward(
    program: Program,
    dy: View,
    dx: Destination,
    shape: Sequence[int],
    widths: Pads,
    mode: str,
    dtype: DType,
) -> None:
    dy, borders = _borders(program, dy, shape, widths, mode)
    add_sweep(program, PadGradientBody(dy, dx, borders, dtype), shape, dx.view)


def _borders(
    program: Program, source: View, shape: Sequence[int], widths: Pads, mode: str
) -> tuple[View, tuple[Border, ...]]:
    """The source with its padded axes as inner ones, and a border for each of those."""
    axes = [axis for axis, pair in enumerate(widths) if any(pair)]
    borders = []
    for axis in axes:
        size, (before, after) = shape[axis], widths[axis]
        period = max(1, padding.period(size, mode))
        program.reaches(2 * period + abs(before) + abs(after))
        position, padded = Iota.coordinate(axis, len(shape)), size + before + after
        borders.append(
            Border(mode, position, size, padded, before, Divisor.of(period), before % period)
        )
    outer = source.along([None if axis in axes else axis for axis in range(len(shape))])
    return outer._replace(inner=source.along(axes).strides), tuple(borders)
