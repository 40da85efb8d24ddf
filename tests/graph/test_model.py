import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import relative_error
from tests.support.threads import same_at_any_thread_count
from tests.support.types import HALVES, dtype_named
from tilewright import reference
from tilewright.graph import Graph, Model, layers


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(0)
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "statistics": (4, 8), "dense": (8, 5)}
    return {name: rng.uniform(0.1, 1, shape).astype("f4") for name, shape in shapes.items()}


@pytest.fixture
def model(arrays):
    graph = Graph()
    x = graph.input("image", ("batch", 3, "height", "width"))
    x = graph.add(layers.Pad([(0, 0), (0, 0), (1, 1), (1, 1)]), x, name="pad")
    x = graph.add(layers.Conv(), x, arrays["w1"], name="stem")
    x = graph.add(layers.Activation("relu"), x)
    y = graph.add(layers.Conv(padding=1), x, arrays["w2"], name="body")
    y = graph.add(layers.BatchNorm(), y, *arrays["statistics"])
    y = graph.add(layers.Activation("relu"), graph.add(layers.Arithmetic("add"), x, y))
    y = graph.add(layers.Flatten(), graph.add(layers.Pool("average"), y))
    graph.output(graph.add(layers.MatMul(), y, arrays["dense"], name="head"), "logits")
    return Model(graph)


def expected(arrays, image):
    x = tw.conv(image.astype("f8"), arrays["w1"], padding=1, algorithm="reference").clip(0)
    y = tw.conv(x, arrays["w2"], padding=1, algorithm="reference")
    scale, shift, mean, variance = arrays["statistics"][..., None, None]
    y = (y - mean) / np.sqrt(variance + 1e-5) * scale + shift
    return (x + y).clip(0).mean((2, 3)) @ arrays["dense"]


@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (3, 3, 5, 9), (0, 3, 4, 4)])
def test_a_model_runs_at_any_batch_and_image_size(shape, model, arrays, rng):
    image = rng.standard_normal(shape, "f4")

    logits = model.run({"image": image})["logits"]

    assert logits.shape == (shape[0], 5)
    assert relative_error(logits, expected(arrays, image)) < 1e-5


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype("f8"),
        lambda x: x.astype("u1"),
        lambda x: x.astype(">f4"),
        lambda x: x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
        lambda x: x[..., ::-1].copy()[..., ::-1],
        np.ndarray.tolist,
    ],
)
def test_inputs_are_taken_as_users_have_them(convert, model, arrays, rng):
    image = rng.integers(0, 9, (1, 3, 8, 8)).astype("f4")

    assert relative_error(model.run(convert(image))["logits"], expected(arrays, image)) < 1e-5


@pytest.mark.parametrize("name", HALVES)
def test_a_model_of_halves_keeps_its_type_and_is_saved_in_it(name, arrays, rng, tmp_path):
    dtype, image, graph = dtype_named(name), rng.standard_normal((2, 3, 32, 32), "f4"), Graph()
    x = graph.add(layers.Cast(name), graph.input("image", image.shape))
    x = graph.add(layers.Conv(), x, arrays["w1"].astype(dtype))
    x = graph.add(layers.Arithmetic("add"), x, np.ones((), dtype))
    graph.output(graph.add(layers.Activation("relu"), x), "y")
    Model(graph).save(tmp_path / "model.twm")
    model = tw.load_model(tmp_path / "model.twm")

    y = model.run(image)["y"]

    exact = (tw.conv(image, arrays["w1"], algorithm="reference") + 1).clip(0)
    assert y.dtype == dtype
    assert relative_error(y.astype("f4"), exact) < {"float16": 1e-3, "bfloat16": 8e-3}[name]
    cast, conv = model.profile(image, repeats=1).layers
    assert (cast.runs_on, conv.layer) == ("map", "Conv(post_ops=add+relu)")


def test_results_belong_to_the_caller(model, rng):
    first = model.run(rng.standard_normal((1, 3, 8, 8), "f4"))["logits"]
    kept = first.copy()

    model.run(rng.standard_normal((1, 3, 8, 8), "f4"))

    np.testing.assert_array_equal(first, kept)


def test_threads_get_the_same_bits_as_one_caller(model, rng):
    images = [rng.standard_normal((1 + i % 3, 3, 8, 8), "f4") for i in range(60)]

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(model.run, images))

    for image, result in zip(images, together, strict=True):
        np.testing.assert_array_equal(result["logits"], model.run(image)["logits"])


def test_an_infinity_spreads_no_further_than_the_window(rng):
    graph, w = Graph(), rng.uniform(0.5, 1, (64, 64, 3, 3)).astype("f4")
    x = graph.add(layers.Conv(padding=1), graph.input("x", (1, 64, 24, 24)), w)
    graph.output(x, "y")
    model, image = Model(graph), np.ones((1, 24, 24, 64), "f4").transpose(0, 3, 1, 2)
    image[0, 0, 5, 5] = np.inf

    y = model.run(image)["y"]

    assert "winograd" in str(model), "its guard is what this tests"
    assert np.isposinf(y[..., 4:7, 4:7]).all()
    assert np.count_nonzero(~np.isfinite(y)) == 64 * 9


def test_the_number_of_threads_changes_no_bits(model, rng):
    image = rng.standard_normal((2, 3, 48, 48), "f4")
    same_at_any_thread_count(lambda: model.run(image).values())


def test_an_input_is_neither_written_nor_kept_nor_returned():
    graph = Graph()
    x = graph.input("x", (2, 5000))
    graph.output(graph.add(layers.Activation("abs"), graph.add(layers.Transpose(), x)), "y")
    graph.output(x, "same")
    model, array = Model(graph), np.full((2, 5000), -1, "f4")

    outputs, reference = model.run(array), weakref.ref(array)

    assert (array == -1).all() and (outputs["y"] == 1).all() and (outputs["same"] == -1).all()
    assert outputs["y"].flags.c_contiguous
    assert not np.shares_memory(outputs["same"], array)
    del array
    assert reference() is None


