"""Reading any stored type as floats, and writing floats as any stored type."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference, comparable
from tests.support.guards import guarded
from tests.support.kernels import run_kernel
from tests.support.types import HALVES, SMALL_INTEGERS, dtype_named
from tilewright.language.arguments import Fixed
from tilewright.language.module import F32
from tilewright.language.quantizer import Quantizer
from tilewright.operations.quantization import ROUNDINGS


def convert(k, task, source, target, size, strides=(1, 1), quantizer=None):
    lanes, target = k.lanes(F32), target.quantized(quantizer)
    for start, count in k.strips(size, lanes):
        value = (source + start * strides[0]).read(F32, lanes, count, strides[0])
        (target + start * strides[1]).write(value, count, strides[1])


def converted(engine, values, dtype, quantizer=None):
    result = np.zeros(values.shape, dtype)
    run_kernel(engine, convert, (values, result), values.size, (Fixed(1), Fixed(1)), quantizer)
    return result


def assert_same_floats(actual, expected):
    actual, expected = comparable(actual), comparable(expected)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", HALVES)
def test_every_half_is_widened_exactly(name, any_cpu):
    every = np.arange(1 << 16).astype(np.uint16).view(dtype_named(name))
    with np.errstate(invalid="ignore"):
        assert_same_floats(converted(any_cpu, every, F32), every.astype(F32))


@pytest.mark.parametrize("name", HALVES)
def test_floats_at_and_beside_every_tie_round_as_in_numpy(name, any_cpu, rng):
    dtype = dtype_named(name)
    with np.errstate(all="ignore"):
        every = np.arange(1 << 16).astype(np.uint16).view(dtype).astype(np.float64)
        ties = np.append((every[1:] + every[:-1]) / 2, [65520, -65520]).astype(F32)
        anything = rng.integers(0, 1 << 32, 1 << 16, np.uint32)
        hard_nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32)
        bits = [*(ties.view(np.uint32) + np.uint32(i) - 1 for i in range(3)), anything, hard_nans]
        values = np.concatenate(bits).view(F32)
        assert_same_floats(converted(any_cpu, values, dtype), values.astype(dtype))


@pytest.mark.parametrize("name", HALVES)
def test_float64_beside_every_tie_is_rounded_only_once(name, any_cpu):
    dtype = dtype_named(name)
    ladder = np.arange(np.array(np.inf, dtype).view(np.uint16)).astype(np.uint16).view(dtype)
    ties = (ladder[1:].astype(np.float64) + ladder[:-1].astype(np.float64)) / 2
    edges = [1e-300, 1e300, np.inf, np.nan]
    values = np.concatenate([ties * (1 - 2.0**-40), ties * (1 + 2.0**-40), edges])
    wanted = np.concatenate([ladder[:-1], ladder[1:], np.array([0, np.inf, np.inf, np.nan], dtype)])
    for sign in 1, -1:
        plan = any_cpu.plans(tw.Elementwise(values, dtype=dtype))[0]
        assert plan.algorithm != "reference"
        assert_same_floats(plan.compile()(sign * values), wanted if sign > 0 else -wanted)


@pytest.mark.parametrize("stride", [Fixed(1), Fixed(3), -2], ids=repr)
@pytest.mark.parametrize("name", ["float16", "int8"])
def test_tails_touch_only_their_own_elements(name, stride, any_cpu, rng):
    dtype, lanes = dtype_named(name), any_cpu.target.lanes(F32)
    quantizer = Quantizer(1.0, 0) if dtype.kind == "i" else None
    for size in (1, lanes + 1, 2 * lanes - 1, Fixed(lanes - 1)):
        spec = tw.TensorSpec((size,), dtype, strides=[stride])
        values = any_values(rng, spec)
        source, target = (guarded(spec, v, at_end=stride > 0) for v in (values, None))

        run_kernel(any_cpu, convert, (source, target), size, (stride, stride), quantizer)

        np.testing.assert_array_equal(target, values)


@pytest.mark.parametrize("name", SMALL_INTEGERS)
def test_small_integers_are_read_as_their_values(name, any_cpu, rng):
    values = rng.integers(0, 256, 2 * 77, np.uint8).view(name)  # a true byte need not be 1
    values[:3] = 0
    np.testing.assert_array_equal(converted(any_cpu, values, F32), values.astype(F32))


@pytest.mark.parametrize(
    ("rounding", "steps"),
    [
        ("half_even", [-2, -2, 0, 0, 0, 0, 2, 2, 3]),
        ("armnn", [-3, -2, -1, 0, 0, 1, 2, 3, 3]),
        ("down", [-3, -2, -1, -1, 0, 0, 1, 2, 3]),
    ],
)
@pytest.mark.parametrize(("name", "zero_point"), [("uint8", 9), ("int16", -3), ("int32", 0)])
def test_quantising_rounds_before_the_zero_point_and_saturates(
    name, zero_point, rounding, steps, any_cpu
):
    ties = [-2.5, -1.5, -0.5, -0.49999997, 0.49999997, 0.5, 1.5, 2.5, 3]
    values = np.array([*ties, 3e9, np.inf, -3e9, -np.inf, np.nan], F32) / 4
    low, high = np.iinfo(name).min, np.iinfo(name).max

    actual = converted(any_cpu, values, name, Quantizer(0.25, zero_point, rounding))

    assert actual.tolist() == [*(s + zero_point for s in steps), high, high, low, low, low]


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("name", ["int8", "int16", "int32"])
def test_float64_beside_a_half_is_quantised_as_in_the_reference(name, rounding, any_cpu):
    values = np.outer(np.arange(-40, 40) / 2, [1 - 1e-9, 1 + 1e-9]) * np.float32(0.02)
    operation = tw.Elementwise(values, quantize=(0.02, 0, name), rounding=rounding)

    assert_matches_reference(tw.plan(operation, any_cpu), values)


def test_arithmetic_on_halves_is_refused_while_tracing(cpu):
    with pytest.raises(TypeError, match="cast it to float32"):
        run_kernel(cpu, lambda k, task, x: x.store(x.load(4) + 1), [np.zeros(4, np.float16)])
