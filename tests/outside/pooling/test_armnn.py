"""Pooling under the "armnn" convention, against Arm NN's own test vectors and Arm NN itself."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.support.armnn import call_with_real_armnn
from tests.support.armnn_pooling import run_pooling
from tests.support.checks import any_values
from tests.support.outside import require_data
from tests.support.pooling import pick, sampled_result

PROBLEMS = 300


def test_every_case_of_the_vectors():
    cases = json.loads(require_data("vectors/armnn_pooling.json").read_text())["cases"]
    assert cases
    for case in cases:
        x = np.array(case["input"], np.float32).reshape(case["input_shape"])
        expected = np.reshape(case["output"], case["output_shape"])
        keywords = {
            "size": case["window"],
            "stride": case["stride"],
            "padding": np.reshape(case["pad"], (2, 2)).tolist(),
            "ceil": case["rounding"] == "ceiling",
            "divisor": "valid" if case["padding_method"] == "exclude" else "padded",
            "convention": "armnn",
        }
        if "drops the last column" in case["name"]:
            whole = tw.pool(x, case["kind"], drop_last="never", **keywords)
            assert_array_equal(whole, expected)
            expected = expected[..., :-1]
        error = 1e-4 if "4 decimals" in case["name"] else 0

        y = tw.pool(x, case["kind"], **keywords)

        assert_allclose(y, expected, rtol=2e-7, atol=error, err_msg=case["name"])


def random_keywords(rng):
    """A shape, and keywords for it. Arm NN mishandles windows that lie wholly on padding."""
    size = rng.integers(1, 6, 2)
    sizes = size + rng.integers(0, 12, 2)
    layout, channels = pick(rng, "nchw", "nhwc"), pick(rng, 1, 3, 16, 19)
    return (2, channels, *sizes) if layout == "nchw" else (2, *sizes, channels), {
        "kind": pick(rng, "max", "average", "l2"),
        "size": size.tolist(),
        "stride": rng.integers(1, 5, 2).tolist(),
        "padding": rng.integers(0, size[:, None], (2, 2)).tolist(),
        "ceil": pick(rng, False, True),
        "divisor": pick(rng, "valid", "padded"),
        "layout": layout,
        "convention": "armnn",
    }


def descriptor_fields(kind, size, stride, padding, ceil, divisor, layout, **_):
    (top, bottom), (left, right) = padding
    return {
        "PoolType": f"PoolingAlgorithm_{kind.capitalize()}",
        "PoolHeight": size[0],
        "PoolWidth": size[1],
        "StrideY": stride[0],
        "StrideX": stride[1],
        "PadTop": top,
        "PadBottom": bottom,
        "PadLeft": left,
        "PadRight": right,
        "OutputShapeRounding": f"OutputShapeRounding_{'Ceiling' if ceil else 'Floor'}",
        "PaddingMethod": f"PaddingMethod_{'Exclude' if divisor == 'valid' else 'IgnoreValue'}",
        "DataLayout": f"DataLayout_{layout.upper()}",
    }


def test_random_descriptors_in_float32(rng):
    operations, calls = [], []
    for _ in range(PROBLEMS):
        shape, keywords = random_keywords(rng)
        x = rng.standard_normal(shape, np.float32)
        if keywords["kind"] == "max":
            x[rng.random(shape) < 0.1] = pick(rng, np.nan, -np.inf)
        operations.append(operation := tw.Pool(x, **keywords))
        calls.append((x, descriptor_fields(**keywords), operation.outputs["y"].shape))

    results = call_with_real_armnn(run_pooling, calls)

    for number, (operation, (x, *_), expected) in enumerate(
        zip(operations, calls, results, strict=True)
    ):
        y = sampled_result(number, operation, x)
        assert_allclose(y, expected, rtol=1e-6, atol=5e-7, err_msg=str(operation))


def random_quantization(rng, dtype):
    """Scales with few bits make exact ties, and the others near ones. 16 bits are symmetric."""
    scale = pick(rng, 0.25, 0.1, float(np.float32(rng.uniform(0.01, 0.3))))
    limits = np.iinfo(dtype)
    return scale, 0 if dtype == np.int16 else int(rng.integers(limits.min, limits.max + 1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_random_quantised_descriptors_bit_for_bit(dtype, rng):
    operations, calls = [], []
    for _ in range(PROBLEMS):
        shape, keywords = random_keywords(rng)
        q, given = any_values(rng, tw.TensorSpec(shape, dtype)), random_quantization(rng, dtype)
        wanted = pick(rng, given, random_quantization(rng, dtype))
        operation = tw.Pool(tw.Quantized(q, *given), quantize=(*wanted, dtype), **keywords)
        operations.append(operation)
        calls.append(
            (q, descriptor_fields(**keywords), operation.outputs["y"].shape, given, wanted)
        )

    results = call_with_real_armnn(run_pooling, calls)

    for number, (operation, call, expected) in enumerate(
        zip(operations, calls, results, strict=True)
    ):
        y = sampled_result(number, operation, call[0], period=15)
        assert_array_equal(y, expected, strict=True, err_msg=str(operation))
