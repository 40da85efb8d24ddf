"""Models as both of PyTorch's exporters write them, run at sizes that they were not traced at."""

from collections import Counter

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import relative_error
from tests.support.outside import require_module

torch, onnx = require_module("torch"), require_module("onnx")
models = require_module("tests.outside.networks.torch_models")

pytestmark = pytest.mark.filterwarnings(
    "ignore:::torch", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def assert_agrees(model, network, shape, rng):
    image = rng.standard_normal(shape, np.float32)
    with torch.no_grad():
        expected = network(torch.from_numpy(image))

    outputs = model.run({"image": image}).values()

    expected = expected if isinstance(expected, tuple) else [expected]
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.shape == wanted.shape
        assert output.flags.c_contiguous
        assert relative_error(output, wanted.numpy()) < 1e-5
    assert "planned per run" not in str(model), "all arithmetic on shapes should be folded"


@pytest.mark.parametrize(
    ("kind", "opset", "shape"),
    [
        ("Classifier", 11, (3, 3, 20, 26)),
        ("Classifier", 20, (3, 3, 20, 26)),
        ("Detector", 12, (1, 3, 24, 40)),
        ("Detector", 18, (1, 3, 24, 40)),
        ("UNet", 11, (1, 3, 27, 38)),
        ("UNet", 17, (1, 3, 27, 38)),
        ("TextRecogniser", 14, (3, 3, 32, 30)),
    ],
)
def test_what_the_tracing_exporter_writes(kind, opset, shape, rng, tmp_path):
    network = models.as_if_trained(getattr(models, kind))
    models.export(network, tmp_path / "model.onnx", dynamo=False, opset=opset)
    model = tw.load_model(tmp_path / "model.onnx")
    model.save(tmp_path / "model.twm")

    assert model.inputs["image"].shape == ("batch", 3, "height", "width")
    assert_agrees(model, network, shape, rng)
    assert_agrees(tw.load_model(tmp_path / "model.twm"), network, shape, rng)


def test_what_the_default_exporter_writes(rng, tmp_path):
    """It takes many seconds for each network, so one stands for all."""
    require_module("onnxscript")
    network = models.as_if_trained(models.UNet)
    models.export(network, tmp_path / "model.onnx", dynamo=True)
    weights = onnx.load(tmp_path / "model.onnx", load_external_data=False).graph.initializer

    model = tw.load_model(tmp_path / "model.onnx")

    assert any(tensor.external_data for tensor in weights)
    assert_agrees(model, network, (1, 3, 27, 38), rng)
    assert_agrees(model, network, (2, 3, 16, 16), rng)


@pytest.mark.parametrize(
    ("dynamo", "opset"),
    [(False, 14), (False, 20), pytest.param(True, None, marks=pytest.mark.slow)],
)
def test_attention_and_norms_are_one_kernel_each_with_no_copies(dynamo, opset, rng, tmp_path):
    require_module("onnxscript")
    network, shape = models.as_if_trained(models.Transformer), (2, 3, 32, 48)
    options = {"dynamo": dynamo, "opset_version": opset, "input_names": ["image"], "verbose": False}
    torch.onnx.export(network, (torch.randn(shape),), tmp_path / "model.onnx", **options)
    model = tw.load_model(tmp_path / "model.onnx")

    assert_agrees(model, network, shape, rng)

    profile = model.profile(np.zeros(shape, "f4"), repeats=1).layers
    kinds = Counter(layer.layer.partition("(")[0] for layer in profile)
    assert kinds["Attention"] + kinds["GuardedAttention"] == 7
    assert (kinds["LayerNormKernel"], kinds["GroupNormKernel"]) == (7, 1)
    assert sum("causal=True" in layer.layer for layer in profile) == 1
    copied = [layer.result for layer in profile if layer.layer.startswith(("Copy", "Gather"))]
    assert all(result.endswith(" 96]") for result in copied), "only masks may be copied"
