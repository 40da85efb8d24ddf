"""Random filters with wide windows, and the check of the plans that take them in passes."""

import math
from contextlib import contextmanager
from unittest import mock

import numpy as np

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference
from tests.support.pooling import pick
from tilewright import reference
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.separable import candidate
from tilewright.cpu.ops.convolution.separable.routine import PassesIfSeparable
from tilewright.cpu.ops.filtering import schedule
from tilewright.cpu.ops.pooling import scatter
from tilewright.operations.windows import PADDING_MODES

Spec = tw.TensorSpec
TYPES = ("float32", "float32", "float64", "float16", "uint8", "uint8", "uint16", "int16")


@contextmanager
def small_boxes():
    """So that small problems are cut along every axis, and any gradient of a max may scatter."""
    with (
        mock.patch.multiple(schedule, _LEAST_RUN_BYTES=1, _HALOS_PER_BOX=0.3, _TASK_CYCLES=300),
        mock.patch.multiple(scatter, _LEAST_OVERLAP=0, _SPANS_PER_BOX=0.2),
        mock.patch.object(rates, "LEAST_TASK", 100),
    ):
        yield


def always_in_passes():
    """So that a convolution of any size takes passes, if its weights allow."""
    return mock.patch.object(candidate, "_OVERHEAD", -1e15)


@contextmanager
def expecting_passes(expected=True):
    routine, ways = PassesIfSeparable, []
    choose = routine._way
    with mock.patch.object(routine, "_way", lambda *a: ways.append(choose(*a)) or ways[-1]):
        yield
    assert any(way.program for way in ways) == expected


def check_random_filter(rng, engine, kind):
    """Check one problem of a kind in `KINDS`, and tell whether any plan took it in passes."""
    x, taps, window = _random_window(rng)
    with small_boxes(), always_in_passes():
        operation, arrays, error = KINDS[kind](rng, x, taps, window)
        plans = list(filter(_has_passes, engine.plans(operation)))
        for plan in plans:
            assert_matches_reference(plan, *arrays, error=error)
    return bool(plans)


def _has_passes(plan):
    return plan.name.startswith(("passes", "scatter")) or "if the window is" in str(plan)


def _random_window(rng):
    """The spec of x, the taps, and the keywords that place the windows. One axis may be long."""
    rank = pick(rng, 1, 2, 2, 3, 3)
    longest = [pick(rng, 5, 20) for _ in range(rank)]
    longest[rng.integers(rank)] = pick(rng, 8, 40, 3000 if rank == 1 else 250)
    sizes, taps, *placement = zip(*(_random_axis(rng, most) for most in longest), strict=True)
    shape = (pick(rng, 1, 1, 2), pick(rng, 1, 1, 2, 3, 4, 5, 17, 70), *sizes)
    x = Spec(shape, pick(rng, *TYPES), pick(rng, "C", "channels_last", "channels_last", "F"))
    if rng.random() < 0.25:
        gaps = pick(rng, 1, 1, 2, 3, 7)
        x = x._changed(strides=[step * gaps * pick(rng, 1, 1, -1) for step in x.steps])
    window = dict(zip(("stride", "dilation", "padding"), placement, strict=True))
    return x, taps, window | {"padding_mode": pick(rng, *PADDING_MODES)}


