"""Unusual attributes, types and shapes of ONNX's operators."""

import math

import numpy as np
import pytest

import tilewright as tw
from tests.support.fast_layer import check_contract
from tests.support.networks import onnxruntime_outputs
from tests.support.onnx_files import one_operator, parsed
from tests.support.outside import require_module
from tests.support.types import dtype_named

onnx = require_module("onnx")
Evaluator = require_module("onnx.reference").ReferenceEvaluator

f16, f32, i64, u8 = np.float16, np.float32, np.int64, np.uint8
REALS, TIES = f32([-2, -1e-6, 0, 0.5, 3]), f32([np.nan, 1, np.inf, np.nan, 1])
SIGNAL, ONE_TAP = f32([[[1, 10, 100]]]), f32([[[1]]])
STATISTICS = f32([[2], [1], [1], [4]])
LEVELS = (np.arange(12, dtype=u8).reshape(2, 2, 3), f32(0.5), u8(0), f32(1 / 256), u8(0))
FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
CUBIC = {"mode": "cubic", "antialias": 1}


def outputs(model, x):
    return list(tw.load_model(model).run(x).values())


@pytest.mark.parametrize(
    ("operator", "arrays", "options"),
    [
        ("Resize", (np.arange(9, dtype=f32), None, f32([1 / 3])), FLOOR),
        ("Resize", (u8([[[[0, 0, 255, 255, 0, 0]]]]), None, f32([1, 1, 1, 2])), CUBIC),
        *(
            ("ConvTranspose", (SIGNAL, ONE_TAP), {"strides": [3], "output_shape": [size], **pads})
            for size in (8, 9)
            for pads in ({}, {"auto_pad": "SAME_UPPER"})
        ),
        ("Celu", (REALS[[0, 2, 3, 4]],), {"alpha": -1.0}),
        ("Celu", (REALS[[0, 2, 3, 4]],), {"alpha": 0.25}),
        ("Swish", (REALS,), {"alpha": 0.0, "version": 24}),
        ("Swish", (REALS,), {"alpha": -0.5, "version": 24}),
        ("MatMul", (i64([[2**53 + 1, 3]]), np.eye(2, dtype=i64)), {}),
        ("Pow", (i64([1, -1, 2, -3]), i64(-1)), {}),
        ("ReduceL2", (np.int32([50_000, 50_000]),), {}),
        ("Mean", (f16([6e4]), f16([[6e4], [6e4]]), f16([-6e4] * 2)), {}),
        ("Sum", (f16([6e4]), f16([[6e4], [6e4]]), f16([-6e4] * 2)), {}),
        ("BatchNormalization", (f32([1, 2, 3]), *STATISTICS), {}),
        *(
            ("TopK", (TIES, i64([k])), {"results": 2, "largest": largest})
            for k in (1, 3, 5)
            for largest in (0, 1)
        ),
        ("QLinearSoftmax", LEVELS, {"domain": "com.microsoft", "opset": 11}),
        ("QLinearSoftmax", LEVELS, {"domain": "com.microsoft", "opset": 11, "axis": 1}),
        ("DequantizeLinear", (np.int32([10**8]), f32(1e-8)), {"output_dtype": 10, "version": 23}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_agrees_with_onnx_runtime(operator, arrays, options):
    model = one_operator(operator, *arrays, **options)

    expected = onnxruntime_outputs(model, {"x": arrays[0]}).values()

    for actual, wanted in zip(outputs(model, arrays[0]), expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, 1e-6, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize(
    ("operator", "arrays", "options", "expected"),
    [
        ("CumSum", (np.ones(3000, f16), i64(0)), {}, f16(np.arange(1, 3001))),
        ("LpNormalization", (np.full(512, 200, f16),), {"p": 1}, np.full(512, 1 / 512, f16)),
        ("PRelu", (i64([2**53 + 1, -(2**53) - 1]), i64([1])), {}, i64([2**53 + 1, -(2**53) - 1])),
        (
            "Gemm",
            (i64([[2**53 + 1]]), i64([[1]]), i64([2**53 + 1])),
            {"alpha": 4.0, "beta": -1.0},
            i64([[3 * (2**53 + 1)]]),
        ),
        (
            "QLinearMatMul",
            (
                np.full((1, 600), 255, u8),
                f16(1),
                u8(0),
                np.ones((600, 1), u8),
                f16(1),
                u8(0),
                f16(1000),
                u8(0),
            ),
            {},
            u8([[153]]),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_exact(operator, arrays, options, expected):
    (y,) = outputs(one_operator(operator, *arrays, **options), arrays[0])

    np.testing.assert_array_equal(y, expected, strict=True)


def test_celu_with_a_negative_alpha_is_accurate_near_zero_and_zero_is_refused():
    (y,) = outputs(one_operator("Celu", REALS, alpha=-0.5), REALS)

    assert y[1] == pytest.approx(-0.5 * math.expm1(2e-6), rel=1e-5, abs=0)
    with pytest.raises(tw.FormatError, match="divides by alpha, which is 0"):
        tw.load_model(one_operator("Celu", REALS, alpha=0.0))


def test_nan_is_the_largest_bfloat16():
    x = TIES.astype(dtype_named("bfloat16"))

    for largest, expected in [(1, [0, 3, 2]), (0, [1, 4, 2])]:
        model = one_operator("TopK", x, i64([3]), results=2, largest=largest, version=24)
        assert outputs(model, x)[1].tolist() == expected


def test_an_empty_input_of_axes_squeezes_none_and_an_empty_attribute_all():
    by_input, by_attribute = (
        one_operator("Squeeze", SIGNAL, i64([])),
        one_operator("Squeeze", SIGNAL, version=11),
    )
    empty = onnx.helper.make_attribute("axes", [], attr_type=onnx.AttributeProto.INTS)
    by_attribute.graph.node[0].attribute.append(empty)

    for model, shape in [(by_input, (1, 1, 3)), (by_attribute, (3,))]:
        (defined,) = Evaluator(model).run(None, {"x": SIGNAL})
        assert outputs(model, SIGNAL)[0].shape == defined.shape == shape


@pytest.mark.parametrize("shape", [(5,), (5, 1), (1, 1, 5)])
def test_a_batch_norm_of_one_channel_takes_any_number_of_axes(shape):
    model = one_operator("BatchNormalization", REALS, *STATISTICS, epsilon=0.0)
    model.graph.input[0].type.tensor_type.ClearField("shape")

    np.testing.assert_allclose(outputs(model, REALS.reshape(shape))[0].ravel(), REALS, 0, 1e-6)


@pytest.mark.parametrize("operator", ["PRelu", "Add", "Gelu"])
def test_an_operator_that_was_defined_otherwise_before_opset_7_is_refused(operator):
    with pytest.raises(tw.UnsupportedError, match=f"{operator} with opset 6"):
        tw.load_model(parsed(f"y = {operator} (x, x)", opset=6))


def test_an_operator_that_has_not_changed_is_read_from_an_older_opset():
    model = one_operator("Relu", REALS, version=6)

    np.testing.assert_array_equal(outputs(model, REALS)[0], REALS.clip(0))


@pytest.mark.parametrize("when", ["planned", "folded", "planned in each run"])
@pytest.mark.parametrize(
    ("a", "b", "c", "options", "expected"),
    [
        ([[300, 300]], [[300], [300]], [1], {"alpha": 0.01}, 1801),
        ([[2048, 1]], [[1], [1]], [-2048], {}, 1),
        ([[300]], [[300]], [300], {"beta": -300.0}, 0),
    ],
)
def test_a_float16_gemm_rounds_only_its_result(a, b, c, options, expected, when):
    a = f16(a)
    model = one_operator("Gemm", a, f16(b), f16(c), **options)
    graph, make_node = model.graph, onnx.helper.make_node
    if when == "folded":
        graph.initializer.append(onnx.numpy_helper.from_array(a, "a"))
        graph.node[0].input[0] = "a"
    elif when == "planned in each run":  # the shape of a depends on the values
        graph.node[0].input[0] = "a"
        graph.node.insert(0, make_node("NonZero", ["x"], ["places"]))
        graph.node.insert(1, make_node("Transpose", ["places"], ["rows"]))
        graph.node.insert(2, make_node("GatherND", ["x", "rows"], ["values"]))
        graph.node.insert(3, make_node("Flatten", ["values"], ["a"], axis=0))

    np.testing.assert_array_equal(outputs(model, a)[0], f16([[expected]]), strict=True)


def test_convolutions_keep_the_accuracy_contract_with_a_batch_norm_folded_in(rng):
    def run(operator, x, w):
        model = one_operator(operator, x, w, pads=[1] * 4)
        ones, graph = np.ones(len(w), f32), model.graph
        vectors = {"scale": 4 * ones, "shift": 0 * ones, "mean": 0 * ones, "variance": 4 * ones}
        graph.initializer.extend(onnx.numpy_helper.from_array(v, n) for n, v in vectors.items())
        graph.node[0].output[0] = "sums"
        norm = onnx.helper.make_node("BatchNormalization", ["sums", *vectors], ["y0"], epsilon=0.0)
        graph.node.append(norm)
        return outputs(model, x)[0] / 2

    check_contract(rng, lambda x, w, dy: [run("Conv", x, w), run("ConvTranspose", dy, w)])
