"""Every tile and the direct fold, in all directions, against the reference."""

from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.soak.bounds import Bounds
from tests.soak.operations import random_filter, random_inputs
from tests.support.checks import (
    any_values,
    assert_matches_reference,
    normal,
    run_guarded,
    small_integers,
)
from tests.support.pooling import pick, random_spec
from tests.support.problems import three_directions
from tests.support.types import HALVES, spec_named
from tilewright.cuda.convolution import MOST_PHASES
from tilewright.cuda.engine import _with_several_scales
from tilewright.cuda.products import direct
from tilewright.cuda.products.tiles import BlockTile


def check_exactly(gpu, rng, operation, choose=list):
    arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
    plans = choose(gpu.plans(operation))
    assert plans
    for plan in plans:
        assert_matches_reference(plan, *arrays)


def named(*words):
    return lambda plans: [plan for plan in plans if any(word in plan.name for word in words)]


@pytest.fixture
def tf32():
    tw.set_tf32(True)
    yield
    tw.set_tf32(False)


@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["float32", "float16"])
@pytest.mark.parametrize("order", ["C", "channels_last"])
def test_every_plan_is_exact_around_the_edges_of_its_tiles(gpu, rng, type_name, order):
    # The rows, the columns and the depth each end before, at and after a tile's edge.
    for width, channels, filters in (127, 8, 136), (128, 64, 64), (131, 24, 24):
        x = spec_named(type_name, (1, channels, width), order=order)
        w = spec_named(type_name, (filters, channels, 3), order=order)
        for operation in three_directions(x, w, padding=1):
            check_exactly(gpu, rng, operation)


@pytest.mark.parametrize("type_name", ["float32", "float64", *HALVES])
def test_sizes_that_fit_no_vector(gpu, rng, type_name):
    x = spec_named(type_name, (2, 3, 7, 5), order="channels_last")
    w = spec_named(type_name, (65, 3, 2, 3))
    for operation in three_directions(x, w, padding=((1, 0), (2, 1))):
        check_exactly(gpu, rng, operation, named("64 x 64"))


@pytest.mark.parametrize("type_name", HALVES)
def test_halves_go_to_tensor_cores_and_sum_in_float32(gpu, rng, type_name):
    x = spec_named(type_name, (2, 40, 6, 6), order="channels_last")
    for operation in three_directions(x, spec_named(type_name, (48, 40, 3, 3), order=(2, 3, 1, 0))):
        plan = named("tensor cores")(gpu.plans(operation))[0]
        arrays = [normal(rng, spec) for spec in operation.inputs.values()]
        assert_matches_reference(plan, *arrays, error=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["C", "channels_last"])
def test_tf32_tiles_are_exact_on_small_integers(gpu, rng, tf32, order):
    x, w = tw.TensorSpec((1, 20, 132), order=order), tw.TensorSpec((72, 20, 3), order=order)
    for operation in three_directions(x, w, padding=1):
        check_exactly(gpu, rng, operation, named("x 128 on tensor cores", "x 32 on tensor cores"))


def test_tf32_is_used_only_when_allowed_and_rounds_to_nearest(gpu, request):
    x, w = np.full((4, 64, 64), 1 + 3 * 2.0**-12, np.float32), np.ones((64, 64, 1), np.float32)

    def in_tiles():
        return named("tiles")(tw.plans(tw.Conv(x, w), "cuda"))[0].compile()(x, w)

    assert (in_tiles() == 64 * (1 + 3 * 2.0**-12)).all()
    request.getfixturevalue("tf32")
    assert (in_tiles() == 64 * (1 + 2.0**-10)).all()


@pytest.mark.parametrize("order", ["C", "channels_last"])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_layers_take_the_direct_fold(gpu, rng, order, stride):
    x = tw.TensorSpec((2, 12, 20, 21), order=order)
    w = tw.TensorSpec((12, 1, 3, 3), order="C" if order == "C" else (2, 3, 1, 0))
    for operation in three_directions(x, w, groups=12, padding=1, stride=stride):
        assert gpu.plans(operation)[0].name == "direct"
        check_exactly(gpu, rng, operation, named("direct"))


