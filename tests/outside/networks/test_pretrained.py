"""timm's pretrained ResNets on real photographs, and a pretrained text encoder."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tests.support.networks import PHOTOGRAPHS, imagenet_input, onnxruntime_outputs, pretrained_onnx
from tests.support.outside import require_model, require_module

MINILM = "Xenova/all-MiniLM-L6-v2"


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


def sentences(rng, *lengths):
    tokens = rng.integers(1000, 30000, (len(lengths), max(lengths)))
    mask = np.int64(np.arange(max(lengths)) < np.array(lengths)[:, None])
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}


def kinds_of_layers(model, inputs):
    return Counter(layer.layer.partition("(")[0] for layer in model.profile(inputs, 1).layers)


def test_minilm_is_fused_and_encodes_as_by_onnx_runtime(rng):
    path = require_model(MINILM, "onnx/model.onnx")
    inputs = sentences(rng, 24, 7, 0)  # the last is padding alone
    model = tw.load_model(path)

    (states,) = model.run(inputs).values()

    (expected,) = onnxruntime_outputs(path, inputs).values()
    np.testing.assert_allclose(states, expected, rtol=0, atol=1e-4)
    kinds = kinds_of_layers(model, inputs)
    assert (kinds["Attention"], kinds["LayerNormKernel"], kinds["Copy"]) == (6, 13, 0)


def assert_quantised_alike(model, path, rng):
    """Two runtimes agree to float32's error until one value rounds to another byte.

    That spreads, until at worst they round independently. Each is then as far from the float model
    as ONNX Runtime is, and they are the square root of 2 times that from each other. Short inputs
    mostly meet no such value, and those show that the arithmetic is the same.
    """
    unquantised, ratios = require_model(MINILM, "onnx/model.onnx"), []
    for lengths in (*[(4,)] * 7, (24, 7), (90,)):
        inputs = sentences(rng, *lengths)
        (states,) = model.run(inputs).values()
        (expected,), (exact,) = (
            onnxruntime_outputs(p, inputs).values() for p in (path, unquantised)
        )
        ratios.append(np.linalg.norm(states - expected) / np.linalg.norm(expected - exact))
    assert max(ratios) < np.sqrt(2), ratios
    assert min(ratios) < 1e-4, ratios


def test_quantised_minilm_runs_on_bytes_and_encodes_as_by_onnx_runtime(rng):
    path = require_model(MINILM, "onnx/model_quantized.onnx")
    model = tw.load_model(path)

    assert_quantised_alike(model, path, rng)

    layers = model.profile(sentences(rng, 4), 1).layers
    assert [layer.runs_on for layer in layers].count("dot products") == 36
    assert {layer.layer for layer in layers if layer.runs_on == "NumPy"} <= {"Gather()", "Cast()"}
    constants = model.graph(dict.fromkeys(model.inputs, (1, 4))).constants.values()
    assert sum(array.nbytes for array in constants) < path.stat().st_size


def by_the_transformers_optimiser(source, path, **options):
    choices = require_module("onnxruntime.transformers.fusion_options").FusionOptions("bert")
    vars(choices).update(options)
    optimize = require_module("onnxruntime.transformers.optimizer").optimize_model
    model = optimize(str(source), "bert", 12, 384, choices, opt_level=0)
    model.save_model_to_file(str(path))


def by_a_session(source, path):
    runtime = require_module("onnxruntime")
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    runtime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def by_the_optimiser_and_the_quantiser(source, path):
    by_the_transformers_optimiser(source, fused := path.with_name("fused.onnx"))
    # Without VNNI, ONNX Runtime's own sums saturate unless the weights keep to 7 bits.
    options = {"reduce_range": True, "extra_options": {"DefaultTensorType": 1}}
    require_module("onnxruntime.quantization").quantize_dynamic(fused, path, **options)


@pytest.mark.parametrize(
    ("name", "rewrite", "operators"),
    [
        (
            "model",
            by_the_transformers_optimiser,
            "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu",
        ),
        (
            "model",
            partial(
                by_the_transformers_optimiser,
                use_multi_head_attention=True,
                enable_gelu_approximation=True,
            ),
            "MultiHeadAttention FastGelu",
        ),
        ("model", by_a_session, "LayerNormalization FusedMatMul BiasGelu"),
        ("model_quantized", by_a_session, "DynamicQuantizeMatMul MatMulIntegerToFloat Gelu"),
        ("model", by_the_optimiser_and_the_quantiser, "QEmbedLayerNormalization QAttention"),
    ],
    ids=["optimiser", "multi-head", "session", "quantised session", "optimiser and quantiser"],
)
def test_minilm_as_onnx_runtime_rewrites_it(name, rewrite, operators, rng, tmp_path):
    rewrite(require_model(MINILM, f"onnx/{name}.onnx"), path := tmp_path / "rewritten.onnx")
    written = {node.op_type for node in require_module("onnx").load(path).graph.node}
    assert {*operators.split()} <= written
    tw.load_model(path).save(tmp_path / "copy.twm")
    model, inputs = tw.load_model(tmp_path / "copy.twm"), sentences(rng, 24, 7, 0)

    if "DynamicQuantizeLinear" in written:
        assert_quantised_alike(model, path, rng)
    else:
        expected = onnxruntime_outputs(path, inputs)
        np.testing.assert_allclose(*model.run(inputs).values(), *expected.values(), 0, 1e-4)
    kinds = kinds_of_layers(model, inputs)
    assert (kinds["Attention"], kinds["LayerNormKernel"], kinds["Copy"]) == (6, 13, 0)
    steps = [layer.runs_on for layer in model.profile(inputs, 1).layers]
    assert "NumPy" not in steps[steps.index("blocks of scores") :]
