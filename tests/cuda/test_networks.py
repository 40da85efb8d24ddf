"""Networks keep their tensors on the GPU between the layers that run there."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.support.graphs import assert_same, interpret, random_graph
from tests.support.open_graphs import OpenNetwork
from tilewright.graph import Graph, Model, layers

COPIES = "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync"


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


def residual_network(rng, between=None):
    """Two blocks around a concatenation, for any batch. `between` is a layer in the first."""
    graph = Graph()

    def conv(x, depth):
        y = graph.add(layers.Conv(padding=1), x, rng.standard_normal((4, depth, 3, 3)) / 6)
        return graph.add(layers.Activation("relu"), y)

    x = conv(graph.input("x", ("batch", 3, 6, 6), "float64"), 3)
    y = conv(x, 4) if between is None else graph.add(between, conv(x, 4))
    joined = graph.add(layers.Concat(1), graph.add(layers.Arithmetic("add"), conv(y, 4), x), x)
    graph.output(graph.add(layers.Softmax(1), conv(joined, 8)), "y")
    return graph


def counted(bindings, model, x, *names):
    bindings.calls.clear()
    model.run(x)
    return [bindings.calls.count(name) for name in names]


def test_a_run_copies_once_each_way_and_a_repeated_one_is_a_graph(bindings, rng):
    model, x = Model(residual_network(rng), "cuda"), rng.standard_normal((2, 3, 6, 6))
    model.run(x)
    assert counted(bindings, model, x, *COPIES, "cuGraphInstantiate") == [1, 1, 1]
    calls = *COPIES, "cuGraphLaunch", "cuLaunchKernel", "cuGraphInstantiate", "cuMemAlloc"
    assert counted(bindings, model, x, *calls) == [1, 1, 1, 0, 0, 0]


def test_a_layer_in_numpy_costs_only_the_copies_of_what_crosses_it(bindings, rng):
    model = Model(residual_network(rng, layers.Arithmetic("sin")), "cuda")
    model.run(x := rng.standard_normal((2, 3, 6, 6)))
    assert counted(bindings, model, x, *COPIES) == [
        4,
        3,
    ]  # x comes back alone, and as half of a whole
    assert "NumPy" in str(model)


@pytest.mark.parametrize("between", [None, layers.Arithmetic("sin")], ids=["whole", "cut"])
def test_shapes_take_turns_on_any_thread(gpu, rng, between):
    graph = residual_network(rng, between)
    model = Model(graph, "cuda")
    inputs = [{"x": rng.standard_normal((batch, 3, 6, 6))} for batch in (1, 2, 2, 1, 2, 1, 2, 2)]
    with ThreadPoolExecutor(3) as threads:
        for given, outputs in zip(inputs, threads.map(model.run, inputs), strict=True):
            assert_same(outputs, interpret(graph, given), "")


def test_a_dropped_model_gives_up_its_graphs(bindings, rng):
    for _ in range(3):
        model = Model(residual_network(rng), "cuda")
        for _ in range(2):
            model.run(np.ones((1, 3, 6, 6)))
        del model
        gc.collect()
    assert len(bindings.graphs) == 1


@pytest.mark.parametrize("seed", seeds(2, 12))
def test_random_networks(gpu, seed, tmp_path):
    graph, inputs = random_graph(seed)
    Model(graph).save(tmp_path / "model.twm")
    model, expected = tw.load_model(tmp_path / "model.twm", engine="cuda"), interpret(graph, inputs)
    for _ in range(2):
        assert_same(model.run(inputs), expected, f"seed {seed}")


@pytest.mark.parametrize("seed", seeds(1, 10))
def test_random_networks_of_open_sizes(gpu, seed):
    network = OpenNetwork(seed)
    model = Model(network.graph, "cuda")
    for sizes in (1, 6, 6), (2, 8, 4):
        network.check(model, sizes)
