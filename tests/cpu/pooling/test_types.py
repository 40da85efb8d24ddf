import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference, kernel_plans
from tests.support.pooling import assert_kernels_match, random_inputs, random_operation
from tests.support.types import HALVES, QUANTIZED, SMALL_INTEGERS, spec_named
from tilewright.cpu.engine import CpuEngine

STEM = {"size": 3, "stride": 2, "padding": 1}


@pytest.mark.parametrize("name", [*HALVES, *SMALL_INTEGERS, *QUANTIZED, "int32"])
def test_a_random_problem_of_each_type(name, rng):
    operation = random_operation(rng, name)
    arrays = random_inputs(rng, operation, (np.nan, np.inf))

    assert_kernels_match(operation, CpuEngine(), arrays)


@pytest.mark.parametrize(
    ("name", "order", "kind", "convention"),
    [
        ("float16", "C", "max", None),
        ("uint8", "C", "max", None),
        ("quint8", "C", "l2", "armnn"),
        ("qint8", "channels_last", "average", "armnn"),
    ],
)
def test_exact_results_on_every_instruction_set(name, order, kind, convention, any_cpu, rng):
    x = spec_named(name, (1, 19, 5, 37), order=order)
    quantize = (*QUANTIZED[name], name[1:]) if name in QUANTIZED else None
    operation = tw.Pool(x, kind, convention=convention, quantize=quantize, **STEM)

    plan = kernel_plans(operation, any_cpu)[0]

    assert_matches_reference(plan, any_values(rng, operation.inputs["x"]))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize("size", [2, 20])
def test_an_average_rounds_its_exact_integer_sum_at_the_extremes_too(dtype, size, cpu, rng):
    limits = np.iinfo(dtype)
    q = rng.choice([limits.min, limits.max - 1, limits.max], (1, 3, 40, 40)).astype(dtype)
    q[0, 0], q[0, 1] = limits.min, limits.max

    y = tw.pool(tw.Quantized(q, 0.1, 0), "average", size, quantize=(0.1, 0, dtype), engine=cpu)

    sums = q.reshape(1, 3, 40 // size, size, -1, size).sum((3, 5), np.int64)
    assert_array_equal(y.q, np.rint(sums / size**2))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_a_max_keeps_every_bit_of_a_wide_integer(dtype):
    limits = np.iinfo(dtype)
    x = np.array([[[limits.max - 2, limits.max - 1, limits.min, limits.min + 1]]], dtype)

    y = tw.pool(x, "max", 2, padding=[(2, 0)], empty=np.inf)

    expected = np.array([[[limits.max, limits.max - 1, limits.min + 1]]], dtype)
    assert_array_equal(y, expected, strict=True)


def test_a_float16_average_does_not_overflow():
    x = np.full((1, 2, 30, 30), 60000, np.float16)

    assert_array_equal(tw.pool(x, "average"), x[..., :1, :1], strict=True)
