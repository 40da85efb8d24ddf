"""timm's pretrained ResNets on real photographs, and a pretrained text encoder."""

from collections import Counter

import numpy as np
import pytest

import tilewright as tw
from tests.support.networks import PHOTOGRAPHS, imagenet_input, onnxruntime_outputs, pretrained_onnx
from tests.support.outside import require_model


@pytest.fixture(scope="module", params=["resnet18", "resnet50"])
def path(request, tmp_path_factory):
    return pretrained_onnx(request.param, tmp_path_factory.mktemp("pretrained"))


@pytest.fixture(scope="module")
def model(path):
    return tw.load_model(path)


@pytest.fixture(scope="module")
def images():
    return imagenet_input(*PHOTOGRAPHS)


def test_photographs_are_classified_as_by_onnx_runtime(model, path, images):
    expected = onnxruntime_outputs(path, {"image": images})["logits"]

    together = model.run({"image": images})["logits"]
    alone = model.run({"image": images[:1]})["logits"]

    np.testing.assert_allclose(together, expected, rtol=0, atol=1e-3)
    np.testing.assert_allclose(alone, expected[:1], rtol=0, atol=1e-3)
    for logits, classes in zip(together, PHOTOGRAPHS.values(), strict=True):
        assert logits.argmax() in classes


def test_nothing_runs_but_convolutions_pooling_and_the_last_product(model, images):
    profile = model.profile(images[:1], repeats=1)

    kinds = {layer.layer.partition("(")[0] for layer in profile.layers if layer.runs_on != "view"}
    assert kinds == {"Conv", "Pool", "Dense"}
    assert not {"NumPy", "reference"} & {layer.runs_on for layer in profile.layers}


def test_a_saved_copy_gives_the_same_bits(model, images, tmp_path):
    model.save(tmp_path / "copy.twm")

    logits = tw.load_model(tmp_path / "copy.twm").run(images[:1])["logits"]

    np.testing.assert_array_equal(logits, model.run(images[:1])["logits"])


def test_minilm_is_fused_and_encodes_as_by_onnx_runtime(rng):
    path = require_model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    tokens = rng.integers(1000, 30000, (3, 24))
    mask = np.int64(np.arange(24) < np.array([[24], [7], [0]]))  # the last is padding alone
    inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
    model = tw.load_model(path)

    (states,) = model.run(inputs).values()

    (expected,) = onnxruntime_outputs(path, inputs).values()
    np.testing.assert_allclose(states, expected, rtol=0, atol=1e-4)
    kinds = Counter(layer.layer.partition("(")[0] for layer in model.profile(inputs, 1).layers)
    assert (kinds["Attention"], kinds["LayerNormKernel"], kinds["Copy"]) == (6, 13, 0)
