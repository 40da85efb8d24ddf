"""Windows that are outer products, as passes along each axis."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import assert_matches_reference, normal, run_guarded
from tests.support.contract import DATA, Contract, hard_inputs
from tests.support.convolutions import HOST, cramped, plans_named, window_axes
from tests.support.filters import always_in_passes, expecting_passes, small_boxes
from tests.support.problems import three_directions
from tests.support.threads import same_at_any_thread_count
from tilewright.cpu.ops.convolution.separable.factors import factorize
from tilewright.cpu.ops.convolution.separable.routine import PassesIfSeparable
from tilewright.graph import Graph, Model, layers
from tilewright.operations.windows import PADDING_MODES

Spec = tw.TensorSpec
SPATIAL = {"layout": "spatial", "padding": "same"}
SOBEL = np.outer([1, 2, 1], [-1, 0, 1])


def gaussian(size, dtype=np.float32):
    i, j = (each.astype(dtype) for each in np.ogrid[-4 : 4 : size * 1j, -4 : 4 : size * 1j])
    return np.exp(-(i * i + j * j) / 2)


@contextmanager
def in_small_boxes():
    """Yields an engine that takes passes for a problem of any size, and cuts it into many boxes."""
    with always_in_passes(), small_boxes(), expecting_passes():
        yield cramped(HOST)


@pytest.mark.parametrize(
    "w",
    [SOBEL, np.full((5, 7), 1 / 35), gaussian(31), np.outer([3, 0, -6, 9], [14, 35, 0, 21])],
    ids=["Sobel", "box", "Gaussian", "whole with common divisors"],
)
def test_usual_windows_have_factors(w):
    w = w.astype(np.float32)[None]
    first, second = factorize(w, (1, 2))

    np.testing.assert_allclose(first * second, w, 0 if (w == np.rint(w)).all() else 3e-6)
    assert abs(first).sum() <= 1


@pytest.mark.parametrize("change", [0, 1.0001, np.nan, np.inf])
def test_a_window_with_one_other_weight_has_none(change):
    w = np.stack([gaussian(9)] * 2)
    w[1, 1, 2] *= change

    assert factorize(w, (1, 2)) == []


@settings(max_examples=12)
@given(
    space=st.lists(window_axes(least_taps=2, most_taps=4), min_size=2, max_size=3),
    groups=st.integers(1, 3),
    order=st.sampled_from(["C", "F", "channels_last"]),
    mode=st.sampled_from(PADDING_MODES),
    direction=st.integers(0, 1),
)
def test_random_problems_are_exact_on_whole_numbers(space, groups, order, mode, direction):
    sizes, taps, stride, dilation, padding = zip(*space, strict=True)
    x, w = Spec((2, groups, *sizes), order=order), Spec((groups, 1, *taps))
    window = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    operation = three_directions(x, w, padding_mode="zeros" if direction else mode, **window)[
        direction
    ]
    rng = np.random.default_rng(0)
    data = rng.integers(-9, 10, next(iter(operation.inputs.values())).shape).astype(np.float32)
    factors = np.meshgrid(*(rng.choice([-3, -1, 2, 5], n) for n in taps), indexing="ij")
    weights = np.multiply.outer(np.arange(1, groups + 1)[:, None], np.prod(factors, axis=0))

    with in_small_boxes() as engine:
        assert_matches_reference(tw.plan(operation, engine), data, weights.astype(np.float32))


@pytest.mark.parametrize("direction", range(2))
def test_the_contract_holds(direction, rng):
    operation = three_directions(Spec((40, 50, 3)), Spec((7, 5, 1)), **SPATIAL)[direction]
    with in_small_boxes() as engine:
        plan = tw.plan(operation, engine)
        for data in DATA:
            arrays = hard_inputs(rng, operation, [data], ["outer product"])
            Contract(operation, arrays).check(run_guarded(plan, *arrays)[0], data)


def test_a_huge_value_under_a_zero_weight_moves_nothing():
    x, w = np.ones((20, 20), np.float32), SOBEL.astype(np.float32).T.copy()
    x[10] = -3.4e38
    with in_small_boxes() as engine:
        for data, weights in (x, w), (x.T.copy(), w.T.copy()):
            y = tw.plan(tw.Conv(data, weights, layout="spatial"), engine).compile()(data, weights)
            assert y[9, 9] == 0


def test_the_bias_and_the_post_ops_follow(rng):
    x, w = Spec((2, 19, 21, 4)), np.multiply.outer(gaussian(5), np.float32([[1, 2, -3, 4]]))
    options = {"groups": 4, "layout": "nhwc", "padding": 2, "post_ops": [tw.post.add(x), "relu"]}
    arrays = normal(rng, x), w, normal(rng, Spec((4,))), normal(rng, x)
    with in_small_boxes() as engine:
        assert_matches_reference(
            tw.plan(tw.Conv(x, w, Spec((4,)), **options), engine), *arrays, error=2e-6
        )


def test_bytes_are_rounded_once(rng):
    image = rng.integers(0, 256, (30, 40), np.uint8)
    w = np.outer([1, 4, 6, 4, 1], [1, 2, 1]).astype(np.float32) / 64
    operation = tw.Conv(image, w, quantize=(1.0, 0, np.uint8), padding_mode="edge", **SPATIAL)
    with in_small_boxes() as engine:
        assert_matches_reference(tw.plan(operation, engine), image, w)


def test_the_weights_of_each_call_decide(rng):
    x, w = rng.random((700, 700), np.float32), gaussian(21)
    primitive = tw.plan(tw.Conv(x, w, **SPATIAL), constant=["w"]).compile()
    for weights, is_separable in (w, True), (np.triu(w), False):
        wanted = tw.conv(x, weights, algorithm="direct", **SPATIAL)
        for given_weights in weights, primitive.prepare("w", weights):
            with expecting_passes(is_separable):
                np.testing.assert_allclose(primitive(x, given_weights), wanted, 1e-5)


@pytest.mark.parametrize(("size", "taps", "algorithm"), [(20, 3, "auto"), (700, 21, "direct")])
def test_small_problems_and_named_algorithms_take_no_passes(size, taps, algorithm):
    with expecting_passes(False):
        tw.conv(np.ones((size, size), np.float32), gaussian(taps), algorithm=algorithm, **SPATIAL)


def test_the_bits_do_not_depend_on_the_threads(rng):
    x, w = rng.random((700, 700), np.float32), gaussian(21)
    with expecting_passes():
        same_at_any_thread_count(
            lambda: [tw.plan(tw.Conv(x, w, **SPATIAL), cramped(HOST)).compile()(x, w)]
        )


def test_weights_that_change_in_place_are_looked_at_again(rng):
    x, w = rng.random((300, 300), np.float32), np.empty((9, 9), np.float32)
    for weights in gaussian(9), 2 * gaussian(9), np.triu(gaussian(9)), 0.5, gaussian(9):
        w[...] = weights
        wanted = tw.conv(x, w, algorithm="direct", **SPATIAL)
        np.testing.assert_allclose(tw.conv(x, w, **SPATIAL), wanted, 1e-5)


def test_a_box_costs_the_same_for_any_window():
    def passes(taps):
        return str(tw.plan(tw.Conv(Spec((1 << 20,)), Spec((taps,)), **SPATIAL)))

    assert "if the window is a box" in passes(48001)
    assert "and a scan" in passes(48001)


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
@pytest.mark.parametrize("window", ["Gaussian", "disc"])
def test_a_narrow_result_is_an_epilogue_of_any_plan(window, dtype, rng):
    image = rng.integers(0, 256, (70, 90, 3)).astype(dtype)
    w = (gaussian(21) if window == "Gaussian" else gaussian(21) > 0.01)[..., None]
    w = (w / w.sum()).astype(np.float32)
    operation = tw.Conv(image, w, padding_mode="reflect", out=image, **SPATIAL)
    for plan in plans_named(operation, HOST, "planar", "fft"):
        assert "float copies" not in plan.name
        assert_matches_reference(plan, image, w, error=5e-6)
    assert {"planar", "fft"} <= {plan.name for plan in HOST.plans(operation)}


@pytest.mark.parametrize("is_separable", [True, False])
def test_constant_weights_decide_once_for_a_network(is_separable, rng):
    x, w = rng.random((1, 8, 90, 90), np.float32), np.tile(gaussian(13), (8, 1, 1, 1))
    w[0, 0, 6, 6] *= 1 if is_separable else 2
    graph = Graph()
    graph.output(graph.add(layers.Conv(groups=8, padding=6), graph.input("x", x.shape), w), "y")
    with expecting_passes(is_separable):
        model = Model(graph)
        model.run(x)
    with mock.patch.object(PassesIfSeparable, "run") as run:
        (y,) = model.run(x).values()
    assert not run.called
    np.testing.assert_allclose(y, tw.conv(x, w, groups=8, padding=6, algorithm="direct"), 1e-5)
