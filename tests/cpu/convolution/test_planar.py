"""The kernels with vectors along the rows, exactly, at the edges of tiles, columns and boxes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference, normal, small_integers
from tests.support.convolutions import (
    DIRECTIONS,
    HOST,
    check_plans,
    cramped,
    laid_out,
    layer,
    plans_named,
)
from tests.support.guards import guarded
from tests.support.problems import three_directions
from tilewright import reference
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import Caches
from tilewright.operations.windows import PADDING_MODES

Spec = tw.TensorSpec
IMAGE = layer((2, 1, 29, 37), (1, 1, 5, 3), padding=((2, 3), (1, 1)))
STRIDED = layer((2, 4, 13, 35), (6, 2, 3, 3), groups=2, stride=2, padding=1)
KINDS = [
    layer((1, 1, 40, 150), (1, 1, 11, 4), padding=((5, -2), (20, 19))),
    layer((3, 9, 7, 7), (9, 1, 3, 3), groups=9, padding=1),
    layer((1, 3, 17, 40), (13, 3, 5, 4), stride=(4, 3), padding=2),
    layer((2, 2, 1000), (2, 2, 9), stride=5, dilation=2, padding=3),
    layer((1, 1, 6, 9, 20), (1, 1, 3, 3, 3), stride=(2, 1, 1), dilation=(1, 2, 30), padding=30),
    layer((2, 21, 9, 5), (2, 21, 1, 1)),
]


def planar(operation, engine=HOST):
    """The plan that reads the arrays themselves, with no padded or widened copy."""
    (plan,) = (p for p in plans_named(operation, engine, "planar") if "steps" not in str(p))
    return plan


def check(operation, engine, rng, error=0.0, values=None):
    values = values or (normal if error else small_integers)
    arrays = [values(rng, spec) for spec in operation.inputs.values()]
    assert_matches_reference(planar(operation, engine), *arrays, error=error)


@pytest.mark.parametrize(
    ("case", "direction"),
    [(IMAGE, "forward"), (STRIDED, "backward_data"), (STRIDED, "backward_weights")],
    ids=str,
)
def test_edges_on_every_instruction_set(case, direction, any_cpu, rng):
    check(case.operation(direction, "channels_first"), any_cpu, rng)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", KINDS, ids=str)
def test_layers_cut_into_many_boxes(case, direction, rng):
    check(case.operation(direction, "channels_first"), cramped(HOST), rng)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "case",
    [
        layer((1, 3, 20, 37), (3, 1, 3, 3), groups=3, padding=1),
        layer((1, 3, 20, 37), (19, 3, 3, 3), stride=2, padding=1),
    ],
    ids=str,
)
def test_channels_last_in_float64(case, direction, rng):
    check(case.operation(direction, "channels_last", "float64"), HOST, rng)


@pytest.mark.parametrize("dtype", ["bool", "uint16", "float16"])
def test_narrow_images_are_widened_as_they_are_staged(dtype, rng):
    x, window = Spec((29, 37), dtype), {"layout": "spatial", "padding": "same"}
    forward = tw.Conv(x, Spec((3, 3)), padding_mode="reflect", **window)
    check(forward, HOST, rng, error=1e-6, values=any_values)
    if dtype == "float16":
        gradient = tw.ConvBackwardWeights(forward.outputs["y"], x, (3, 3), **window)
        check(gradient, HOST, rng, error=1e-6, values=any_values)


def test_bytes_on_every_instruction_set(any_cpu, rng):
    x = laid_out((1, 3, 9, 37), "channels_last", "uint8")
    operation = tw.Conv(x, Spec((1, 3, 3, 3)), padding=1, padding_mode="wrap")
    check(operation, any_cpu, rng, error=1e-6, values=any_values)


@pytest.mark.parametrize("along_x", [-1, 0, 7])
def test_rows_of_any_stride(along_x, rng):
    x, out = Spec((12, 37), strides=(-300, along_x)), Spec((12, 37), strides=(1, -12))
    operation = tw.Conv(x, Spec((3, 3)), layout="spatial", padding=1, out=out)
    check(operation, HOST, rng, values=lambda rng, spec: guarded(spec, small_integers(rng, spec)))


def test_rows_run_past_an_axis_of_colours(rng):
    x, w = Spec((28, 37, 3), strides=(148, 4, 1)), Spec((3, 3, 1))
    operation = tw.Conv(x, w, layout="spatial", padding="same")
    assert "box: (1, 3, " in str(planar(operation))
    check(operation, HOST, rng)


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize(
    ("x", "w"), [((9, 11, 3), (3, 4, 1)), ((2, 7), (9, 1)), ((3, 4, 11, 2), (2, 3, 5, 1))]
)
def test_colours_that_adjoin_are_part_of_their_row(x, w, mode, rng):
    window = {"layout": "spatial", "padding": "same", "padding_mode": mode}
    forward, data, weights = three_directions(Spec(x), Spec(w), **window)
    assert f", {x[-2] * x[-1]})\n" in str(plans_named(forward, HOST, "planar")[0])
    for operation in forward, data, weights:
        check_plans(operation, HOST, rng, "planar")


def test_bias_and_post_ops_follow_each_phase(rng):
    x, w, window = Spec((2, 6, 7, 18)), Spec(STRIDED.w), STRIDED.window
    skip, gains = Spec(STRIDED.x), Spec((4, 1, 1))
    post_ops = [tw.post.add(skip), "relu", tw.post.multiply(gains)]
    check(tw.ConvTranspose(x, w, Spec((4,)), post_ops=post_ops, **window), cramped(HOST), rng)


def test_many_adjacent_channels_are_transposed_after_all_phases(rng):
    x, skip = laid_out((2, 9, 7, 18), "channels_last"), laid_out((2, 18, 13, 35), "channels_last")
    window = {"stride": 2, "padding": 1, "groups": 9, "post_ops": tw.post.add(skip)}
    check(tw.ConvTranspose(x, Spec((9, 2, 3, 3)), Spec((18,)), **window), cramped(HOST), rng)


@pytest.mark.parametrize("mode", ["zeros", "wrap"])
def test_a_huge_stride_skips_a_huge_padding(mode):
    x, w, far = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[1, 10]]), 3 << 32
    window = {"layout": "spatial", "stride": far, "padding": far, "padding_mode": mode}
    engine = CpuEngine(caches=Caches(l3=1))  # so that the source would be prefetched

    result = planar(tw.Conv(x, w, **window), engine).compile()(x, w)

    np.testing.assert_array_equal(result, tw.conv(x, w, algorithm="reference", **window))


@pytest.mark.parametrize("direction", range(3))
def test_nan_reaches_only_the_windows_that_hold_it(direction, rng):
    operation = three_directions(Spec(IMAGE.x), Spec(IMAGE.w))[direction]
    arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
    arrays[direction == 2][0, 0, -1, -1] = np.nan

    result = planar(operation).compile()(*arrays)

    np.testing.assert_array_equal(result, reference.evaluate(operation, *arrays)[0])


@settings(max_examples=40)
@given(
    size=st.tuples(st.sampled_from([1, 2, 30]), st.integers(1, 70)),
    before=st.tuples(st.integers(-2, 40), st.integers(-2, 40)),
    mode=st.sampled_from(PADDING_MODES),
)
def test_any_padding_in_any_mode(size, before, mode):
    pads = [(first, 86 - n - first) for n, first in zip(size, before, strict=True)]  # one tile
    window = {"layout": "spatial", "padding": pads, "padding_mode": mode}
    forward, _, gradient = three_directions(Spec(size), Spec((3, 3)), **window)
    for operation in forward, gradient:
        check(operation, cramped(HOST), np.random.default_rng(0))
