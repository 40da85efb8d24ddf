"""One run of a call, whose result is checked against float64 at sampled places."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from benchmarks.harness import Array
from benchmarks.harness.worker import time_once
from benchmarks.imaging.definitions import FLOAT_ERROR, Places, filtered, sampled_places
from benchmarks.spellings.calls import Call, gradient, image
from benchmarks.spellings.problems import Problem

_SAMPLES = 16
# Half a step of each type, at the brightest grey levels.
_ROUNDING = {"float32": 0, "float16": 1 / 16, "uint8": 0.5, "uint16": 0.5}


def tolerance(call: Call) -> float:
    """The largest error that a right result can have, in grey levels."""
    return FLOAT_ERROR + _ROUNDING[call.result.dtype.name]


def checked_run(problem: Problem, call: Call) -> tuple[float, float]:
    """The seconds that one run takes, and its error in grey levels."""
    places, expected = _expected(problem, call.options["padding_mode"])
    call.result[...] = np.nan if call.result.dtype.kind == "f" else 0
    if problem.direction == "forward":
        seconds = time_once(call.run)
        return seconds, float(np.abs(call.result[places] - expected).max())

    # dx . x = dy . y for every kind, however a maximum's ties fall. A sparse dy needs few of y.
    call.source[...] = 0
    # Large values, so that a wide window's shares of them stay normal in float16.
    call.source[places] = np.random.default_rng(0).uniform(250, 1000, len(expected))
    dy = call.source[places].astype(np.float64)
    seconds = time_once(call.run)
    call.source[...] = gradient(problem)
    product = np.multiply(call.result, image(problem), dtype=np.float64).sum()
    return seconds, float(abs(product - dy @ expected) / dy.sum())


@lru_cache(maxsize=8)
def _expected(problem: Problem, mode: str) -> tuple[Places, Array]:
    """Some places of y, and its values there."""
    stack, *sides, channels = places = sampled_places(problem.y_shape, _SAMPLES)
    centres = stack, *(side * problem.stride for side in sides), channels
    rule = problem.group if problem.is_pool else problem.weights()
    return places, filtered(image(problem), centres, (1, *problem.window, 1), mode, rule)
