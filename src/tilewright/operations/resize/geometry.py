"""Where the samples of a resizing lie, and which filter is laid over each."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.intake import Array
from tilewright.operations.layouts import data_layout
from tilewright.operations.parameters import (
    LARGEST_INTEGER,
    choice,
    each_axis,
    flag,
    integer,
    is_sequence,
    per_axis,
    real,
    show,
)
from tilewright.operations.resize.conventions import CONVENTIONS, Convention
from tilewright.operations.specs import Shape

MOST_TAPS = 1 << 26  # along one axis, over all its outputs
# Places are rounded to these before a decision, so that errors cannot push one across a boundary.
DECIMALS = 9
RADII = {"nearest": 0, "linear": 1, "cubic": 2, "lanczos": 3}
NEAREST = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "floor_when_enlarging")
_ARITHMETICS = ("exact", "float32_step", "float32_scale", "float64_step")
_ANTIALIASING = ("stretched", "area")


class ResizeOptions(TypedDict, total=False):
    """The keywords that `resize` and its gradient share."""

    mode: str
    convention: str
    align_corners: bool
    antialias: bool | str
    layout: str
    axes: int | Sequence[int] | None
    scales: float | Sequence[float] | None
    coordinates: str | None
    region: Sequence[Sequence[float]] | None
    nearest: str | None
    index_arithmetic: str | None
    cubic_coefficient: float | None
    exclude_outside: bool | None


class Samples(NamedTuple):
    """Output o lies at (o + shift) * inputs / outputs + origin, where input i lies at i."""

    shift: float
    inputs: float
    outputs: float
    origin: float = 0.0


class ResizedAxis(NamedTuple):
    number: int  # among the array's axes
    size: int
    outputs: int
    scale: float | None = None  # if it was given, and so is not outputs / size
    coordinates: str = "half_pixel"
    region: tuple[float, float] = (0.0, 1.0)

    @property
    def ratio(self) -> tuple[float, float]:
        """So many inputs give so many outputs."""
        return (self.size or 1, self.outputs or 1) if self.scale is None else (1, self.scale)

    @property
    def samples(self) -> Samples:
        return COORDINATES[self.coordinates](self)

    @property
    def step(self) -> float:
        """The width of an output in inputs, by which antialiasing stretches its filter."""
        is_own = self.coordinates == "pytorch_antialiased_corners"
        inputs, outputs = self.samples[1:3] if is_own else self.ratio
        return inputs / outputs

    def places(self) -> Array:
        """Where each output lies among the inputs."""
        places: Array = self._place(np.arange(self.outputs))
        return places

    @property
    def is_unchanged(self) -> bool:
        """Whether each output lies on the input of the same index."""
        if self.size != self.outputs:
            return False
        return not self.size or all(self._place(end) == end for end in (0, self.size - 1))

    def _place(self, output: Any) -> Any:
        shift, inputs, outputs, origin = self.samples
        return (output + shift) * inputs / outputs + origin


def _corners(axis: ResizedAxis) -> tuple[float, float]:
    return (axis.size - 1, axis.outputs - 1) if axis.outputs > 1 else (0, 1)


def _symmetric(axis: ResizedAxis) -> Samples:
    """Centred, where a scale gives no whole number of outputs."""
    return Samples(0.5, *axis.ratio, (axis.size - axis.outputs * axis.step) / 2 - 0.5)


def _cropped(axis: ResizedAxis) -> Samples:
    start, end = (edge * (axis.size - 1) for edge in axis.region)
    if axis.outputs > 1:
        return Samples(0, end - start, axis.outputs - 1, start)
    return Samples(0.5, end - start, 1, start)


COORDINATES: Mapping[str, Callable[[ResizedAxis], Samples]] = {
    "half_pixel": lambda a: Samples(0.5, *a.ratio, -0.5),
    "asymmetric": lambda a: Samples(0, *a.ratio),
    "align_corners": lambda a: Samples(0, *_corners(a)),
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda a: (
        Samples(0.5, *a.ratio, -0.5) if a.outputs > 1 else Samples(0, 0, 1)
    ),
    "pytorch_antialiased_corners": lambda a: Samples(0.5, *_corners(a), -0.5),
    "tf_half_pixel_for_nn": lambda a: Samples(0.5, *a.ratio),
    "tf_crop_and_resize": _cropped,
}


class Filter(NamedTuple):
    """The keywords of `resize` that weigh the inputs around a sample. Those unused are None."""

    mode: str
    antialias: bool | str = False
    nearest: str | None = None
    index_arithmetic: str | None = None
    cubic_coefficient: float | None = None
    exclude_outside: bool | None = None

    def reach(self, axis: ResizedAxis) -> float:
        """The distance from a sample at which an input's weight ends."""
        if self.antialias == "area":
            return (axis.step + 1) / 2
        return RADII[self.mode] * (max(axis.step, 1) if self.antialias else 1)


