"""Depthwise layers and small groups, exactly, at the edges of vectors, tiles and boxes."""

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
from tests.support.guards import guarded_bytes, untouched_bytes
from tests.support.layouts import specs
from tests.support.problems import three_directions
from tests.support.threads import same_at_any_thread_count
from tests.support.types import dtype_named
from tilewright import reference
from tilewright.cpu.machine.processor import Caches, Machine
from tilewright.cpu.ops.convolution.depthwise.planner import propose
from tilewright.cpu.ops.convolution.depthwise.rows import count_tiles
from tilewright.cpu.ops.convolution.problem import as_problem
from tilewright.runtime.arrays import view_as

NAMES = ("depthwise", "narrow-groups")
ORDERS = ["channels_first", "channels_last"]


def grouped(groups, inputs, outputs, size, window, batch=2, **options):
    x, w = (batch, groups * inputs, *size), (groups * outputs, inputs, *window)
    return layer(x, w, groups=groups, **options)


def depthwise(channels, size, window, **options):
    return grouped(channels, 1, 1, size, window, **options)


def check(operation, engine, rng, **options):
    check_plans(operation, engine, rng, *NAMES, **options)


def depthwise_plan(operation, engine=HOST):
    (plan,) = plans_named(operation, engine, *NAMES)
    assert "copies" not in plan.name
    return plan


def needs_lanes(count):
    is_short = HOST.target.lanes(np.dtype("float32")) < count
    return pytest.mark.skipif(is_short, reason=f"a vector has fewer than {count} lanes")


PLAIN = depthwise(83, (4, 25), (3, 3), padding=1)
STRIDED = depthwise(35, (7, 21), (3, 3), stride=2, padding=1)
PAIRED = grouped(19, 2, 2, (4, 11), (3, 3), padding=1)
WINDOWS = [
    depthwise(32, (9, 20), (5, 5), stride=2, padding=((2, 1), (1, 2))),
    depthwise(32, (8, 9), (7, 7), padding=3),
    depthwise(32, (2, 3), (5, 5), padding=4),
    depthwise(32, (11, 14), (2, 2), stride=(4, 3), dilation=2),
    depthwise(32, (7, 19), (3, 3), dilation=(2, 9), padding=((3, -1), (9, 12))),
    depthwise(32, (3, 5), (1, 1)),
    depthwise(32, (40,), (31,), padding=15),
    depthwise(32, (4, 5, 9), (3, 2, 3), stride=(2, 1, 1), padding=1),
]
GROUPS = [
    grouped(11, 3, 3, (4, 8), (3, 3), padding=1),
    grouped(9, 4, 4, (7, 9), (3, 3), padding=1, stride=2),
    grouped(21, 1, 2, (4, 8), (3, 3), padding=1),
    grouped(7, 1, 3, (4, 8), (2, 3)),
    grouped(9, 2, 4, (4, 8), (3, 3), padding=1),
    pytest.param(grouped(16, 8, 8, (4, 8), (3, 3), padding=1), marks=needs_lanes(8)),
    pytest.param(grouped(3, 16, 16, (4, 8), (3, 3), padding=1), marks=needs_lanes(16)),
]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", [PLAIN, STRIDED, PAIRED], ids=str)
def test_edges_on_every_instruction_set(case, direction, any_cpu, rng):
    check(case.operation(direction), any_cpu, rng)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_width(direction, rng):
    for width in range(1, 34):
        check(depthwise(16, (2, width), (3, 3), padding=1).operation(direction), HOST, rng)


@pytest.mark.parametrize(
    ("cells", "counts"),
    [
        (16, [2, 0, 0, 0]),
        (22, [1, 2, 0, 0]),
        (28, [0, 4, 0, 0]),
        (20, [2, 0, 1, 1]),
        (2, [0, 0, 0, 2]),
    ],
)
def test_small_tiles_take_only_what_wide_ones_cannot_make_up(cells, counts):
    assert list(count_tiles((8, 7, 3, 1), cells)) == counts


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", WINDOWS, ids=str)
def test_windows(case, direction, rng):
    check(case.operation(direction), cramped(HOST), rng)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", GROUPS, ids=str)
