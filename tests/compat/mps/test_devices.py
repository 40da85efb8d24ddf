"""Devices, command buffers, images and matrices, and the settings of kernels."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.compat import mps
from tilewright.cpu.engine import CpuEngine


class WithoutPooling(CpuEngine):
    def propose(self, operation, constant):
        return [] if isinstance(operation, tw.Pool) else super().propose(operation, constant)


def test_work_runs_at_commit_with_the_settings_of_encode(device, commands):
    x = np.zeros((2, 3), np.float32)
    kernel, calls = mps.MPSImageReduceRowSum(device), []
    rows = kernel.encode(commands, mps.MPSImage(x))
    total = mps.MPSImageReduceColumnSum(device).encode(commands, rows)
    commands.add_completed_handler(calls.append)
    kernel.clip_rect_source = mps.MTLRegionMake2D(0, 0, 1, 1)
    x += 1
    assert not total.array.any()

    commands.commit()
    commands.wait_until_completed()

    assert total.array == [[6]]
    assert (commands.status, calls) == (mps.MTLCommandBufferStatus.completed, [commands])
    with pytest.raises(tw.ArgumentError, match="is committed"):
        commands.commit()
    with pytest.raises(tw.ArgumentError, match="is committed"):
        kernel.encode(commands, x)


def test_a_batch_is_encoded_whole_or_not_at_all(device, commands):
    kernel, ones = mps.MPSNNReduceRowSum(device), np.ones((2, 3))
    untouched = np.zeros((2, 1))
    with pytest.raises(tw.ShapeError):
        kernel.encode_batch(commands, [ones, ones], [untouched, np.zeros((1, 1))])
    with pytest.raises(tw.ArgumentError, match="lists of one length"):
        kernel.encode_batch(commands, [ones, ones], [untouched])
    sums = kernel.encode_batch(commands, [ones, 2 * ones])
    gradients = mps.MPSCNNPoolingMaxGradient(device, 1, 1).encode_batch(commands, sums, sums)

    commands.commit()

    assert [image.array[0, 0] for image in gradients] == [3, 6]
    assert not untouched.any()


def test_a_device_that_cannot_run_a_kernel(device, commands):
    limited = mps.MTLDevice(WithoutPooling())
    kernel = mps.MPSCNNPoolingMax(device, 2, 2)

    for attempt in (
        lambda: mps.MPSCNNPoolingMax(limited, 2, 2),
        lambda: kernel.copy(device=limited),
        lambda: mps.MPSKernel.unarchive(kernel.archive(), limited),
    ):
        with pytest.raises(tw.UnsupportedError, match="MPSCNNPoolingMax cannot run on"):
            attempt()
    with pytest.raises(tw.ArgumentError, match="but the command buffer is on"):
        mps.MPSNNReduceRowMax(limited).encode(commands, [[1.0]])
    with pytest.raises(tw.ArgumentError, match="must be an MTLDevice"):
        mps.MPSNNReduceRowMax(None)
    with pytest.raises(tw.ArgumentError, match="engine must be"):
        mps.MTLDevice("metal")
    assert mps.all_devices()[0] == device


def test_a_copy_is_independent_and_may_change_device(device, cpu):
    kernel = mps.MPSCNNPoolingL2NormGradient(device, 3, 2, 2, 1)
    kernel.label, kernel.source_size = "norm", (3, 3)
    other = mps.MTLDevice(cpu)

    twin = kernel.copy(device=other)
    assert (twin.device, twin.archive(), kernel.copy().device) == (other, kernel.archive(), device)
    twin.label = "twin"
    assert kernel.label == "norm"


@pytest.mark.parametrize(
    "base", [mps.MPSKernel, mps.MPSImageReduceUnary, mps.MPSNNReduceUnary, mps.MPSNNReduceBinary]
)
def test_the_bases_cannot_be_created(base, device):
    with pytest.raises(tw.UnsupportedError, match="base class"):
        base(device)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("offset", (0.5, 0), tw.ArgumentError),
        ("offset", (0, 0, -1), tw.ArgumentError),
        ("clip_rect", ((-1, 0), (1, 1)), tw.ArgumentError),
        ("clip_rect", (0, 0, 1, 1), tw.ArgumentError),
        ("edge_mode", 7, tw.ArgumentError),
        ("edge_mode", mps.MPSCNNNeuronType.relu, tw.ArgumentError),
        ("padding", 3, tw.ArgumentError),
        ("padding", 1 << 14, tw.ArgumentError),
        ("label", 5, tw.ArgumentError),
        ("destination_feature_channel_offset", 2, tw.ArgumentError),
        ("kernel_width", 3, AttributeError),
        ("device", None, AttributeError),
        ("clipRect", mps.MPSRectNoClip, AttributeError),
    ],
)
def test_bad_settings_are_refused_at_once(name, value, error, device):
    with pytest.raises(error, match=name):
        setattr(mps.MPSCNNPoolingMax(device, 2, 2), name, value)


def test_images_view_arrays(device):
    array = np.zeros((4, 5, 6), np.float32)[::-1, ::2]
    image = mps.MPSImage(array)
    made = mps.MPSImage(device, mps.MPSImageDescriptor("float16", 3, 4, 6, number_of_images=2))

    assert np.asarray(image) is array
    assert (image.number_of_images, image.height, image.width) == (1, 4, 3)
    assert (made.array.shape, made.feature_channel_format.name) == ((2, 4, 3, 6), "float16")
    with pytest.raises(tw.ShapeError, match=r"\(6,\)"):
        mps.MPSImage(array[0, 0])
    with pytest.raises(tw.DTypeError, match="int32"):
        mps.MPSImage(array.astype(np.int32))
    with pytest.raises(tw.ArgumentError, match="read-only"):
        mps.MPSCNNPoolingMax(device, 1, 1)(array, out=np.broadcast_to(array, array.shape))
    with pytest.raises(tw.DTypeError, match="array to write in"):
        mps.MPSCNNPoolingMax(device, 1, 1)([[1.0]], out=[[0.0]])


def test_matrices_and_vectors_lie_in_buffers(device):
    buffer = device.make_buffer(np.arange(9, dtype=np.float32))
    matrix = mps.MPSMatrix(buffer, mps.MPSMatrixDescriptor(2, 3, row_bytes=16), offset=8)
    vector = mps.MPSVector(buffer, mps.MPSVectorDescriptor(3))

    vector.array[2] = -1

    np.testing.assert_array_equal(matrix, [[-1, 3, 4], [6, 7, 8]])
    assert (matrix.rows, matrix.columns, matrix.row_bytes, vector.length) == (2, 3, 16, 3)
    with pytest.raises(tw.ShapeError, match="needs 40 bytes, but the buffer has 36"):
        mps.MPSVector(buffer, mps.MPSVectorDescriptor(10))
    with pytest.raises(tw.ArgumentError, match="row_bytes must be at least 12"):
        mps.MPSMatrix(device, mps.MPSMatrixDescriptor(2, 3, row_bytes=8))


def test_initialisers_take_apples_labels_as_keywords(device):
    window = {"kernel_width": 2, "kernel_height": 3}
    window |= {"stride_in_pixels_x": 4, "stride_in_pixels_y": 5}
    dilated = window | {"dilation_rate_x": 6, "dilation_rate_y": 7}
    for kind, keywords in [
        (mps.MPSCNNPoolingAverage, window),
        (mps.MPSCNNPoolingL2NormGradient, window),
        (mps.MPSCNNDilatedPoolingMax, dilated),
    ]:
        kernel = kind(device=device, **keywords)
        assert {name: getattr(kernel, name) for name in keywords} == keywords

    descriptor = mps.MPSImageDescriptor("float16", width=3, height=4, feature_channels=5)
    assert mps.MPSImage(device=device, image_descriptor=descriptor).array.shape == (1, 4, 3, 5)
    assert mps.MPSMatrix(device=device, descriptor=mps.MPSMatrixDescriptor(2, 3)).columns == 3
    buffer = device.make_buffer(length=12)
    mps.MPSVector(buffer=buffer, offset=4, descriptor=mps.MPSVectorDescriptor(2)).array[:] = 7
    assert buffer.contents().view(np.float32).tolist() == [0, 7, 7]
    with pytest.raises(tw.ArgumentError, match=r"one of source, device; got \['source', 'device'"):
        mps.MPSImage(np.ones((2, 2)), device=device)