def test_a_graph_keeps_its_own_copy_of_an_array():
    graph, addend = Graph(), np.ones(2, "f4")
    graph.output(graph.add(layers.Arithmetic("add"), graph.input("x", (2,)), addend), "y")
    model = Model(graph)

    addend[:] = 7

    assert model.run([1, 2])["y"].tolist() == [2, 3]


def test_print_shows_what_was_folded_and_fused(model):
    model.prepare({"image": (2, 3, 8, 8)})

    lines = {line.split()[0]: line for line in str(model).splitlines()}

    assert "float32[batch, 3, height, width]" in lines["input"]
    assert "post_ops=relu" in lines["folded-pad-into-stem"]
    assert "post_ops=add+relu" in lines["body"]
    assert "float32[2, 8, 8, 8]" in lines["body"]
    assert "view" in lines["flatten"]
    assert "BatchNorm" not in str(model)


def test_print_shows_the_layers_that_numpy_runs_before_any_run():
    graph = Graph()
    x = graph.input("x", ("batch", 4))
    graph.output(graph.add(layers.Arithmetic("floor"), x, name="floor\x1b[2J"))

    assert "NumPy" in str(Model(graph)).splitlines()[-1]
    assert "\x1b" not in str(Model(graph))


def test_a_profile_has_a_time_for_each_layer(model):
    profile = model.profile(np.zeros((1, 3, 8, 8), "f4"), repeats=2)

    names = [layer.name for layer in profile.layers]
    assert names == ["folded-pad-into-stem", "body", "pool", "flatten", "head"]
    assert all(layer.seconds > 0 for layer in profile.layers)
    assert "in all" in str(profile)


def test_shapes_are_inferred(model):
    graph = model.graph({"image": (2, 3, 6, 7)})

    assert graph.specs[graph.outputs["logits"]] == tw.TensorSpec((2, 5))
    assert graph.specs["stem"].shape == (2, 8, 6, 7)


def test_a_model_pickles(model, rng):
    image = rng.standard_normal((1, 3, 8, 8), "f4")

    copy = pickle.loads(pickle.dumps(model))

    np.testing.assert_array_equal(copy.run(image)["logits"], model.run(image)["logits"])


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({}, tw.ArgumentError, r"takes \['image'\]"),
        ({"picture": 0}, tw.ArgumentError, "picture"),
        (np.zeros((1, 4, 8, 8)), tw.ShapeError, r"\(1, 4, 8, 8\).*batch, 3, height"),
        (np.zeros((3, 8, 8)), tw.ShapeError, r"\(3, 8, 8\)"),
        (np.zeros((1, 3, 0, 8)), tw.ShapeError, "layer 'stem'"),
        (np.zeros((1, 3, 8, 8), complex), tw.DTypeError, "complex"),
        (np.broadcast_to(0.0, (1 << 30, 3, 8, 8)), tw.ShapeError, "GiB"),
    ],
)
def test_wrong_inputs_are_named(inputs, error, message, model):
    with pytest.raises(error, match=message):
        model.run(inputs)


def test_integers_that_an_input_cannot_hold_are_refused():
    graph = Graph()
    graph.output(graph.input("x", (1,), "uint8"))

    assert Model(graph).run([255])["x"] == 255
    with pytest.raises(tw.DTypeError, match="cannot hold"):
        Model(graph).run([256])
    with pytest.raises(tw.DTypeError, match="float64"):
        Model(graph).run([0.5])


@pytest.mark.parametrize(("dtype", "value"), [("float16", 1e5), ("float16", 70000), ("f4", -1e300)])
def test_a_number_that_an_input_would_turn_into_infinity_is_refused(dtype, value):
    graph = Graph()
    graph.output(graph.input("x", (2,), dtype))

    np.testing.assert_array_equal(Model(graph).run([np.inf, np.nan])["x"], [np.inf, np.nan])
    with pytest.raises(tw.DTypeError, match=f"cannot hold, such as {re.escape(str(value))}"):
        Model(graph).run([1, value])


def test_mistakes_in_building_are_named_at_once():
    graph = Graph()
    x = graph.input("x", (1, 3, 4, 4))

    with pytest.raises(tw.ShapeError, match=r"layer 'wide'.*3 channels"):
        graph.add(layers.Conv(), x, np.ones((2, 5, 1, 1)), name="wide")
    with pytest.raises(tw.ArgumentError, match="'nowhere'"):
        graph.add(layers.Flatten(), "nowhere")
    with pytest.raises(tw.ArgumentError, match="name of its own"):
        graph.input("x", (1,))
    with pytest.raises(tw.ArgumentError, match="has an output"):
        Model(graph)


@pytest.mark.parametrize("mode", ["zeros", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("kind", ["min", "average"])
def test_a_pooling_layer_has_the_padding_modes_at_any_size(kind, mode, rng, tmp_path):
    graph, window = Graph(), {"stride": 1, "padding": "same", "padding_mode": mode}
    x = graph.input("x", (1, 2, "height", "width"))
    graph.output(graph.add(layers.Pool(kind, (3, 7), **window), x), "y")
    Model(graph).save(tmp_path / "model.twm")
    model = tw.load_model(tmp_path / "model.twm")
    for size in (40, 50), (41, 47), (45, 60), (2, 3):
        data = rng.standard_normal((1, 2, *size), "f4")
        (wanted,) = reference.evaluate(tw.Pool(data, kind, (3, 7), **window), data)
        np.testing.assert_allclose(model.run(data)["y"], wanted, atol=1e-6)
