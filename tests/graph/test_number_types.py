"""Integers stay exact in every layer, and 16-bit floats are accumulated in a wider type."""

import math
from fractions import Fraction

import numpy as np
import pytest

import tilewright as tw
from tests.support.graphs import run_layer
from tests.support.types import HALVES, dtype_named
from tilewright.graph import Graph, Model, layers
from tilewright.graph.layers.arithmetic import Sum
from tilewright.graph.layers.indexing import Range, Scatter
from tilewright.graph.layers.normalization import LpNorm
from tilewright.graph.layers.reduction import RunningSum

BIG = 2**53 + 1  # the first integer that float64 lacks


@pytest.mark.parametrize(
    ("layer", "operands", "expected"),
    [
        (layers.Activation("prelu"), [[3]], [BIG, -3 * BIG]),
        (layers.Activation("leaky_relu", (3,)), [], [BIG, -3 * BIG]),
        (layers.Activation("linear", (-3, 2)), [], [2 - 3 * BIG, 2 + 3 * BIG]),
        (layers.Activation("add", (2,)), [[BIG]], [3 * BIG, BIG]),
        (layers.Activation("multiply"), [[3]], [3 * BIG, -3 * BIG]),
        (layers.Activation("maximum"), [[0]], [BIG, 0]),
        (layers.Activation("clip", (-1, math.inf)), [], [BIG, -1]),
        (layers.Arithmetic("power"), [np.float32(1)], [BIG, -BIG]),
        (layers.Arithmetic("power"), [np.uint64(1)], [BIG, -BIG]),
        (layers.MatMul(), [[[1, 2], [0, 1]]], [BIG, BIG]),
        (layers.MatMul(), [[[[1], [0]], [[0], [1]]]], [[BIG], [-BIG]]),
        (layers.MatMul(), [[2, 1]], BIG),
        (layers.Pad([(1, 0)], value=BIG), [], [BIG, BIG, -BIG]),
    ],
    ids=str,
)
def test_integers_do_not_pass_through_floats(layer, operands, expected):
    y = run_layer(layer, np.int64([BIG, -BIG]), *map(np.array, operands))

    np.testing.assert_array_equal(y, np.int64(expected), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_the_mean_of_integers_is_exact_and_rounds_toward_zero(dtype, rng):
    limits = np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, (30, 7), dtype, endpoint=True)
    x[0], x[1] = limits.min, limits.max

    y = run_layer(layers.Reduce("mean", 1), x)

    assert y.tolist() == [int(Fraction(sum(row), 7)) for row in x.tolist()]


@pytest.mark.parametrize(
    ("kind", "x", "expected"),
    [
        ("l2", np.int32([30_000, 40_000]), 50_000),
        ("log_sum", np.uint8([250, 250]), 6),
        ("sum_square", np.int64([2**27 + 1]), (2**27 + 1) ** 2),
    ],
)
def test_what_is_summed_on_the_way_to_a_norm_neither_wraps_nor_rounds(kind, x, expected):
    y = run_layer(layers.Reduce(kind), x)

    assert (y.item(), y.dtype) == (expected, x.dtype)


@pytest.mark.parametrize("exponents", [np.int8, np.int64, np.float32])
def test_negative_powers_of_integers_round_toward_zero(exponents):
    bases, powers = np.int32([1, -1, -1, 2, -3, 3]), exponents([-5, -3, -128, -1, -1, 19])

    assert run_layer(layers.Arithmetic("power"), bases, powers).tolist() == [1, -1, 1, 0, 0, 3**19]


@pytest.mark.parametrize("kind", ["divide", "remainder", "fmod", "power"])
def test_integers_are_not_divided_by_zero_though_the_model_can_be_prepared(kind):
    graph = Graph()
    x = graph.input("x", (2,), "int32")
    operands = (x, np.int32(-1)) if kind == "power" else (np.int32(7), x)
    graph.output(graph.add(layers.Arithmetic(kind), *operands, name="ratio"))
    model = Model(graph).prepare()

    with pytest.raises(tw.ArgumentError, match=r"layer 'ratio'.*int32 by zero"):
        model.run([1, 0])


