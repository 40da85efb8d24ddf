"""`tw.Quantized`, `quantize=` and 16-bit floats as callers meet them."""

import pickle
import sys
import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from tests.support.types import HALVES, dtype_named

BYTES = np.arange(24, dtype=np.uint8).reshape(1, 2, 3, 4)
X = tw.Quantized(BYTES, 0.5, 3)
W = tw.Quantized(np.arange(-4, 4, dtype=np.int8).reshape(4, 2, 1, 1), [1, 2, 4, 8], 0, axis=0)
# A later release must still read this.
SAVED = (
    '{"format": "tilewright", "version": 1, "value": {"type": "Elementwise", "x": {"type": '
    '"TensorSpec", "shape": [2], "dtype": "float16", "strides": [1]}, "post_ops": [], "rounding": '
    '"armnn", "out": {"type": "TensorSpec", "shape": [2], "dtype": "int8", "strides": [1], '
    '"quantization": {"type": "Quantization", "scale": [0.5, 2.0], "zero_point": [1, -1], '
    '"axis": 0}}}}'
)


def test_quantised_arrays_share_memory_and_tell_their_parameters():
    assert (X.q is BYTES, X.scale, X.zero_point, X.axis) == (True, 0.5, 3, None)
    assert (W.scale.tolist(), W.zero_point.tolist(), W.axis) == ([1, 2, 4, 8], [0] * 4, 0)
    for quantized in (X, W, pickle.loads(pickle.dumps(W))):
        np.testing.assert_array_equal(quantized.dequantize(), tw.elementwise(quantized))
    np.testing.assert_array_equal(X.dequantize(), (BYTES - 3.0) / 2)


@pytest.mark.parametrize("read", [np.asarray, np.mean, BYTES.__add__, lambda x: tw.pad([x, x], 0)])
def test_a_quantised_array_does_not_pass_for_a_plain_one(read):
    with pytest.raises(tw.DTypeError, match=r"use \.dequantize\(\) for its real numbers, or \.q"):
        read(X)


def test_a_remembered_call_follows_the_scales():
    for scale in (1, 2, np.float32(4), 1):
        real = tw.elementwise(tw.Quantized(BYTES, scale))
        np.testing.assert_array_equal(real, BYTES * scale)
        for dtype in ("uint8", np.uint8, np.dtype("u1")):
            np.testing.assert_array_equal(tw.elementwise(real, quantize=(scale, 0, dtype)).q, BYTES)


def test_out_may_be_quantised_or_bare():
    expected = tw.conv(X, W, quantize=(2, 1, "int8")).q
    out, bare = tw.Quantized(np.zeros_like(expected), 2, 1), np.zeros_like(expected)

    assert tw.conv(X, W, out=out) is out
    assert tw.conv(X, W, quantize=(2, 1, "int8"), out=bare).q is bare
    np.testing.assert_array_equal([out.q, bare], [expected, expected])


def test_a_residual_may_be_the_result():
    skip = tw.Quantized(np.full((1, 4, 3, 4), 9, np.int8), 2, 1)
    expected = tw.conv(X, W, post_ops=tw.post.add(skip), quantize=(2, 1, "int8")).q
    tw.conv(X, W, post_ops=tw.post.add(skip), out=skip)
    np.testing.assert_array_equal(skip.q, expected)


def test_primitives_take_quantised_bare_and_prepared_arrays():
    primitive = tw.plan(tw.Conv(X, W, quantize=(2, 1, "int8")), constant=["w"]).compile()
    prepared, expected = primitive.prepare("w", W), tw.conv(X, W, quantize=(2, 1, "int8")).q
    for run in (primitive, pickle.loads(pickle.dumps(primitive)), tw.loads(tw.dumps(primitive))):
        for x, w in [(X, W), (X.q, W.q), (X, prepared), (X, pickle.loads(pickle.dumps(prepared)))]:
            np.testing.assert_array_equal(run(x, w).q, expected)


def test_prepared_weights_are_a_snapshot_in_any_type():
    x, w = BYTES.astype(np.float16), np.ones((4, 2, 1, 1), np.float16)
    for plan in tw.plans(tw.Conv(x, w), constant=["w"]):
        primitive, expected = plan.compile(), tw.conv(x, w)
        prepared = primitive.prepare("w", w)
        w += 1
        np.testing.assert_array_equal(primitive(x, prepared), expected)
        np.testing.assert_array_equal(primitive(x, w), tw.conv(x, w))


def test_a_saved_quantisation_loads():
    y = tw.plan(tw.loads(SAVED)).compile()(np.float16([0.25, -5]))
    assert (y.q.tolist(), y.scale.tolist()) == ([2, -4], [0.5, 2])


@pytest.mark.parametrize("form", [np.asfortranarray, memoryview, lambda a: a.astype(">u2")])
def test_the_integers_may_lie_in_any_way(form):
    x = tw.Quantized(form(BYTES.astype(np.uint16)), 0.5, 3)
    np.testing.assert_array_equal(tw.reduce(x, "sum", 1), X.dequantize().sum(1))


def test_empty_arrays_keep_their_types():
    x = tw.Quantized(BYTES[:0], 0.5, 3)
    assert tw.conv(x, W, quantize=(1, 0, "int8")).shape == (0, 4, 3, 4)
    assert tw.reduce(x, "sum", quantize=(1, 7, "uint8")).q == 7
    assert tw.pool(x.q.astype(np.float16), "average", 2).dtype == np.float16


