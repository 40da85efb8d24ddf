"""Random resizings, over every keyword, type and way of lying in memory."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.support.checks import comparable, kernel_plans, run_guarded
from tests.support.pooling import pick
from tilewright import reference
from tilewright.operations.elements import is_half
from tilewright.operations.resize.conventions import CONVENTIONS
from tilewright.operations.resize.geometry import COORDINATES, NEAREST

TYPES = ("float32", "float32", "float32", "float64", "float16", "bfloat16", "uint8", "int32")


def backward_of(forward, dy=None):
    """The gradient of a resizing, for a dy that lies as its result does."""
    own = ("x", "size", "rounding", "out")
    keywords = {name: value for name, value in forward._arguments.items() if name not in own}
    return tw.ResizeBackward(dy or forward.outputs["y"], forward.inputs["x"].shape, **keywords)


def random_sizes(rng, rank, largest=40):
    """The sizes before and after, often in a simple ratio."""
    before = rng.integers(1, largest, rank)
    ratio = pick(rng, None, None, 1, 2, 3, 1 / 2, 1 / 3)
    after = rng.integers(1, largest, rank) if ratio is None else np.ceil(before * ratio).astype(int)
    return before.tolist(), after.tolist()


def random_keywords(rng, rank):
    mode = pick(rng, "nearest", "linear", "cubic")
    keywords = {
        "mode": mode,
        "convention": pick(rng, *CONVENTIONS),
        "antialias": mode != "nearest" and pick(rng, False, False, True),
        "coordinates": pick(rng, *[None] * 4, *COORDINATES),
        "nearest": pick(rng, None, *NEAREST),
        "exclude_outside": pick(rng, None, None, True, False),
        "scales": pick(rng, None, None, None, rng.uniform(0.2, 3, rank).tolist()),
    }
    if keywords["coordinates"] == "tf_crop_and_resize":
        keywords["region"] = rng.uniform(-0.3, 1.3, (rank, 2)).tolist()
    return keywords


def random_spec(rng, shape, dtype):
    """Dense in some order, or else with gaps and reversed axes."""
    order = pick(rng, "C", "channels_last", rng.permutation(len(shape)).tolist())
    if rng.random() < 0.75:
        return tw.TensorSpec(shape, dtype, order)
    steps = rng.choice([1, 1, -1, 2, 5], len(shape))
    whole = tw.TensorSpec((shape * abs(steps)).tolist(), dtype, order)
    return tw.TensorSpec(shape, dtype, strides=(whole.strides * steps).tolist())


def random_operation(rng):
    rank = pick(rng, 1, 2, 2, 2, 3)
    before, after = random_sizes(rng, rank, (0, 300, 40, 12)[rank])
    x = random_spec(rng, (pick(rng, 1, 2), pick(rng, 1, 3, 8, 21), *before), pick(rng, *TYPES))
    operation = tw.Resize(x, after, **random_keywords(rng, rank))
    if rng.random() < 0.5:
        operation = backward_of(operation, random_spec(rng, operation.outputs["y"].shape, x.dtype))
    (result,) = operation.outputs.values()
    out = random_spec(rng, result.shape, result.dtype)
    return operation._replace(out=out) if rng.random() < 0.25 else operation


def sampled_result(number, operation, x, period=10):
    """From the kernel for some problems, and for most from the reference, which is quicker."""
    if number % period:
        return reference.evaluate_stored(operation, x)[0]
    result = tw.plan(operation).compile()(x)
    return result.q if isinstance(result, tw.Quantized) else result


def assert_agrees(actual, expected, operation):
    """Nearest picks the same elements. Else the other system's float32 places set the error."""
    assert actual.dtype == expected.dtype
    geometry = operation.geometry
    if type(operation) is tw.Resize and geometry.filter.mode == "nearest":
        error = 0
    elif actual.dtype.kind in "iu":
        error = 1
    else:
        longest = max(max(axis.size, axis.outputs) for axis in geometry.axes)
        error = 4 * np.finfo(actual.dtype).eps * (longest + 4) * max(1, abs(expected).max())
    assert_allclose(np.float64(actual), np.float64(expected), 0, error, err_msg=str(operation))


def check(operation, engine, x):
    """Each element, within the rounding errors of the arithmetic and of the result's type."""
    (plan,), (spec,) = kernel_plans(operation, engine), operation.outputs.values()
    (actual,), (wanted,) = run_guarded(plan, x), reference.evaluate_stored(operation, x)
    actual, wanted, context = comparable(actual), comparable(wanted), f"{plan}\n{operation}"
    if type(operation) is tw.Resize and operation.geometry.filter.mode == "nearest":
        assert_array_equal(actual, wanted, err_msg=context)
        return
    largest = max(
        abs(np.float64(a))[np.isfinite(a)].max(initial=0) for a in (comparable(x), wanted)
    )
    error = 32 * np.finfo(operation.compute_type).eps * largest
    if spec.dtype.kind in "iu":
        error += 1  # a tie may fall either way
    last_place = 2.0**-7 if is_half(spec.dtype) else 0
    assert_allclose(np.float64(actual), np.float64(wanted), last_place, error, err_msg=context)