def test_long_sums_are_split_and_keep_their_bits_and_their_precision(gpu, rng):
    dy, x = (tw.TensorSpec((4, n, 40, 40), order="channels_last") for n in (16, 8))
    operation = tw.ConvBackwardWeights(dy, x, (16, 8, 3, 3), padding=1, with_bias=True)
    (plan,) = named("64 x 64")(gpu.plans(operation))
    assert "splits: 1\n" not in str(plan)
    assert_matches_reference(plan, normal(rng, dy), normal(rng, x), error=2e-6)


def test_post_ops_follow_the_last_split(gpu, rng):
    x, w = tw.TensorSpec((1, 300, 5), order="channels_last"), tw.TensorSpec((8, 300, 3))
    steps = [tw.post.add(tw.TensorSpec((8, 3))), "relu"]
    operation = tw.Conv(x, w, tw.TensorSpec((8,)), post_ops=steps)
    assert "splits: 1\n" not in str(named("64 x 64")(gpu.plans(operation))[0])
    check_exactly(gpu, rng, operation, named("64 x 64", "direct"))


def random_convolution(rng):
    while True:
        rank, groups = pick(rng, 1, 1, 2, 2, 3), pick(rng, 1, 1, 2, 3)

        def each(*options, rank=rank):
            return [pick(rng, *options) for _ in range(rank)]

        name, order = pick(rng, "float32", "float32", "float16"), pick(rng, "C", "channels_last")
        depth, filters = pick(rng, 1, 3, 8), groups * pick(rng, 1, 4, 9)
        x = random_spec(rng, (pick(rng, 1, 2), groups * depth, *each(1, 4, 7, 8)), name, order)
        w = random_spec(rng, (filters, depth, *each(1, 2, 3, 3)), name, order)
        window = {
            "groups": groups,
            "stride": [1] * (rank - 1) + [pick(rng, 1, 2, 3, 4)],
            "dilation": each(1, 1, 2, 3),
            "padding": list(zip(each(0, 1, 4, -1), each(0, 1, 2, -1), strict=True)),
            "padding_mode": pick(rng, *["zeros"] * 5, "edge", "reflect", "symmetric", "wrap"),
        }
        try:
            forward, backward_data, _ = three_directions(x, w, **window)
            y, steps = forward.outputs["y"], [tw.post.multiply(spec_named(name, x.shape[-1:]))]
            return pick(
                rng,
                tw.Conv(x, w, tw.TensorSpec((filters,)), post_ops="relu", **window),
                backward_data._replace(post_ops=steps),
                tw.ConvBackwardWeights(y, x, w.shape, with_bias=True, **window),
                tw.ConvTranspose(y, w, tw.TensorSpec((groups * depth,)), **window),
            )
        except tw.ShapeError:  # the window does not fit
            continue


@pytest.mark.parametrize("number", range(24))
def test_random_problems(gpu, rng, number):
    check_exactly(gpu, rng, random_convolution(rng), named(pick(rng, "64 x 64", "direct")))


def test_strided_backward_data_in_two_dimensions(gpu, rng):
    dy = tw.TensorSpec((2, 8, 4, 3), order="channels_last")
    w = tw.TensorSpec((8, 4, 3, 2), order="channels_last")
    operation = tw.ConvBackwardData(dy, w, (2, 4, 8, 9), stride=(2, 3), padding=(1, 0))
    check_exactly(gpu, rng, operation, named("64 x 64", "direct"))


