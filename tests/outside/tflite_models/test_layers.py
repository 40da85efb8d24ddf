"""Seeded single layers that compute, in each type, against LiteRT's reference kernels."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.graphs import DEFINITIONS
from tests.support.pooling import pick
from tests.support.tflite_files import (
    Builder,
    Element,
    Fed,
    Steps,
    assert_agrees,
    one_operator,
    run_litert,
)

PROBLEMS = 12
TYPES = ["float32", "int8", "uint8"]


def quantized(x, dtype, axis=None, is_symmetric=False):
    """x with the steps that cover its range and 0, perhaps for each place along an axis."""
    if dtype == "float32":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    others = None if axis is None else tuple(set(range(x.ndim)) - {axis})
    low, high = (f(x, others, keepdims=True, initial=0).astype("f8") for f in (np.min, np.max))
    if is_symmetric or dtype == "int16":
        scale, zero_point = np.maximum(high, -low).clip(1e-3) / limits.max, np.zeros_like(low)
    else:
        scale = (high - low).clip(1e-3) / (limits.max - limits.min)
        zero_point = np.rint(limits.min - low / scale)
    q = np.rint(x / scale + zero_point).clip(limits.min, limits.max).astype(dtype)
    return Steps(q, scale.ravel(), zero_point.ravel(), axis or 0)


def real(value):
    """The floats of an operator's input, if it is quantised."""
    if isinstance(value, Fed):
        return Fed(real(value.value))
    if not isinstance(value, Steps):
        return value
    shape = [-1 if axis == value.axis else 1 for axis in range(value.q.ndim)]
    scale, zero_point = (np.reshape(each, shape) for each in value[1:3])
    return ((value.q - zero_point.astype("f8")) * scale).astype("f4")


def data(rng, dtype, *shape):
    return Fed(quantized(rng.normal(rng.normal(), 2, shape), dtype))


def image(rng, dtype, channels=None):
    size = rng.integers(7, 14, 2).tolist()
    return data(rng, dtype, pick(rng, 1, 2), *size, channels or pick(rng, 1, 3, 8, 19))


def weights_and_bias(rng, x, shape, axis):
    """Weights as converters write them: int8 is symmetric and may have a scale for each filter."""
    w, bias = rng.normal(0, 0.3, shape), rng.normal(size=shape[axis])
    if not isinstance(x.value, Steps):
        return w.astype("f4"), bias.astype("f4")
    if x.value.q.dtype == "uint8":
        w = quantized(w, "uint8")
    else:
        w = quantized(w, "int8", pick(rng, axis, axis, None), is_symmetric=True)
    scale = x.value.scale.astype("f4") * w.scale.astype("f4")
    integers = "int64" if x.value.q.dtype == "int16" else "int32"
    return w, Steps(np.rint(bias / scale).astype(integers), scale, np.zeros_like(scale))


def window(rng, dilates=False):
    options = {"padding": pick(rng, 0, 1), "fused_activation_function": pick(rng, 0, 1, 2, 3)}
    for axis in "hw":
        options[f"stride_{axis}"] = pick(rng, 1, 2, 3)
        options |= {f"dilation_{axis}_factor": pick(rng, 1, 1, 2)} if dilates else {}
    return options


def taps(rng):
    return rng.integers(1, 5, 2).tolist()


def conv(rng, dtype):
    groups, depth = pick(rng, 1, 1, 2), pick(rng, 1, 3, 16)
    x, shape = image(rng, dtype, groups * depth), (groups * pick(rng, 1, 5, 17), *taps(rng), depth)
    return "CONV_2D", [x, *weights_and_bias(rng, x, shape, 0)], window(rng, dilates=True)


def depthwise_conv(rng, dtype):
    channels, times = pick(rng, 1, 3, 24), pick(rng, 1, 1, 2)
    x, options = image(rng, dtype, channels), window(rng, dilates=True)
    arrays = weights_and_bias(rng, x, (1, *taps(rng), channels * times), 3)
    return "DEPTHWISE_CONV_2D", [x, *arrays], options | {"depth_multiplier": times}


