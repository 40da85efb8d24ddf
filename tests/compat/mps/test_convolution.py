"""Convolution in all its forms, with its weights and its gradients."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.support.mps_formulas import (
    assert_adjoint,
    convolved,
    data_source,
    floats_in,
    nans,
    run,
    with_zeros_between,
)
from tilewright.compat import mps

Method = mps.MPSNNPaddingMethod
SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))]


def whole(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def random_layer(rng):
    """Weights, their data source, and the strides and the dilation as (y, x)."""
    groups, is_depthwise = int(rng.choice([1, 1, 2])), rng.random() < 0.25
    strides, dilation = rng.integers(1, 4, 2), rng.choice([1, 1, 2], 2)
    settings = {"stride_in_pixels_y": strides[0], "stride_in_pixels_x": strides[1]}
    settings |= {"dilation_rate_y": dilation[0], "dilation_rate_x": dilation[1]}
    if is_depthwise:
        settings |= {"kind": mps.MPSCNNDepthWiseConvolutionDescriptor, "inputs": 4}
        w = whole(rng, 4 * groups, *rng.integers(1, 5, 2), 1)
    else:
        settings |= {"groups": groups}
        w = whole(rng, 4, *rng.integers(1, 5, 2), 4 // groups)
    return w, data_source(w, whole(rng, len(w)), **settings), strides, dilation


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_any_window_and_its_gradients(is_transposed, seed, device):
    rng = np.random.default_rng([seed, is_transposed])
    w, source, strides, dilation = random_layer(rng)
    sizes, offset, shift = rng.integers(1, 7, 2), rng.integers(-4, 6, 2), rng.integers(-3, 4, 2)
    edge_mode = "zero" if is_transposed else str(rng.choice(["zero", "clamp"]))
    x, y = whole(rng, 3, *rng.integers(1, 7, 2), 12), nans(2, *sizes + 2, len(w) + 8)
    name = "MPSCNNConvolution" + "Transpose" * is_transposed
    kernel, gradient = (getattr(mps, name + end)(device, source) for end in ("", "Gradient"))
    kernel.offset, kernel.edge_mode = (*offset[::-1], 1), edge_mode
    kernel.clip_rect = mps.MTLRegionMake3D(2, 1, 0, *sizes[::-1], 2)
    kernel.source_feature_channel_offset = kernel.destination_feature_channel_offset = 4
    if is_transposed:
        kernel.kernel_offset_y, kernel.kernel_offset_x = shift

    def formula(x, w):
        if not is_transposed:
            return convolved(x, w, offset, sizes, strides, dilation, edge_mode)
        centre = offset * strides + shift
        return convolved(with_zeros_between(x, strides), w, centre, sizes, dilation=dilation)

    state, dy, dx = kernel.result_state(), whole(rng, *y.shape), nans(2, *x.shape[1:])
    run(device, lambda commands: kernel.encode(commands, x, state, y))
    run(device, lambda commands: gradient.encode(commands, dy, x, state, dx))

    read, written = x[1:, ..., 4:8], np.s_[:, 1 : 1 + sizes[0], 2:, 4 : 4 + len(w)]
    wanted = nans(*y.shape)
    wanted[written] = formula(read, w) + source.bias_terms
    np.testing.assert_array_equal(y, wanted)
    assert np.isnan(dx[..., :4]).all() and np.isnan(dx[..., 8:]).all()
    assert_adjoint(dx[..., 4:8], lambda x: formula(x, w), dy[written], rng)
    dw = floats_in(state.gradient_for_weights).reshape(w.shape)
    assert_adjoint(dw, lambda w: formula(read, w), dy[written], rng)
    np.testing.assert_array_equal(floats_in(state.gradient_for_biases), dy[written].sum((0, 1, 2)))


@pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "among other channels"])
def test_fully_connected(is_dense, device, rng):
    w, bias, x = whole(rng, 5, 2, 3, 4), whole(rng, 5), whole(rng, 2, 2, 3, 4 if is_dense else 8)
    source = data_source(w, bias, neuron=mps.MPSCNNNeuronReLU(device, 0.5))
    kernel, dy = mps.MPSCNNFullyConnected(device, source), whole(rng, 2, 1, 1, 5)
    kernel.offset = 7, 7  # which is ignored
    state, gradient = kernel.result_state(), mps.MPSCNNFullyConnectedGradient(device, source)

    y = kernel(x)
    dx = run(device, lambda commands: gradient.encode(commands, dy, x, state, nans(*x.shape)))

    sums = np.einsum("nhwi,ohwi->no", x[..., :4], w) + bias
    np.testing.assert_array_equal(y[:, 0, 0], np.maximum(sums, sums / 2))
    np.testing.assert_array_equal(dx.array[..., :4], np.einsum("no,ohwi->nhwi", dy[:, 0, 0], w))
    dw = np.einsum("no,nhwi->ohwi", dy[:, 0, 0], x[..., :4])
    np.testing.assert_array_equal(floats_in(state.gradient_for_weights), dw.ravel())
    with pytest.raises(tw.ShapeError, match=r"\(2, 2\), but must have the kernel's \(2, 3\)"):
        kernel(x[:, :, :2])
    with pytest.raises(tw.ShapeError, match="writes one pixel"):
        kernel(x, out=nans(2, 2, 1, 5))


def test_a_batch_of_halves_sums_its_gradients_in_float32(device, rng):
    source = data_source(np.ones((1, 1, 1, 1), np.float32))
    kernel = mps.MPSCNNConvolution(device, source)
    gradient = mps.MPSCNNConvolutionGradient(device, source)
    gradient.gradient_option = "gradient_with_weights_and_bias"
    batch = [np.full((3, 3), value, np.float16) for value in (101, 201, 301)]
    states = kernel.result_state_batch(batch)

    run(device, lambda commands: gradient.encode_batch(commands, batch[:2], batch[:2], states[:2]))
    dx = run(device, lambda commands: gradient.encode(commands, batch[2], batch[2], states[2]))

    assert floats_in(states[0].gradient_for_weights) == 9 * (101**2 + 201**2 + 301**2)
    assert floats_in(states[0].gradient_for_biases) == 9 * 603
    assert not dx.array.any() and not gradient(*batch[:2]).any()


def test_a_state_is_filled_in_the_order_of_its_commits(device, commands):
    source, x = data_source(np.ones((1, 1, 1, 1))), np.ones((2, 2))
    state = mps.MPSCNNConvolution(device, source).result_state()
    gradient = mps.MPSCNNConvolutionGradient(device, source)
    gradient.encode(commands, x, x, state)

    with pytest.raises(tw.ArgumentError, match="must be committed first"):
        run(device, lambda other: gradient.encode(other, x, x, state))


def test_a_descriptor_normalizes_and_then_applies_its_neuron(device, rng):
    w, x = whole(rng, 4, 1, 1, 3), whole(rng, 2, 2, 3)
    bias, mean, gamma, beta, slopes = whole(rng, 5, 4)
    variance = rng.random(4)
    descriptor = mps.MPSCNNConvolutionDescriptor(1, 1, 3, 4)
    descriptor.set_batch_normalization_parameters_for_inference(mean, variance, gamma, beta, 0.5)
    descriptor.set_neuron_to_prelu(slopes.tobytes())

    y = mps.MPSCNNConvolution(device, descriptor, w.tobytes(), device.make_buffer(bias))(x)

    wanted = (x @ w[:, 0, 0].T + bias - mean) * gamma / np.sqrt(variance + 0.5) + beta
    np.testing.assert_allclose(y, np.where(wanted < 0, slopes * wanted, wanted), atol=1e-4)


@pytest.mark.parametrize(
    ("answers", "wanted"),
    [
        ({"data_type": "float16", "weights": np.float16([0.5, -2]).tobytes()}, [0.5, -2]),
        ({"weights": [[3], [4]]}, [3, 4]),
        ({"ranges_for_uint8_kernel": [[-1, 4], [2, 3]]}, [0, 3]),
        ({"lookup_table_for_uint8_kernel": np.arange(256) * 2}, [102, 510]),
    ],
)
def test_weights_of_each_type(answers, wanted, device):
    steps = {} if "weights" in answers else {"data_type": "uint8", "weights": bytes([51, 255])}
    descriptor = mps.MPSCNNConvolutionDescriptor(1, 1, 1, 2)
    source = SimpleNamespace(descriptor=descriptor, **answers, **steps)

    y = mps.MPSCNNConvolution(device, weights=source)(np.ones((1, 1, 1), np.float32))

    np.testing.assert_allclose(y.ravel(), wanted, atol=1e-6)


class Source(mps.MPSCNNConvolutionDataSource):
    def __init__(self):
        self.calls, self.stored, self.held = [], np.ones(1, np.float32), None

    def load(self):
        self.calls.append("load")
        self.held = self.stored
        return True

    def purge(self):
        self.calls.append("purge")
        self.held = None

    def label(self):
        return "first"

    def descriptor(self):
        return mps.MPSCNNConvolutionDescriptor(1, 1)

    def weights(self):
        return self.held


def test_weights_are_copied_between_load_and_purge_and_again_on_request(device, commands):
    source, x = Source(), np.ones((1, 1), np.float32)
    kernel = mps.MPSCNNConvolution(device, source)
    source.stored[0] = 5
    before, twin = kernel.encode(commands, x), kernel.copy()
    kernel.reload_weights_and_biases_from_data_source()
    after = kernel.encode(commands, x)
    commands.commit()

    assert (before.array, after.array, twin(x), pickle.loads(pickle.dumps(kernel))(x)) == (
        1,
        5,
        1,
        5,
    )
    assert (source.calls, kernel.label, kernel.data_source) == (
        ["load", "purge"] * 2,
        "first",
        source,
    )
    source.stored = np.ones(2)
    with pytest.raises(tw.ShapeError, match=r"has shape \(2,\), but must have \(1, 1, 1, 1\)"):
        kernel.reload_weights_and_biases_from_data_source()
    assert source.calls[-1] == "purge" and kernel(x) == 5


ONES, DEPTHWISE = np.ones((4, 3, 3, 2)), mps.MPSCNNDepthWiseConvolutionDescriptor


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": ONES.transpose(0, 3, 1, 2)}, r"shape \(4, 2, 3, 3\), but must have \(4, 3, 3"),
        ({"weights": bytes(7)}, "has 7 bytes, but .* takes 288"),
        ({"weights": None}, "must be an array of numbers"),
        ({"weights": ONES * 1e300}, "outside the range of float32"),
        ({"weights": ONES * 1j}, "must hold real numbers"),
        ({"weights": ONES.astype(np.uint8)}, "have type uint8, but data_type is float32"),
        ({"weights": ONES.astype(np.uint8), "data_type": "uint8"}, "need the ranges"),
        ({"bias_terms": [1, 2]}, r"bias_terms has shape \(2,\)"),
        ({"load": lambda: False}, "failed to load"),
        ({"descriptor": 3}, "must be an MPSCNNConvolutionDescriptor"),
        ({"descriptor": DEPTHWISE(3, 3, 3, 4)}, "must be a multiple of"),
        ({"descriptor": DEPTHWISE(3, 3, 4, 4, groups=4)}, "depthwise needs groups=1"),
        (vars(data_source(ONES, groups=3)), "do not divide into 3 groups"),
        (vars(data_source(ONES, stride_in_pixels_x=0)), "stride_in_pixels_x must be at least 1"),
        (vars(data_source(ONES, neuron=mps.MPSCNNNeuronPReLU(mps.MTLDevice(), [1]))), "1 slopes"),
    ],
)
def test_a_wrong_data_source_is_refused(changes, message, device):
    with pytest.raises(tw.Error, match=message):
        mps.MPSCNNConvolution(device, SimpleNamespace(**vars(data_source(ONES)) | changes))


@pytest.mark.parametrize(
    ("method", "sizes", "centre"),
    [(Method.size_valid_only, 2, 1), (Method.size_same, 3, 0), (Method.size_full, 4, -1)],
)
def test_padding_methods_size_a_convolution_and_its_transpose(method, sizes, centre, device, rng):
    w, x = whole(rng, 4, 3, 3, 4), whole(rng, 1, 5, 5, 4)
    source = data_source(w, stride_in_pixels_x=2, stride_in_pixels_y=2)
    forward, back = (
        mps.MPSCNNConvolution(device, source),
        mps.MPSCNNConvolutionTranspose(device, source),
    )
    forward.padding = back.padding = mps.MPSNNDefaultPadding(method)

    np.testing.assert_array_equal(forward(x), convolved(x, w, [centre] * 2, [sizes] * 2, (2, 2)))
    spread = with_zeros_between(x, (2, 2))
    np.testing.assert_array_equal(back(x), convolved(spread, w, [centre] * 2, [9 - 2 * centre] * 2))


def test_a_transpose_undoes_the_convolution_whose_state_it_gets(device, commands, rng):
    w, x = whole(rng, 4, 4, 3, 4), whole(rng, 1, 7, 6, 4)
    strides = {"stride_in_pixels_x": 2, "stride_in_pixels_y": 3}
    forward = mps.MPSCNNConvolution(device, data_source(w, **strides))
    adjoint = data_source(w[:, ::-1, ::-1].swapaxes(0, 3), **strides)
    state = forward.result_state()

    y = forward.encode(commands, x, destination_state=state)
    back = mps.MPSCNNConvolutionTranspose(device, adjoint).encode(commands, y, state)
    commands.commit()

    assert back.array.shape == x.shape
    assert_adjoint(back.array, lambda x: forward(x.astype(np.float32)), y.array, rng)


class Explicit(mps.MPSNNPadding):
    """One pixel on each side, as ONNX states it."""

    def padding_method(self):
        return Method.custom

    def destination_image_descriptor(self, source_images, source_states, kernel, suggested):
        kernel.offset = kernel.kernel_width // 2 - 1, kernel.kernel_height // 2 - 1
        suggested.width = source_images[0].width + 3 - kernel.kernel_width
        suggested.height = source_images[0].height + 3 - kernel.kernel_height
        return suggested


def test_a_custom_padding_policy(device, rng):
    w, x = whole(rng, 4, 4, 4, 4), whole(rng, 1, 3, 5, 4)
    kernel = mps.MPSCNNConvolution(device, data_source(w))
    kernel.padding = Explicit()

    np.testing.assert_array_equal(kernel(x), convolved(x, w, (1, 1), (2, 4)))
    assert kernel.destination_image_descriptor([x]) == mps.MPSImageDescriptor(4, 4, 2, 4)


def test_tensorflows_average_pooling(device):
    kernel, x = mps.MPSCNNPoolingAverage(device, 2, 1, 2, 1), np.array([[1.0, 3, 5]])
    kernel.padding = mps.MPSNNDefaultPadding.for_tensorflow_average_pooling()
    assert mps.MPSKernel.unarchive(kernel.archive())(x).tolist() == [[2, 5]]
    kernel.padding = mps.MPSNNDefaultPadding.for_tensorflow_average_pooling_valid_only()
    assert kernel(x).tolist() == [[2]]
