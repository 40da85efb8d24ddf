"""Random pooling problems, and the check of every kernel that serves one."""

import math
from itertools import product

import numpy as np

import tilewright as tw
from tests.support.checks import any_values, comparable, kernel_plans, run_guarded, small_integers
from tests.support.types import QUANTIZED, spec_named
from tilewright import reference
from tilewright.cpu.machine.processor import Caches
from tilewright.operations.elements import is_float

EXTREMES = ("max", "min")
KINDS = (*EXTREMES, "average", "l2")
REPEATING = ("edge", "reflect", "symmetric", "wrap")
# With these, a small array is cut into many boxes, as a large one is.
TINY_CACHES = Caches(l1=1 << 10, l2=1 << 12, l3=1 << 14)


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_keywords(rng, sizes):
    """Any of the ways to place windows over these sizes, with any rules."""
    rank = len(sizes)
    rules = {
        "convention": pick(rng, None, "armnn", "mps", "onednn", "onnx", "pytorch"),
        "divisor": pick(rng, None, "valid", "padded", "kernel"),
        "empty": pick(rng, None, None, 7),
    }
    if rng.random() < 0.2:
        plain = _plain_axes(rng, rank)
        wanted = [None if axis in plain else int(rng.integers(1, 9)) for axis in range(rank)]
        return rules | {"output_size": wanted if rank > 3 else pick(rng, None, wanted)}

    def each(*options):
        return [pick(rng, *options) for _ in range(rank)]

    keywords = rules | {
        "size": each(1, 2, 2, 3, 3, 4, 7),
        "stride": each(1, 1, 2, 2, 3, 5),
        "dilation": each(1, 1, 1, 1, 2, 3),
        "padding": list(zip(each(0, 0, 1, 1, 3, -1), each(0, 0, 1, 1, 4, -1), strict=True)),
        "ceil": pick(rng, False, True),
        "windows": pick(rng, None, None, None, each(1, 3, 9)),
        "padding_mode": pick(rng, "ignore", "ignore", "zeros", *REPEATING),
        "divisor_padding": pick(rng, None, None, each(0, 1, 2)),
    }
    plain = {"size": 1, "stride": 1, "padding": (0, 0)}
    for axis, (key, value) in product(_plain_axes(rng, rank), plain.items()):
        keywords[key][axis] = value
    return keywords | ({"windows": None} if rank > 3 else {})


def _plain_axes(rng, rank):
    """Axes to leave without a window: now and then some, and always all but three."""
    return rng.permutation(rank)[: max(rank - 3, pick(rng, 0, 0, 0, 1, 2))].tolist()


def random_spec(rng, shape, type_name, order):
    """Mostly dense, and sometimes a view with gaps, reversed axes or an order of its own."""
    if rng.random() < 0.8:
        return spec_named(type_name, shape, order=order)
    order = pick(rng, order, order, "F", "C", "channels_last")
    steps = [pick(rng, 1, 1, 2, -1) for _ in shape]
    whole = tw.TensorSpec([2 * size + 1 for size in shape], order=order)
    return spec_named(type_name, shape, strides=np.multiply(whole.strides, steps).tolist())


def random_operation(rng, type_name=None):
    """Of float32 or float64, or of a type from `tests.support.types`."""
    while True:
        rank = pick(rng, 1, 2, 2, 2, 3)
        sizes = [*rng.integers(1, 10, rank - 1).tolist(), pick(rng, 1, 5, 7, 14, 16, 33, 150)]
        shape = (pick(rng, 1, 2), pick(rng, 1, 2, 3, 5, 16, 21, 70, 300), *sizes)
        name = type_name or pick(rng, "float32", "float32", "float64")
        order, kind = pick(rng, "C", "channels_last"), pick(rng, *KINDS)
        if rng.random() < 0.2:  # any axis may have a window, or be the channels
            keywords = random_keywords(rng, shape) | {"layout": "spatial"}
        else:
            keywords = random_keywords(rng, sizes)
        x = random_spec(rng, shape, name, order)
        try:
            y_shape = tw.Pool(x, kind, **keywords).outputs["y"].shape
        except tw.ShapeError:  # the window does not fit
            continue
        if 0 in y_shape or max(math.prod(shape), math.prod(y_shape)) > 100_000:
            continue
        with_indices = pick(rng, False, kind in EXTREMES)
        indices = random_spec(rng, y_shape, "int64", order) if with_indices else None
        if rng.random() < 0.4:
            dy = random_spec(rng, y_shape, name, order)
            operation = tw.PoolBackward(dy, x, kind, indices=indices, **keywords)
        else:
            operand = spec_named(name, y_shape[pick(rng, 0, -1) :])
            keywords["post_ops"] = pick(rng, (), (), (), (tw.post.add(operand), "relu"))
            if name in QUANTIZED:
                scale, zero_point = pick(rng, QUANTIZED[name], (0.017, 0))
                keywords["quantize"] = pick(rng, None, (scale, zero_point, name[1:]))
            operation = tw.Pool(x, kind, return_indices=with_indices, **keywords)
        return _with_random_results(rng, operation, order)