def test_other_layouts_and_narrow_data(gpu, rng):
    image, taps = spec_named("uint8", (9, 11)), tw.TensorSpec((3, 3))
    check_exactly(gpu, rng, tw.Conv(image, taps, tw.TensorSpec(()), layout="spatial"), named("dir"))
    x, w = spec_named("quint8", (1, 9, 4)), tw.TensorSpec((3, 4, 8))
    operation = tw.Conv(x, w, layout="channels_last", padding=1)
    for plan in gpu.plans(operation):
        arrays = rng.integers(256, size=x.shape, dtype=np.uint8), normal(rng, w)
        assert_matches_reference(plan, *arrays, error=1e-6)


@pytest.mark.parametrize("order", ["C", "channels_last"])
@pytest.mark.parametrize("shape", [(2, 8, 12, 9), (1, 8, 6, 12), (4, 8, 7, 7), (3, 8, 10)], ids=str)
def test_a_thread_takes_several_pixels_of_a_large_depthwise_layer(gpu, rng, shape, order):
    x, w = tw.TensorSpec(shape, order=order), tw.TensorSpec((8, 1, 3, 3)[: len(shape)])
    steps = [tw.post.add(x)]
    with mock.patch.object(direct, "_BUSY_RESULTS", 0):
        check_exactly(gpu, rng, tw.Conv(x, w, groups=8, padding=1, post_ops=steps), named("direct"))
        strided = three_directions(x, w, groups=8, padding=1, stride=2)[1]
        check_exactly(gpu, rng, strided, named("direct"))


@pytest.mark.parametrize("order", ["C", "channels_last"])
def test_few_channels_of_a_result_are_summed_tap_by_tap(gpu, rng, order):
    x, w = tw.TensorSpec((2, 40, 7, 6), order=order), tw.TensorSpec((6, 20, 3, 2), order=order)
    window = {"groups": 2, "dilation": (1, 2), "padding": (1, 3)}
    check_exactly(gpu, rng, tw.Conv(x, w, tw.TensorSpec((6,)), **window), named("by tap"))
    w = tw.TensorSpec((40, 3, 5, 1), order=order)
    operation = tw.ConvTranspose(x, w, stride=2, padding=(1, 0), post_ops="relu")
    check_exactly(gpu, rng, operation, named("by tap"))


@pytest.mark.slow
@pytest.mark.parametrize(("zero_point", "mode"), [(0, "reflect"), (7, "zeros")])
def test_quantised_bytes_are_summed_exactly(gpu, rng, zero_point, mode):
    x = tw.Quantized(tw.TensorSpec((2, 32, 5, 6), "uint8", "channels_last"), 0.5, 131)
    scales = 2.0 ** rng.integers(-9, -6, 6)
    w = tw.Quantized(tw.TensorSpec((6, 16, 3, 3), "int8"), scales, [zero_point] * 6, axis=0)
    window, bias = {"groups": 2, "padding": 1, "padding_mode": mode}, tw.TensorSpec((6,), "int32")
    forward = tw.Conv(x, w, bias, post_ops="relu", quantize=(8, -9, "int8"), **window)
    w = tw.Quantized(tw.TensorSpec((32, 3, 3, 3), "uint8"), 1, zero_point)
    transposed = tw.ConvTranspose(x, w, stride=2, quantize=(0.5, 0, "int32"), **window)
    for operation in forward, transposed:
        arrays = [any_values(rng, spec) for spec in list(operation.inputs.values())[:2]]
        arrays += [rng.integers(-9999, 9999, 6, np.int32)] * (operation is forward)
        for plan in named("64 x 64", "direct", "by tap")(gpu.plans(operation)):
            assert_matches_reference(plan, *arrays)


def test_both_gradients_and_those_of_a_transpose(gpu, rng):
    x, w = tw.TensorSpec((2, 4, 5, 6)), tw.TensorSpec((4, 3, 3, 2), order="channels_last")
    y, bias = tw.ConvTranspose(x, w, stride=2).outputs["y"], tw.TensorSpec((3,))
    check_exactly(gpu, rng, tw.ConvBackward(x, y, w, stride=2))
    for steps in (), ["square", tw.post.multiply(y)]:
        check_exactly(gpu, rng, tw.ConvTransposeBackward(y, x, w, bias, stride=2, post_ops=steps))
    halves = [spec._changed(dtype="float16") for spec in (x, w)]
    check_exactly(gpu, rng, tw.ConvTransposeBackward(y, *halves, stride=2, post_ops="abs"))


