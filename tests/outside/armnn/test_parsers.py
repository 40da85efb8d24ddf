"""Files through the parsers: TFLite beside the real Arm NN, and ONNX beside ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.compat.armnn as ann
from tests.outside.armnn import files
from tests.support.armnn import call_with_real_armnn
from tests.support.armnn_networks import dot_of, execute, optimize, run_file
from tests.support.outside import require_module
from tests.support.tflite_files import Builder, Element, run_litert

SHAPES = {files.classifier: (1, 17, 16, 3), files.segmenter: (1, 12, 10, 3)}


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (path := tmp_path / "model").write_bytes(data)
        return str(path)

    return save


def image(rng, shape, dtype):
    if dtype == "float32":
        return rng.normal(size=shape).astype(dtype)
    return rng.integers(0, 256, shape).astype(dtype)


def assert_same(path, x):
    ((expected_text, expected),) = call_with_real_armnn(run_file, [(path, [x])])
    text, results = run_file(ann, path, [x])
    assert text == expected_text
    for found, wanted in zip(results, expected, strict=True):
        assert np.any(wanted)
        np.testing.assert_allclose(found, wanted, 0, 2e-5, strict=True)  # so integers are equal


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8"])
@pytest.mark.parametrize("make", SHAPES)
def test_a_tflite_file_gives_arm_nns_bindings_and_results(make, dtype, rng, saved):
    assert_same(saved(make(rng, dtype)), image(rng, SHAPES[make], dtype))


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_detector_does_too(dtype, rng, saved):
    assert_same(saved(files.detector(rng, dtype)), image(rng, (1, 4, 4, 8), dtype))


def test_a_quantised_pad_holds_the_zero_point(saved):
    model, element = Builder(), Element("uint8", 0.5, 100)
    y = model.add("PAD", [model.input((2,), element), model.constant([[1, 0]])], element)
    _, (found,) = run_file(ann, saved(model.build(y)), [np.uint8([7, 8])])
    assert found.tolist() == [100, 7, 8]


def test_open_sizes_scalars_and_int64_take_arm_nns_forms(saved):
    model = Builder()
    x, shift = model.input((None, 5)), model.input(())
    y = model.add("ADD", [x, shift], fused_activation_function=0)
    data = model.build(
        model.add("ARG_MAX", [y, model.constant(1)], Element("int64"), output_type=4)
    )
    arrays = {"t0": np.float32([[1, 2, 9, 3, 4]]), "t1": np.array(1, np.float32)}

    _, (found,) = run_file(ann, saved(data), list(arrays.values()))

    (wanted,) = run_litert(data, arrays).values()
    np.testing.assert_array_equal(found, wanted.astype(np.int32), strict=True)


def test_a_parsed_network_is_drawn_and_exported_and_keeps_float32(rng, saved):
    network = ann.ITfLiteParser().CreateNetworkFromBinaryFile(
        saved(files.segmenter(rng, "float32"))
    )
    optimized, (message,) = optimize(ann, network, options=(True,))
    assert "stays in Float32" in message
    assert "[label=< [1,12,10,3] >]" in dot_of(optimized)
    assert "tosa.conv2d" in optimized.to_tosa()


def test_what_is_wrong_with_a_file_is_a_runtime_error_and_keeps_the_last_bindings(rng, saved):
    parser, data, unknown = ann.ITfLiteParser(), files.classifier(rng, "uint8"), Builder()
    parser.CreateNetworkFromBinaryFile(saved(data))
    faults = {
        b"": "no TFLite model",
        data[:300]: "damaged",
        files.detector(rng, "float32", b"\x07\x24\x01"): "options of its custom operator",
        unknown.build(unknown.add("Spin", [unknown.input((2,))]), infers_shapes=False): "'Spin'",
    }
    for content, reason in faults.items():
        with pytest.raises(RuntimeError, match=f"cannot parse '.*model'.*{reason}") as caught:
            parser.CreateNetworkFromBinaryFile(saved(content))
        assert isinstance(caught.value, tw.Error)
    with pytest.raises(RuntimeError, match=r"no output 'image', only \['scores'\]"):
        parser.GetNetworkOutputBindingInfo(0, "image")
    with pytest.raises(RuntimeError, match="Invalid subgraph index: 1"):
        parser.GetSubgraphInputTensorNames(1)


def onnx_classifier(rng, shape):
    onnx = require_module("onnx")
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[{shape}] data) => (float[n, 4] scores, int64[n] label) {{
            features = Conv <pads = [1, 1, 1, 1]> (data, w)
            positive = Relu (features)
            means = GlobalAveragePool (positive)
            scores = Flatten (means)
            label = ArgMax <axis = 1, keepdims = 0> (scores)
        }}""")
    weights = rng.normal(size=(4, 3, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("declared", "given"), [("n, 3, 6, 5", None), ("n, 3, h, w", {"data": (2, 3, 4, 7)})]
)
def test_an_onnx_file_gives_onnx_runtimes_results(declared, given, rng, saved):
    parser, data = ann.IOnnxParser(), onnx_classifier(rng, declared)
    network = parser.CreateNetworkFromBinaryFile(saved(data), given)
    number, info = parser.GetNetworkInputBindingInfo("data")
    x = image(rng, tuple(info.GetShape()), "float32")

    scores, label = execute(ann, optimize(ann, network)[0], x, 2)

    expected = require_module("onnxruntime").InferenceSession(data).run(None, {"data": x})
    assert (number, len(x)) == (0, 2 if given else 1)
    assert parser.GetNetworkOutputBindingInfo("label")[0] == 1
    np.testing.assert_allclose(scores, expected[0], 1e-5, strict=True)
    np.testing.assert_array_equal(label, expected[1].astype(np.int32), strict=True)


def test_an_onnx_file_that_is_damaged_or_lacks_its_sizes(rng, saved):
    data = onnx_classifier(rng, "n, 3, h, w")
    for content, reason in ((data, "inputShapes must give"), (data[:99], "cannot parse")):
        with pytest.raises(RuntimeError, match=reason):
            ann.IOnnxParser().CreateNetworkFromBinaryFile(saved(content))