def transpose_conv(rng, dtype):
    x, options, filters, size = image(rng, dtype, 5), window(rng), pick(rng, 1, 6), taps(rng)
    w, bias = weights_and_bias(rng, x, (filters, *size, 5), 0)
    batch, *sizes, _ = real(x).value.shape
    strides = options["stride_h"], options["stride_w"]
    # Any size will do whose convolution has the size of x.
    sizes = [
        (n - 1) * stride + (k if options["padding"] else 1) + int(rng.integers(stride))
        for n, stride, k in zip(sizes, strides, size, strict=True)
    ]
    return "TRANSPOSE_CONV", [[batch, *sizes, filters], w, x, pick(rng, bias, bias, None)], options


def fully_connected(rng, dtype):
    depth = pick(rng, 1, 7, 64)
    x = data(rng, dtype, *pick(rng, (1,), (5,), (2, 3)), depth)
    w, bias = weights_and_bias(rng, x, (pick(rng, 1, 10, 33), depth), 0)
    options = {
        "keep_num_dims": pick(rng, False, True),
        "fused_activation_function": pick(rng, 0, 1),
    }
    return "FULLY_CONNECTED", [x, w, pick(rng, bias, bias, None)], options


def batch_matmul(rng, dtype):
    flags = {"adj_x": pick(rng, False, True), "adj_y": pick(rng, False, True)}
    a, b = ((4, 9)[:: -1 if flags["adj_x"] else 1], (9, 6)[:: -1 if flags["adj_y"] else 1])
    factors = [data(rng, dtype, 2, 3, *a), data(rng, dtype, *pick(rng, (), (3,), (2, 1)), *b)]
    return "BATCH_MATMUL", factors, flags


def pool(kind):
    def make(rng, dtype):
        size = dict(zip(("filter_height", "filter_width"), taps(rng), strict=True))
        return kind, [image(rng, dtype)], window(rng) | size

    return make


def resize(kind):
    def make(rng, dtype):
        flag = pick(rng, "align_corners", "half_pixel_centers")
        options, size = {flag: pick(rng, False, True)}, rng.integers(1, 30, 2).tolist()
        if (kind, dtype) == ("RESIZE_BILINEAR", "int8"):
            # The kernel's step has 10 bits of fraction, which must hold it, or its places drift.
            size = (2 ** rng.integers(1, 5, 2) + options.get("align_corners", 0)).tolist()
        return kind, [image(rng, dtype), size], options

    return make


def binary(kind, is_fused=True):
    def make(rng, dtype):
        a, b = data(rng, dtype, 2, 5, 6), data(rng, dtype, *pick(rng, (2, 5, 6), (6,), (2, 1, 1)))
        options = {"fused_activation_function": pick(rng, 0, 1, 3)} if is_fused else {}
        other = pick(rng, b, b.value)
        return kind, [other, a] if kind != "PRELU" and rng.random() < 0.5 else [a, other], options

    return make


def unary(kind, **options):
    return lambda rng, dtype: (kind, [image(rng, dtype)], options)


def reduction(kind):
    def make(rng, dtype):
        axes = pick(rng, [1, 2], [-1], 2, [0, 3, -1])
        return kind, [image(rng, dtype), axes], {"keep_dims": pick(rng, False, True)}

    return make


