"""Programs that are written as MPS's users write them, beside PyTorch."""

import importlib
import re
import sys
from itertools import islice

import numpy as np
import pytest

import tilewright as tw
from tests.support.mps_formulas import data_source, nans, run
from tests.support.outside import CHECKOUT, require_module
from tests.support.processes import run_python
from tilewright.compat import mps

DEVICE = mps.default_device()


@pytest.fixture
def F(torch):
    return torch.nn.functional


@pytest.fixture
def planar(torch):
    """Images, or weights in MPS's order, as PyTorch has them, in float64."""
    return lambda array: torch.tensor(np.moveaxis(array, 3, 1), dtype=torch.float64)


@pytest.fixture
def example(monkeypatch):
    require_module("sklearn")
    monkeypatch.syspath_prepend(CHECKOUT / "examples")
    yield importlib.import_module("digits"), importlib.import_module("mps_digits")
    del sys.modules["digits"], sys.modules["mps_digits"]


def test_the_example_trains_and_classifies_as_pytorch_does(example, torch, F, planar, rng):
    digits, demo = example
    (train, test), network = digits.load_digits(rng), demo.Network(rng)
    filters = [planar(source.filters).requires_grad_() for source in network.sources]
    biases = [torch.zeros(len(w), dtype=torch.float64, requires_grad=True) for w in filters]
    optimiser = torch.optim.SGD(filters + biases, demo.PEAK_RATE)

    def twin(images):
        x = torch.tensor(images, dtype=torch.float64)
        for w, bias in zip(filters[:2], biases, strict=False):
            x = F.max_pool2d(F.conv2d(x, w, bias, padding="same").relu(), 2)
        return F.conv2d(F.conv2d(x, filters[2], biases[2]).relu(), filters[3], biases[3]).flatten(1)

    for batch in islice(digits.batches(train, rng), 5):
        optimiser.zero_grad()
        (loss := F.cross_entropy(twin(batch.images), torch.tensor(batch.labels))).backward()
        optimiser.step()
        np.testing.assert_allclose(network.learn(batch, demo.PEAK_RATE), loss.item(), rtol=1e-5)

    for source, w, bias in zip(network.sources, filters, biases, strict=True):
        np.testing.assert_allclose(planar(source.filters), w.detach(), atol=1e-4)
        np.testing.assert_allclose(source.biases, bias.detach(), atol=1e-4)
    wanted = twin(np.rint(255 * test.images) / 255).softmax(1).detach()
    np.testing.assert_allclose(network.scores(test.images), wanted, rtol=5e-3)  # float16's steps


def test_the_example_learns_the_digits(example, tmp_path):
    for package in ("matplotlib", "tqdm"):
        require_module(package)
    process = run_python(CHECKOUT / "examples" / "mps_digits.py", cwd=tmp_path)

    assert process.returncode == 0, process.stderr
    assert float(re.search(r"Test accuracy ([\d.]+)%", process.stdout)[1]) > 96


class Layer(mps.MPSCNNConvolution):
    """A convolution with a ReLU, which pads as TensorFlow does for whatever it is given."""

    def __init__(self, rng, size, inputs, outputs, stride=1, first_channel=0):
        self.w = rng.normal(0, (size * size * inputs) ** -0.5, (outputs, size, size, inputs))
        self.b = rng.normal(0, 0.1, outputs)
        descriptor = mps.MPSCNNConvolutionDescriptor(
            size, size, inputs, outputs, neuron_filter=mps.MPSCNNNeuronReLU(DEVICE, a=0)
        )
        descriptor.stride_in_pixels_x = descriptor.stride_in_pixels_y = stride
        super().__init__(
            device=DEVICE,
            convolution_descriptor=descriptor,
            kernel_weights=self.w.astype(np.float32).tobytes(),
            bias_terms=self.b,
            flags=mps.MPSCNNConvolutionFlags.none,
        )
        self.destination_feature_channel_offset = first_channel

    def encode(self, command_buffer, source_image, destination_image):
        reach = (destination_image.width - 1) * self.stride_in_pixels_x + self.kernel_width
        centre = self.kernel_width // 2 - (reach - source_image.width) // 2
        self.offset = mps.MPSOffset(centre, centre, 0)
        super().encode(command_buffer, source_image, destination_image)


