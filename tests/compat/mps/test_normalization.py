import math

import numpy as np
import pytest

import tilewright as tw
from tilewright.compat import mps

A, B, C = 0.25, 1.75, 1.5
NEURONS = {
    "none": lambda x: x,
    "relu": lambda x: np.where(x >= 0, x, A * x),
    "linear": lambda x: A * x + B,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "hard_sigmoid": lambda x: np.clip(A * x + B, 0, 1),
    "tanh": lambda x: A * np.tanh(B * x),
    "absolute": np.abs,
    "soft_plus": lambda x: A * np.log(1 + np.exp(B * x)),
    "soft_sign": lambda x: x / (1 + np.abs(x)),
    "elu": lambda x: np.where(x >= 0, x, A * (np.exp(x) - 1)),
    "relun": lambda x: np.minimum(np.where(x >= 0, x, A * x), B),
    "power": lambda x: (A * x + B) ** C,
    "exponential": lambda x: C ** (A * x + B),
    "logarithm": lambda x: np.log(A * x + B) / np.log(C),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}


def formula(x, gamma, beta, neuron="none", epsilon=1e-3):
    return NEURONS[neuron](gamma * (x - x.mean(0)) / np.sqrt(x.var(0) + epsilon) + beta)


def slopes(loss, array):
    """By central differences."""
    steps = np.eye(array.size).reshape(-1, *array.shape) * 1e-6
    return np.reshape([(loss(array + s) - loss(array - s)) / 2e-6 for s in steps], array.shape)


@pytest.mark.parametrize("neuron", NEURONS)
def test_each_neuron_forward_and_backward(neuron, device, rng):
    x, dy = rng.standard_normal((2, 7, 3))
    gamma, beta = np.array([1.5, -0.5, 2]), np.array([0.5, 1, -2])
    forward = mps.MPSMatrixBatchNormalization(device)
    gradient = mps.MPSMatrixBatchNormalizationGradient(device)
    for kernel in (forward, gradient):
        kernel.epsilon = 1e-3
        kernel.set_neuron_type(mps.MPSCNNNeuronType[neuron], A, B, C)
    forward.compute_statistics = True
    mean, variance = np.full((2, 3), np.nan, np.float32)

    y = forward(x.astype(np.float32), mean, variance, gamma, beta)
    results = gradient(dy.astype(np.float32), x.astype(np.float32), mean, variance, gamma, beta)

    expected = [
        slopes(lambda x: np.vdot(dy, formula(x, gamma, beta, neuron)), x),
        slopes(lambda gamma: np.vdot(dy, formula(x, gamma, beta, neuron)), gamma),
        slopes(lambda beta: np.vdot(dy, formula(x, gamma, beta, neuron)), beta),
    ]
    np.testing.assert_allclose(y, formula(x, gamma, beta, neuron), atol=1e-5)
    np.testing.assert_allclose([mean, variance], [x.mean(0), x.var(0)], atol=1e-6)
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-5)


def test_given_statistics_limits_and_origins(device, commands, rng):
    x = rng.standard_normal((8, 9), np.float32)
    mean, variance = rng.uniform(1, 2, (2, 20)).astype(np.float32)
    kept, y = mean.copy(), np.full((7, 8), 77, np.float32)
    kernel = mps.MPSMatrixBatchNormalization(device)
    assert (kernel.epsilon, kernel.compute_statistics) == (np.finfo(np.float32).tiny, False)
    kernel.source_matrix_origin, kernel.result_matrix_origin = (2, 5, 0), (1, 3, 0)
    kernel.source_number_of_feature_vectors, kernel.source_input_feature_channels = 5, 100

    vectors = mps.MPSVector(mean), mps.MPSVector(variance), None, None
    kernel.encode(commands, mps.MPSMatrix(x), *vectors, mps.MPSMatrix(y))
    commands.commit()

    expected = np.full(y.shape, 77.0)
    expected[1:6, 3:7] = (x[2:7, 5:] - mean[:4]) / np.sqrt(variance[:4])
    np.testing.assert_allclose(y, expected, atol=1e-6)
    np.testing.assert_array_equal(mean, kept)


def test_the_gradient_has_three_origins(device, commands, rng):
    x, dy = rng.standard_normal((2, 8, 9))
    part, dx, dbeta = x[3:7, 1:3], np.full((6, 5), 77.0), np.full(3, 77.0)
    kernel = mps.MPSMatrixBatchNormalizationGradient(device)
    kernel.epsilon = 1e-3
    kernel.primary_source_matrix_origin, kernel.secondary_source_matrix_origin = (0, 4), (3, 1)
    kernel.result_matrix_origin = (1, 2)
    kernel.source_number_of_feature_vectors, kernel.source_input_feature_channels = 4, 2

    kernel.encode(commands, dy, x, part.mean(0), part.var(0), None, None, dx, None, dbeta)
    commands.commit()

    expected = np.full(dx.shape, 77.0)
    expected[1:5, 2:4] = slopes(lambda x: np.vdot(dy[:4, 4:6], formula(x, 1, 0)), part)
    np.testing.assert_allclose(dx, expected, atol=1e-7)
    np.testing.assert_allclose(dbeta, [*dy[:4, 4:6].sum(0), 77])


def test_bad_arguments(device):
    kernel, x = mps.MPSMatrixBatchNormalization(device), np.ones((3, 4), np.float32)

    with pytest.raises(tw.ArgumentError, match="needs a mean and a variance"):
        kernel(x)
    with pytest.raises(tw.ShapeError, match="mean_vector has 3 elements, but 4 columns"):
        kernel(x, x[0, :3], x[0])
    with pytest.raises(tw.ShapeError, match=r"must hold \(3, 4\)"):
        kernel(x, x[0], x[0], out=np.ones((2, 4), np.float32))
    with pytest.raises(tw.ArgumentError, match="prelu"):
        kernel.set_neuron_type("prelu")
    with pytest.raises(tw.ArgumentError, match="parameter_b"):
        kernel.set_neuron_type("relu", 1, "b")
    assert kernel.neuron_type is mps.MPSCNNNeuronType.none
    kernel.source_matrix_origin = (3, 0)
    with pytest.raises(tw.ShapeError, match="no element"):
        kernel(x, x[0], x[0])


@pytest.mark.parametrize(("neuron", "function"), [("exponential", np.exp), ("logarithm", np.log)])
def test_a_base_of_minus_one_stands_for_e(neuron, function, device, rng):
    x, dy = rng.standard_normal((2, 7, 3))
    forward = mps.MPSMatrixBatchNormalization(device)
    gradient = mps.MPSMatrixBatchNormalizationGradient(device)
    for kernel in (forward, gradient):
        kernel.set_neuron_type(neuron, A, B, -1)

    def expected(x):
        return function(A * formula(x, 1, 0, epsilon=0) + B)

    np.testing.assert_allclose(forward(x, x.mean(0), x.var(0)), expected(x))
    dx = gradient(dy, x, x.mean(0), x.var(0)).dx
    np.testing.assert_allclose(dx, slopes(lambda x: np.vdot(dy, expected(x)), x), atol=1e-7)
