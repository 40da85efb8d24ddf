"""Every family of kernels on Arm, between guard pages."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans, normal, relative_error
from tests.support.problems import three_directions
from tilewright import TensorSpec, reference


def last(*shape):
    return TensorSpec(shape, order="channels_last")


def first(*shape):
    return TensorSpec(shape)


def assert_every_plan_is_right(operation, neon, rng):
    arrays = [normal(rng, spec) for spec in operation.inputs.values()]
    for plan in {plan.name: plan for plan in reversed(kernel_plans(operation, neon))}.values():
        assert_matches_reference(plan, *arrays, error=5e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "w", "window"),
    [
        (last(2, 9, 9, 10), first(18, 9, 3, 3), {"padding": 1}),
        (first(1, 3, 11, 13), first(5, 3, 3, 2), {"stride": 2, "padding": "same"}),
        (last(1, 7, 6, 9), first(7, 1, 3, 3), {"groups": 7, "padding": 1}),
        (TensorSpec((2, 5, 11), "float64", "channels_last"), first(7, 5, 1), {}),
    ],
    ids=["3x3", "few channels, strided", "depthwise", "pointwise in float64"],
)
def test_convolutions(x, w, window, neon, rng):
    forward, data, weights = three_directions(x, w, **window)
    forward = forward._replace(bias=first(w.shape[0]), post_ops="relu")
    for operation in (forward, data, weights._replace(with_bias=True, out=None)):
        assert_every_plan_is_right(operation, neon, rng)


def test_prepared_weights_and_what_winograd_hands_to_the_direct_kernel(neon, rng):
    operation = tw.Conv(last(1, 8, 8, 8), first(8, 8, 3, 3), algorithm="winograd")
    x, w = (normal(rng, spec) for spec in operation.inputs.values())
    x[0, 0, 0, 0] = np.inf
    primitive = tw.plan(operation, neon, constant=("w",)).compile()

    y, [wanted] = primitive(x, primitive.prepare("w", w)), reference.evaluate(operation, x, w)

    np.testing.assert_array_equal(np.isfinite(y), finite := np.isfinite(wanted))
    assert relative_error(y[finite], wanted[finite]) < 5e-6


@pytest.mark.parametrize("x", [first(2, 5, 7, 9), last(2, 5, 7, 9)], ids=["first", "last"])
@pytest.mark.parametrize(
    "describe",
    [
        lambda x: tw.Pool(x, "max", 3, stride=2, padding=1, return_indices=True),
        lambda x: tw.Pool(x, "average", 2, ceil=True),
        lambda x: tw.PoolBackward(tw.Pool(x, "l2", 2).outputs["y"], x, "l2", 2),
        lambda x: tw.BatchNorm(x, scale=first(5), shift=first(5), post_ops="relu"),
        lambda x: tw.BatchNormBackward(
            x, x, mean=first(5), variance=first(5), training=True, epsilon=9
        ),
        lambda x: tw.Reduce(x, "sum", (2, 3)),
        lambda x: tw.Reduce(x, "argmax", 1),
        lambda x: tw.ReduceBackward(first(2, 5, 7), x, "max", 3),
        lambda x: tw.Elementwise(x, ["gelu", tw.post.add(first(5, 1, 1))]),
        lambda x: tw.ElementwiseBackward(x, x, "tanh"),
        lambda x: tw.Pad(x, ((0, 0), (0, 0), (1, 2), (2, 1)), mode="reflect"),
    ],
)
def test_other_primitives(describe, x, neon, rng):
    assert_every_plan_is_right(describe(x), neon, rng)
