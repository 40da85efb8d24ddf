"""Models that ONNX Runtime's own tools have quantised or narrowed, beside ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.networks import PHOTOGRAPHS, imagenet_input, onnxruntime_outputs, pretrained_onnx
from tests.support.outside import require_module

onnx = require_module("onnx")
tool = require_module("onnxruntime.quantization")
helper = onnx.helper

OPERATORS = {"quant_format": tool.QuantFormat.QOperator, "activation_type": tool.QuantType.QUInt8}
SYMMETRIC = {"extra_options": {"ActivationSymmetric": True}, "per_channel": True}
WIDE = {"activation_type": tool.QuantType.QUInt16, "extra_options": {"UseQDQContribOps": True}}


class Calibration:
    def __init__(self, images):
        self._inputs = ({"image": image[None]} for image in images)

    def get_next(self):
        return next(self._inputs, None)


def quantised(source, folder, images, options):
    """Without options, the scales of the data are left to each run."""
    path = folder / "quantised.onnx"
    if options is None:
        tool.quantize_dynamic(source, path, weight_type=tool.QuantType.QUInt8)
    else:
        # Without VNNI, ONNX Runtime's own sums saturate unless the weights keep to 7 bits.
        is_summed = options.get("quant_format") == tool.QuantFormat.QOperator
        tool.quantize_static(source, path, Calibration(images), reduce_range=is_summed, **options)
    return path


@pytest.fixture(scope="module")
def photographs():
    return imagenet_input(*PHOTOGRAPHS)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    source, path = pretrained_onnx("resnet18", folder), folder / "prepared.onnx"
    tool.quant_pre_process(source, path, skip_symbolic_shape=True)
    return path


def assert_classifies_alike(model, path, photographs, tolerance):
    logits = model.run(photographs)["logits"]

    expected = onnxruntime_outputs(path, {"image": photographs})["logits"]
    np.testing.assert_array_equal(logits.argmax(1), expected.argmax(1))
    assert all(map(set.__contains__, PHOTOGRAPHS.values(), logits.argmax(1)))
    assert abs(logits - expected).mean() < tolerance


@pytest.mark.parametrize(
    "options",
    [{"per_channel": True}, {"per_channel": True, **OPERATORS}],
    ids=["pairs", "operators"],
)
def test_a_quantised_resnet_gives_the_same_top_class(options, resnet, photographs, tmp_path):
    """A half that rounds the other way spreads, so logits differ by up to a step of 0.08."""
    path = quantised(resnet, tmp_path, photographs, options)
    tw.load_model(path).save(tmp_path / "copy.twm")
    model = tw.load_model(tmp_path / "copy.twm")

    assert_classifies_alike(model, path, photographs, 0.08)
    *inner, last = model.profile(photographs, repeats=1).layers
    assert all("int8" in layer.result for layer in inner)
    assert not {"NumPy", "reference"} & {layer.runs_on for layer in (*inner, last)}
    assert (tmp_path / "copy.twm").stat().st_size < 0.26 * resnet.stat().st_size


def test_a_resnet_in_float16_gives_the_same_top_class(resnet, photographs):
    narrow = require_module("onnxruntime.transformers.float16").convert_float_to_float16
    source = narrow(onnx.load(resnet), keep_io_types=True)
    model = tw.load_model(source)

    assert_classifies_alike(model, source, photographs, 0.01)
    first, *_ = layers = model.profile(photographs, repeats=1).layers
    assert all(layer.result.startswith("float16") for layer in layers[:-1])
    assert first.runs_on != "NumPy"


def assorted(rng):
    """It has each operator for which the quantiser has one of its own."""
    nodes, weights = [], []

    def node(operator, *inputs, **attributes):
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"w{len(weights)}")
            if not isinstance(value, str):
                weights.append(onnx.numpy_helper.from_array(value, names[-1]))
        nodes.append(
            helper.make_node(operator, names, [name := f"t{len(nodes)}"], name, **attributes)
        )
        return name

    def random(*shape):
        return rng.standard_normal(shape, np.float32) / 3

    x = node("Conv", "image", random(8, 3, 3, 3), random(8), pads=[1, 0, 1, 2], strides=[2, 1])
    x = node("Conv", node("LeakyRelu", x, alpha=0.2), random(8, 1, 3, 3), group=8, pads=[1] * 4)
    gated = node("Mul", x, node("Sigmoid", node("GlobalAveragePool", x)))
    x = node("Concat", node("Add", gated, random(8, 1, 1)), node("Relu", x), axis=1)
    x = node("Where", rng.random((16, 1, 1)) < 0.5, x, node("Sigmoid", x))
    x = node("AveragePool", x, kernel_shape=[3, 3])  # an even window would be full of halves
    x = node("Flatten", node("MatMul", node("MaxPool", x, kernel_shape=[2, 2]), random(5, 4)))
    x = node("Gemm", node("Gemm", x, random(9, 64), random(9), transB=1), random(9, 5), random(5))
    outputs = (x, node("Softmax", x))

    def declared(name, shape):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    inputs = [declared("image", ["batch", 3, 8, 8])]
    results = [declared(name, ["batch", 5]) for name in outputs]
    graph = helper.make_graph(nodes, "assorted", inputs, results, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@pytest.mark.parametrize(
    ("options", "operators"),
    [
        ({}, "QuantizeLinear DequantizeLinear"),
        (SYMMETRIC, "QuantizeLinear DequantizeLinear"),
        (WIDE, "QuantizeLinear DequantizeLinear"),
        (None, "DynamicQuantizeLinear ConvInteger MatMulInteger"),
        (
            {
                "per_channel": True,
                **OPERATORS,
                "extra_options": {"ForceQuantizeNoInputCheck": True},
            },
            "QLinearConv QLinearMatMul QGemm QLinearAdd QLinearMul QLinearConcat QLinearWhere "
            "QLinearAveragePool QLinearGlobalAveragePool QLinearLeakyRelu QLinearSigmoid "
            "QLinearSoftmax",
        ),
    ],
    ids=["pairs", "symmetric", "16 bits", "dynamic", "operators"],
)
def test_whatever_the_quantiser_writes(options, operators, rng, tmp_path):
    images = rng.standard_normal((32, 3, 8, 8), np.float32)
    path = quantised(assorted(rng), tmp_path, images, options)
    assert {*operators.split()} <= {node.op_type for node in onnx.load(path).graph.node}

    outputs = tw.load_model(path).run(images)

    for name, expected in onnxruntime_outputs(path, {"image": images}).items():
        steps = abs(outputs[name] - expected) / (np.ptp(expected) / 255)
        assert steps.max() < 4, name
        assert steps.mean() < 0.2, name


@pytest.mark.parametrize("is_constant", [True, False])
def test_integer_sums_are_exact_past_the_reach_of_float32(is_constant, rng):
    x, w = (rng.integers(200, 256, shape, np.uint8) for shape in ((1, 300, 4, 4), (2, 300, 3, 3)))
    arrays = {"x": x, "w": w, "x_zero": np.array(3, np.uint8), "w_zero": np.array(1, np.uint8)}
    constants = {name: arrays.pop(name) for name in ("w", "w_zero", *["x_zero"] * is_constant)}
    graph = helper.make_graph(
        [helper.make_node("ConvInteger", ["x", "w", "x_zero", "w_zero"], ["y"], pads=[1] * 4)],
        "sums",
        [
            helper.make_tensor_value_info(n, onnx.TensorProto.UINT8, a.shape)
            for n, a in arrays.items()
        ],
        [helper.make_empty_tensor_value_info("y")],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    source = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    y = tw.load_model(source).run(arrays)["y"]

    assert y.min() > 1 << 24
    np.testing.assert_array_equal(y, onnxruntime_outputs(source, arrays)["y"], strict=True)
