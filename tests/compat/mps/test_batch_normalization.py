"""Batch normalization of images."""

from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.support.mps_formulas import floats_in, nans
from tilewright.compat import mps

RELU = mps.MPSNNNeuronDescriptor("relu", 0.5)


def test_inference_by_a_data_source(device, rng):
    x, (gamma, beta, mean, variance) = rng.random((2, 3, 4), np.float32), rng.random((4, 4))
    source = SimpleNamespace(number_of_feature_channels=4, mean=mean, variance=lambda: variance)
    kernel = mps.MPSCNNBatchNormalization(device, source, RELU)
    source.gamma, source.beta, source.mean = gamma, beta, None
    assert kernel.epsilon == np.finfo(np.float32).tiny

    kernel.reload_gamma_and_beta_from_data_source()

    wanted = (x - mean) / np.sqrt(variance) * gamma + beta
    np.testing.assert_allclose(kernel(x), np.maximum(wanted, wanted / 2), atol=1e-5)
    with pytest.raises(tw.ShapeError, match="normalizes 4 channels, but an image has 3"):
        kernel(x[..., :3])
    kernel.reload_mean_and_variance_from_data_source()
    with pytest.raises(tw.ArgumentError, match="needs a mean and a variance"):
        kernel(x)


@pytest.mark.parametrize("parts", [1, 3])
def test_a_training_step(parts, device, commands, rng):
    x, dy = rng.standard_normal((2, 3, 2, 5, 4), np.float32)
    gamma, beta = rng.random((2, 4))
    source = SimpleNamespace(number_of_feature_channels=4, gamma=gamma, beta=beta, epsilon=0.1)
    kernel, y, dx = mps.MPSCNNBatchNormalization(device, source, RELU), *nans(2, *x.shape)
    xs, dys, ys, dxs = (np.split(array, parts) for array in (x, dy, y, dx))
    state, statistics = kernel.result_state(), mps.MPSCNNBatchNormalizationStatistics(device)
    sums = mps.MPSCNNBatchNormalizationStatisticsGradient(device, RELU)
    gradient = mps.MPSCNNBatchNormalizationGradient(device, RELU)

    statistics.encode_batch(commands, xs, state)
    kernel.encode_batch(commands, xs, state, ys)
    assert state.gradient_for_gamma() is None
    sums.encode_batch(commands, dys, xs, state)
    gradient.encode_batch(commands, dys, xs, state, dxs)
    with pytest.raises(tw.UnsupportedError, match=r"statistics are of 30 pixels, but these .* 10"):
        gradient.encode(commands, dy[0], x[0], state)
    with pytest.raises(tw.UnsupportedError, match="whole batch in one call"):
        statistics.encode_batch(commands, xs, state)
    commands.commit()

    axes, x = (0, 1, 2), x.astype(float)
    deviation = np.sqrt(x.var(axes) + 0.1)
    z = (x - x.mean(axes)) / deviation
    slopes = np.where(z * gamma + beta < 0, 0.5, 1)
    dy = dy * slopes
    for result, wanted in [
        (floats_in(state.mean()), x.mean(axes)),
        (floats_in(state.variance()), x.var(axes)),
        (y, slopes * (z * gamma + beta)),
        (floats_in(state.gradient_for_beta()), dy.sum(axes)),
        (floats_in(state.gradient_for_gamma()), (dy * z).sum(axes)),
        (dx, gamma / deviation * (dy - dy.mean(axes) - z * (dy * z).mean(axes))),
    ]:
        np.testing.assert_allclose(result, wanted, atol=1e-5)


def test_the_gradient_does_not_pass_through_statistics_that_are_given(device, commands):
    source = SimpleNamespace(number_of_feature_channels=1, mean=[1], variance=[4], gamma=[6])
    state, x = mps.MPSCNNBatchNormalization(device, source).result_state(), np.float32([[1, 2]])

    dx = mps.MPSCNNBatchNormalizationGradient(device).encode(commands, x, x, state)
    commands.commit()

    assert dx.array.tolist() == [[3, 6]]
