import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support.sweeps import slope_along

X, ONES = np.arange(24, dtype=np.float32).reshape(2, 3, 4), np.ones(3, np.float32)


def test_a_variance_that_cancels_in_float32():
    y, mean, variance = tw.batch_norm(np.float32([[9999], [10001]]))
    assert (mean, variance) == (10_000, 1)
    np.testing.assert_allclose(y, [[-0.999995], [0.999995]], rtol=1e-7)


def test_given_statistics_are_used_and_returned():
    options = {"scale": [3, 1], "shift": [1, 0], "epsilon": 0, "axis": -1}
    result = tw.batch_norm([5, 2], mean=[1, 5], variance=[4, 9], **options)
    np.testing.assert_array_equal(result.y, [7, -1])
    np.testing.assert_array_equal([result.mean, result.variance], [[1, 5], [4, 9]])


def test_a_constant_channel_gives_the_shift():
    y, mean, variance = tw.batch_norm(np.full((1000, 3), 0.1, np.float32), shift=[1, 2, 3])
    assert (y == [1, 2, 3]).all()
    assert (mean == np.float32(0.1)).all()
    assert not variance.any()


def test_a_nan_spoils_only_its_channel():
    x = X.copy()
    x[1, 1, 2] = np.nan
    y = tw.batch_norm(x, post_ops="relu").y
    assert np.isnan(y[:, 1]).all()
    np.testing.assert_array_equal(y[:, ::2], tw.batch_norm(X, post_ops="relu").y[:, ::2])


def test_an_empty_batch():
    y, mean, variance = tw.batch_norm(X[:0])
    dx, dscale, dshift = tw.batch_norm_backward(y, X[:0], mean=ONES, variance=ONES, training=True)
    assert y.shape == dx.shape == (0, 3, 4)
    assert np.isnan([mean, variance]).all()
    np.testing.assert_array_equal([dscale, dshift], np.zeros((2, 3)))


def test_results_keep_the_memory_order_of_the_first_input():
    x = np.moveaxis(X, -1, 1)
    y, mean, variance = tw.batch_norm(x)
    dx = tw.batch_norm_backward(y, x.copy(), mean=mean, variance=variance, training=True).dx
    assert y.strides == dx.strides == x.strides


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("post_ops", [(), "relu", "silu"])
@pytest.mark.parametrize("shape, axis", [((30, 5), 1), ((4, 5, 7), -2)])
def test_finite_differences_confirm_the_gradients(shape, axis, post_ops, training, rng):
    x, dy = rng.standard_normal((2, *shape))
    scale, shift, mean, variance = rng.uniform(0.5, 2, (4, 5))
    arrays, options = {"x": x, "scale": scale, "shift": shift}, {"axis": axis, "post_ops": post_ops}
    given = {} if training else {"mean": mean, "variance": variance}

    _, mean, variance = tw.batch_norm(**arrays, **given, **options)
    gradients = tw.batch_norm_backward(
        dy, **arrays, mean=mean, variance=variance, training=training, **options
    )

    for (name, array), gradient in zip(arrays.items(), gradients, strict=True):

        def loss(value, name=name):
            return np.vdot(dy, tw.batch_norm(**arrays | {name: value}, **given, **options).y)

        direction = rng.standard_normal(array.shape)
        slope = slope_along(direction, array, loss)
        assert np.vdot(gradient, direction) == pytest.approx(slope, 1e-6), name


def test_operations_survive_saving():
    options = {"mean": ONES, "variance": ONES, "scale": ONES, "epsilon": 0.5, "post_ops": "relu"}
    for operation in (
        tw.BatchNorm(X, axis=-1),
        tw.BatchNorm(X, **options),
        tw.BatchNormBackward(X, X, training=True, **options),
    ):
        assert tw.loads(tw.dumps(operation)) == pickle.loads(pickle.dumps(operation)) == operation


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"mean": ONES}, tw.ArgumentError, "mean alone"),
        ({"variance": ONES}, tw.ArgumentError, "variance alone"),
        ({"scale": np.ones(4)}, tw.ShapeError, r"scale has shape \(4,\).*\(3,\).*set axis"),
        ({"shift": 1.0}, tw.ShapeError, r"shift has shape \(\)"),
        ({"axis": 3}, tw.ShapeError, "no axis 3"),
        ({"axis": (0, 1)}, tw.ArgumentError, "axis"),
        ({"epsilon": -1}, tw.ArgumentError, "epsilon.*-1"),
        ({"epsilon": np.nan}, tw.ArgumentError, "epsilon.*nan"),
        ({"out": X}, tw.ArgumentError, "each of 3 results"),
        ({"out": (None, ONES, ONES)}, tw.ArgumentError, "overlap"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        tw.batch_norm(X, **options)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"dy": X[0]}, tw.ShapeError, r"dy has shape \(3, 4\), but x has \(2, 3, 4\)"),
        ({"mean": None}, tw.ArgumentError, "not None"),
        ({"training": "yes"}, tw.ArgumentError, "training"),
    ],
)
def test_bad_arguments_of_the_gradient_are_named(options, error, message):
    good = {"dy": X, "x": X, "mean": ONES, "variance": ONES, "training": True}
    with pytest.raises(error, match=message):
        tw.batch_norm_backward(**good | options)


@pytest.mark.parametrize("ddof, expected", [(1, 1.1), (0, 1.0)])
def test_running_statistics_after_one_batch(ddof, expected):
    running = tw.RunningStatistics(1, ddof=ddof)
    _, mean, variance = tw.batch_norm(np.float32([[1], [3]]))
    running.update(mean, variance, count=2)
    np.testing.assert_allclose([running.mean, running.variance], [[0.2], [expected]])


def test_without_momentum_all_batches_weigh_alike_across_a_pickle():
    running = tw.RunningStatistics(1, momentum=None, ddof=0)
    for value in (2, 4, 9):
        running.update([value], [2 * value], count=1)
        running = pickle.loads(pickle.dumps(running))
    np.testing.assert_allclose([running.mean, running.variance], [[5], [10]])


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ((ONES, [1, 2], 5), tw.ShapeError, r"variance has shape \(2,\)"),
        ((ONES, ONES * 1j, 5), tw.DTypeError, "complex"),
        ((ONES, ONES, 1), tw.ArgumentError, "ddof=1, count.*1"),
    ],
)
def test_a_refused_update_changes_nothing(arguments, error, message):
    running = tw.RunningStatistics(3)
    with pytest.raises(error, match=message):
        running.update(*arguments)
    assert (running.mean.tolist(), running.batches) == ([0, 0, 0], 0)


@pytest.mark.parametrize(
    "name, value", [("channels", -1), ("momentum", 1.5), ("momentum", np.nan), ("ddof", 0.5)]
)
def test_bad_settings_of_running_statistics_are_named(name, value):
    with pytest.raises(tw.ArgumentError, match=f"{name}.*{value}"):
        tw.RunningStatistics(**{"channels": 3, name: value})