class ResizeGeometry(NamedTuple):
    x_shape: Shape
    axes: tuple[ResizedAxis, ...]
    filter: Filter

    @property
    def y_shape(self) -> Shape:
        outputs = {axis.number: axis.outputs for axis in self.axes}
        return tuple(outputs.get(number, size) for number, size in enumerate(self.x_shape))


def resized_axes(name: str, shape: Shape, options: ResizeOptions) -> Shape:
    """The numbers of the axes to resize, of the array that an error calls `name`."""
    if (given := options.get("axes")) is None:
        layout = data_layout(name, options.get("layout", "channels_first"), shape)
        return layout.order(range(2, 2 + layout.rank))
    label = f"{name.partition(':')[0]}: axes"
    numbers = [integer(label, axis) for axis in (given if is_sequence(given) else [given])]  # type: ignore[union-attr]
    if not all(-len(shape) <= number < len(shape) for number in numbers):
        raise ShapeError(f"{name} has shape {shape}, which lacks some of the axes {show(given)}")
    axes = tuple(number % len(shape) for number in numbers)
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{label} {show(given)} name an axis twice")
    return axes


def resolve(
    name: str, x_shape: Shape, numbers: Shape, size: Any, options: ResizeOptions
) -> tuple[ResizeGeometry, Convention, dict[str, Any]]:
    """The geometry, the convention, and keywords that say the same without the convention."""
    if unknown := options.keys() - ResizeOptions.__annotations__.keys():
        raise TypeError(f"{name} got an unexpected keyword argument {min(unknown)!r}")
    system = choice(f"{name}: convention", options.get("convention", "pytorch"), CONVENTIONS)
    convention, rank = CONVENTIONS[system], len(numbers)
    mode = choice(f"{name}: mode", options.get("mode", "linear"), RADII)
    antialias = _antialias(name, options.get("antialias", False), mode, convention)
    coordinates = _coordinates(name, options, mode, bool(antialias), convention)
    filter_ = _filter(name, options, Filter(mode, antialias), coordinates, convention)
    scales = _scales(name, options.get("scales"), rank)
    region = _region(name, options.get("region"), rank, coordinates)
    lengths = [x_shape[number] for number in numbers]
    if size is None:
        if scales is None:
            raise ArgumentError(f"{name} needs a size, or else scales")
        size = list(map(convention.scaled_size, lengths, scales))
    sizes = per_axis(f"{name}: size", size, rank, least=0)
    axes = tuple(
        ResizedAxis(
            numbers[i],
            lengths[i],
            sizes[i],
            scales[i] if scales else None,
            coordinates,
            region[i] if region else (0.0, 1.0),
        )
        for i in range(rank)
    )
    for axis in axes:
        _check_axis(name, x_shape, axis, filter_)
    arguments = {"axes": numbers, "scales": scales, "coordinates": coordinates, "region": region}
    return ResizeGeometry(x_shape, axes, filter_), convention, arguments | filter_._asdict()


def _antialias(name: str, given: Any, mode: str, convention: Convention) -> bool | str:
    if isinstance(given, str):
        kind = choice(f"{name}: antialias", given, _ANTIALIASING)
    elif flag(f"{name}: antialias", given):
        kind = convention.antialias if mode == "linear" else "stretched"
    else:
        return False
    if mode == "nearest" or (kind == "area" and mode != "linear"):
        raise ArgumentError(f"{name}: antialias={show(given)} does not go with mode {mode!r}")
    return kind


