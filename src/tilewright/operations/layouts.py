"""Which axes of an array are its batch, its channels and its space."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.intake import Array
from tilewright.operations.parameters import show
from tilewright.operations.specs import Shape

T = TypeVar("T")

MOST_WINDOWS = 3  # the number of axes that may have a window

# A pattern places the two leading logical axes, 0 and 1, around the spatial ones, "*".
_DATA = {"channels_first": "01*", "channels_last": "0*1", "spatial": "*"}
_WEIGHTS = {"oihw": "01*", "hwio": "*10", "ohwi": "0*1", "spatial": "*"}
_USUAL_WEIGHTS = {"channels_first": "oihw", "channels_last": "hwio", "spatial": "spatial"}
_SPACES = {"w": 1, "l": 1, "hw": 2, "dhw": 3}
_DATA_ALIASES = {
    alias.format(space): (name, rank)
    for alias, name in (("nc{}", "channels_first"), ("n{}c", "channels_last"))
    for space, rank in _SPACES.items()
}
_WEIGHTS_ALIASES = {name.replace("hw", space): name for name in _WEIGHTS for space in _SPACES}


@dataclass(frozen=True)
class Layout:
    """Maps an array's axes to the logical ones: (N, C, *space), or (O, I, *window) for weights."""

    name: str
    axes: tuple[int | None, ...]  # the array's axis for each logical one, if it has one

    @classmethod
    def from_pattern(cls, name: str, pattern: str, rank: int) -> Layout:
        before, after = pattern.split("*")
        places = [*map(int, before), *range(2, 2 + rank), *map(int, after)]
        return cls(name, tuple(places.index(i) if i in places else None for i in range(2 + rank)))

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.axes) - 2

    @property
    def ndim(self) -> int:
        return sum(axis is not None for axis in self.axes)

    def logical(self, values: Sequence[T], missing: T) -> tuple[T, ...]:
        """A shape or strides in logical order, with `missing` for an axis that is not there."""
        return tuple(missing if axis is None else values[axis] for axis in self.axes)

    def physical(self, values: Sequence[T]) -> tuple[T, ...]:
        """A shape or strides in the order of the array's own axes: the inverse of `logical`."""
        return tuple(values[self.axes.index(axis)] for axis in range(self.ndim))

    def order(self, logical_order: Sequence[int]) -> Shape:
        """A memory order of logical axes, translated to the array's own axes."""
        return tuple(axis for i in logical_order if (axis := self.axes[i]) is not None)

    @property
    def channels_last(self) -> Shape:
        """The array's axes in the order (N, *space, C), or (O, *window, I) for weights."""
        return self.order((0, *range(2, len(self.axes)), 1))

    def view(self, array: Array) -> Array:
        """A view of an array with its axes in logical order."""
        if self.axes[0] is None:
            return array[None, None]
        return array.transpose(self.order(range(len(self.axes))))


def data_layout(name: str, layout: Any, shape: Shape) -> Layout:
    """The layout of the array that an error calls `name`, such as "conv: x"."""
    text = layout.lower() if isinstance(layout, str) else ""
    text, promised = _DATA_ALIASES.get(text, (text, None))
    if text not in _DATA:
        raise ArgumentError(
            f"{name.partition(':')[0]}: layout must be 'channels_first', 'channels_last', "
            f"'spatial' or a name like 'nchw' or 'nhwc'; got {show(layout)}"
        )
    others = len(_DATA[text]) - 1
    rank = len(shape) - others
    if text == "spatial":
        if not shape:
            raise ShapeError(f"{name} has shape (), but layout {layout!r} needs at least one axis")
    elif not 1 <= rank <= MOST_WINDOWS or promised not in (None, rank):
        wanted = f"{promised + others}" if promised else f"{1 + others} to {MOST_WINDOWS + others}"
        hint = (
            " For a plain signal or image, use layout='spatial'." if rank < 1 <= len(shape) else ""
        )
        raise ShapeError(
            f"{name} has shape {shape}, but layout {layout!r} needs {wanted} axes.{hint}"
        )
    return Layout.from_pattern(text, _DATA[text], rank)


def check_windows(name: str, shape: Shape, windowed: Sequence[int]) -> None:
    """Refuse an array if too many of its axes, those in `windowed`, have a window."""
    if len(windowed) > MOST_WINDOWS:
        raise ShapeError(
            f"{name} has shape {shape} and a window along axes {tuple(windowed)}, but at most "
            f"{MOST_WINDOWS} axes may have one. The others need a window of 1, a stride of 1 "
            "and no padding."
        )


def weights_layout(name: str, layout: Any, data: Layout) -> Layout:
    if layout is None:
        layout = _USUAL_WEIGHTS[data.name]
    text = _WEIGHTS_ALIASES.get(layout.lower()) if isinstance(layout, str) else None
    if text is None:
        raise ArgumentError(
            f"{name}: weights_layout must be 'oihw', 'hwio' or 'ohwi'; got {show(layout)}"
        )
    return Layout.from_pattern(text, _WEIGHTS[text], data.rank)
