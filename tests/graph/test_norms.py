"""The layers of softmax, the norms and attention are one kernel each."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.graphs import DEFINITIONS, DefinitionEngine, interpret, run_layer, working_nodes
from tilewright.graph import Graph, Model, layers


def standardized(x, axes, epsilon):
    mean, factor = x.mean(axes, keepdims=True), (x.var(axes, keepdims=True) + epsilon) ** -0.5
    return (x - mean) * factor, mean, factor


@pytest.mark.parametrize(
    ("scale", "shift"), [((4, 5), (4, 5)), ((5,), (4, 5)), ((3, 1, 5), ()), ((4, 5), (2, 1, 1, 1))]
)
def test_a_layer_norm_broadcasts_its_arrays_and_gives_its_statistics(scale, shift, rng):
    x, scale, shift = (rng.standard_normal(shape) for shape in ((2, 3, 4, 5), scale, shift))
    z, *statistics = standardized(x, (2, 3), 0.1)

    results = run_layer(layers.LayerNorm(-2, 0.1), x, scale, shift, results=3)

    for result, expected in zip(results, [z * scale + shift, *statistics], strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize(("scales", "shifts"), [(2, 2), (6, 2), (6, 6)])
def test_a_group_norm_takes_a_number_for_each_group_or_channel(scales, shifts, rng):
    x, scale, shift = (rng.standard_normal(shape) for shape in ((2, 6, 5), scales, shifts))
    z = standardized(x.reshape(2, 2, -1), 2, 0.1)[0].reshape(x.shape)

    y = run_layer(layers.GroupNorm(2, 0.1), x, scale, shift)

    scale, shift = (vector.repeat(6 // vector.size)[:, None] for vector in (scale, shift))
    np.testing.assert_allclose(y, z * scale + shift, atol=1e-12)


def test_an_epsilon_may_be_negative(rng):
    x, scale, shift = rng.standard_normal((2, 6, 6)), *rng.standard_normal((2, 6))

    by_layer = run_layer(layers.LayerNorm(-1, -1e-3), x, scale, shift)
    by_group = run_layer(layers.GroupNorm(None, -1e-3), x, scale, shift)

    z = standardized(x, 2, -1e-3)[0]
    np.testing.assert_allclose(by_layer, z * scale + shift, atol=1e-12)
    np.testing.assert_allclose(by_group, z * scale[:, None] + shift[:, None], atol=1e-12)


def test_a_group_norm_refuses_any_other_number_of_scales():
    with pytest.raises(tw.ShapeError, match=r"shape \(4,\).* 6 channels .* 2 groups"):
        run_layer(layers.GroupNorm(2), np.ones((1, 6, 3)), np.ones(4), np.ones(6))


def test_channels_stay_last_with_no_copy_and_activations_fuse(rng):
    graph, x, vectors = Graph(), rng.standard_normal((2, 3, 4, 5)), rng.standard_normal((2, 6))
    y = graph.add(layers.Conv(), graph.input("x", x.shape, "f8"), rng.standard_normal((6, 3, 1, 1)))
    y = graph.add(layers.Activation("silu"), graph.add(layers.GroupNorm(2), y, *vectors))
    y = graph.add(layers.Transpose((0, 2, 3, 1)), graph.add(layers.Softmax(1), y))
    y = graph.add(layers.Activation("gelu"), graph.add(layers.LayerNorm(), y, *vectors))
    graph.output(graph.add(layers.Reshape((-1, 6)), y), "y")
    model = Model(graph, DEFINITIONS)

    np.testing.assert_allclose(model.run(x)["y"], interpret(graph, {"x": x})["y"], atol=1e-12)
    names = [type(node.layer).__name__ for node in working_nodes(model)]
    assert names == ["Conv", "GroupNormKernel", "Softmax", "LayerNormKernel"]


@pytest.mark.parametrize(
    ("layer", "arrays"), [(layers.Softmax(), 0), (layers.LayerNorm(), 2), (layers.GroupNorm(2), 2)]
)
def test_the_kernel_reads_and_writes_quantised_integers(layer, arrays, rng):
    graph, x = Graph(), rng.integers(0, 256, (3, 8, 8), "u1")
    y = graph.add(
        layers.Dequantize(), graph.input("x", x.shape, "u1"), *(np.float32(0.02), x[0, 0, 0])
    )
    y = graph.add(layer, y, *rng.standard_normal((arrays, 8), "f4"))
    graph.output(graph.add(layers.Quantize(), y, np.float32(0.03), np.int8(-3)), "y")
    model = Model(graph)

    y = model.run(x)["y"]

    np.testing.assert_allclose(y, interpret(graph, {"x": x})["y"].astype(int), atol=1)
    (node,) = working_nodes(model)
    assert str(node.layer).endswith("from and to quantised")


def attention_graph(rng, *mask):
    graph, (k, v) = Graph(), rng.standard_normal((2, 2, 6, 8), "f4")
    q = graph.input("q", (4, "length", 8))
    results = graph.add_several(layers.Attention(True, 0.3), q, k, v, *mask, results=2)
    for name, tensor in zip(("y", "log_sum"), results, strict=True):
        graph.output(tensor, name)
    return graph, k, v


@pytest.mark.parametrize("mask", [None, np.arange(6) % 2 == 1, np.arange(6, dtype="f4")])
def test_a_saved_attention_is_the_function(mask, rng, tmp_path):
    graph, k, v = attention_graph(rng, *[mask] * (mask is not None))
    q = rng.standard_normal((4, 5, 8), "f4")
    Model(graph).save(tmp_path / "model.twm")

    results = tw.load_model(tmp_path / "model.twm").run(q)

    expected = tw.attention(q, k, v, mask=mask, causal=True, scale=0.3)
    for name, result in results.items():
        np.testing.assert_allclose(result, getattr(expected, name), 1e-6, 1e-6, strict=True)


def test_attention_counts_its_inputs():
    with pytest.raises(tw.ArgumentError, match="q, k, v and perhaps a mask, got 2 inputs"):
        run_layer(layers.Attention(), np.ones((2, 2)), np.ones((2, 2)))


class Bare(DefinitionEngine):
    name = "bare"

    def propose(self, operation, constant):
        return []


def test_a_layer_that_the_engine_lacks_runs_on_the_cpu(rng):
    (graph, *_), q = attention_graph(rng), rng.standard_normal((4, 5, 8), "f4")
    model = Model(graph, Bare())

    np.testing.assert_equal(model.run(q), Model(graph).run(q))
    assert model.profile(q, 1).layers[0].runs_on.endswith(" on the CPU")


def test_a_layer_that_names_its_algorithm_stays_on_its_engine():
    graph, conv = Graph(), layers.Conv(algorithm="direct")
    graph.output(graph.add(conv, graph.input("x", (1, 1, 4)), np.ones((1, 1, 3), "f4")))

    with pytest.raises(tw.UnsupportedError, match="cannot run on bare"):
        Model(graph, Bare()).prepare()