def _coordinates(
    name: str, options: ResizeOptions, mode: str, antialias: bool, convention: Convention
) -> str:
    aligns = flag(f"{name}: align_corners", options.get("align_corners", False))
    if (given := options.get("coordinates")) is not None:
        if choice(f"{name}: coordinates", given, COORDINATES) != "align_corners" and aligns:
            raise ArgumentError(f"{name}: align_corners=True contradicts coordinates={given!r}")
        return str(given)
    if aligns:
        return convention.antialiased_corners if antialias else "align_corners"
    return convention.nearest_coordinates if mode == "nearest" else convention.coordinates


def _filter(
    name: str, options: ResizeOptions, bare: Filter, coordinates: str, convention: Convention
) -> Filter:
    def given(keyword: str, default: Any) -> tuple[str, Any]:
        value = options.get(keyword)
        return f"{name}: {keyword}", default if value is None else value

    starts_at_edges = coordinates in ("asymmetric", "tf_half_pixel_for_nn")
    containing = "floor" if starts_at_edges else "round_prefer_ceil"
    nearest = choice(*given("nearest", convention.nearest or containing), NEAREST)
    arithmetic = choice(*given("index_arithmetic", convention.index_arithmetic), _ARITHMETICS)
    usual = (
        (convention.antialiased_cubic_coefficient, convention.antialiased_exclude_outside)
        if bare.antialias
        else (convention.cubic_coefficient, False)
    )
    coefficient = real(*given("cubic_coefficient", usual[0]))
    excludes = flag(*given("exclude_outside", usual[1]))
    if not abs(coefficient) <= 3:  # past that, the weights could cancel
        raise ArgumentError(f"{name}: cubic_coefficient must be from -3 to 3, got {coefficient}")
    if bare.mode == "nearest":
        return bare._replace(nearest=nearest, index_arithmetic=arithmetic)
    return bare._replace(
        cubic_coefficient=coefficient if bare.mode == "cubic" else None, exclude_outside=excludes
    )


def _scales(name: str, given: Any, rank: int) -> tuple[float, ...] | None:
    if given is None:
        return None
    label = f"{name}: scales"
    scales = tuple(real(label, scale) for scale in each_axis(label, given, rank))
    if not all(1 / LARGEST_INTEGER <= scale <= LARGEST_INTEGER for scale in scales):
        raise ArgumentError(f"{label} must be positive, from 2**-48 to 2**48; got {show(given)}")
    return scales


def _region(
    name: str, given: Any, rank: int, coordinates: str
) -> tuple[tuple[float, float], ...] | None:
    if given is None:
        return None
    label = f"{name}: region"
    if coordinates != "tf_crop_and_resize":
        raise ArgumentError(f"{label} needs coordinates='tf_crop_and_resize', not {coordinates!r}")
    pairs = each_axis(label, given, rank)
    if not all(is_sequence(pair) and len(pair) == 2 for pair in pairs):
        raise ArgumentError(f"{label} needs a (start, end) pair for each axis, got {show(given)}")
    region = tuple((real(label, start), real(label, end)) for start, end in pairs)
    if not all(abs(edge) <= LARGEST_INTEGER for pair in region for edge in pair):
        raise ArgumentError(f"{label} must be from -2**48 to 2**48, got {show(given)}")
    return region


def _check_axis(name: str, x_shape: Shape, axis: ResizedAxis, filter_: Filter) -> None:
    if axis.outputs and not axis.size:
        raise ShapeError(f"{name}: axis {axis.number} of shape {x_shape} has nothing to resize")
    taps = axis.outputs * max(1, math.ceil(2 * filter_.reach(axis)))
    if taps > MOST_TAPS:
        raise ShapeError(
            f"{name}: resizing axis {axis.number} from {axis.size} to {axis.outputs} takes "
            f"{taps:,} taps, over the limit of {MOST_TAPS:,}, whose table fills about 1 GiB"
        )
