"""Convolutions that convert in registers, or multiply narrow types as they are."""

import pytest

import tilewright as tw
from tests.support.checks import any_values
from tests.support.convolutions import DIRECTIONS, HOST, check_plans, cramped, laid_out, layer
from tests.support.types import dtype_named, imitating, with_features

DIRECT = ("direct", "pointwise", "few-channel")
ODD, WHOLE = (layer((2, c, 6, 7), (35, c, 3, 3), padding=1, stride=(1, 2)) for c in (21, 136))
FIRST = layer((1, 3, 12, 13), (20, 3, 5, 5), padding=2, stride=2)
# The type and the zero point of the data, then of the weights.
BYTES = [
    ("uint8", 0, "int8", 0),
    ("uint8", 131, "int8", 0),
    ("int8", -128, "uint8", 128),
    ("int8", 5, "int8", 0),
    ("uint8", 255, "uint8", 7),
]


def quantized(case, kinds, direction="forward", order="channels_last", **more):
    x_type, x_zero, w_type, w_zero = kinds
    shape = case.x if direction == "forward" else case.operation().outputs["y"].shape
    data = tw.Quantized(laid_out(shape, order, x_type), 1, x_zero)
    w = tw.Quantized(tw.TensorSpec(case.w, w_type), 1, w_zero)
    options = {"quantize": (1, 0, "int32"), **case.window, **more}
    if direction == "forward":
        return tw.Conv(data, w, **options)
    return tw.ConvBackwardData(data, w, case.x, **options)


def check_exactly(operation, engine, rng):
    assert "copies" not in engine.plans(operation)[0].name
    check_plans(operation, engine, rng, *DIRECT, values=any_values)


@pytest.mark.parametrize("kinds", BYTES, ids=str)
def test_integer_sums_on_every_instruction_set(kinds, cpu, rng):
    check_exactly(quantized(ODD, kinds), cpu, rng)


@pytest.mark.parametrize("direction", DIRECTIONS[:2])
@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
@pytest.mark.parametrize("case", [WHOLE, FIRST], ids=str)
def test_integer_sums_in_chunks_and_from_few_channels(case, order, direction, rng):
    engine = cramped(imitating(HOST, "avx512vnni"))
    check_exactly(quantized(case, BYTES[1], direction, order), engine, rng)


@pytest.mark.parametrize("features", [(), ("dotprod",), ("dotprod", "i8mm")], ids=str)
@pytest.mark.parametrize("kinds", [BYTES[1], BYTES[3]], ids=str)
def test_integer_sums_on_arm(kinds, features, neon, rng):
    engine = neon if neon.target == HOST.target else with_features(neon, *features)
    check_exactly(quantized(WHOLE, kinds), engine, rng)


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
def test_groups_with_a_zero_point_for_each_filter_and_requantisation(order, rng):
    x = tw.Quantized(laid_out((2, 24, 5, 6), order, "uint8"), 0.5, 100)
    scales, zero_points = 2.0 ** rng.integers(-9, -6, 38), rng.integers(-20, 20, 38)
    w = tw.Quantized(tw.TensorSpec((38, 12, 3, 3), "int8"), scales, zero_points, axis=0)
    options = {"groups": 2, "padding": 1, "post_ops": "relu", "quantize": (2, -9, "int8")}
    check_exactly(tw.Conv(x, w, **options), HOST, rng)


@pytest.mark.slow
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_halves(name, order, direction, rng):
    operation = ODD.operation(direction, order, dtype_named(name))
    assert "copies" not in HOST.plans(operation)[0].name
    check_plans(operation, HOST, rng, *DIRECT)
    check_plans(operation._replace(algorithm="winograd"), HOST, rng, "winograd", error=2e-5)


@pytest.mark.parametrize("case", [ODD, WHOLE, FIRST], ids=str)
def test_bfloat16_on_dot_products(case, rng):
    engine = cramped(imitating(HOST, "avx512bf16"))
    operation = case.operation(dtype=dtype_named("bfloat16"), algorithm="direct")
    assert "bfloat16 x bfloat16" in str(engine.plans(operation)[0]) or case is FIRST
    check_plans(operation, engine, rng, *DIRECT)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize("zero_point", [None, 9], ids=["plain", "quantised"])
def test_bytes_beside_float_weights(zero_point, algorithm, rng):
    x = laid_out(ODD.x, "channels_last", "uint8")
    x = x if zero_point is None else tw.Quantized(x, 0.25, zero_point)
    operation = tw.Conv(x, tw.TensorSpec(ODD.w), algorithm=algorithm, **ODD.window)
    assert "copies" not in HOST.plans(operation)[0].name
    check_plans(operation, HOST, rng, algorithm, error=5e-6, values=any_values)