def test_groups_and_channel_multipliers(case, direction, rng):
    check(case.operation(direction), cramped(HOST), rng)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", [STRIDED, GROUPS[0]], ids=str)
def test_channels_first_is_staged(case, direction, rng):
    operation = case.operation(direction, "channels_first")
    assert "staged" in str(depthwise_plan(operation))
    check(operation, cramped(HOST), rng)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_float64(direction, rng):
    check(PAIRED.operation(direction, dtype="float64"), HOST, rng, error=1e-14)


@pytest.mark.parametrize("last", ["relu", "gelu"])
def test_bias_and_post_ops(last, rng):
    skip, gains = laid_out((2, 83, 4, 25), "channels_last"), tw.TensorSpec((83, 1, 1))
    post_ops = [tw.post.add(skip), tw.post.multiply(gains), last]
    operation = PLAIN.operation(bias=tw.TensorSpec((83,)), post_ops=post_ops)
    check(operation, cramped(HOST), rng, error=1e-6)


def test_a_result_may_replace_the_array_that_it_adds(rng):
    skip = laid_out((2, 83, 4, 25), "channels_last")
    operation = PLAIN.operation(post_ops=[tw.post.add(skip)])
    x, w, added = (small_integers(rng, spec) for spec in operation.inputs.values())
    out = np.moveaxis(np.moveaxis(added, 1, -1).copy(), -1, 1)
    depthwise_plan(operation).compile()(x, w, out, out=out)
    np.testing.assert_array_equal(out, reference.evaluate(operation, x, w, added)[0])


