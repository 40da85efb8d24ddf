"""A model is compiled once, and then runs on any sizes with one arena."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.support.graphs import DEFINITIONS, calls_of
from tests.support.open_graphs import OpenNetwork
from tests.support.threads import using_threads
from tilewright.graph import Graph, Model, layers, memory, rewrites
from tilewright.graph.layers.indexing import Range, ShapeOf
from tilewright.graph.layers.selection import NonZero
from tilewright.runtime.engine import Engine


@pytest.fixture
def poisoned(monkeypatch):
    """Each run starts in an arena of NaN, and must leave alone what lies past its end."""
    placed = memory.Workspace.placed

    def poisoning(workspace, sequence, layout):
        assert (workspace.block[getattr(workspace, "used", 0) :] == 255).all()
        arrays = placed(workspace, sequence, layout)
        workspace.block[:], workspace.used = 255, layout.arena_bytes
        return arrays

    monkeypatch.setattr(memory.Workspace, "placed", poisoning)


def check_network(seed, engine, count):
    """It is right for each size, and gives the bits of a model that has met no other."""
    network = OpenNetwork(seed)
    model = Model(network.graph, engine)
    for number, sizes in enumerate(network.sizes(count)):
        if not (checked := network.check(model, sizes)):
            continue
        (inputs, y), context = checked, f"seed {seed}, sizes {sizes}"
        if number % 4 == 3:
            with using_threads(1 + number % 3):
                alone = Model(network.graph, engine).run(inputs)["y"]
            np.testing.assert_array_equal(y, alone, context)


@pytest.mark.parametrize("seed", range(12))
def test_rewrites_hold_for_every_size(seed, poisoned):
    check_network(seed, DEFINITIONS, 8)


@pytest.mark.parametrize(
    "seed", [*range(100, 104), *(pytest.param(n, marks=pytest.mark.slow) for n in range(104, 124))]
)
def test_plans_hold_for_every_size(seed, poisoned):
    check_network(seed, "cpu", 8)


def convolutional(rng):
    graph, shapes = Graph(), [(16, 3, 3, 3), (16, 1, 3, 3), (32, 16, 1, 1), (32, 32, 3, 3)]
    x = graph.input("x", ("batch", 3, "height", "width"))
    for shape in shapes:
        conv = layers.Conv(padding=1, groups=16 if shape[1] == 1 else 1)
        x = graph.add(layers.Activation(), graph.add(conv, x, rng.standard_normal(shape, "f4")))
    x = graph.add(layers.GroupNorm(4), x, *np.ones((2, 32), "f4"))
    graph.output(graph.add(layers.Reduce("mean", (2, 3)), x), "mean")
    graph.output(graph.add(layers.Pool("average"), graph.add(layers.Pool("max", 3, 2), x)))
    return graph, lambda n: rng.standard_normal((1, 3, n, 140 - n), "f4")


def encoder(rng):
    add = (graph := Graph()).add
    x = graph.input("x", ("batch", "length", 32))
    heads = layers.Reshape((0, 0, 2, 16), zero_copies=True)
    q, k, v = (add(layers.MatMul(), x, rng.standard_normal((32, 32), "f4")) for _ in range(3))
    q, k, v = (add(layers.Transpose((0, 2, 1, 3)), add(heads, y)) for y in (q, k, v))
    scores = add(layers.MatMul(), q, add(layers.Transpose((0, 1, 3, 2)), k))
    y = add(layers.Transpose((0, 2, 1, 3)), add(layers.MatMul(), add(layers.Softmax(), scores), v))
    y = add(layers.Arithmetic("add"), x, add(layers.Reshape((0, -1, 32), zero_copies=True), y))
    graph.output(add(layers.LayerNorm(), y, np.ones(32, "f4")))
    return graph, lambda n: rng.standard_normal((1, n, 32), "f4")


@pytest.mark.parametrize("network", [convolutional, encoder])
def test_a_new_size_takes_no_rewrite_and_no_plan(network, rng):
    graph, inputs = network(rng)
    model = Model(graph)
    model.run(inputs(70))

    with calls_of(rewrites, "optimize") as rewritten, calls_of(Engine, "plans") as planned:
        for n in range(56, 84):
            model.run(inputs(n))
        assert (rewritten.call_count, planned.call_count) == (0, 0)
        for n in range(3, 56, 5):
            model.run(inputs(n))
        assert rewritten.call_count == 0 < planned.call_count


def test_layers_after_a_size_that_depends_on_values_are_fused(rng):
    graph, w = Graph(), rng.standard_normal((8, 8), "f4")
    x, kept = graph.input("x", ("rows", 8)), graph.input("kept", ("rows",), "bool")
    rows = graph.add(layers.Gather(), x, graph.add(NonZero(), kept))
    graph.output(graph.add(layers.Activation(), graph.add(layers.MatMul(), rows, w)), "y")
    model = Model(graph)

    with calls_of(rewrites, "optimize") as rewritten:
        for n in range(20, 40):
            inputs = {"x": rng.standard_normal((n, 8), "f4"), "kept": rng.random(n) < 0.7}
            expected = np.maximum(inputs["x"][inputs["kept"]] @ w, 0)
            np.testing.assert_allclose(model.run(inputs)["y"][0], expected, atol=1e-5)

    assert rewritten.call_count == 2
    assert str(model).count("planned per run") == 1
    assert str(model).endswith("Dense(post_ops=relu)")
    assert f"float32[1, {inputs['kept'].sum()}, 8]" in str(model)


def test_many_unknown_sizes_do_not_compile_each_combination(rng):
    graph = Graph()
    x = graph.input("x", (12, 2))
    rows = [graph.add(layers.Gather(), x, np.int64(row)) for row in range(12)]
    found = [graph.add(layers.Cast(), graph.add(NonZero(), row)) for row in rows]
    graph.output(graph.add(layers.Activation(), graph.add(layers.Concat(1), *found)), "y")
    model = Model(graph)

    with calls_of(rewrites, "optimize") as rewritten:
        for _ in range(10):
            x = np.float32(rng.random((12, 2)) < 0.5)
            np.testing.assert_array_equal(model.run(x)["y"][0], np.nonzero(x)[1])

    assert rewritten.call_count == 1


@pytest.mark.parametrize("width", [1, 5])
def test_weights_that_are_an_input_may_change_their_shape(width, poisoned, rng):
    graph = Graph()
    x, w = graph.input("x", ("batch", 2, width)), graph.input("w", ("filters", 1, 1))
    graph.output(graph.add(layers.Conv(groups=2), x, w), "y")
    model, x = Model(graph), rng.standard_normal((3, 2, width), "f4")

    for w in (rng.standard_normal((filters, 1, 1), "f4") for filters in (4, 6, 10)):
        np.testing.assert_array_equal(model.run({"x": x, "w": w})["y"], tw.conv(x, w, groups=2))


def test_sizes_that_share_a_name_need_not_be_equal():
    graph = Graph()
    a, b = graph.input("a", ("n",)), graph.input("b", ("n",))
    graph.output(graph.add(layers.Concat(), a, b), "y")
    model = Model(graph)

    for first, second in (3, 3), (3, 5), (4, 4), (0, 2), (1, 1):
        y = model.run({"a": np.zeros(first), "b": np.ones(second)})["y"]
        assert y.tolist() == [0] * first + [1] * second


def test_sizes_that_do_not_fit_are_named_and_spoil_no_later_run():
    graph = Graph()
    a, b = graph.input("a", (None, 2)), graph.input("b", (None, 2))
    graph.output(graph.add(layers.Arithmetic(), a, b, name="sum"), "y")
    model = Model(graph)
    model.run({"a": np.ones((5, 2)), "b": np.ones((5, 2))})

    with pytest.raises(tw.ShapeError, match=r"'sum'.*\(5, 2\) and \(6, 2\) do not broadcast"):
        model.run({"a": np.ones((5, 2)), "b": np.ones((6, 2))})
    assert (model.run({"a": np.ones((7, 2)), "b": np.ones((1, 2))})["y"] == 2).all()


def test_a_shape_that_is_an_output_holds_plain_numbers():
    network = OpenNetwork(0, motifs=0)
    count = network.add(layers.Reduce("product"), network.add(ShapeOf(2), "x"))
    network.graph.output(network.add(Range(), np.int32(0), limit=count), "places")
    network.graph.output(network.add(layers.Cast("float16"), count), "count")
    model = Model(network.graph)

    for height, width in (3, 4), (5, 6):
        results = model.run(network.image(1, height, width))
        places = np.arange(height * width, dtype=np.int32)
        np.testing.assert_array_equal(results["places"], places, strict=True)
        np.testing.assert_array_equal(results["count"], np.float16(height * width), strict=True)
    assert "limit=30" in str(model)


def test_a_size_too_large_for_memory_is_refused_by_a_compiled_model():
    network = OpenNetwork(0, motifs=0)
    limit = network.graph.input("limit", (), "int64")
    network.graph.output(network.add(Range(), np.int64(0), limit=limit), "places")
    model, x = Model(network.graph), network.image(1, 2, 2)
    assert len(model.run({"x": x, "limit": 5})["places"]) == 5

    with pytest.raises(tw.ShapeError, match="GiB"):
        model.run({"x": x, "limit": 1 << 38})


def test_threads_run_new_sizes_at_once(rng):
    graph, inputs = encoder(rng)
    model, given = Model(graph), [inputs(n) for n in rng.permutation(60) + 1]

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(model.run, given))

    np.testing.assert_equal(together, [model.run(x) for x in given])


def test_memory_is_one_arena_that_follows_the_largest_recent_input(rng):
    graph, _ = convolutional(rng)
    model, megabytes = Model(graph), 64 * 4 * 300 * 300 / 1e6  # of the two largest tensors

    def kept_after(sides):
        for side in sides:
            model.run(np.zeros((1, 3, side, side), "f4"))
        gc.collect()
        return tracemalloc.get_traced_memory()[0] / 1e6

    kept_after([20, 280])
    tracemalloc.start()
    try:
        small = kept_after([20] * 20)
        assert megabytes < kept_after(range(285, 301)) - small < 2 * megabytes
        assert kept_after([20] * 20) - small < megabytes / 10
    finally:
        tracemalloc.stop()
