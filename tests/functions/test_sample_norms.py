"""`tw.layer_norm`, `tw.group_norm` and their gradients, as they are called."""

from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tests.support.sweeps import slope_along

X, DY = np.random.default_rng(0).standard_normal((2, 2, 6, 5), np.float32)
SCALE, SHIFT = np.linspace(0.5, 2, 12, dtype=np.float32).reshape(2, 6)
NAMES = ("dx", "dscale", "dshift")
# Each normalizes so that it has a scale for each of the 6 channels.
NORMS = {
    "layer": (tw.layer_norm, tw.layer_norm_backward, {"axis": 1}),
    "rms": (tw.layer_norm, tw.layer_norm_backward, {"axis": 1, "center": False}),
    "group": (tw.group_norm, tw.group_norm_backward, {"groups": 3}),
}
assert_close = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6, strict=True)


def standardized(x, axis, epsilon=1e-5):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + epsilon)


def gradient_of(name, x, **more):
    """The backward function, which lacks only dy."""
    forward, backward, options = NORMS[name]
    _, mean, variance = forward(x, **options, **more)
    return partial(backward, x=x, mean=mean, variance=variance, **options, **more)


@pytest.mark.parametrize("axis", [-1, 1, (0, 2), (2, 1), None, ()], ids=str)
def test_a_layer_norms_statistics_have_the_other_axes(axis):
    result = tw.layer_norm(X) if axis == -1 else tw.layer_norm(X, axis=axis)

    assert_close(result.y, standardized(X, axis))
    assert_close(result.mean, X.mean(axis))
    assert_close(result.variance, X.var(axis))


def test_a_scale_has_its_axes_in_the_order_of_x():
    y = tw.layer_norm(X, axis=(2, 1), scale=DY[0], shift=DY[1], epsilon=0.5).y
    assert_close(y, standardized(X, (1, 2), 0.5) * DY[0] + DY[1])


def test_rms_norm_keeps_the_mean():
    y, mean, variance = tw.layer_norm([[1, 7], [2, 2]], center=False, epsilon=0)

    assert (mean.tolist(), variance.tolist()) == ([0, 0], [25, 4])
    assert_close(y, np.array([[0.2, 1.4], [1, 1]]))


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_groups_are_of_adjacent_channels_wherever_those_lie(groups):
    norm, grouped = partial(tw.group_norm, scale=SCALE, shift=SHIFT), X.reshape(2, groups, -1)
    y, mean, variance = norm(X, groups)

    assert_close(y, standardized(grouped, 2).reshape(X.shape) * SCALE[:, None] + SHIFT[:, None])
    assert_close(np.stack([mean, variance]), np.stack([grouped.mean(2), grouped.var(2)]))
    assert_close(norm(X.mT.copy(), groups, axis=-1).y, y.mT)
    for alone, batched in zip(norm(X[1], groups, axis=0), (y, mean, variance), strict=True):
        assert_close(alone, batched[1])


@pytest.mark.parametrize("name", NORMS)
def test_gradients_pass_back_through_the_forward_post_ops(name, rng):
    (forward, _, options), post_ops = NORMS[name], [tw.post.multiply(X[0]), "tanh"]
    arrays = {"x": X.astype(float), "scale": SCALE.astype(float), "shift": SHIFT.astype(float)}
    gradients = gradient_of(name, **arrays, post_ops=post_ops)(DY.astype(float))

    def loss(key, array):
        return np.vdot(DY, forward(**arrays | {key: array}, **options, post_ops=post_ops).y)

    for (key, array), gradient in zip(arrays.items(), gradients, strict=True):
        step = rng.standard_normal(array.shape)
        slope = slope_along(step, array, partial(loss, key))
        assert np.vdot(gradient, step) == pytest.approx(slope, 1e-6)


