"""Temporary images, bytes in and out, and what a second encoding may reuse of the first."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import tilewright as tw
from tests.support.mps_formulas import data_source, nans, run
from tilewright.compat import mps
from tilewright.compat.mps import kernel as kernel_module

SMALL = mps.MPSImageDescriptor("float32", 2, 2, 4)


@pytest.fixture
def double(device):
    return mps.MPSCNNNeuronLinear(device, 2, 0)


def test_a_temporary_image_lasts_for_its_read_count(double, device, commands):
    kept, other = (mps.MPSTemporaryImage(commands, SMALL) for _ in range(2))
    kept.read_count = 2
    with pytest.raises(tw.ArgumentError, match="which no kernel has written"):
        double.encode(commands, kept)
    double.encode(commands, np.ones((2, 2, 4)), kept)
    double.encode(commands, kept, other)
    with pytest.raises(tw.ShapeError):  # which reads nothing
        double.encode_batch(commands, [kept, kept], [nans(2, 2, 4), nans(2, 2, 1)])
    assert (kept.read_count, other.read_count) == (1, 1)
    with pytest.raises(tw.ArgumentError, match="belongs to another command buffer"):
        double(kept)

    total = mps.MPSCNNAdd(device).encode(commands, kept, other)

    for misuse, message in [
        (lambda: double.encode(commands, kept), "read_count has reached 0"),
        (lambda: double.encode(commands, total, kept), "read_count has reached 0"),
        (lambda: setattr(kept, "read_count", 1), "cannot rise from 0"),
        (lambda: np.asarray(kept), "only kernels can use"),
    ]:
        with pytest.raises(tw.ArgumentError, match=message):
            misuse()
    commands.commit()
    assert (total.array == 6).all()


def test_a_chain_of_temporary_images_takes_the_memory_of_two_and_keeps_it(double, device):
    x, y = np.ones((2, 256, 256, 4), np.float32)
    queue, peaks = device.make_command_queue(), []
    double.destination_image_allocator = mps.MPSTemporaryImage.default_allocator()
    double(x)

    for _ in range(2):
        tracemalloc.start()
        commands, image = queue.make_command_buffer(), x
        for _ in range(9):
            image = double.encode(commands, image)
        double.encode(commands, image, y)
        commands.commit()
        peaks.append(tracemalloc.get_traced_memory()[1] // x.nbytes)
        tracemalloc.stop()

    assert (y == 1024).all() and peaks == [2, 0]


def test_bytes_go_in_and_out_in_either_layout(device):
    image = mps.MPSImage(device, mps.MPSImageDescriptor("unorm8", 3, 1, 2, number_of_images=2))

    image.write_bytes(bytes(range(6)), "feature_channels_x_height_x_width", image_index=1)

    second = image.batch_representation()[1]
    assert second.read_bytes(0).tolist() == [[[0, 3], [1, 4], [2, 5]]]
    assert np.shares_memory(second.array, image.array) and not image.array[0].any()
    with pytest.raises(tw.DTypeError, match="data has type float64, the image uint8"):
        image.write_bytes(np.ones(6), 0)
    with pytest.raises(tw.ShapeError, match="image_index is 2, but there are 2"):
        image.read_bytes(0, 2)


def test_a_second_encoding_plans_nothing_and_keeps_no_array(device, monkeypatch):
    def convolve(weight):
        kernel = mps.MPSCNNConvolution(device, data_source(np.full((4, 1, 1, 4), weight)))
        x = np.ones((2, 2, 4), np.float32)
        return kernel(x), [weakref.ref(x), weakref.ref(kernel.kernel_weights)]

    first, references = convolve(1)
    monkeypatch.setattr(kernel_module, "Encoder", None)
    second, _ = convolve(2)
    gc.collect()

    assert (first == 4).all() and (second == 8).all()
    assert [reference() for reference in references] == [None, None]


def test_arrays_that_lie_otherwise_or_overlap_are_told_from_those_before(device, rng):
    kernel = mps.MPSCNNNeuronLinear(device, 2, 0)
    kernel.offset, x = (-1, 0), rng.integers(-9, 9, (1, 40, 4)).astype(np.float32)
    wanted = np.concatenate([0 * x[:, :1], 2 * x[:, :-1]], 1)
    packed = np.zeros(x.shape, [("flag", "u1"), ("value", "f4")])
    packed["value"] = x

    for source in (x, x[:, ::-1].copy()[:, ::-1], x.astype(">f4"), packed["value"]):
        np.testing.assert_array_equal(kernel(source), wanted)
    kernel.offset, kernel.clip_rect = (0, 0), ((1, 0), (39, 1))
    np.testing.assert_array_equal(kernel(x, out=0 * x), wanted)
    np.testing.assert_array_equal(kernel(x, out=x)[:, 1:], wanted[:, 1:])


def test_a_subclass_may_have_attributes_and_override_encode(device):
    class Valid(mps.MPSCNNConvolution):
        def __init__(self):
            super().__init__(device, mps.MPSCNNConvolutionDescriptor(), np.ones(9))
            self.centre = [1, 1]

        def encode(self, command_buffer, source_image, destination_image):
            self.offset = self.centre
            return super().encode(command_buffer, source_image, destination_image)

    x = np.ones((3, 3), np.float32)
    (y,) = run(device, lambda commands: Valid().encode_batch(commands, [x], [nans(1, 1)]))
    assert y.array == 9 == Valid()(x, out=nans(1, 1))


def test_each_image_of_a_batch_has_its_own_state_of_pooling(device, commands):
    pool = mps.MPSCNNPoolingMax(device, 2, 1, 2, 1)
    batch = [np.float32([[1, 2, 3]]), np.float32([[1, 2, 3, 4]])]  # whose offsets differ
    states = pool.result_state_batch(batch)

    ys = pool.encode_batch(commands, batch, destination_states=states)
    dxs = mps.MPSCNNPoolingMaxGradient(device, 2, 1, 2, 1).encode_batch(commands, ys, batch, states)
    commands.commit()

    assert [dx.array.tolist() for dx in dxs] == [[[1, 0, 3]], [[0, 2, 0, 4]]]