def _random_axis(rng, longest):
    size, stride = int(rng.integers(1, longest)), pick(rng, 1, 1, 1, 1, 2, 3)
    taps = int(pick(rng, 1, 2, 3, rng.integers(1, 12), rng.integers(1, size + 8)))
    dilation = pick(rng, 1, 1, 1, 2, 3)
    span = (taps - 1) * dilation + 1
    same, any_pads = (span // 2, (span - 1) // 2), rng.integers(-2, span + 3, 2).tolist()
    pads = pick(rng, same, same, (0, 0), any_pads)
    if size + sum(pads) < span or size + sum(min(pad, 0) for pad in pads) < 1:
        pads = span - 1, span - 1
    return size, taps, stride, dilation, pads


def _whole_numbers(rng, spec):
    return rng.integers(0 if spec.dtype.kind == "u" else -9, 10, spec.shape).astype(spec.dtype)


def _with_oddities(rng, values, taps):
    """Floats get NaN, infinities and -0 in some of their windows."""
    for oddity in (np.nan, np.inf, -np.inf, -0.0) if values.dtype.kind == "f" else ():
        values[rng.random(values.shape) < 0.2 / math.prod(taps)] = oddity
    return values


def _or_ignoring(rng, window):
    return window | {"padding_mode": pick(rng, *[window["padding_mode"]] * 2, "ignore")}


def _outer_product(rng, x, taps, window, weights=(-3, -1, 1, 2)):
    groups = x.shape[1]
    factors = np.meshgrid(*(rng.choice(weights, n) for n in taps), indexing="ij")
    scales = np.arange(groups) % pick(rng, 1, 3) + 1
    w = np.multiply.outer(scales[:, None], np.prod(factors, axis=0)).astype(np.float32)
    operation = tw.Conv(x, w, groups=groups, **window)
    if rng.random() < 0.3:
        y, window = operation.outputs["y"], window | {"padding_mode": "zeros"}
        operation = tw.ConvBackwardData(y, w, x.shape, groups=groups, **window)
    source, stored = operation.inputs.values()
    return operation, [_whole_numbers(rng, source), w.astype(stored.dtype)], 0


def _box(rng, x, taps, window):
    return _outer_product(rng, x, taps, window, weights=(2,))


def _extreme_options(rng, window):
    choices = {"kind": ("max", "min"), "nan": ("propagate", "skip"), "initial": (None, None, 1)}
    return _or_ignoring(rng, window) | {key: pick(rng, *each) for key, each in choices.items()}


def _extreme(rng, x, taps, window):
    operation = tw.Pool(x, size=taps, **_extreme_options(rng, window))
    return operation, [_with_oddities(rng, any_values(rng, x), taps)], 0


def _indices(rng, x, taps, window):
    operation = tw.Pool(x, size=taps, return_indices=True, **_extreme_options(rng, window))
    return operation, [_with_oddities(rng, _whole_numbers(rng, x), taps)], 0


def _gradient_of_extreme(rng, x, taps, window):
    options = _extreme_options(rng, window) | {"size": taps}
    forward = tw.Pool(x, return_indices=True, **options)
    values = _with_oddities(rng, _whole_numbers(rng, x), taps)
    dy = forward.outputs["y"]._changed(dtype=pick(rng, "float32", "float16"))
    if rng.random() < 0.5:
        operation = tw.PoolBackward(dy, x, **options)
        return operation, [_whole_numbers(rng, dy), values.astype(operation.inputs["x"].dtype)], 0
    _, indices = reference.evaluate(forward, values)
    strays = rng.integers(-2, math.prod(x.shape[2:]) + 2, dy.shape)
    indices = np.where(rng.random(dy.shape) < 0.3, strays, indices)
    operation = tw.PoolBackward(dy, x.shape, indices=indices, **options)
    return operation, [_whole_numbers(rng, dy), indices], 0


def _sum(rng, x, taps, window):
    options = _or_ignoring(rng, window) | {"divisor": pick(rng, "valid", "padded")}
    operation = tw.Pool(x, pick(rng, "average", "average", "l2"), taps, **options)
    if x.dtype.kind != "f" and operation.geometry.kind == "average" and rng.random() < 0.6:
        out = operation.outputs["y"]._changed(dtype=x.dtype)
        return operation._replace(out=out), [any_values(rng, x)], 0
    return operation, [_whole_numbers(rng, x)], 1e-6


def _gradient_of_average(rng, x, taps, window):
    options = _or_ignoring(rng, window) | {"divisor": pick(rng, "valid", "padded")}
    dy = tw.Pool(x, "average", taps, **options).outputs["y"]
    operation = tw.PoolBackward(dy, x.shape, "average", taps, **options)
    return operation, [abs(_whole_numbers(rng, dy))], 1e-6


KINDS = {
    "outer product": _outer_product,
    "box": _box,
    "extreme": _extreme,
    "indices": _indices,
    "gradient of an extreme": _gradient_of_extreme,
    "sum": _sum,
    "gradient of an average": _gradient_of_average,
}
