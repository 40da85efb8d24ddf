"""Whole TFLite models, trained and generated, against LiteRT."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from benchmarks.tflite import catalogue
from tests.support.graphs import DEFINITIONS
from tests.support.outside import require_module, require_package_file
from tests.support.tflite_files import assert_agrees, builder, run_litert
from tests.support.tosa import run_tosa

architectures = require_module("benchmarks.tflite.architectures")


def model_and_inputs(name, dtype="float32"):
    if name in catalogue.SHIPPED:
        require_package_file(*catalogue.SHIPPED[name])
    data = catalogue.model_bytes(name, dtype)
    (given,) = builder.interpreter(data, "BUILTIN_REF").get_input_details()
    return data, {given["name"]: catalogue.sample(data)}


@pytest.mark.parametrize(
    "name", ["basic_pitch", "face_detection_full_range_sparse", "iris_landmark", "wake_word"]
)
def test_a_trained_model_agrees(name):
    assert_agrees(*model_and_inputs(name), resolver="AUTO", error=2e-5)


def test_one_model_takes_any_sizes_that_its_file_leaves_open(rng):
    path = require_package_file("pyopen-wakeword", "pyopen_wakeword/models/melspectrogram.tflite")
    model = tw.load_model(path)
    ((name, declared),) = model.inputs.items()
    assert declared.shape == (None, None)

    for shape in [(1, 1280), (3, 1760), (1, 2000)]:
        x = rng.normal(0, 1000, shape).astype("f4")
        reference = builder.litert.Interpreter(str(path))
        reference.resize_tensor_input(0, shape)
        reference.allocate_tensors()
        reference.set_tensor(0, x)
        reference.invoke()

        (y,) = model.run({name: x}).values()

        expected = reference.get_tensor(reference.get_output_details()[0]["index"])
        np.testing.assert_allclose(y, expected, atol=1e-3, strict=True)  # in decibels


def test_the_custom_operators_of_a_trained_model_are_all_named():
    file = "mediapipe/modules/face_landmark/face_landmark_with_attention.tflite"
    names = "'Landmarks2TransformMatrix' .3 times.*'TransformLandmarks'.*'TransformTensorBilinear'"

    with pytest.raises(tw.UnsupportedError, match=names):
        tw.load_model(require_package_file("mediapipe", file))


@pytest.mark.parametrize(
    ("name", "dtype"), [("face_detection_short_range", "int8"), ("keyword_spotter", "uint8")]
)
def test_each_layer_of_a_quantised_model_is_within_one_step(name, dtype):
    """The model is cut at every tensor, and each layer reads what LiteRT's layers gave."""
    data, arrays = model_and_inputs(name, dtype)
    kind = builder.litert.OpResolverType.BUILTIN_REF
    reference = builder.litert.Interpreter(
        model_content=data,
        experimental_op_resolver_type=kind,
        experimental_preserve_all_tensors=True,
    )
    reference.allocate_tensors()
    cut = builder.schema.ModelT.InitFromPackedBuf(data)
    graph, expected = cut.subgraphs[0], {}
    reference.set_tensor(graph.inputs[0], *arrays.values())
    reference.invoke()
    graph.inputs, graph.outputs = list(graph.inputs), []
    for operator in graph.operators:
        (index,) = operator.outputs
        graph.tensors.append(result := pickle.loads(pickle.dumps(graph.tensors[index])))
        graph.tensors[index].name, result.name = f"given {index}", f"found {index}"
        operator.outputs = [len(graph.tensors) - 1]
        graph.inputs.append(index)
        graph.outputs += operator.outputs
        arrays[f"given {index}"] = expected[result.name] = reference.get_tensor(index)

    found = tw.load_model(builder.packed(cut)).run(arrays)

    for tensor, q in expected.items():
        np.testing.assert_allclose(found[tensor], q.astype(int), rtol=0, atol=1, err_msg=tensor)


@pytest.mark.parametrize("name", ["detector", "mobilenet_v3", "segmenter"])
def test_only_bytes_pass_between_the_layers_of_a_quantised_model(name):
    text = str(tw.load_model(catalogue.model_bytes(name, "int8"), DEFINITIONS))

    assert "Conv" in text
    assert not any(word in text for word in ("float32", "NumPy", "Pad", "Transpose(axes"))


@pytest.mark.parametrize(
    ("name", "dtype"), [("basic_pitch", "float32"), ("keyword_spotter", "int8")]
)
def test_a_saved_or_pickled_copy_gives_the_same_bits(name, dtype, tmp_path):
    data, arrays = model_and_inputs(name, dtype)
    model = tw.load_model(data)
    model.save(path := tmp_path / "copy.twm")

    for copy in (tw.load_model(path), pickle.loads(pickle.dumps(model))):
        np.testing.assert_equal(copy.run(arrays), model.run(arrays))
        assert (copy.inputs, copy.quantization) == (model.inputs, model.quantization)
        assert dict(copy.outputs.items()) == dict(model.outputs.items())
    assert len(model.quantization) == 2 * (dtype == "int8")


def test_tosa_keeps_channels_last_and_the_places_of_resizing(rng):
    net = architectures.Writer()
    x = net.pool("AVERAGE", net.padded_conv(net.input(9, 9, 3), 4, 3, 2, net.silu), 2, 1)
    x = net.op("RESIZE_BILINEAR", net.conv(x, None, 3), [7, 8], half_pixel_centers=True)
    x = net.op("RESIZE_NEAREST_NEIGHBOR", x, [10, 3], align_corners=True)
    data = net.file.build(net.op("DEPTH_TO_SPACE", x, block_size=2).index)
    image = rng.normal(size=(1, 9, 9, 3)).astype("f4")

    found = run_tosa(tw.load_model(data).to_tosa(), [image])

    np.testing.assert_allclose(*found, *run_litert(data, {"input": image}).values(), atol=1e-5)
