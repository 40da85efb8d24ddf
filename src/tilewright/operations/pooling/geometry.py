"""A pooling with every keyword resolved: where its windows lie, and what is made of each."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.elements import is_float, lowest
from tilewright.operations.layouts import Layout, check_windows, data_layout
from tilewright.operations.parameters import (
    LARGEST_INTEGER,
    choice,
    each_axis,
    flag,
    integer,
    per_axis,
    real,
    show,
)
from tilewright.operations.pooling.conventions import CHOICES, CONVENTIONS, Convention
from tilewright.operations.specs import Shape
from tilewright.operations.windows import (
    PADDING_MODES,
    Padding,
    PerAxis,
    extent,
    resolve_padding,
    slide,
    window_span,
)
from tilewright.symbolic.sizes import greater

EXTREMES = ("max", "min")
KINDS = (*EXTREMES, "average", "l2")
MODES = ("ignore", *PADDING_MODES)
REPEATING_MODES = tuple(mode for mode in PADDING_MODES if mode != "zeros")
# Along one axis, a window may have this many taps more than twice the size of the input.
MOST_SPARE_TAPS = 1 << 12


class PoolOptions(TypedDict, total=False):
    """The keywords that pooling and its gradient share. `tw.pool` describes them."""

    stride: PerAxis | None
    padding: Padding
    dilation: PerAxis
    ceil: bool
    output_size: PerAxis | None
    convention: str | None
    divisor: str | None
    l2: str | None
    drop_last: str | None
    nan: str | None
    empty: float | str | None
    layout: str
    windows: PerAxis | None
    padding_mode: str
    divisor_padding: Padding | None
    initial: float | str | None


class Axis(NamedTuple):
    """Along one spatial axis, tap j of output o lies at o * stride + j * dilation - before.

    If the axis is adaptive, output o instead covers floor(o * size / outputs) up to
    ceil((o + 1) * size / outputs), and `taps` is at least the longest such run.
    """

    size: int
    outputs: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    counted: tuple[int, int] = (0, 0)  # the padding that the "padded" divisor counts
    is_adaptive: bool = False

    @property
    def stop(self) -> int:
        """The index one past the last input element that negative padding leaves."""
        return max(0, self.size + min(0, self.after))

    @property
    def span(self) -> int:
        return window_span(self.taps, self.dilation)

    @property
    def has_window(self) -> bool:
        """Whether the axis is more than a batch, each of whose outputs reads its own input."""
        if self.is_adaptive:
            return self.outputs != self.size
        placement = (self.taps, self.stride, self.before, self.after)
        return placement != (1, 1, 0, 0) or self.outputs != self.size


@dataclass(frozen=True)
class PoolGeometry:
    """A forward pooling from x to y. A rule that does not bear on the kind has its default."""

    kind: str
    batch: int
    channels: int
    axes: tuple[Axis, ...]
    layout: Layout
    padding_mode: str
    divisor: str
    l2: str
    nan: str
    empty: float  # the result of a window with no data
    initial: float  # what a max or a min starts from
    is_fitted: bool  # whether the windows' size follows from that of x: global or adaptive pooling

    @property
    def is_extreme(self) -> bool:
        """Whether each result is one of its window's elements: a max or a min."""
        return self.kind in EXTREMES

    @property
    def is_max(self) -> bool:
        return self.kind == "max"

    @property
    def has_initial(self) -> bool:
        """Whether `initial` can beat an element."""
        return self.initial != neutral(self.kind)

    @property
    def repeats_data(self) -> bool:
        """Whether the padding holds copies of the data."""
        return self.padding_mode in REPEATING_MODES

    @property
    def x_shape(self) -> Shape:
        return self.layout.physical((self.batch, self.channels, *(a.size for a in self.axes)))

    @property
    def y_shape(self) -> Shape:
        return self.layout.physical((self.batch, self.channels, *(a.outputs for a in self.axes)))


def neutral(kind: str) -> float:
    """The number that never wins: +inf for a min, else -inf."""
    return math.inf if kind == "min" else -math.inf