SIGNED, FLOATS = TYPES[:2], TYPES[:1]
LAYERS = {
    "conv": (conv, [*TYPES, "int16"]),
    "depthwise_conv": (depthwise_conv, TYPES),
    "transpose_conv": (transpose_conv, TYPES),
    "fully_connected": (fully_connected, TYPES),
    "batch_matmul": (batch_matmul, SIGNED),
    "average_pool": (pool("AVERAGE_POOL_2D"), TYPES),
    "max_pool": (pool("MAX_POOL_2D"), TYPES),
    "l2_pool": (pool("L2_POOL_2D"), FLOATS),
    "bilinear": (resize("RESIZE_BILINEAR"), TYPES),
    "nearest": (resize("RESIZE_NEAREST_NEIGHBOR"), TYPES),
    **{kind.lower(): (binary(kind), TYPES) for kind in ("ADD", "SUB", "MUL")},
    "prelu": (binary("PRELU", is_fused=False), TYPES),
    "squared_difference": (binary("SQUARED_DIFFERENCE", is_fused=False), SIGNED),
    **{kind.lower(): (reduction(kind), TYPES) for kind in ("MEAN", "SUM", "REDUCE_MAX")},
    **{
        kind.lower(): (unary(kind), TYPES)
        for kind in (
            "HARD_SWISH",
            "LOGISTIC",
            "LOG_SOFTMAX",
            "RELU",
            "RELU6",
            "RELU_N1_TO_1",
            "TANH",
        )
    },
    **{kind.lower(): (unary(kind), SIGNED) for kind in ("ABS", "ELU", "EXP", "RELU_0_TO_1")},
    "gelu": (unary("GELU", approximate=False), TYPES),
    "gelu_tanh": (unary("GELU", approximate=True), TYPES),
    "leaky_relu": (unary("LEAKY_RELU", alpha=0.2), TYPES),
    "softmax": (unary("SOFTMAX", beta=0.7), TYPES),
    "l2_normalization": (unary("L2_NORMALIZATION", fused_activation_function=0), TYPES),
    "lrn": (unary("LOCAL_RESPONSE_NORMALIZATION", radius=2, bias=2, alpha=0.1, beta=0.6), FLOATS),
}
# The scale and the zero point, as uint8, that LiteRT insists on for some results.
FIXED_STEPS = {
    "L2_NORMALIZATION": (1 / 128, 128),
    "LOGISTIC": (1 / 256, 0),
    "LOG_SOFTMAX": (1 / 16, 255),
    "SOFTMAX": (1 / 256, 0),
    "TANH": (1 / 128, 128),
}


def result_of(kind, inputs, options, dtype):
    """The element of a result, with steps that cover the range of the same layer in floats."""
    if dtype == "float32" or any(word in kind for word in ("POOL", "RESIZE", "REDUCE")):
        return None
    if kind in FIXED_STEPS:
        scale, zero_point = FIXED_STEPS[kind]
        return Element(dtype, scale, zero_point + np.iinfo(dtype).min)
    (y,) = run_litert(*one_operator(kind, *map(real, inputs), **options)).values()
    return Element(dtype, *quantized(y, dtype)[1:])


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name, (_, types) in LAYERS.items() for dtype in types]
)
def test_a_layer_is_within_one_step(name, dtype, rng):
    for number in range(PROBLEMS):
        kind, inputs, options = LAYERS[name][0](rng, dtype)
        result = result_of(kind, inputs, options, dtype)
        model, arrays = one_operator(kind, *inputs, result=result, **options)

        # The reference kernel of LRN leaves out the last channel of each window.
        resolver = "AUTO" if name == "lrn" else "BUILTIN_REF"
        assert_agrees(model, arrays, DEFINITIONS if number else None, resolver, steps=1)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_weights_with_a_scale_for_each_filter_stand_for_their_real_numbers(dtype, rng):
    """LiteRT rounds the floats to bytes first, and has no such kernel for uint8."""
    x, w = image(rng, dtype, 8), quantized(rng.normal(size=(6, 3, 3, 8)), "uint8", axis=0)
    w = quantized(real(w), "int8", 0, is_symmetric=True) if dtype == "float32" else w
    bias, options = rng.normal(size=6).astype("f4"), window(rng)
    (exact,) = run_litert(*one_operator("CONV_2D", real(x), real(w), bias, **options)).values()
    model = Builder()
    q, *steps = x.value if dtype == "uint8" else (x.value,)
    inputs = [
        model.input(q.shape, Element(dtype, *steps)),
        model.constant(*w),
        model.constant(bias),
    ]
    data = model.build(model.add("CONV_2D", inputs, **options), infers_shapes=False)

    (y,) = tw.load_model(data).run(q).values()

    np.testing.assert_allclose(y, exact, atol=1e-5 * abs(exact).max())
