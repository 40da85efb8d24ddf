"""Reductions, moments and batch normalization."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference, normal, small_integers
from tests.support.norms import check_norm, check_softmax
from tests.support.pooling import pick, random_spec
from tests.support.types import spec_named
from tilewright.operations.dynamic_quantization import DynamicQuantize

# Around a vector, a warp and a block; alone, in teams, and split among blocks.
EDGES = [
    ((1, 1), (0,)),
    ((257, 3), (1,)),
    ((9, 132), (1,)),
    ((3, 4100), (1,)),
    ((70_001,), (0,)),
    ((3, 1028), (0,)),
    ((1000, 3), (0,)),
    ((4099, 8), (0,)),
    ((130, 260), (0,)),
    ((5, 6, 36), (0, 2)),
    ((4, 33, 5), (1,)),
]


def check(gpu, operation, *arrays, error=0.0):
    assert_matches_reference(gpu.plans(operation)[0], *arrays, error=error)


@pytest.mark.parametrize(("shape", "axes"), EDGES, ids=str)
def test_sums_positions_and_moments(gpu, rng, shape, axes):
    x = small_integers(rng, tw.TensorSpec(shape))  # which tie
    check(gpu, tw.Reduce(x, "sum", axes), x)
    check(gpu, tw.Reduce(x, "argmax", axes), x)
    x = normal(rng, x) + 1000
    check(gpu, tw.Moments(x, axes), x, error=1e-6)


@pytest.mark.parametrize("kind", ["sum", "mean", "min", "max", "argmin", "argmax"])
def test_every_kind_and_its_gradient_in_any_order_with_special_values(gpu, rng, kind):
    for specials in (), (np.nan, np.inf, -np.inf), (np.inf,):
        spec, axes = random_spec(rng, (4, 6, 20), "float32", "F"), pick(rng, 0, 2, (0, 1), (1, 2))
        x = small_integers(rng, spec)
        for special in specials:
            x[rng.random(x.shape) < 0.03] = special
        check(gpu, forward := tw.Reduce(spec, kind, axes, keepdims=bool(specials)), x)
        if not kind.startswith("arg"):
            dy = forward.outputs["y"]
            check(gpu, tw.ReduceBackward(dy, spec, kind, axes), small_integers(rng, dy), x)


@pytest.mark.parametrize("name", ["float64", "float16", "bool", "int8", "uint64", "quint8"])
def test_other_types(gpu, rng, name):
    mean = tw.Reduce(spec := spec_named(name, (5, 300)), "mean", 1)
    x = any_values(rng, mean.inputs["x"])
    check(gpu, mean, x, error=1e-14 if "64" in name else 1e-6)
    check(gpu, tw.Reduce(spec, "min", 0), x)


def test_moments_survive_an_outlier_in_front_and_keep_infinity(gpu, rng):
    x = normal(rng, tw.TensorSpec((3, 40_000)))
    x[0, 0] = 1e5
    mean, variance = tw.moments(x, 1, ddof=1, engine="cuda")
    np.testing.assert_allclose(variance, x.var(1, np.float64, ddof=1), rtol=1e-5)
    x[1, 0], x[2] = np.inf, 0.1
    mean, variance = tw.moments(x, 1, engine="cuda")
    assert mean[1] == np.inf and np.isnan(variance[1])
    assert mean[2] == x[2, 0] and variance[2] == 0


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("name", "shape", "order"),
    [
        ("float32", (3, 5, 28, 28), "C"),
        ("float32", (3, 12, 15, 15), "channels_last"),
        ("float64", (33, 7), "C"),
        ("float16", (2, 16, 9), "channels_last"),
    ],
)
def test_batch_norm_and_its_gradient(gpu, rng, name, shape, order, training):
    spec, error = spec_named(name, shape, order=order), 1e-13 if name == "float64" else 3e-6
    x, dy = normal(rng, spec) + 3, normal(rng, spec)
    scale, shift, mean = rng.standard_normal((3, shape[1])).astype(np.promote_types(name, "f4"))
    statistics = {"mean": mean + 3, "variance": 1 + mean * mean}
    common = {"scale": scale, "shift": shift, "post_ops": "silu"}
    given = {} if training else statistics
    check(gpu, tw.BatchNorm(spec, **common, **given), x, scale, shift, *given.values(), error=error)
    backward = tw.BatchNormBackward(spec, spec, **statistics, **common, training=training)
    check(gpu, backward, dy, x, *statistics.values(), scale, shift, error=error)


def test_batch_norm_of_one_axis_without_scale_or_shift(gpu, rng):
    x = normal(rng, tw.TensorSpec((6,)))
    check(gpu, tw.BatchNorm(x, axis=0), x)


@pytest.fixture(params=["cpu", "cuda"])
def either(request, gpu):
    """The name of each engine, for what both must get equally right."""
    return request.param


def test_a_large_mean_costs_batch_norm_no_accuracy(either, rng):
    x = np.float32(10_000 + rng.standard_normal((500, 8)))
    exact = (x - x.mean(0, np.float64)) / np.sqrt(x.var(0, np.float64) + 1e-5)
    np.testing.assert_allclose(tw.batch_norm(x, engine=either).y, exact, atol=2e-6)


def test_integers_past_float32_keep_their_mean_and_variance(either, rng):
    x = np.int32(2**30 + rng.integers(100, size=(3, 600)))
    np.testing.assert_allclose(tw.moments(x, 1, engine=either).variance, x.var(1), rtol=1e-7)
    x[:, 300:] *= -1
    np.testing.assert_allclose(tw.reduce(x, "mean", 1, engine=either), x.mean(1), rtol=1e-7)


def test_an_outlier_in_front_is_not_the_pivot_of_a_variance(either, rng):
    x = rng.standard_normal((2, 200_000))
    x[:, 0] = 1e6
    np.testing.assert_allclose(tw.moments(x, 1, engine=either).variance, x.var(1), rtol=1e-13)


def test_the_first_of_all_the_worst_numbers_wins(either):
    x = np.full((3, 300), -np.inf, np.float32)
    x[1, 200] = 0
    assert tw.reduce(x, "argmax", 1, engine=either).tolist() == [0, 200, 0]
    assert tw.reduce(np.full(70, 255, np.uint8), "argmin", engine=either) == 0


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(gpu, rng, axis, log):
    check_softmax(gpu, rng, tw.TensorSpec((9, 132)), axis, log)


@pytest.mark.parametrize("order", ["C", "channels_last"])
@pytest.mark.parametrize("options", [{"axis": 1}, {"center": False}, {"groups": 3}], ids=str)
def test_layer_and_group_norm(gpu, rng, options, order):
    kind, spec = (
        "group" if "groups" in options else "layer",
        tw.TensorSpec((3, 12, 20), order=order),
    )
    check_norm(gpu, rng, kind, spec, post_ops=["silu"], **options)


@pytest.mark.parametrize("shape", [(3, 43), (70_001,)], ids=str)
def test_dynamic_quantisation(gpu, rng, shape):
    x = normal(rng, tw.TensorSpec(shape))
    check(gpu, DynamicQuantize(x), x)