@pytest.mark.skipif(not HOST.target.is_x86, reason="only x86 stores past the caches")
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("direction", DIRECTIONS[:2])
def test_large_results_go_past_the_caches(direction, offset, cpu, rng):
    stride = 1 if direction == "forward" else 2
    operation = depthwise(48, (23, 29), (3, 3), stride=stride, padding=1).operation(direction)
    plan, (spec,) = depthwise_plan(operation, cramped(cpu)), operation.outputs.values()
    assert "past the caches" in str(plan)
    arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
    memory = np.full(spec.size + 32, np.nan, np.float32)
    start = -memory.ctypes.data % 64 // 4 + offset
    out = np.moveaxis(memory[start : start + spec.size].reshape(2, 23, 29, 48), -1, 1)
    plan.compile()(*arrays, out=out)
    np.testing.assert_array_equal(out, reference.evaluate(operation, *arrays)[0])
    assert np.isnan(memory).sum() == 32


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", [PLAIN, GROUPS[0], GROUPS[4]], ids=str)
def test_non_finite_values_reach_only_what_the_definition_says(case, direction, rng):
    operation = case.operation(direction)
    plan = depthwise_plan(operation, cramped(HOST))
    for position in range(2):
        arrays = [abs(small_integers(rng, spec)) + 1 for spec in operation.inputs.values()]
        # In the middle of the window, or of the image: padding may count as zeros or as nothing.
        middle = tuple(size // 2 for size in arrays[position].shape[2:])
        arrays[position][(0, 0, *middle)], arrays[position][(-1, -1, *middle)] = np.nan, np.inf
        assert_matches_reference(plan, *arrays)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_bits_do_not_depend_on_threads(direction, rng):
    operation = grouped(48, 2, 2, (30, 28), (3, 3), batch=3, padding=1).operation(direction)
    arrays = [normal(rng, spec) for spec in operation.inputs.values()]
    same_at_any_thread_count(lambda: [depthwise_plan(operation).compile()(*arrays)])


def test_a_long_gradient_keeps_its_precision(rng):
    operation = depthwise(16, (160, 160), (3, 3), padding=1).operation("backward_weights")
    check(operation, HOST, rng, error=1e-6, values=lambda rng, spec: normal(rng, spec) + 3)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_halves(name, direction, rng):
    operation = STRIDED.operation(direction, dtype=dtype_named(name))
    assert HOST.plans(operation)[0].name == "depthwise"
    check(operation, HOST, rng)


@pytest.mark.parametrize("zero_point", [None, 9], ids=["plain", "quantised"])
def test_bytes_beside_float_weights(zero_point, rng):
    x = laid_out(PAIRED.x, "channels_last", "uint8")
    x = x if zero_point is None else tw.Quantized(x, 0.25, zero_point)
    operation = tw.Conv(x, tw.TensorSpec(PAIRED.w), **PAIRED.window)
    assert "copies" not in HOST.plans(operation)[0].name
    check(operation, HOST, rng, error=1e-6, values=any_values)


def quantized(case, direction="forward", order="channels_last", w_zero_point=-128, **more):
    """Its factors lie as far from their zero points as bytes can."""
    shape = case.x if direction == "forward" else case.operation().outputs["y"].shape
    data = tw.Quantized(laid_out(shape, order, "uint8"), 1, 255)
    w = tw.Quantized(tw.TensorSpec(case.w, "int8"), 1, w_zero_point)
    options = {"quantize": (1, 0, "int32"), **case.window, **more}
    if direction == "forward":
        return tw.Conv(data, w, **options)
    return tw.ConvBackwardData(data, w, case.x, **options)


def extremes(rng, spec):
    """Mostly the values furthest from the zero points of `quantized`."""
    far = 0 if spec.dtype == np.uint8 else 127
    return np.where(rng.random(spec.shape) < 0.98, far, any_values(rng, spec)).astype(spec.dtype)


@pytest.mark.parametrize("height", [51, 61], ids=["below 2^24", "above 2^24"])
def test_integer_sums_are_exact_at_the_extremes(height, any_cpu, rng):
    case = depthwise(19, (height + 1, 7), (height, 5), padding=(0, 2), batch=1)
    check(quantized(case), any_cpu, rng, values=extremes)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("direction", DIRECTIONS[:2])
def test_integer_sums_of_groups(direction, order, rng):
    operation = quantized(GROUPS[4], direction, order, w_zero_point=3)
    depthwise_plan(operation)
    check(operation, HOST, rng, values=any_values)


@pytest.mark.parametrize("weights_order", [(0, 1, 2, 3), (2, 3, 1, 0)], ids=["oihw", "hwio"])
@pytest.mark.parametrize("case", [STRIDED, PAIRED], ids=str)
def test_a_zero_point_for_each_filter_and_requantisation(case, weights_order, rng):
    filters = case.w[0]
    x = tw.Quantized(laid_out(case.x, "channels_last", "uint8"), 0.5, 100)
    w = np.empty([case.w[axis] for axis in weights_order], np.int8)
    scales, zero_points = 2.0 ** rng.integers(-9, -6, filters), rng.integers(-20, 20, filters)
    w = tw.Quantized(w.transpose(np.argsort(weights_order)), scales, zero_points, axis=0)
    options = {"post_ops": "relu", "quantize": (2, -9, "int8"), **case.window}
    operation = tw.Conv(x, w, tw.TensorSpec((filters,), "int32"), **options)

    def values(rng, spec):
        return any_values(rng, spec) >> (18 if spec.dtype == np.int32 else 0)

    depthwise_plan(operation)
    check(operation, HOST, rng, values=values)


@settings(max_examples=15)
@given(data=st.data(), direction=st.integers(0, 2), seed=st.integers(0, 99))
def test_any_window_and_any_strides(data, direction, seed):
    def pair(low, high):
        return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    window = {"stride": pair(1, 3), "dilation": pair(1, 2), "padding": (pair(0, 3), pair(-1, 2))}
    inputs, outputs = data.draw(st.sampled_from([(1, 1), (1, 2), (2, 2), (4, 1)]))
    x = data.draw(specs((2, 5 * inputs, *pair(8, 11))))
    w = data.draw(specs((5 * outputs, inputs, *pair(1, 3))))
    operation = three_directions(x, w, groups=5, **window)[direction]
    check(operation, HOST, np.random.default_rng(seed))


@pytest.mark.slow
def test_every_channel_count(cpu, rng):
    """The pixels keep their distance, so that a few kernels serve all counts."""
    for channels in range(2, 66):
        x = tw.TensorSpec((1, channels, 2, 3), strides=(480, 1, 240, 80))
        w = tw.TensorSpec((channels, 1, 2, 1))
        out = tw.TensorSpec((1, channels, 1, 3), strides=(240, 1, 240, 80))
        check(tw.Conv(x, w, groups=channels, out=out), cpu, rng)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("reach", [256, 2**32])
def test_far_taps_give_the_right_result_in_little_memory(reach, order, rng):
    case = depthwise(16, (3, 4, 5), (3, 3, 3), dilation=reach, padding=reach)
    for direction in DIRECTIONS:
        operation = case.operation(direction, order)
        plans = [plan for plan in HOST.plans(operation) if plan.name in NAMES]
        arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
        for plan in (HOST.plans(operation)[0], *plans):
            assert plan.scratch_bytes < tw.get_threads() * 8 << 20, plan
            assert_matches_reference(plan, *arrays)


def test_offsets_past_two_to_the_31_bytes(rng):
    """The arrays are a few pixels that lie far apart, so most pages are never allocated."""
    case = depthwise(19, (3, 9), (3, 3), padding=1, batch=1)
    spec = tw.TensorSpec(case.x, strides=(0, 1, 32, (1 << 26) + 128))
    spread, result = (view_as(spec, untouched_bytes(4 * spec.span)) for _ in range(2))
    assert 4 * spec.span > 2**31
    spread[...], w = small_integers(rng, spec), small_integers(rng, tw.TensorSpec(case.w))
    for operation, arrays, out in [
        (tw.Conv(spread, w, out=result, **case.window), (spread, w), result),
        (tw.ConvBackwardData(spread, w, case.x, out=result, **case.window), (spread, w), result),
        (tw.ConvBackwardWeights(spread, spread, case.w, **case.window), (spread, spread), None),
    ]:
        actual = depthwise_plan(operation).compile()(*arrays, out=out)
        np.testing.assert_array_equal(actual, reference.evaluate(operation, *arrays)[0])


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_one_image_is_shared_among_many_threads(direction):
    operation = depthwise(256, (112, 112), (5, 5), padding=2, batch=1).operation(direction)
    (proposal,) = propose(as_problem(operation, Machine(HOST.target, Caches(), 64), frozenset()))
    assert proposal.build().steps[0].tasks >= 64


@needs_lanes(16)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("channels", "stride"), [(80, 1), (144, 2)])
def test_arrays_may_start_anywhere_in_a_cache_line(channels, stride, direction, rng):
    operation = depthwise(channels, (9, 11), (3, 3), padding=1, stride=stride).operation(direction)
    plan = depthwise_plan(operation, cramped(HOST))
    assert "on the cache lines" in str(plan)
    arrays, results = [normal(rng, spec) for spec in operation.inputs.values()], []
    for offset in (0, 4, 16, 60, 2):  # in bytes
        specs = list(plan.specs.values())
        blocks = [guarded_bytes(offset + spec.nbytes + 64, at_end=False) for spec in specs]
        *inputs, out = (view_as(s, b[offset:]) for s, b in zip(specs, blocks, strict=True))
        for place, array in zip(inputs, arrays, strict=True):
            place[...] = array
        results.append(plan.compile()(*inputs, out=out))
        assert (np.r_[blocks[-1][:offset], blocks[-1][-64:]] == 255).all()
        np.testing.assert_array_equal(results[-1], results[0])
    np.testing.assert_allclose(results[0], *reference.evaluate(operation, *arrays), atol=2e-5)


@needs_lanes(16)
@pytest.mark.parametrize("direction", DIRECTIONS[:2])
def test_a_streamed_result_may_lie_otherwise_in_a_cache_line_than_the_data(direction, rng):
    operation = depthwise(80, (24, 24), (3, 3), padding=1).operation(direction)
    plan = depthwise_plan(operation, cramped(HOST))
    assert "on the cache lines" in str(plan)
    assert "past the caches" in str(plan)
    data, w = (normal(rng, spec) for spec in operation.inputs.values())
    spec, (wanted,) = next(iter(plan.specs.values())), reference.evaluate(operation, data, w)
    for offsets in (0, 0), (16, 0), (0, 16), (16, 16), (16, 32):
        x, out = (view_as(spec, guarded_bytes(spec.nbytes + 64, at_end=False)[n:]) for n in offsets)
        x[...] = data
        np.testing.assert_allclose(plan.compile()(x, w, out=out), wanted, atol=2e-5)
