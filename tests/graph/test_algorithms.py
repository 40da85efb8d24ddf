"""`algorithm=` on a model and on its convolutions."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import relative_error
from tests.support.fuzzing import redescribed
from tilewright.graph import Graph, Model, layers
from tilewright.graph.layers.selection import NonZero
from tilewright.runtime.engine import Engine

IMAGE = np.sin(np.arange(16 * 144, dtype="f4")).reshape(1, 16, 12, 12)
VERSION_1 = Path(__file__).with_name("saved_version_1.twm")


def weights(*shape):
    return np.cos(np.arange(np.prod(shape), dtype="f4") ** 2).reshape(shape)


def network(algorithm="auto"):
    """Its first convolution takes in a pad, a batch norm and an activation."""
    graph = Graph()
    x = graph.add(layers.Pad([(1, 1), (1, 1)], axes=(2, 3)), graph.input("x", IMAGE.shape))
    x = graph.add(layers.Conv(algorithm=algorithm), x, weights(16, 16, 3, 3))
    x = graph.add(layers.BatchNorm(), x, *(2 + weights(4, 16)))
    x = graph.add(layers.Activation("relu"), x)
    x = graph.add(layers.ConvTranspose(algorithm=algorithm), x, weights(16, 16, 3, 3))
    graph.output(graph.add(layers.MatMul(), x, weights(14, 5)), "y")
    return graph


def algorithms(model):
    """That of each convolution and matrix product, by the name of its plan."""
    products = (t for t in model.profile(IMAGE, 1).layers if t.layer.startswith(("Conv", "Dense")))
    others = ("winograd", "fft", "reference")
    return [next((name for name in others if name in t.runs_on), "direct") for t in products]


@pytest.mark.parametrize(
    ("algorithm", "of_the_product"),
    [("direct", "direct"), ("winograd", "direct"), ("fft", "direct"), ("reference", "reference")],
)
def test_a_model_runs_its_products_by_its_algorithm(algorithm, of_the_product):
    model = Model(network(), algorithm=algorithm)

    assert algorithms(model) == [algorithm, algorithm, of_the_product]
    assert relative_error(model.run(IMAGE)["y"], Model(network()).run(IMAGE)["y"]) < 1e-4


def test_the_algorithm_of_a_layer_comes_before_that_of_the_model():
    assert algorithms(Model(network("fft"), algorithm="reference")) == ["fft", "fft", "reference"]


def test_both_survive_saving_and_pickling_and_loading_may_replace_that_of_the_model(tmp_path):
    model, path = Model(network("fft"), algorithm="reference"), tmp_path / "model.twm"
    model.save(path)

    for copy in (tw.load_model(path), pickle.loads(pickle.dumps(model))):
        assert (copy.algorithm, algorithms(copy)) == ("reference", ["fft", "fft", "reference"])
    assert algorithms(tw.load_model(path, algorithm="auto")) == ["fft", "fft", "direct"]


def test_a_file_of_version_1_takes_an_algorithm():
    model = tw.load_model(VERSION_1, algorithm="reference").prepare({"image": (1, 2, 6, 5)})

    (conv,) = (line for line in str(model).splitlines() if " ConvTranspose(" in line)
    assert "reference" in conv
    assert tw.load_model(VERSION_1).algorithm == "auto"


def test_only_a_layer_insists_on_an_algorithm_that_cannot_serve_it():
    def long_window(algorithm):
        graph = Graph()
        conv = layers.Conv(algorithm=algorithm)
        graph.output(graph.add(conv, graph.input("x", (1, 1, 40)), np.ones((1, 1, 40), "f4")), "y")
        return graph

    ones = np.ones((1, 1, 40), "f4")
    assert Model(long_window("auto"), algorithm="winograd").run(ones)["y"] == 40
    with pytest.raises(tw.UnsupportedError, match=r"layer 'conv'.*'winograd' cannot run"):
        Model(long_window("winograd")).run(ones)


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
def test_quantised_layers_keep_their_integer_sums_unless_they_name_a_transform(algorithm):
    def quantised(algorithm):
        graph, coding = Graph(), (np.float32(1 / 64), np.int8(0))
        q = graph.add(layers.Quantize(), graph.input("x", IMAGE.shape), *coding)
        factors = (q, (9 * weights(16, 16, 3, 3)).astype("i1"))
        real = [graph.add(layers.Dequantize(), factor, *coding) for factor in factors]
        graph.output(graph.add(layers.Conv(algorithm=algorithm), *real), "y")
        return graph

    by_model, by_layer = Model(quantised("auto"), algorithm=algorithm), Model(quantised(algorithm))

    assert (algorithms(by_model), algorithms(by_layer)) == (["direct"], [algorithm])
    assert relative_error(by_layer.run(IMAGE)["y"], by_model.run(IMAGE)["y"]) < 1e-4


def test_recurrent_layers_and_later_stages_follow_the_model(monkeypatch):
    graph, zero, asked, plans = Graph(), np.float32(0), [], Engine.plans
    found = graph.add(layers.Cast("float32"), graph.add(NonZero(), graph.input("x", (4,))))
    x = graph.add(layers.Reshape((-1, 1, 1)), found)
    matrices = weights(1, 7, 1), weights(1, 7, 7)
    graph.output(graph.add(layers.Recurrent("rnn"), x, *matrices, zero, np.int64(9), zero, zero))

    def recording(engine, operation, constant):
        asked.extend([operation.algorithm] if isinstance(operation, tw.Matmul) else [])
        return plans(engine, operation, constant)

    monkeypatch.setattr(Engine, "plans", recording)
    Model(graph, algorithm="reference").run([1, 0, 1, 1])

    assert set(asked) == {"reference"}


def test_an_unknown_algorithm_is_named_at_once():
    for mistake in (
        lambda: layers.Conv(algorithm="quick"),
        lambda: Model(network(), algorithm="quick"),
        lambda: tw.load_model(VERSION_1, algorithm="quick"),
    ):
        with pytest.raises(tw.ArgumentError, match=r"algorithm.*'winograd'.*'quick'"):
            mistake()
    with pytest.raises(tw.FormatError, match="'quick'"):
        tw.load_model(redescribed(VERSION_1.read_bytes(), lambda d: d.update(algorithm="quick")))


def test_large_weights_are_transformed_for_one_tile_whatever_the_open_sizes(rng):
    graph, w = Graph(), rng.standard_normal((192, 192, 3, 3), "f4")
    x = graph.input("x", (1, 192, None, None))
    graph.output(graph.add(layers.Conv(padding=1, algorithm="winograd"), x, w))
    model = Model(graph)

    for side in (4, 16, 64):
        model.prepare({"x": (1, 192, side, side)})
        assert "winograd F(4,3) x F(4,3)" in str(model)