def test_a_non_finite_input_spreads_no_further_than_its_windows(gpu, rng):
    x, w = normal(rng, tw.TensorSpec((1, 8, 131))), np.ones((8, 8, 3), np.float32)
    x[0, 0, 0] = np.nan  # which is where padded taps and spare threads point their loads
    y = tw.conv(x, w, padding=1, engine="cuda")
    assert np.isnan(y[..., :2]).all() and np.isfinite(y[..., 2:]).all()


def test_what_no_kernel_serves_is_refused_with_a_reason(gpu):
    x = spec_named("quint8", (1, 4, 5))
    w = tw.Quantized(tw.TensorSpec((4, 4, 3), "int8"), [1] * 4, [0, 1, 2, 3], axis=0)
    with pytest.raises(tw.UnsupportedError, match=r"cuda:0.*w has more than one scale or zero"):
        gpu.plans(tw.Conv(x, w))
    x, w = tw.TensorSpec((1, 4, 5)), tw.TensorSpec((4, 4, 3))
    with pytest.raises(tw.UnsupportedError, match="'winograd' cannot run on cuda:0"):
        gpu.plans(tw.Conv(x, w, algorithm="winograd"))
    with pytest.raises(tw.UnsupportedError, match=f"{MOST_PHASES + 1} phases"):
        gpu.plans(tw.ConvTranspose(x, w, stride=MOST_PHASES + 1))


@pytest.mark.parametrize("terms", [1025, 2100])
def test_small_terms_after_a_spike_are_not_lost(gpu, terms):
    """Each is under half the last place of the spike. The depth is not split, as on a full GPU."""
    x, w = np.full((1, terms, 4), 5.9e-8, np.float32), np.ones((4, terms, 1), np.float32)
    x[:, 0] = 1
    with mock.patch.object(BlockTile, "splits", lambda *_: 1):
        y = named("32 x 32")(tw.plans(tw.Conv(x, w), "cuda"))[0].compile()(x, w)
    np.testing.assert_allclose(y, x[0, :, 0].sum(dtype=np.float64), 1e-4)


@pytest.mark.parametrize("number", range(12))
def test_random_problems_of_many_axes(gpu, rng, number):
    operation = random_filter(rng)._settled()
    while _with_several_scales(operation):
        operation = random_filter(rng)._settled()
    bounds = Bounds(operation, arrays := random_inputs(rng, operation))
    for plan in gpu.plans(operation)[:2]:
        bounds.check(run_guarded(plan, *arrays), "direct", plan)


def test_the_most_axes(gpu, rng):
    x, w = tw.TensorSpec((2, *[1] * 29, 3, 9)), tw.TensorSpec((*[1] * 31, 3))
    for operation in three_directions(x, w, layout="spatial", padding="same"):
        arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
        for plan in gpu.plans(operation):
            assert_matches_reference(plan, *arrays)


@pytest.mark.parametrize("kind", ["max", "average", "l2"])
def test_pooling_takes_many_axes_too(gpu, rng, kind):
    x = tw.TensorSpec((2, 5, 3, 4, 6, 2))
    window = {"size": (1, 3, 1, 2, 3, 1), "stride": (1, 2, 1, 1, 1, 1), "layout": "spatial"}
    forward = tw.Pool(x, kind, return_indices=kind == "max", **window)
    for operation in forward, tw.PoolBackward(forward.outputs["y"], x, kind, **window):
        bounds = Bounds(operation, arrays := random_inputs(rng, operation))
        (plan,) = gpu.plans(operation)
        bounds.check(run_guarded(plan, *arrays), "direct", plan)