def resolve(
    name: str,
    x_shape: Shape,
    dtype: np.dtype[Any],
    kind: str,
    size: PerAxis | None,
    **options: Unpack[PoolOptions],
) -> tuple[PoolGeometry, dict[str, Any]]:
    """The geometry, and the keywords in a normal form that needs no convention."""
    if unknown := options.keys() - PoolOptions.__annotations__.keys():
        raise TypeError(f"{name} got an unexpected keyword argument {min(unknown)!r}")
    kind = choice(f"{name}: kind", kind, KINDS)
    layout = data_layout(f"{name}: x", options.get("layout", "channels_first"), x_shape)
    batch, channels, *sizes = layout.logical(x_shape, 1)
    mode = choice(f"{name}: padding_mode", options.get("padding_mode", "ignore"), MODES)
    rules = _rules(name, kind, mode, options)
    if size is None:
        axes, placement = _adaptive_axes(name, sizes, options)
        mode = "ignore"
    else:
        axes, placement = _sliding_axes(name, sizes, size, rules, options)
    check_windows(f"{name}: x", x_shape, [i for i, axis in enumerate(axes) if axis.has_window])
    if mode in REPEATING_MODES and any(not axis.stop and axis.has_window for axis in axes):
        raise ShapeError(f"{name}: padding_mode {mode!r} has no data to repeat in x {x_shape}")

    empty = _value(f"{name}: empty", rules.empty, dtype, neutral(kind) if kind in EXTREMES else 0.0)
    initial = _value(f"{name}: initial", rules.initial, dtype, neutral(kind))
    if math.isnan(initial):
        raise ArgumentError(f"{name}: initial cannot be NaN")
    shared = {"padding_mode": mode, "divisor": rules.divisor, "l2": rules.l2, "nan": rules.nan}
    geometry = PoolGeometry(
        kind,
        batch,
        channels,
        tuple(axes),
        layout,
        empty=empty,
        initial=initial,
        is_fitted=size is None,
        **shared,
    )
    values = {
        "empty": None if rules.empty is None else empty,
        "initial": initial if geometry.has_initial else None,
    }
    return geometry, {"kind": kind, **placement, **shared, **values, "layout": layout.name}


def _rules(name: str, kind: str, mode: str, options: PoolOptions) -> Convention:
    """The rules of a pooling: its convention's defaults, overruled by the keywords given."""
    rules = Convention()
    if (system := options.get("convention")) is not None:
        rules = CONVENTIONS[choice(f"{name}: convention", system, CONVENTIONS)]
    if kind == "min":
        rules = rules.mirrored()
    elif kind != "max":
        rules = rules._replace(empty=None, initial=None)
        if options.get("initial") is not None:
            raise ArgumentError(
                f"{name}: initial applies to max and min pooling only, not to {kind!r}"
            )
    given: dict[str, Any] = {
        key: choice(f"{name}: {key}", value, CHOICES[key]) if key in CHOICES else value
        for key, value in options.items()
        if key in Convention._fields and value is not None
    }
    rules, usual = rules._replace(**given), Convention()
    if mode != "ignore":  # every tap holds data, so the divisors agree
        rules = rules._replace(divisor="kernel")
    divides = kind == "average" or (kind == "l2" and rules.l2 != "sum")
    return rules._replace(
        divisor=rules.divisor if divides else usual.divisor,
        l2=rules.l2 if kind == "l2" else usual.l2,
        nan=rules.nan if kind in EXTREMES else usual.nan,
    )


