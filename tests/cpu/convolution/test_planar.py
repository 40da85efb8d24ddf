"""The kernels with vectors along the rows, exactly, at the edges of tiles, columns and boxes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import any_values, small_integers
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


def check(operation, engine, rng, **options):
    """Only the plans that read the arrays themselves, with no padded or widened copy."""
    plans = plans_named(operation, engine, "planar")
    assert any(plan.name == "planar" and "steps" not in str(plan) for plan in plans)
    check_plans(operation, engine, rng, "planar", **options)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", [IMAGE, STRIDED], ids=str)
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
def test_channels_last(case, direction, rng):
    check(case.operation(direction, "channels_last"), HOST, rng)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_float64(direction, rng):
    check(STRIDED.operation(direction, "channels_first", "float64"), HOST, rng, error=1e-14)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "float16"])
def test_narrow_images_are_widened_as_they_are_staged(dtype, rng):
    x, window = Spec((29, 37), dtype), {"layout": "spatial", "padding": "same"}
    forward = tw.Conv(x, Spec((3, 3)), padding_mode="reflect", **window)
    check(forward, HOST, rng, error=1e-6, values=any_values)
    if dtype in ("uint8", "float16"):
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
    x, w = Spec((28, 37, 3)), Spec((3, 3, 1))
    for operation in three_directions(x, w, layout="spatial", padding="same"):
        assert "box: (1, 3, " in str(plans_named(operation, HOST, "planar")[0])
        check(operation, HOST, rng)


def test_bias_and_post_ops_follow_each_phase(rng):
    x, w, window = Spec((2, 6, 7, 18)), Spec(STRIDED.w), STRIDED.window
    skip, gains = Spec(STRIDED.x), Spec((4, 1, 1))
    post_ops = [tw.post.add(skip), "relu", tw.post.multiply(gains)]
    check(tw.ConvTranspose(x, w, Spec((4,)), post_ops=post_ops, **window), cramped(HOST), rng)


@pytest.mark.parametrize("direction", range(3))
def test_nan_reaches_only_the_windows_that_hold_it(direction, rng):
    operation = three_directions(Spec(IMAGE.x), Spec(IMAGE.w))[direction]
    arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
    arrays[direction == 2][0, 0, -1, -1] = np.nan

    result = plans_named(operation, HOST, "planar")[0].compile()(*arrays)

    np.testing.assert_array_equal(result, reference.evaluate(operation, *arrays)[0])


@settings(max_examples=40)
@given(
    size=st.tuples(st.sampled_from([1, 2, 28, 56]), st.integers(1, 70)),
    pads=st.tuples(*[st.tuples(st.integers(0, 40), st.integers(2, 20))] * 2),
    mode=st.sampled_from(PADDING_MODES),
)
def test_any_padding_in_any_mode(size, pads, mode):
    window = {"layout": "spatial", "padding": pads, "padding_mode": mode}
    forward, _, gradient = three_directions(Spec(size), Spec((3, 3)), **window)
    for operation in forward, gradient:
        plan = plans_named(operation, cramped(HOST), "planar")[0]
        check_plans(operation, cramped(HOST), np.random.default_rng(0), "planar")
        assert "steps" not in str(plan)
