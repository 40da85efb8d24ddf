"""Pretrained networks as ONNX files, photographs for them, and ONNX Runtime to compare with."""

import numpy as np

import tilewright as tw
from tests.support.outside import require_model, require_module

# Photographs that scikit-image ships, with the ImageNet classes that describe each.
PHOTOGRAPHS = {
    "chelsea": {281, 282, 285},  # tabby, tiger cat, Egyptian cat
    "coffee": {967, 968},  # espresso, cup
    "stereo_motorcycle": {665, 670},  # moped, motor scooter
}


def pretrained_onnx(name, folder):
    """Write timm's "resnet18" or "resnet50" in the folder, and give the file's path.

    It takes "image" (batch, 3, 224, 224) and gives "logits".
    """
    require_module("onnx")
    architectures = require_module("benchmarks.models.architectures")
    source = require_model(architectures.PRETRAINED[name], "model.safetensors")
    weights = require_module("safetensors.numpy").load_file(source)
    path = folder / f"{name}.onnx"
    path.write_bytes(architectures.build(name, weights).SerializeToString())
    return path


def imagenet_input(*names):
    """The central squares of scikit-image's photographs, normalised: float32 (n, 3, 224, 224)."""
    images = []
    for name in names:
        pixels = getattr(require_module("skimage.data"), name)()
        pixels = pixels[0] if isinstance(pixels, tuple) else pixels
        side = min(pixels.shape[:2])
        top, left = ((size - side) // 2 for size in pixels.shape[:2])
        square = pixels[top : top + side, left : left + side]
        images.append(require_module("skimage.transform").resize(square, (224, 224)))
    normalised = (np.stack(images) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2), np.float32)


def onnxruntime_outputs(model, inputs):
    """What ONNX Runtime gives, by name, for a path or a `ModelProto` just as it is written."""
    runtime = require_module("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if hasattr(model, "graph") else model
    session = runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def assert_agrees_with_onnxruntime(model, x, context):
    """Compare each output of a model whose input is "x", and return ONNX Runtime's."""
    actual = tw.load_model(model).run(x)
    outputs = onnxruntime_outputs(model, {"x": np.ascontiguousarray(x)})
    for name, expected in outputs.items():
        message = f"{name} of {context}"
        np.testing.assert_allclose(actual[name], expected, 1e-4, 2e-5, err_msg=message, strict=True)
    return outputs
