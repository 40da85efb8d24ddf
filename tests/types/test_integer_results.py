"""A result of plain integers is rounded and saturated, whatever the operation."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.soak.bounds import Bounds
from tests.support.checks import any_values, kernel_plans, run_guarded
from tests.support.gpu.machines import AsTheyLie, imitated_gpus
from tests.support.problems import call_function
from tests.support.types import INTEGERS, spec_named
from tilewright import reference
from tilewright.cpu.engine import CpuEngine
from tilewright.operations.quantization import ROUNDINGS
from tilewright.planning.lookup import find_engine

SHAPE = (2, 3, 7, 19)
W, ROW = tw.TensorSpec((3, 3, 3, 2)), tw.TensorSpec((19,))
BYTES = tw.Quantized(tw.TensorSpec(W.shape, "int8"), 0.5)
STRETCH = tw.post.linear(90, 0.25)
OPERATIONS = {
    "conv": lambda x: tw.Conv(x, W, tw.TensorSpec((3,)), padding=1, post_ops=STRETCH),
    "conv of bytes": lambda x: tw.Conv(spec_named("quint8", SHAPE), BYTES, padding=1),
    "conv_backward_data": lambda x: tw.ConvBackwardData(
        x, W, SHAPE, padding="same", padding_mode="reflect", post_ops=STRETCH
    ),
    "conv_transpose": lambda x: tw.ConvTranspose(x, W, stride=2, post_ops=STRETCH),
    "matmul": lambda x: tw.Matmul(x, tw.TensorSpec((19, 21)), post_ops=STRETCH),
    "max": lambda x: tw.Pool(x, "max", 2, return_indices=True),
    "average": lambda x: tw.Pool(x, "average", 3, stride=1, padding=1),
    "batch_norm": lambda x: tw.BatchNorm(x, post_ops=STRETCH),
    "layer_norm": lambda x: tw.LayerNorm(x, scale=ROW, shift=ROW, post_ops=STRETCH),
    "group_norm": lambda x: tw.GroupNorm(x, groups=3, post_ops=STRETCH),
    "softmax": lambda x: tw.Softmax(x, log=True),
    "resize": lambda x: tw.Resize(x, (9, 30), mode="cubic"),
    "nearest": lambda x: tw.Resize(x, (9, 30), mode="nearest"),
    "sum": lambda x: tw.Reduce(x, "sum", 2),
    "min": lambda x: tw.Reduce(x, "min", -1),
    "elementwise": lambda x: tw.Elementwise(x, STRETCH),
}
SOURCES = ("float32", "int16", "float64", "uint8", "float16", "int32", "quint8")


def problems(name, rng, results):
    """The operation with each type of result, from various types and by various roundings."""
    for dtype in results:
        operation = OPERATIONS[name](spec_named(str(rng.choice(SOURCES)), SHAPE))
        first, *others = operation.outputs.values()
        out = tw.TensorSpec(first.shape, dtype), *others
        operation = operation._replace(out=out, rounding=str(rng.choice(ROUNDINGS)))
        arrays = [any_values(rng, spec) for spec in operation.inputs.values()]
        if arrays[0].dtype.kind == "f":
            arrays[0] *= 100
        yield operation, arrays


def check_plans(operation, arrays, engine):
    bounds = Bounds(operation, arrays)
    for plan in kernel_plans(operation, engine):
        assert bounds.check(run_guarded(plan, *arrays), getattr(plan, "algorithm", "direct"), plan)


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_plan_rounds_and_saturates(rng, name):
    for operation, arrays in problems(name, rng, [str(rng.choice(INTEGERS[:4])), "int64"]):
        check_plans(operation, arrays, CpuEngine())


@pytest.mark.slow
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_plan_rounds_and_saturates_on_every_instruction_set(cpu, rng, name):
    results = rng.choice(INTEGERS[:4], 1).tolist() + rng.choice(INTEGERS[4:], 2, False).tolist()
    for operation, arrays in problems(name, rng, results):
        check_plans(operation, arrays, cpu)


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_plan_of_a_gpu_rounds_and_saturates(rng, name):
    with imitated_gpus() as bindings:
        for operation, arrays in problems(name, rng, ["uint8", str(rng.choice(INTEGERS[4:]))]):
            check_plans(operation, arrays, AsTheyLie(find_engine("cuda"), bindings))


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_call_returns_its_out_in_either_byte_order(rng, name):
    ((operation, arrays),) = problems(name, rng, ["int16"])
    assert tw.loads(tw.dumps(operation)) == pickle.loads(pickle.dumps(operation)) == operation
    for order in "<>":
        first, *others = (np.zeros(spec.shape, spec.dtype) for spec in operation.outputs.values())
        out = first.astype(f"{order}i2"), *others
        returned = call_function(operation, arrays, out=out)
        assert (returned[0] if others else returned) is out[0]
        Bounds(operation, arrays).check(out, "winograd", operation)


def exactly_rounded(number, dtype, rounding):
    """In Python's own integers."""
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if not math.isfinite(number):
        return high if number > 0 else low
    exact = Fraction(number)
    away = int(math.copysign(1, number)) * math.floor(abs(exact) + Fraction(1, 2))
    whole = {"half_even": round(exact), "armnn": away, "down": math.floor(exact)}[rounding]
    return min(max(whole, low), high)


