"""Random pooling problems, and the check of every kernel that serves one."""

import numpy as np

import tilewright as tw
from tests.support.checks import kernel_plans, run_guarded
from tilewright import reference

KINDS = ("max", "average", "l2")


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
        return rules | {"output_size": pick(rng, None, rng.integers(1, 9, rank).tolist())}

    def each(*options):
        return [pick(rng, *options) for _ in range(rank)]

    return rules | {
        "size": each(1, 2, 2, 3, 3, 4, 7),
        "stride": each(1, 1, 2, 2, 3, 5),
        "dilation": each(1, 1, 1, 1, 2, 3),
        "padding": list(zip(each(0, 0, 1, 1, 3, -1), each(0, 0, 1, 1, 4, -1), strict=True)),
        "ceil": pick(rng, False, True),
        "windows": pick(rng, None, None, None, each(1, 3, 9)),
        "padding_mode": pick(rng, "ignore", "ignore", "zeros", "edge"),
        "divisor_padding": pick(rng, None, None, each(0, 1, 2)),
    }


def random_spec(rng, shape, dtype, order):
    """Mostly dense, and sometimes a view with gaps, reversed axes or an order of its own."""
    if rng.random() < 0.8:
        return tw.TensorSpec(shape, dtype, order)
    order = pick(rng, order, order, "F", "C", "channels_last")
    steps = [pick(rng, 1, 1, 2, -1) for _ in shape]
    whole = tw.TensorSpec([2 * size + 1 for size in shape], dtype, order)
    return tw.TensorSpec(shape, dtype, strides=np.multiply(whole.strides, steps).tolist())


def random_operation(rng):
    while True:
        rank = pick(rng, 1, 2, 2, 2, 3)
        sizes = [*rng.integers(1, 10, rank - 1).tolist(), pick(rng, 1, 5, 7, 14, 16, 33, 150)]
        shape = (pick(rng, 1, 2), pick(rng, 1, 2, 3, 5, 16, 21, 70), *sizes)
        dtype, order = pick(rng, "float32", "float32", "float64"), pick(rng, "C", "channels_last")
        x, kind = random_spec(rng, shape, dtype, order), pick(rng, *KINDS)
        keywords = random_keywords(rng, sizes)
        try:
            y_shape = tw.Pool(x, kind, **keywords).outputs["y"].shape
        except tw.ShapeError:  # the window does not fit
            continue
        if 0 in y_shape:
            continue
        y, with_indices = random_spec(rng, y_shape, dtype, order), pick(rng, False, kind == "max")
        indices = random_spec(rng, y_shape, "int64", order) if with_indices else None
        if rng.random() < 0.5:
            dx = random_spec(rng, shape, dtype, order)
            return tw.PoolBackward(y, x, kind, indices=indices, out=dx, **keywords)
        operand = tw.TensorSpec(y_shape[pick(rng, 0, -1) :], dtype)
        post_ops = pick(rng, (), (), (tw.post.add(operand), "relu"))
        out = (y, indices) if with_indices else y
        return tw.Pool(x, kind, return_indices=with_indices, post_ops=post_ops, out=out, **keywords)


def random_inputs(rng, operation, specials=()):
    """Small integers, so that there are ties and zero windows, and now and then a special value."""
    arrays = {
        name: rng.integers(-3, 4, spec.shape).astype(spec.dtype)
        for name, spec in operation.inputs.items()
    }
    for special in specials if "x" in arrays else ():
        arrays["x"][rng.random(arrays["x"].shape) < 0.05] = special
    if "indices" in arrays:
        keywords = {
            name: value
            for name, value in operation._arguments.items()
            if name not in ("dy", "x", "indices", "out")
        }
        x = arrays.get("x", rng.standard_normal(operation.geometry.x_shape))
        forward = tw.Pool(x, return_indices=True, **keywords)
        arrays["indices"] = reference.evaluate(forward, x)[1]
    return list(arrays.values())


def assert_kernels_match(operation, engine, arrays, plans=slice(None)):
    """Maxima exactly, and the rest to a few roundings. `plans` picks among the cheapest first."""
    expected = reference.evaluate(operation, *arrays)
    for plan in kernel_plans(operation, engine)[plans]:
        for actual, wanted in zip(run_guarded(plan, *arrays), expected, strict=True):
            context = f"{plan}\n{operation}"
            if operation.geometry.kind == "max":
                np.testing.assert_array_equal(actual, wanted.astype(actual.dtype), err_msg=context)
            else:
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=3)
                error = (1e-6 if actual.dtype == np.float32 else 1e-13) * scale
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=error, err_msg=context)


def by_definition(operation, *arrays):
    """The reference's first result."""
    return reference.evaluate(operation, *arrays)[0]


def sampled_results(number, operation, *arrays, period=40):
    """For long runs of problems: the kernels compute one in each period, the reference the rest."""
    if number % period:
        return reference.evaluate(operation, *arrays)
    results = tw.plan(operation).compile()(*arrays)
    return list(results) if isinstance(results, tuple) else [results]


def sampled_result(number, operation, *arrays, **options):
    return sampled_results(number, operation, *arrays, **options)[0]