def _adaptive_axes(
    name: str, sizes: list[int], options: PoolOptions
) -> tuple[list[Axis], dict[str, Any]]:
    rank = len(sizes)
    pads = resolve_padding(f"{name}: padding", options.get("padding", 0), *[[1] * rank] * 3)
    needs_size = {
        "stride": options.get("stride") is not None,
        "padding": any(map(any, pads)),
        "dilation": max(per_axis(f"{name}: dilation", options.get("dilation", 1), rank, 1)) > 1,
        "windows": options.get("windows") is not None,
        "divisor_padding": options.get("divisor_padding") is not None,
    }
    for key, is_given in needs_size.items():
        if is_given:
            raise ArgumentError(
                f"{name}: {key}={show(options.get(key))} needs a window size; "
                "global and adaptive windows have none"
            )
    label, wanted = f"{name}: output_size", options.get("output_size")
    entries = each_axis(label, 1 if wanted is None else wanted, rank)
    axes = []
    for size, entry in zip(sizes, entries, strict=True):
        outputs = size if entry is None else integer(label, entry, least=0)
        if size * outputs > LARGEST_INTEGER:
            raise ShapeError(f"{label} {outputs} times the input's size {size} is over 2**48")
        if size and outputs and size % outputs == 0:
            axes.append(Axis(size, outputs, taps=size // outputs, stride=size // outputs))
        else:
            axes.append(Axis(size, outputs, size // max(outputs, 1) + 2, is_adaptive=True))
    return axes, {"size": None, "output_size": tuple(axis.outputs for axis in axes)}


def _sliding_axes(
    name: str, sizes: list[int], size: PerAxis, rules: Convention, options: PoolOptions
) -> tuple[list[Axis], dict[str, Any]]:
    if options.get("output_size") is not None:
        raise ArgumentError(
            f"{name}: output_size asks for adaptive windows, so give no size with it. "
            "To fix the number of windows of one size, use windows="
        )
    rank, stride, windows = len(sizes), options.get("stride"), options.get("windows")
    taps = per_axis(f"{name}: size", size, rank, least=1)
    strides = taps if stride is None else per_axis(f"{name}: stride", stride, rank, least=1)
    dilations = per_axis(f"{name}: dilation", options.get("dilation", 1), rank, least=1)
    ceil = flag(f"{name}: ceil", options.get("ceil", False))
    spans = list(map(window_span, taps, dilations))
    pads = resolve_padding(f"{name}: padding", options.get("padding", 0), sizes, spans, strides)
    counted = tuple((greater(0, before), greater(0, after)) for before, after in pads)
    if (given := options.get("divisor_padding")) is not None:
        counted = resolve_padding(f"{name}: divisor_padding", given, sizes, spans, strides)
        if min(map(min, counted)) < 0:
            raise ArgumentError(f"{name}: divisor_padding cannot be negative, got {show(given)}")
    if rules.divisor != "padded":
        counted = ((0, 0),) * rank
    counts = None if windows is None else per_axis(f"{name}: windows", windows, rank, least=0)

    axes = []
    for i in range(rank):
        axis = Axis(sizes[i], 0, taps[i], strides[i], dilations[i], *pads[i], counted[i])
        outputs = _count_windows(name, i, axis, ceil, rules) if counts is None else counts[i]
        axes.append(_within_limits(name, i, axis._replace(outputs=outputs)))
    return axes, {
        "size": taps,
        "stride": strides,
        "padding": pads,
        "dilation": dilations,
        "windows": tuple(axis.outputs for axis in axes),
        "divisor_padding": counted if rules.divisor == "padded" else None,
    }


def _count_windows(name: str, number: int, axis: Axis, ceil: bool, rules: Convention) -> int:
    pads = (axis.before, axis.after)
    room = axis.size + sum(pads) - axis.span
    if ceil and (room >= 0 or (rules.allows_oversize and room > -axis.stride)):
        outputs = -(-room // axis.stride) + 1
    else:
        outputs = slide(
            name, number, axis.size, axis.taps, axis.stride, axis.dilation, pads
        ).outputs
    may_drop = rules.drop_last == "always" or (rules.drop_last == "ceil" and ceil)
    starts_past_data = (outputs - 1) * axis.stride >= axis.stop + axis.before
    return outputs - (may_drop and starts_past_data)


def _within_limits(name: str, number: int, axis: Axis) -> Axis:
    if axis.taps > (most := 2 * axis.size + MOST_SPARE_TAPS):
        raise ShapeError(
            f"{name}: on spatial axis {number}, the window of {axis.taps} is over the limit of "
            f"{most}: twice the input's size {axis.size}, plus {MOST_SPARE_TAPS}"
        )
    if (reach := extent(axis.outputs, axis.stride, axis.span)) > LARGEST_INTEGER:
        raise ShapeError(
            f"{name}: on spatial axis {number}, the windows cover {reach} cells, over 2**48"
        )
    return axis


def _value(name: str, given: Any, dtype: np.dtype[Any], default: float) -> float:
    if isinstance(given, str):
        word = choice(f"{name}, as a word,", given, ("lowest", "highest"))
        least = lowest(dtype) if is_float(dtype) else -math.inf
        return least if word == "lowest" else -least
    return default if given is None else real(name, given)
