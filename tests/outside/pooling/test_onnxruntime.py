"""Pooling under the "onnx" convention, against ONNX Runtime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewright as tw
from tests.support.outside import require_module
from tests.support.pooling import pick, sampled_results

onnx, onnxruntime = require_module("onnx"), require_module("onnxruntime")

PROBLEMS = 100


def run_node(operator, x, outputs, **attributes):
    helper = onnx.helper
    graph = helper.make_graph(
        [helper.make_node(operator, ["x"], outputs, **attributes)],
        "pooling",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})


def random_problem(rng):
    """Data, our keywords, and ONNX's attributes for the same windows."""
    rank = pick(rng, 1, 2, 2, 3)
    size, dilation = rng.integers(1, 5, rank), rng.integers(1, 3, rank)
    stride, padding = rng.integers(1, 4, rank), rng.integers(0, size, (2, rank))
    ceil, sizes = pick(rng, False, True), size * dilation + rng.integers(0, 9, rank)
    x = rng.integers(-3, 4, (2, pick(rng, 1, 3, 16), *sizes)).astype(np.float32)
    keywords = {"size": size, "stride": stride, "dilation": dilation, "padding": padding.T}
    attributes = {
        "kernel_shape": size,
        "strides": stride,
        "dilations": dilation,
        "pads": padding.ravel(),
    }
    return (
        x,
        {name: value.tolist() for name, value in keywords.items()} | {"ceil": ceil},
        {name: value.tolist() for name, value in attributes.items()} | {"ceil_mode": int(ceil)},
    )


@pytest.mark.parametrize(
    ("operator", "settings", "kind", "options"),
    [
        ("AveragePool", {}, "average", {}),
        ("AveragePool", {"count_include_pad": 1}, "average", {"divisor": "padded"}),
        ("LpPool", {"p": 2}, "l2", {}),
        ("MaxPool", {}, "max", {"return_indices": True}),
    ],
)
def test_random_windows(operator, settings, kind, options, rng):
    for number in range(PROBLEMS):
        x, keywords, attributes = random_problem(rng)
        operation = tw.Pool(x, kind, convention="onnx", **keywords, **options)

        results = sampled_results(number, operation, x)

        if kind == "max":  # ONNX's indices count through the whole tensor
            planes = np.arange(0, x.size, x[0, 0].size).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
            results[1] = results[1] + planes
        expected = run_node(operator, x, list(operation.outputs), **attributes, **settings)
        for actual, wanted in zip(results, expected, strict=True):
            assert_allclose(actual, wanted, rtol=1e-6, atol=1e-6, err_msg=str(operation))
