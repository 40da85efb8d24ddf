import numpy as np
import pytest

import tilewright as tw
from tilewright import post, reference
from tilewright.operations.post_ops import GRADIENTS, KINDS, WITH_OPERAND, PostOp


@pytest.mark.parametrize("kind", KINDS)
def test_finite_differences_confirm_the_reference_gradient(kind, rng):
    x = rng.uniform(0.1, 4, 200) * (
        1 if kind in ("sqrt", "log", "power", "logarithm") else [1, -1] * 100
    )
    operands = [rng.standard_normal(200)] if kind in WITH_OPERAND else []
    numbers = (-1, 2) if kind == "clip" else (1.7, 0.6, 0.3)[: len(KINDS[kind])]
    steps, dy = [post.linear(1.1, 0.05), PostOp(kind, numbers, *operands), "softsign"], x[::-1]

    def forward(x):
        return reference.evaluate(tw.Elementwise(x, steps), x, *operands)[0]

    (dx,) = reference.evaluate(tw.ElementwiseBackward(dy, x, steps), dy, x, *operands)

    estimate = dy * (forward(x + 1e-6) - forward(x - 1e-6)) / 2e-6
    np.testing.assert_allclose(dx, estimate, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("kind", ["relu", "clip", "gelu"])
def test_a_gradient_is_a_post_op_too(kind, rng):
    (dy, x), numbers = rng.standard_normal((2, 70)), (-0.5, 0.5)[: len(KINDS[kind])]
    backward = PostOp(GRADIENTS[kind], numbers, x)
    expected = tw.elementwise_backward(dy, x, PostOp(kind, numbers))

    np.testing.assert_array_equal(tw.elementwise(dy, backward), expected)
    np.testing.assert_array_equal(tw.elementwise_backward(dy, x[::-1], backward), expected)
    (defined,) = reference.evaluate(tw.Elementwise(dy, backward), dy, x)
    np.testing.assert_allclose(defined, expected, rtol=1e-12)


def test_scales_and_shifts_reach_their_places(rng):
    x, dy = rng.uniform(0.1, 2, (2, 50))
    steps = [post.power(1.7, 0.6, 0.3), post.exp(1.5, -0.4, 0.2), post.log(3, 2.5, 1.25)]

    y, dx = tw.elementwise(x, steps), tw.elementwise_backward(dy, x, steps)

    inner = 1.5 ** (-0.4 * (0.6 * x + 0.3) ** 1.7 + 0.2)
    np.testing.assert_allclose(y, np.log(2.5 * inner + 1.25) / np.log(3), rtol=1e-14)
    (expected,) = reference.evaluate(tw.ElementwiseBackward(dy, x, steps), dy, x)
    np.testing.assert_allclose(dx, expected, rtol=1e-14)


def test_a_name_means_the_function_with_its_defaults():
    for name in post.__all__:
        if name not in WITH_OPERAND and None not in KINDS[name].values():
            assert tw.Elementwise([1.0], name) == tw.Elementwise([1.0], getattr(post, name)())


def test_a_flat_part_stops_a_gradient_that_is_not_finite():
    dx = tw.elementwise_backward([np.nan, np.inf, 5], [-1.0, 0, 2], "relu")

    np.testing.assert_array_equal(dx, [0, 0, 5])


def test_a_bounded_relu_without_a_slope_takes_minus_infinity_to_zero():
    y = tw.elementwise([-np.inf, 3, np.inf], post.bounded_relu(6))

    np.testing.assert_array_equal(y, [0, 3, 6])


def test_scalars_empty_arrays_integers_and_broadcasts():
    assert tw.elementwise(-2.0, "abs") == 2
    assert tw.elementwise(np.ones((3, 0)), "gelu").shape == (3, 0)
    assert tw.elementwise(np.uint8([200]), "square").dtype == np.float32
    rows = np.broadcast_to(np.float32([-1, 2]), (3, 2))
    np.testing.assert_array_equal(tw.elementwise(rows, "relu"), [[0, 2]] * 3)


def test_the_most_axes_and_the_most_arrays(rng):
    x = rng.integers(9, size=(2,) * 10 + (1,) * 22).astype("float32")

    np.testing.assert_array_equal(
        tw.elementwise(x, [post.add(x.T.copy().T)] + [post.add(1)] * 15), 2 * x + 15
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.elementwise([1.0], "swish"), tw.ArgumentError, "'silu'.*got 'swish'"),
        (lambda: tw.elementwise([1.0], "power"), tw.ArgumentError, r"use tw.post.power\("),
        (lambda: tw.elementwise([1.0], post.prelu([1, 2])), tw.ShapeError, "does not broadcast"),
        (lambda: tw.elementwise_backward([1.0], [1, 2]), tw.ShapeError, r"\(1,\).*\(2,\)"),
        (lambda: post.elu("1"), tw.ArgumentError, "alpha must be a real number"),
        (lambda: post.gelu(True), tw.ArgumentError, "approximate must be one of"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