def check_limits(dtype, engine):
    powers = [2.0**bits for bits in (7, 8, 15, 16, 23, 31, 32, 52, 53, 63, 64)]
    marks = np.add.outer([0, 2, *powers], [-1.5, -1, -0.5, 0, 0.5]).ravel()
    near = np.concatenate([marks, np.nextafter(marks, np.inf), np.nextafter(marks, -np.inf)])
    x = np.concatenate([near, -near, [np.nan, np.inf, -np.inf, 1e300, -1e300]])
    for rounding in ROUNDINGS:
        expected = [exactly_rounded(number, dtype, rounding) for number in x.tolist()]
        y = tw.elementwise(x, dtype=dtype, rounding=rounding, engine=engine)
        assert (y.dtype, y.tolist()) == (dtype, expected)
        operation = tw.Elementwise(x, dtype=dtype, rounding=rounding)
        assert reference.evaluate_stored(operation, x)[0].tolist() == expected


@pytest.mark.parametrize("dtype", INTEGERS)
def test_halves_and_limits_are_exact(any_cpu, dtype):
    check_limits(dtype, any_cpu)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_halves_and_limits_are_exact_on_a_gpu(dtype):
    with imitated_gpus():
        check_limits(dtype, "cuda")


@pytest.mark.parametrize(("dtype", "large"), [("int32", 2**29 + 1), ("int64", 2**51 + 1)])
def test_wide_integers_keep_their_digits(engine, dtype, large):
    x = np.array([large, -large, large + 2, 7], dtype)
    options = {"layout": "spatial", "engine": engine}
    assert_array_equal(tw.conv(x, [2, 1], out=np.empty(3, dtype), **options), 2 * x[:-1] + x[1:])
    for rounding in ROUNDINGS:
        y = tw.pool(x, "average", 2, rounding=rounding, out=np.empty(2, dtype), **options)
        assert y.tolist() == [0, (large + 9) // 2]
    assert tw.reduce(x, "sum", out=np.empty((), dtype), engine=engine) == large + 9
    y = tw.resize(x, 4, mode="nearest", rounding="down", out=np.empty(4, "uint64"), **options)
    assert y.tolist() == [large, 0, large + 2, 7]


def test_a_sum_of_bytes_is_exact_past_float32(engine):
    x = np.full(70_001, 255, np.uint8)
    assert tw.reduce(x, "sum", out=np.empty((), np.uint32), engine=engine) == 70_001 * 255


def test_an_extreme_saturates_in_a_narrower_type(engine):
    x, out = np.array([-5, -7, 300, 2, 17, 9], np.int16), np.empty(3, np.uint8)
    assert tw.pool(x, "max", 2, layout="spatial", out=out, engine=engine).tolist() == [0, 255, 17]
    assert tw.reduce(x.reshape(3, 2), "max", 1, out=out, engine=engine).tolist() == [0, 255, 17]


def test_resized_floats_saturate_as_pixels(engine):
    x, out = np.array([np.nan, -np.inf, 1e20, 2.5], np.float32), np.empty(4, np.uint8)
    tw.resize(x, 4, mode="nearest", layout="spatial", rounding="armnn", out=out, engine=engine)
    assert out.tolist() == [0, 0, 255, 3]


def test_plain_integers_still_take_a_kept_scale():
    x, out = tw.Quantized(np.array([3, 200], np.uint8), 0.5, 1), np.empty(1, np.uint8)
    y = tw.pool(x, "max", 2, layout="spatial", out=out)
    assert (y.scale, y.zero_point, out.tolist()) == (0.5, 1, [200])
    assert tw.pool(x, "max", 2, layout="spatial", out=np.empty(1, np.int16)).tolist() == [100]


def test_an_empty_sum_rounds_its_bias(engine):
    out = np.empty((1, 2), np.uint64)
    tw.matmul(np.ones((1, 0)), np.ones((0, 2)), [2.5, -4], out=out, engine=engine)
    assert out.tolist() == [[2, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.elementwise(x, out=np.empty(4, bool)), "out has type bool"),
        (lambda x: tw.conv(x, [1], layout="spatial", out=np.empty(4, bool)), "out has type bool"),
        (lambda x: tw.elementwise(x, dtype="int8", out=np.empty(4, "u1")), "uint8, but.* int8"),
        (lambda x: tw.reduce(x, "argmax", out=np.empty((), "u1")), "uint8, but.* int64"),
        (lambda x: tw.softmax_backward(x, x, out=np.empty(4, "u1")), "uint8, but.* float64"),
        (
            lambda x: tw.softmax(x, quantize=(1, 0, "int8"), out=np.empty(4, "u1")),
            "uint8, but.* int8",
        ),
    ],
)
def test_other_types_of_out_are_refused(call, message):
    with pytest.raises(tw.DTypeError, match=message):
        call(np.ones(4))