@pytest.mark.parametrize("name", HALVES)
def test_sums_of_halves_are_kept_in_float32(name):
    dtype = dtype_named(name)
    for size in (200, 512):  # the squares, and then the variance too, overflow float16
        y, mean, variance = tw.batch_norm(np.array([[-size], [size]]).astype(dtype))
        assert (y.dtype, y.astype(float).ravel().tolist()) == (dtype, [-1, 1])
        assert (variance.dtype, mean[0], variance[0]) == (np.float32, 0, size**2)
    ones = np.ones((1, 1, 4096), dtype)  # a sum in the type itself would stop at 2048, or at 256
    assert tw.reduce(ones, "sum") == tw.conv(ones, ones) == 4096
    assert tw.pool(ones, "average") == 1
    assert tw.pad_backward(ones[0, 0], [(4095, 0)], mode="edge") == 4096


def test_bfloat16_without_its_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(tw.DTypeError, match=r"bfloat16 needs ml_dtypes: pip install"):
        tw.TensorSpec((2,), "bfloat16")


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16"])
@pytest.mark.parametrize(
    "operation",
    [
        lambda x: tw.Elementwise(x, "square"),
        lambda x: tw.Pad(x, 1),
    ],
    ids=["elementwise", "pad"],
)
def test_images_are_read_without_a_float_copy(operation, dtype):
    plan = tw.plan(operation(x := np.zeros((1024, 2048), dtype)))
    primitive = plan.compile()
    results = primitive(x)
    tracemalloc.start()
    primitive(x, out=results)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert plan.scratch_bytes + peak < 2 * x.size


@pytest.mark.parametrize("scale", [0, -0.5, np.nan, np.inf, 1e-46, 1e39, [1, 0]], ids=str)
def test_a_bad_scale_is_refused(scale):
    message = "a scale must be positive, finite and in float32's normal range, got"
    with pytest.raises(tw.ArgumentError, match=f"Quantized: {message}"):
        tw.Quantized(BYTES, scale, 0, axis=1)
    with pytest.raises(tw.ArgumentError, match=f"pool: quantize: {message}"):
        tw.pool(X, "max", 2, quantize=(scale, 0, "uint8", 1))


def planned_conv():
    return tw.plan(tw.Conv(X, W)).compile()


WIDE = tw.Quantized(tw.TensorSpec((1, 3700, 3, 3), "uint8"), 1)
MISTAKES = {
    "must be from 0 to 255, got 256": lambda: tw.Quantized(BYTES, 1, 256),
    "a zero point of int32 must be 0": lambda: tw.Quantized(BYTES.astype(np.int32), 1, 2),
    "a zero point must be an integer, got 0.5": lambda: tw.Quantized(BYTES, 1, 0.5),
    "scale must be a number or a row of numbers, got None": lambda: tw.Quantized(BYTES, None),
    "2 scales or zero points need an axis": lambda: tw.Quantized(BYTES, [1, 2]),
    "2 scales, but 3 zero points": lambda: tw.Quantized(BYTES, [1, 2], [0, 0, 0], 1),
    "2 scales do not fit axis 2 of shape": lambda: tw.Quantized(BYTES, [1, 2], 0, 2),
    "do not fit axis 9": lambda: tw.elementwise(X, quantize=([1, 2], 0, "int8", 9)),
    "int16, int32; got float32": lambda: tw.Quantized(BYTES.astype(np.float32), 1),
    "int16, int32; got int64": lambda: tw.elementwise(X, quantize=(1, 0, int)),
    "quantize must be .scale, zero_point, dtype.": lambda: tw.elementwise(X, quantize=0.5),
    "quantize: 'byte8' is not a type": lambda: tw.elementwise(X, quantize=(1, 0, "byte8")),
    "rounding must be one of 'half_even'": lambda: tw.elementwise(X, rounding="up"),
    "floating-point or an integer type, got bool": lambda: tw.elementwise(X, dtype=bool),
    "argmax gives positions": lambda: tw.reduce(X, "argmax", quantize=(1, 0, "int8")),
    "empty is NaN, which a result of uint8 lacks": lambda: tw.pool(X, "max", 2, empty=np.nan),
    "bias has type int64.*must be int32": lambda: tw.conv(X, W, [1, 2, 3, 4]),
    "33,300 products of uint8 and uint8 could reach 2,165,332,500 and overflow int32": (
        lambda: tw.Conv(WIDE, WIDE)
    ),
    "the scale of the data times that of the weights": (
        lambda: tw.conv(tw.Quantized(BYTES, 1e-30), tw.Quantized(W.q, 1e-30))
    ),
    "integer sums must be exact": lambda: tw.conv(X, W, algorithm="winograd"),
    "out has scale=0.5, zero_point=3, but needs scale=1.0": (
        lambda: tw.elementwise(X, quantize=(1, 0, "uint8"), out=X)
    ),
    "out has type uint8, but the result has float32": lambda: tw.pad_backward(X, 0, out=X),
    "x has scale=1.0, zero_point=0, but needs scale=0.5": (
        lambda: planned_conv()(tw.Quantized(BYTES, 1), W)
    ),
    "w has type float32, but was planned with int8": lambda: planned_conv()(X, W.dequantize()),
    "cannot be quantised here": lambda: tw.plan(tw.Elementwise(BYTES)).compile()(X),
    "has type float64, but was planned with uint8": (
        lambda: tw.plan(tw.Elementwise(X, tw.post.add(BYTES))).compile()(X, BYTES / 2)
    ),
}


@pytest.mark.parametrize("message", MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_named(message):
    with pytest.raises(tw.Error, match=message):
        MISTAKES[message]()