def each_direction(x, kind, **keywords):
    """A pooling and its gradient. An extreme also gives indices, and has a gradient from them."""
    forward = tw.Pool(x, kind, return_indices=kind in EXTREMES, **keywords)
    dy, *indices = forward.outputs.values()
    gradients = (tw.PoolBackward(dy, x, kind, indices=i, **keywords) for i in (None, *indices))
    return [forward, *gradients]


def _with_random_results(rng, operation, order):
    return operation._with_specs(
        {
            name: spec._changed(strides=random_spec(rng, spec.shape, "float32", order).strides)
            for name, spec in operation.outputs.items()
        }
    )


def random_inputs(rng, operation, specials=()):
    """Floats are small integers, which give ties and zero windows, or now and then special."""
    arrays = {
        name: (small_integers if is_float(spec.dtype) else any_values)(rng, spec)
        for name, spec in operation.inputs.items()
    }
    for special in specials if "x" in arrays and is_float(arrays["x"].dtype) else ():
        arrays["x"][rng.random(arrays["x"].shape) < 0.05] = special
    if "indices" in arrays:
        keywords = {
            name: value
            for name, value in operation._arguments.items()
            if name not in ("dy", "x", "indices", "out")
        }
        x = rng.standard_normal(operation.geometry.x_shape)
        forward = tw.Pool(x, return_indices=True, **keywords)
        arrays["indices"] = reference.evaluate(forward, x)[1]
    return list(arrays.values())


def assert_kernels_match(operation, engine, arrays, plans=slice(None)):
    """`plans` picks among them, cheapest first."""
    expected = reference.evaluate(operation, *arrays)
    for plan in kernel_plans(operation, engine)[plans]:
        assert "float copies" not in plan.name
        results = zip(operation.outputs.values(), run_guarded(plan, *arrays), expected, strict=True)
        for spec, actual, wanted in results:
            slack, actual = _slack(operation, wanted), comparable(actual)
            low, high = (
                comparable(reference.encode(bound, spec, operation.rounding))
                for bound in ((wanted - slack, wanted + slack) if slack else (wanted, wanted))
            )
            context = f"{plan}\n{operation}"
            np.testing.assert_array_equal(actual, actual.clip(low, high), err_msg=context)
            np.testing.assert_array_equal(actual != actual, low != low, err_msg=context)


def _slack(operation, wanted):
    """How far a result may be off before it is rounded to its type: a few roundings, or nothing."""
    first = next(iter(operation.inputs.values()))
    is_forward = isinstance(operation, tw.Pool)
    if operation.geometry.is_extreme:
        is_exact = is_float(first.dtype) or (is_forward and not first.quantization)
    else:
        is_exact = operation.rounding == "armnn" and not operation.post_ops
    if is_exact or wanted.dtype.kind != "f":
        return 0
    size = np.abs(wanted[np.isfinite(wanted)]).max(initial=3)
    return (1e-6 if operation.compute_type == np.float32 else 1e-13) * size


def by_definition(operation, *arrays):
    """The reference's first result."""
    return reference.evaluate(operation, *arrays)[0]


def sampled_results(number, operation, *arrays, period=40):
    """For long runs of problems: the kernels compute one in each period, the reference the rest."""
    if number % period:
        return reference.evaluate_stored(operation, *arrays)
    results = [np.empty(spec.shape, spec.dtype) for spec in operation.outputs.values()]
    tw.plan(operation).compile()(*arrays, out=tuple(results))
    return results


def sampled_result(number, operation, *arrays, **options):
    return sampled_results(number, operation, *arrays, **options)[0]