def test_branches_that_share_a_source_and_a_destination(torch, F, planar, rng):
    photograph = rng.integers(0, 256, (2, 40, 48, 4), np.uint8)
    stem, narrow, wide = (
        Layer(rng, 3, 3, 8, stride=2),
        Layer(rng, 1, 8, 4),
        Layer(rng, 5, 8, 12, 1, 4),
    )
    smooth, whole = (
        mps.MPSCNNPoolingAverage(DEVICE, 3, 3),
        mps.MPSCNNPoolingAverage(DEVICE, 8, 8, 8, 8),
    )
    smooth.edge_mode, smooth.destination_feature_channel_offset, whole.offset = "clamp", 16, (4, 4)
    w, chances = rng.normal(size=(5, 1, 1, 24)), nans(2, 1, 1, 5)

    def encode(commands):
        sizes = (16, 3), (16, 3), (8, 8), (8, 24), (1, 24), (1, 5)
        descriptors = [mps.MPSImageDescriptor("float32", n, n, c, 2) for n, c in sizes]
        mps.MPSTemporaryImage.prefetch_storage(commands, descriptors)
        small, x, trunk, joined, means, scores = (
            mps.MPSTemporaryImage(commands, d) for d in descriptors
        )
        mps.MPSImageBilinearScale(DEVICE).encode(commands, photograph, small.texture)
        mps.MPSCNNNeuronLinear(DEVICE, a=2, b=-1).encode(commands, small, x)
        stem.encode(commands, x, trunk)
        trunk.read_count = 3
        for branch in (narrow, wide, smooth):
            branch.encode(commands, trunk, joined)
        whole.encode(commands, joined, means)
        mps.MPSCNNFullyConnected(DEVICE, data_source(w)).encode(commands, means, scores)
        mps.MPSCNNSoftMax(DEVICE).encode(commands, scores, chances)

    run(DEVICE, encode)

    def twin(layer, x, **window):
        return F.conv2d(x, planar(layer.w), torch.tensor(layer.b), **window).relu()

    x = 2 * F.interpolate(planar(photograph[..., :3]) / 255, 16, mode="bilinear") - 1
    x = twin(stem, F.pad(x, (0, 1, 0, 1)), stride=2)
    smoothed = F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
    means = torch.cat([twin(narrow, x), twin(wide, x, padding=2), smoothed], 1).mean((2, 3), True)
    np.testing.assert_allclose(planar(chances), F.conv2d(means, planar(w)).softmax(1), atol=1e-5)


@pytest.mark.parametrize(("size", "stride", "pad"), [(3, 1, 1), (4, 2, 1), (2, 2, 0), (5, 3, 4)])
def test_the_offsets_that_frameworks_use_for_explicit_pads(size, stride, pad, F, planar, rng):
    x, w = rng.normal(size=(2, 6, 7, 4)), rng.normal(size=(4, size, size, 4)).astype(np.float32)
    strides = {"stride_in_pixels_x": stride, "stride_in_pixels_y": stride}
    plain = mps.MPSCNNConvolution(DEVICE, data_source(w, **strides))
    plain.offset = [size // 2 - pad] * 2
    rotated = w[:, ::-1, ::-1].swapaxes(0, 3)
    transposed = mps.MPSCNNConvolutionTranspose(DEVICE, data_source(rotated, **strides))
    transposed.kernel_offset_x = transposed.kernel_offset_y = size // 2 - size + 1 + pad

    for kernel, twin in [(plain, F.conv2d), (transposed, F.conv_transpose2d)]:
        wanted = twin(planar(x), planar(w), stride=stride, padding=pad).permute(0, 2, 3, 1)
        np.testing.assert_allclose(kernel(x, out=nans(*wanted.shape)), wanted, atol=1e-5)


@pytest.mark.parametrize("corners", [False, True])
def test_bilinear_upsampling(corners, F, planar, rng):
    x = rng.normal(size=(2, 3, 5, 4))
    y = mps.MPSCNNUpsamplingBilinear(DEVICE, 3, 2, corners)(x)
    wanted = F.interpolate(planar(x), (6, 15), mode="bilinear", align_corners=corners)
    np.testing.assert_allclose(planar(y), wanted, atol=1e-12)


@pytest.mark.parametrize("sizes", [(9, 13), (50, 70)])
@pytest.mark.parametrize("algorithm", ["kernels", "reference"])
def test_lanczos_scaling_is_pillows_away_from_the_edges(sizes, algorithm, rng):
    pillow, x = require_module("PIL.Image"), rng.random((30, 40), np.float32)
    wanted = np.asarray(pillow.fromarray(x).resize(sizes[::-1], pillow.Resampling.LANCZOS))
    if algorithm == "kernels":
        y = mps.MPSImageLanczosScale(DEVICE)(x, out=nans(*sizes))
    else:
        operation = tw.Resize(x, sizes, mode="lanczos", antialias=True, axes=(0, 1))
        y = tw.plans(operation)[-1].compile()(x)
    edge = 3 if sizes[0] < 30 else 6
    np.testing.assert_allclose(y[edge:-edge, edge:-edge], wanted[edge:-edge, edge:-edge], atol=1e-5)
