"""Convolutions in the "spatial" layout on data of more than three axes."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.soak.bounds import Bounds
from tests.soak.operations import random_filter, random_inputs
from tests.support.checks import (
    any_values,
    assert_matches_reference,
    kernel_plans,
    run_guarded,
    small_integers,
)
from tests.support.problems import three_directions
from tests.support.types import spec_named
from tilewright import TensorSpec, reference
from tilewright.graph import Graph, Model, layers
from tilewright.runtime.folding import folded

SPATIAL = {"layout": "spatial", "padding": "same"}
# Plain axes in three places leave no way to fold a window of three axes without a copy.
SCATTERED, SCATTERED_TAPS = (2, 5, 3, 4, 6, 2), (1, 3, 1, 2, 3, 1)


@pytest.mark.parametrize(
    "number", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 12))]
)
def test_random_problems(cpu, rng, number):
    operation = random_filter(rng)._settled()
    assert tw.loads(tw.dumps(operation)) == operation
    bounds = Bounds(operation, arrays := random_inputs(rng, operation))
    for plan in kernel_plans(operation, cpu):
        bounds.check(run_guarded(plan, *arrays), plan.algorithm, plan)


@pytest.mark.parametrize(
    ("shape", "taps", "expected"),
    [
        ((2, 3, 8, 9), (1, 1, 3, 3), (6, 1, 8, 9)),
        ((8, 9, 2, 3), (3, 3, 1, 1), (1, 1, 8, 9, 6)),
        ((2, 8, 9, 3), (1, 3, 3, 1), (2, 1, 8, 9, 3)),
        ((1, 7, 1, 8, 9, 1), (1, 3, 1, 3, 3, 1), (1, 1, 7, 8, 9)),
        ((7, 8, 9, 3), (3, 3, 3, 1), (3, 1, 7, 8, 9)),
        ((2, 7, 8, 9, 3), (1, 3, 3, 3, 1), (2, 3, 7, 8, 9)),
        ((2, 3, 4, 5), (1, 1, 1, 1), (1, 1, 120)),
        ((1, 1, 1, 1), (1, 1, 1, 1), (1, 1, 1)),
    ],
)
def test_plain_axes_fold_without_a_copy(rng, shape, taps, expected):
    operation = tw.Conv(TensorSpec(shape), TensorSpec(taps), TensorSpec(()), **SPATIAL)
    parts, main = folded(operation)
    assert (len(parts), main.operation.inputs["x"].shape) == (1, expected)
    arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
    assert_matches_reference(tw.plan(operation), *arrays)


@pytest.mark.parametrize("name", ["float32", "float64", "bfloat16", "bool", "int64", "quint8"])
def test_axes_that_do_not_fit_are_copied(rng, name):
    x, w = spec_named(name, SCATTERED), spec_named(name, SCATTERED_TAPS)
    for operation in three_directions(x, w, padding_mode="reflect", **SPATIAL):
        assert len(folded(operation)[0]) == 3
        arrays = random_inputs(rng, operation)
        plan = tw.plan(operation)
        assert plan.name != "reference"
        Bounds(operation, arrays).check(run_guarded(plan, *arrays), plan.algorithm, plan)


@pytest.mark.parametrize("operand", [(), (2,), (3, 1, 1, 1), (2, 1, 1, 1, 6, 1), SCATTERED])
def test_a_post_ops_array_is_folded_too(rng, operand):
    step = tw.post.add(TensorSpec(operand))
    out = TensorSpec(SCATTERED, "int8", "F")
    x, w = TensorSpec(SCATTERED), TensorSpec(SCATTERED_TAPS)
    operation = tw.Conv(x, w, post_ops=[step, tw.post.linear(5.5)], out=out, **SPATIAL)
    arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
    assert_matches_reference(tw.plan(operation), *arrays)


def test_channels_share_a_bias_of_integers(rng):
    x, w = spec_named("quint8", (2, 4, 5, 6, 3)), spec_named("qint8", (1, 2, 3, 3, 1))
    operation = tw.Conv(x, w, TensorSpec((1,), "int32"), **SPATIAL)
    arrays = any_values(rng, x), any_values(rng, w), np.array([-1234], np.int32)
    assert_matches_reference(tw.plan(operation), *arrays, error=1e-6)


@pytest.mark.parametrize("algorithm", ["auto", "direct", "winograd", "fft"])
def test_every_input_can_be_prepared(rng, algorithm):
    x, added = (small_integers(rng, TensorSpec(SCATTERED)) for _ in range(2))
    w = np.flip(small_integers(rng, TensorSpec(SCATTERED_TAPS)))
    operation = tw.Conv(x, w, post_ops=tw.post.add(added), algorithm=algorithm, **SPATIAL)
    (expected,) = reference.evaluate(operation, x, w, added)
    primitive = pickle.loads(pickle.dumps(tw.plan(operation, constant=["w"]).compile()))
    prepared = list(map(primitive.prepare, operation.inputs, (x, w, added)))
    w[...] = 0
    np.testing.assert_allclose(primitive(*prepared), expected, atol=1e-4)


@pytest.mark.parametrize("rank", [17, 32])
def test_the_most_axes(rng, rank):
    x, w = TensorSpec((2, *[1] * (rank - 3), 3, 9)), TensorSpec((*[1] * (rank - 1), 3))
    for operation in three_directions(x, w, **SPATIAL):
        arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
        assert_matches_reference(tw.plan(operation), *arrays)


def test_a_stack_is_filtered_in_place_slice_by_slice(rng):
    stack, w = small_integers(rng, TensorSpec((2, 3, 8, 9, 3))), rng.integers(-3, 4, (3, 3, 1))
    expected = [[tw.conv(image, w, **SPATIAL) for image in row] for row in stack]
    assert tw.conv(stack, w[None, None], out=stack, **SPATIAL) is stack
    assert_array_equal(stack, expected)


@pytest.mark.parametrize("padded_axis", [0, 1])
def test_a_network_takes_any_sizes_but_is_not_exported(rng, padded_axis):
    w = small_integers(rng, TensorSpec((1, 3, 3, 3, 1)))
    widths = [(int(axis == padded_axis),) * 2 for axis in range(5)]
    graph = Graph()
    y = graph.add(layers.Pad(widths), graph.input("x", ("batch", 6, "height", 8, 3)))
    y = graph.add(layers.Conv(layout="spatial"), y, w)
    graph.output(graph.add(layers.Activation("relu"), y), "y")
    model = Model(graph)
    for batch, height in (2, 7), (1, 9), (3, 20), (4, 21):
        x = small_integers(rng, TensorSpec((batch, 6, height, 8, 3)))
        sums = tw.conv(np.pad(x, widths), w, layout="spatial", algorithm="reference")
        assert_array_equal(model.run(x)["y"], np.maximum(sums, 0))
    with pytest.raises(tw.UnsupportedError, match="exported with up to 3 spatial axes"):
        model.to_tosa({"x": x.shape})
