"""The operators that draw random numbers: their distributions, and what makes them repeat."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.support.onnx_files import one_operator, parsed
from tests.support.outside import require_module

stats = require_module("scipy.stats")

MANY = np.zeros(20_000, "f4")
FEW = np.zeros(8, "f4")


def drawn(body, x=MANY):
    kind = {"float32": "float", "float64": "double", "float16": "float16"}[x.dtype.name]
    return tw.load_model(parsed(body, f"{kind}[] x")).run(x, seed=0)["y"]


def noise(attributes=""):
    return tw.load_model(parsed(f"y = RandomNormalLike {attributes} (x)", "float[8] x"))


@pytest.mark.parametrize(
    ("body", "dtype", "distribution"),
    [
        ("RandomNormal <shape = [20000]> ()", "f4", stats.norm()),
        ("RandomNormalLike <mean = 3.0, scale = 0.5, dtype = 11> (x)", "f8", stats.norm(3, 0.5)),
        ("RandomUniform <shape = [20000], dtype = 10> ()", "f2", stats.uniform()),
        ("RandomUniformLike <low = -2.0, high = 6.0> (x)", "f4", stats.uniform(-2, 8)),
    ],
)
def test_real_numbers_have_their_distribution(body, dtype, distribution):
    y = drawn(f"y = {body}")

    assert (y.shape, y.dtype) == (MANY.shape, dtype)
    assert stats.kstest(y.astype("f8"), distribution.cdf).pvalue > 1e-3


def test_rounding_never_reaches_the_upper_bound():
    y = drawn("y = RandomUniformLike <low = 1000.0, high = 1001.0> (x)", MANY.astype("f2"))

    assert set(y.tolist()) == {1000, 1000.5}


def test_bernoulli_gives_one_with_each_probability():
    chances = np.float32([0, 0.2, 0.9, 1])

    y = drawn("y = Bernoulli (x)", np.tile(chances, (10_000, 1)))

    assert set(np.unique(y)) == {0, 1}
    np.testing.assert_allclose(y.mean(0), chances, atol=0.015)
    assert y.mean(0)[[0, 3]].tolist() == [0, 1]


def test_multinomial_takes_log_probabilities_of_any_size():
    logits = np.float32([[0, -np.inf, np.log(3)], [1000, 1000, -np.inf]])

    y = drawn("y = Multinomial <sample_size = 10000> (x)", logits)

    assert (y.shape, y.dtype) == ((2, 10_000), "i4")
    shares = [np.bincount(row, minlength=3) / 10_000 for row in y]
    np.testing.assert_allclose(shares, [[0.25, 0, 0.75], [0.5, 0.5, 0]], rtol=0.05)
    with pytest.raises(tw.ArgumentError, match="log-probability is nan"):
        drawn("y = Multinomial (x)", np.float32([[0, np.nan]]))


def test_dropout_in_training_mode_scales_what_it_keeps():
    source = one_operator("Dropout", MANY, np.float32(0.75), np.True_, results=2)

    y, kept = tw.load_model(source).run(MANY + 1, seed=0).values()

    np.testing.assert_array_equal(y, kept * np.float32(4), strict=True)
    assert kept.mean() == pytest.approx(0.25, abs=0.01)


def test_each_run_each_node_and_each_iteration_draws_anew():
    body = """
        a = RandomNormal <shape = [1, 8]> ()  b = RandomNormal <shape = [1, 8]> ()
        count = Constant <value_int = 3> ()
        c = Loop (count, ) <body = step (int64 i, bool on) => (bool on, float[8] z) {
            z = RandomNormal <shape = [8]> ()
        }>
        y = Concat <axis = 0> (a, b, c)
    """
    model = tw.load_model(parsed(body.replace("(count, )", '(count, "")'), "float[8] x"))

    runs = [model.run(FEW, seed=seed)["y"] for seed in (None, None, 1, 2)]

    assert len(np.unique(np.concatenate(runs), axis=0)) == 4 * 5
    np.testing.assert_array_equal(model.run(FEW, seed=1)["y"], runs[2])


def test_a_runs_seed_holds_for_any_choice_of_outputs_and_in_any_thread():
    source = parsed("z = RandomUniformLike (x)  y = RandomUniformLike (x)", "float[8] x")
    source.graph.output.add(name="z")
    model = tw.load_model(source)
    expected = [model.run(FEW, seed=seed)["y"] for seed in range(200)]

    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda seed: model.run(FEW, outputs=["y"], seed=seed)["y"], range(200))

    np.testing.assert_array_equal(list(found), expected)


def test_a_nodes_seed_gives_each_copy_of_a_model_one_series_of_runs(tmp_path):
    model = noise("<seed = 5.0>")
    series = [model.run(FEW)["y"] for _ in range(3)]
    model.save(path := tmp_path / "noise.twm")

    assert len(np.unique(series, axis=0)) == 3
    assert not np.array_equal(noise("<seed = 5.5>").run(FEW)["y"], series[0])
    for copy in (noise("<seed = 5.0>"), tw.load_model(path), pickle.loads(pickle.dumps(model))):
        copy.prepare().profile(FEW, repeats=1)
        copy.run(FEW, seed=0)
        np.testing.assert_array_equal([copy.run(FEW)["y"] for _ in range(3)], series)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_draw_their_own_numbers():
    model, context = noise().prepare(), multiprocessing.get_context("fork")
    model.run(FEW)
    queue = context.Queue()
    children = [context.Process(target=lambda: queue.put(model.run(FEW)["y"])) for _ in range(2)]

    for child in children:
        child.start()
    found = [model.run(FEW)["y"], *(queue.get(timeout=30) for _ in children)]
    for child in children:
        child.join()

    assert len(np.unique(found, axis=0)) == 3


@pytest.mark.parametrize("seed", [-1, 0.5, "1"])
def test_a_seed_is_a_natural_number(seed):
    with pytest.raises(tw.ArgumentError, match="run: seed must be"):
        noise().run(FEW, seed=seed)
