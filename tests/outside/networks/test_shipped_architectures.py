"""The nine architectures that the onnx package ships, given random weights."""

import math
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import relative_error
from tests.support.networks import onnxruntime_outputs
from tests.support.outside import require_module

onnx = require_module("onnx")
FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
TOLERANCE = 2e-5
NAMES = (
    "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 "
    "zfnet512"
)


def random_weights(rng, shape, is_factor):
    """Of a size that keeps the activations from growing or fading."""
    inputs = math.prod(size for size in shape if size > 1) // next(n for n in shape if n > 1)
    spread = 0.2 if inputs == 1 else math.sqrt(5 / inputs)
    array = rng.random(shape, np.float32)
    array *= 2 * spread
    array += is_factor - spread
    return array


def fill_with_random_weights(model, rng, data):
    """They are shipped as ConstantOfShape nodes, and become external data in the open file."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    sources = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Unsqueeze"}
    factors = {sources.get(node.input[1]) for node in graph.node if node.op_type == "Mul"}
    norms = [node for node in graph.node if node.op_type == "BatchNormalization"]
    factors |= {node.input[position] for node in norms for position in (1, 4)}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = onnx.numpy_helper.to_array(constants[node.input[0]]).tolist()
        tensor = graph.initializer.add(name=node.output[0], dims=shape)
        tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
        tensor.external_data.add(key="location", value=Path(data.name).name)
        tensor.external_data.add(key="offset", value=str(data.tell()))
        data.write(random_weights(rng, shape, tensor.name in factors))
        graph.node.remove(node)
    model.ir_version = max(4, model.ir_version)  # weights need not be listed as inputs


@pytest.fixture(params=NAMES.split())
def path(request, rng, tmp_path):
    """Besides its own output it gives the logits, which a softmax would mostly hide."""
    model = onnx.load(FOLDER / f"light_{request.param}.onnx")
    with (tmp_path / "weights").open("wb") as data:
        fill_with_random_weights(model, rng, data)
    if (last := model.graph.node[-1]).op_type == "Softmax":
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(last.input[0]))
    onnx.save(model, tmp_path / "model.onnx")
    yield tmp_path / "model.onnx"
    (tmp_path / "weights").unlink()


def test_it_agrees_with_onnx_runtime(path, rng):
    model = tw.load_model(path)
    ((name, declared),) = model.inputs.items()
    image = rng.standard_normal(declared.shape, np.float32)
    expected = onnxruntime_outputs(path, {name: image})

    outputs, for_darkness = model.run(image), model.run(np.zeros_like(image))

    own, logits = model.outputs[0], model.outputs[-1]
    assert relative_error(outputs[logits], expected[logits]) < TOLERANCE
    assert relative_error(outputs[own], expected[own]) < 1e-3
    # Random weights could make the logits all but ignore the image, and so hide a fault.
    assert relative_error(for_darkness[logits], expected[logits]) > 100 * TOLERANCE
