"""From a problem and a spelling to the call that the suite times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, random_array
from benchmarks.imaging.scenes import scene
from benchmarks.spellings.problems import Problem, draw
from benchmarks.spellings.ways import LAYOUTS, TYPES, Spelling, named

_OPERATIONS: dict[Callable[..., Any], Callable[..., tw.Operation]] = {
    tw.conv: tw.Conv,
    tw.conv_backward_data: tw.ConvBackwardData,
    tw.pool: tw.Pool,
    tw.pool_backward: tw.PoolBackward,
}


@dataclass(frozen=True)
class Call:
    """A plain function call that writes to `out=`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    # Views of the first argument and of `out`, with the axes (stack, *size, channels).
    source: Array
    result: Array

    def run(self) -> Any:
        return self.function(*self.arguments, **self.options)

    def plan(self) -> tw.Plan:
        return tw.plan(_OPERATIONS[self.function](*self.arguments, **self.options))


def rebuild(number: int, spelling: str = "base", seed: int | None = None) -> Call:
    """The call of the problem `p<number>`, in the spelling of that name."""
    problem = draw(number, seed)
    return build(problem, named(problem, spelling))


def build(problem: Problem, spelling: Spelling) -> Call:
    """The call of a problem in one spelling, on arrays of its own."""
    (source_type, result_type), layout = TYPES[spelling.types], spelling.layout
    is_forward = problem.direction == "forward"
    source = _stored(image(problem) if is_forward else gradient(problem), source_type, layout)
    blank = np.zeros(problem.y_shape if is_forward else problem.x_shape, np.uint8)
    result = _stored(blank, result_type, "spatial" if layout == "reversed" else layout)

    def spelled(array: Array) -> Array:
        return _spelled(array, problem, spelling)

    window = _per_axis(problem, spelling, problem.window)
    options = {
        "layout": LAYOUTS[layout],
        "stride": _per_axis(problem, spelling, [problem.stride] * len(problem.size)),
        "padding": tuple(taps // 2 for taps in window),
        "padding_mode": spelling.padding_mode(problem),
        "out": spelled(result),
    }
    if spelling.types == "quantize":
        options["quantize"] = (1, 0, "uint8")
    if not problem.is_pool:
        weights = _weights(problem, LAYOUTS[layout], window)
        if LAYOUTS[layout] != "spatial":
            options["groups"] = problem.channels
        function = tw.conv if is_forward else tw.conv_backward_data
        rest = (weights,) if is_forward else (weights, options["out"].shape)
    elif is_forward:
        function, rest = tw.pool, (problem.group, window)
    else:
        x = spelled(_stored(image(problem), source_type, layout))
        function, rest = tw.pool_backward, (x, problem.group, window)
    return Call(function, (spelled(source), *rest), options, source, result)


@lru_cache(maxsize=1)
def image(problem: Problem) -> Array:
    """The x of every spelling: whole grey levels, which each type holds exactly."""
    return scene(problem.x_shape, "uint8")


def gradient(problem: Problem) -> Array:
    """The dy of every spelling."""
    return random_array(problem.y_shape, seed=1)


def _stored(values: Array, dtype: str, layout: str) -> Array:
    """A copy with the same axes and values, whose memory is in the layout's order."""
    if layout == "stored_first":
        return np.moveaxis(np.moveaxis(values, -1, 1).astype(dtype, "C"), 1, -1)
    if layout == "reversed":
        return values[..., ::-1].astype(dtype, "C")[..., ::-1]
    return values.astype(dtype, "F" if layout == "fortran" else "C")


def _spelled(array: Array, problem: Problem, spelling: Spelling) -> Array:
    """A view with the axes that the spelling passes."""
    stack, *size, channels = array.shape
    sides = _per_axis(problem, spelling, size, stack, channels)
    if LAYOUTS[spelling.layout] == "spatial":
        return array.reshape(sides)
    last = array.reshape(stack, *sides, channels)
    return last if spelling.layout == "channels_last" else np.moveaxis(last, -1, 1)


def _per_axis(
    problem: Problem, spelling: Spelling, windowed: Sequence[int], stack: int = 1, channels: int = 1
) -> tuple[int, ...]:
    """A number for each axis that the spelling calls spatial. An added axis gets 1."""
    numbers = list(windowed)
    if LAYOUTS[spelling.layout] == "spatial":
        numbers = [stack] * (problem.stack > 1) + numbers + [channels] * (problem.channels > 1)
    places = {"axis_in_front": 0, "axis_between": len(numbers) // 2, "axis_behind": len(numbers)}
    if spelling.added_axis in places:
        numbers.insert(places[spelling.added_axis], 1)
    return tuple(numbers)


def _weights(problem: Problem, layout: str, window: Sequence[int]) -> Array:
    """The filter. Beside channels it is repeated for each, as a depthwise convolution takes it."""
    weights = problem.weights().reshape(window)
    if layout == "channels_last":
        return weights[..., None, None].repeat(problem.channels, -1)
    if layout == "channels_first":
        return weights[None, None].repeat(problem.channels, 0)
    return weights
