"""Neurons, softmax and arithmetic, with the gradients of the first two."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.mps_formulas import assert_adjoint, nans, run, shifted
from tilewright.compat import mps

A, B, C, SLOPES = 0.25, 1.5, 2.5, np.float32([0.5, -1, 2, 0])
NEURONS = {
    "ReLU": ([A], lambda x: np.where(x >= 0, x, A * x)),
    "ReLUN": ([A, B], lambda x: np.minimum(np.where(x >= 0, x, A * x), B)),
    "PReLU": ([SLOPES, 4], lambda x: np.where(x >= 0, x, SLOPES * x)),
    "Linear": ([A, B], lambda x: A * x + B),
    "Sigmoid": ([], lambda x: 1 / (1 + np.exp(-x))),
    "HardSigmoid": ([A, A], lambda x: np.clip(A * x + A, 0, 1)),
    "TanH": ([A, B], lambda x: A * np.tanh(B * x)),
    "Absolute": ([], abs),
    "SoftPlus": ([A, B], lambda x: A * np.log1p(np.exp(B * x))),
    "SoftSign": ([], lambda x: x / (1 + abs(x))),
    "ELU": ([A], lambda x: np.where(x >= 0, x, A * np.expm1(x))),
    "Power": ([A, B, C], lambda x: (A * x + B) ** C),
    "Exponential": ([A, B, -1], lambda x: np.exp(A * x + B)),
    "Logarithm": ([A, B, C], lambda x: np.log(A * x + B) / np.log(C)),
}


@pytest.mark.parametrize("name", NEURONS)
def test_each_neuron_and_its_gradient(name, device, rng):
    parameters, formula = NEURONS[name]
    kernel = getattr(mps, f"MPSCNNNeuron{name}")(device, *parameters)
    gradient = mps.MPSCNNNeuronGradient(device, kernel.fused_neuron_descriptor)
    x, dy = rng.uniform(-4, 4, (2, 3, 5, 4)).astype(np.float32)

    wide = x.astype(float)
    np.testing.assert_allclose(kernel(x, out=nans(*x.shape)), formula(wide), rtol=1e-5, atol=1e-6)
    slopes = (formula(wide + 1e-6) - formula(wide - 1e-6)) / 2e-6
    np.testing.assert_allclose(gradient(dy, x), dy * slopes, rtol=1e-4, atol=1e-5)


def test_a_neuron_needs_its_own_parameters_and_a_descriptor_has_defaults(device):
    with pytest.raises(tw.ArgumentError, match=r"takes \(device, a, b\), got \(device, b\)"):
        mps.MPSCNNNeuronReLUN(device, b=6)
    with pytest.raises(tw.ArgumentError, match="needs a slope for each channel"):
        mps.MPSCNNNeuron(device, mps.MPSNNNeuronDescriptor("prelu"))
    with pytest.raises(tw.ShapeError, match="4 slopes for 3 channels"):
        mps.MPSCNNNeuronPReLU(device, SLOPES)(np.ones((1, 1, 3)))
    kernel = mps.MPSCNNNeuron(device, mps.MPSNNNeuronDescriptor("hard_sigmoid"))
    assert (kernel.a, kernel.b, kernel.c) == (0.2, 0.5, 0)


@pytest.mark.parametrize("edge_mode", ["zero", "clamp"])
@pytest.mark.parametrize("offset", [(1, 0), (-2, 1), (9, -9)])
def test_a_neuron_reads_from_its_offset(offset, edge_mode, device, rng):
    kernel = mps.MPSCNNNeuronLinear(device, 2, 1)
    kernel.offset, kernel.edge_mode, kernel.clip_rect = offset, edge_mode, ((1, 1), (3, 2))
    gradient = mps.MPSCNNNeuronGradient(device, kernel.fused_neuron_descriptor)
    x, dy = rng.integers(-9, 9, (2, 1, 3, 4, 4)).astype(np.float32)

    y = kernel(x, out=nans(*x.shape))
    dx = run(device, lambda commands: gradient.encode(commands, dy, x, kernel.result_state()))

    wanted = nans(*x.shape)
    wanted[:, 1:, 1:] = 2 * shifted(x, offset, (2, 3), edge_mode) + 1
    np.testing.assert_array_equal(y, wanted)
    assert_adjoint(
        dx.array, lambda x: 2 * shifted(x, offset, (2, 3), edge_mode), dy[:, 1:, 1:], rng
    )


@pytest.mark.parametrize("log", ["", "Log"])
def test_softmax_and_its_gradient_which_reads_the_result(log, device, rng):
    x, dy = rng.standard_normal((2, 2, 3, 9), np.float32)
    kernel = getattr(mps, f"MPSCNN{log}SoftMax")(device)
    kernel.destination_feature_channel_offset = 4
    gradient = getattr(mps, f"MPSCNN{log}SoftMaxGradient")(device)

    y = kernel(x[..., :5])
    dx = run(device, lambda commands: gradient.encode(commands, dy, y, kernel.result_state()))

    chances, dy = np.exp(x[..., :5].astype(float)), dy[..., 4:]
    chances /= chances.sum(2, keepdims=True)
    np.testing.assert_allclose(y[..., 4:], np.log(chances) if log else chances, atol=1e-6)
    weighted = dy if log else dy * chances
    np.testing.assert_allclose(dx, weighted - chances * weighted.sum(2, keepdims=True), atol=1e-5)
    assert not y[..., :4].any()


OPERATORS = {"Add": np.add, "Subtract": np.subtract, "Multiply": np.multiply, "Divide": np.divide}


@pytest.mark.parametrize("name", OPERATORS)
def test_arithmetic_scales_shifts_and_clamps(name, device, rng):
    x, y = rng.uniform(0.5, 2, (2, 2, 3, 4, 5)).astype(np.float32)
    plain, kernel = (getattr(mps, f"MPS{family}{name}")(device) for family in ("Image", "CNN"))
    kernel.primary_scale, kernel.secondary_scale, kernel.bias = 3, 2, -1
    kernel.minimum_value, kernel.maximum_value = -0.5, 6
    kernel.primary_offset, kernel.secondary_offset = (-1, 0), (0, 1)
    kernel.secondary_edge_mode = "clamp"

    np.testing.assert_allclose(plain(x, y), OPERATORS[name](x, y), rtol=1e-6)
    left, right = shifted(x, (-1, 0), (3, 4), "zero"), shifted(y, (0, 1), (3, 4), "clamp")
    wanted = np.clip(OPERATORS[name](3 * left, 2 * right) - 1, -0.5, 6)
    np.testing.assert_allclose(kernel(x, y, out=nans(*x.shape)), wanted, atol=1e-5)


def test_a_stride_of_zero_broadcasts(device, rng):
    x, y = rng.integers(-9, 9, (2, 3, 4, 5)).astype(np.float32)
    kernel, filter_ = mps.MPSCNNSubtract(device), mps.MPSImageSubtract(device)
    kernel.primary_stride_in_pixels_x = kernel.secondary_stride_in_feature_channels = 0
    filter_.primary_stride_in_pixels, filter_.secondary_stride_in_pixels = (0, 1, 1), (1, 1, 0)

    for each in (kernel, filter_):
        np.testing.assert_array_equal(each(x[:, :1], y), x[:, :1] - y[..., :1])
    with pytest.raises(tw.ShapeError, match="has 1 channels, but needs 5"):
        mps.MPSCNNAdd(device)(x, y[..., :1])
    with pytest.raises(tw.ArgumentError, match="must be 1, or 0 to broadcast"):
        kernel.primary_stride_in_pixels_y = 2