@pytest.mark.parametrize("results", ["dx", "dscale", ["dshift"], ("dx", "dshift")], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_gradients_may_be_asked_for_alone(name, results):
    backward = gradient_of(name, X, scale=SCALE)
    whole = backward(DY)._asdict()
    out = {key: np.full_like(whole[key], np.nan) for key in NAMES if key in results}

    some = backward(DY, results=results, out=tuple(out.values()))

    assert all(result is out.get(key) for key, result in some._asdict().items())
    for key, result in out.items():
        assert_close(result, whole[key])


def test_statistics_may_keep_their_axes_and_rms_norm_needs_no_mean():
    _, mean, variance = tw.layer_norm(X)
    backward = partial(tw.layer_norm_backward, DY, X)

    kept = backward(mean=mean[..., None], variance=variance[..., None])
    assert_close(kept.dx, backward(mean=mean, variance=variance).dx)
    rms = partial(backward, variance=variance, center=False)
    np.testing.assert_array_equal(rms(mean=None).dx, rms(mean=mean).dx)


@pytest.mark.parametrize("name", NORMS)
def test_only_the_large_results_follow_the_type_and_the_order_of_16_bit_data(name):
    (forward, _, options), x = NORMS[name], np.asfortranarray(X, np.float16)
    for large, *small in forward(x, **options), gradient_of(name, x)(x):
        assert large.flags.f_contiguous and large.dtype == np.float16
        assert [array.dtype for array in small] == [np.float32] * 2


@pytest.mark.parametrize("name", NORMS)
def test_an_empty_batch_has_gradients_of_zero(name):
    dx, dscale, dshift = gradient_of(name, X[:0])(DY[:0])
    assert (dx.shape, dscale.tolist(), dshift.tolist()) == ((0, 6, 5), [0] * 6, [0] * 6)


def test_the_statistics_of_nothing_are_nan():
    for y, *statistics in tw.layer_norm(X[..., :0]), tw.group_norm(X[..., :0], 6):
        assert y.shape == (2, 6, 0)
        np.testing.assert_array_equal(statistics, np.full((2, 2, 6), np.nan))


@pytest.mark.parametrize("name", NORMS)
def test_a_primitive_with_an_open_order_and_a_prepared_scale(name):
    function, _, options = NORMS[name]
    kind = tw.GroupNorm if name == "group" else tw.LayerNorm
    operation = kind(tw.TensorSpec(X.shape, order="any"), scale=SCALE, **options)
    primitive = tw.plan(operation, constant=("scale",)).compile()

    results = primitive(X, primitive.prepare("scale", SCALE))

    for result, right in zip(results, function(X, scale=SCALE, **options), strict=True):
        assert_close(result, right)


ROWS, GROUPS = np.ones((2, 6), np.float32), np.ones((2, 3), np.float32)
layer_backward = partial(tw.layer_norm_backward, mean=ROWS, variance=ROWS)
group_backward = partial(tw.group_norm_backward, mean=GROUPS, variance=GROUPS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.layer_norm(X, axis=3), "no axis 3 in x"),
        (lambda: tw.layer_norm(X, scale=SCALE), r"scale has shape \(6,\), but must have \(5,\)"),
        (lambda: tw.layer_norm(X, shift=1.0), r"shift has shape \(\), but must have \(5,\)"),
        (
            lambda: tw.layer_norm(X, post_ops=tw.post.add(SCALE)),
            r"\(6,\), which does not broadcast",
        ),
        (lambda: layer_backward(DY[0], X), r"dy has shape \(6, 5\), but x has \(2, 6, 5\)"),
        (lambda: layer_backward(DY, X, axis=1), r"mean has shape \(2, 6\), but must have \(2, 5\)"),
        (lambda: tw.group_norm(X, 4), "the 6 channels along axis 1 .* into 4 groups"),
        (lambda: tw.group_norm(SCALE, 2), "no axis 1 in x"),
        (lambda: tw.group_norm(X, 3, scale=SCALE[:3]), r"\(3,\), but must have \(6,\)"),
        (lambda: group_backward(DY, X, 2), r"mean has shape \(2, 3\), but must have \(2, 2\)"),
    ],
)
def test_wrong_shapes_are_named(call, message):
    with pytest.raises(tw.ShapeError, match=f"^(layer|group)_norm.*{message}"):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.layer_norm(X, axis=(2, -1)), "names an axis .* twice"),
        (lambda: tw.layer_norm(X, center=None), "center must be True or False"),
        (lambda: tw.layer_norm(X, epsilon=-1), "epsilon must be finite and not negative, got -1"),
        (lambda: tw.layer_norm(X, epsilon=None), "epsilon must be a real number"),
        (lambda: tw.layer_norm(X, out=X.copy()), "out needs an array for each of 3 results, got 1"),
        (
            lambda: layer_backward(DY, X, mean=None),
            "those that the forward call returned, not None",
        ),
        (lambda: layer_backward(DY, X, results=NAMES[::-1]), "results must be some of .* in order"),
        (lambda: layer_backward(DY, X, results="dw"), "results must be one of 'dx', 'dscale'"),
        (lambda: layer_backward(DY, X, results="dx", out=(None,) * 3), "each of 1 results, got 3"),
        (lambda: tw.group_norm(X, 0), "groups must be at least 1, got 0"),
        (lambda: tw.group_norm(X, 2.0), "groups must be an integer, got 2.0"),
        (lambda: tw.group_norm(X, 2, axis=(1, 2)), r"axis must be an integer, got \(1, 2\)"),
        (lambda: group_backward(DY, X, 3, variance=None), "the forward call returned, not None"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(tw.ArgumentError, match=f"^(layer|group)_norm.*{message}"):
        call()