def test_a_root_of_integers_rounds_toward_zero():
    assert run_layer(layers.Arithmetic("power"), np.int8([16, 17]), 0.5).tolist() == [4, 4]


def test_a_product_of_integers_and_real_numbers_is_real():
    y = run_layer(layers.MatMul(), np.uint8([[200, 201]]), np.float32([[2], [-2.5]]))

    np.testing.assert_array_equal(y, np.float32([[-102.5]]), strict=True)


def test_a_range_of_integers_is_counted_exactly():
    assert run_layer(Range(0, 2**60 + 1, 2**60), np.int64([0])).tolist() == [0, 2**60]
    with pytest.raises(tw.ArgumentError, match="steps of 0 never lead from 0 to 3"):
        run_layer(Range(0, 3, 0), np.int64([0]))


@pytest.mark.parametrize("value", [300, -1, 0.5])
def test_integers_are_not_padded_with_a_value_that_they_cannot_hold(value):
    with pytest.raises(tw.ArgumentError, match=f"uint8 cannot hold the value {value}"):
        run_layer(layers.Pad([(1, 1)], value=value), np.uint8([1]))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64", "uint64"])
def test_resized_integers_saturate(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([low, low, high, high, low, low], dtype)

    y = run_layer(layers.Resize("cubic", scales=(2,)), x)

    assert y[[1, 2, 5, 6]].tolist() == [low, low, high, high]


def test_resized_integers_round_to_the_nearest():
    assert run_layer(layers.Resize("linear", scales=(2,)), np.uint8([0, 3])).tolist() == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_value_outside_a_crop_saturates(mode):
    crop = {"coordinates": "tf_crop_and_resize", "region": (0, 2), "outside_value": 300}

    assert run_layer(layers.Resize(mode, (3,), **crop), np.uint8([1, 2])).tolist() == [1, 2, 255]


@pytest.mark.parametrize("name", HALVES)
def test_sums_of_halves_do_not_stall(name):
    ones = np.ones(4096, dtype_named(name))

    assert run_layer(RunningSum(), ones)[-1] == 4096
    assert run_layer(Scatter(0, "add"), ones[:1] - ones[:1], np.zeros(4096, int), ones) == 4096


def test_a_long_running_sum_of_float32_does_not_drift():
    assert run_layer(RunningSum(), np.full(1_000_000, 0.1, "f4"))[-1] == pytest.approx(1e5, 1e-7)


@pytest.mark.parametrize(
    ("layer", "x", "others", "expected"),
    [
        (layers.Reduce("product", 0), [[512, 512], [512, 512], [2**-10, 2**-9]], [], [256, 512]),
        (LpNorm("l1"), [200] * 512, [], [1 / 512] * 512),
        (LpNorm("l2"), [60_000] * 4, [], [0.5] * 4),
        (Sum(), [60_000], [[60_000] * 2, [[-60_000]]], [[60_000] * 2]),
        (Sum(mean=True), [60_000], [[[60_000]] * 2], [[60_000]] * 2),
    ],
    ids=["product", "l1", "l2", "sum", "mean"],
)
def test_nothing_on_the_way_to_a_float16_result_overflows(layer, x, others, expected):
    y = run_layer(layer, np.float16(x), *map(np.float16, others))

    np.testing.assert_array_equal(y, np.float16(expected), strict=True)


@pytest.mark.parametrize("name", HALVES)
def test_the_cell_of_an_lstm_of_halves_counts_on(name):
    """Every gate is open and the news is 1, so each step adds 1."""
    dtype = dtype_named(name)
    x, w, r = (
        np.ones((2560, 1, 1), dtype),
        np.full((1, 4, 1), 30, dtype),
        np.zeros((1, 4, 1), dtype),
    )
    zero = np.zeros((), dtype)

    *_, c = run_layer(layers.Recurrent(), x, w, r, zero, np.int64(len(x)), zero, zero, results=3)

    assert (c.item(), c.dtype) == (2560, dtype)
