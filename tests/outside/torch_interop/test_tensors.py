"""Tensors given straight to the functions and the original interfaces, which use DLPack."""

import pytest

import tilewright as tw
import tilewright.compat.mkldnn as dnn
from tests.support.mkldnn import CPU, md, submit
from tilewright.compat import mps


def test_a_negation_that_is_only_a_flag_is_not_lost(torch):
    lazy = torch.tensor([1 + 2j, 3 - 4j]).conj().imag
    assert lazy.is_neg()

    assert tw.elementwise(lazy, ()).tolist() == [-2, 4]
    with pytest.raises(tw.DTypeError, match="out must be an array to write in"):
        tw.elementwise(torch.ones(2), (), out=lazy)
    assert lazy.tolist() == [-2, 4]


WRITERS = {
    "function": lambda x, out: tw.elementwise(x, "abs", out=out),
    "in place": lambda x, out: tw.elementwise(out, "abs", out=out),
    "primitive": lambda x, out: tw.plan(tw.Elementwise(x, "abs")).compile()(x, out=out),
    "second result": lambda x, out: tw.moments(x[None], 0, out=(None, out)),
    "quantised": lambda x, out: tw.elementwise(x, out=tw.Quantized(out, 1)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_autograd_notices_that_a_saved_tensor_was_written(torch, writer):
    w = torch.ones(4, requires_grad=True)
    saved = torch.full((4,), -2, dtype=torch.int8 if writer == "quantised" else torch.float32)
    loss = (w * saved).sum()

    WRITERS[writer](torch.ones(2), saved[::2])

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reading_a_tensor_or_refusing_it_leaves_its_version(torch):
    x = torch.ones(2)
    tw.elementwise(x, "abs")
    with pytest.raises(tw.ShapeError):
        tw.plan(tw.Pad(x, 1)).compile()(x, out=x)
    assert x._version == 0


def test_out_may_be_an_inference_tensor(torch):
    with torch.inference_mode():
        out = torch.zeros(2)
        assert tw.elementwise(-torch.ones(2), "abs", out=out).tolist() == [1, 1]


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_mps_raises_the_version_of_an_image_when_it_is_written(torch, is_wrapped):
    device, x, y = mps.default_device(), torch.ones(2, 2), torch.zeros(2, 2)
    commands = device.make_command_queue().make_command_buffer()
    images = map(mps.MPSImage, (x, y)) if is_wrapped else (x, y)

    mps.MPSCNNPoolingMax(device, 1, 1).encode(commands, *images)
    assert y._version == 0  # autograd may yet save it
    commands.commit()

    assert (x._version, y._version) == (0, 1)


@pytest.mark.parametrize("computes", [False, True])
def test_mps_raises_the_versions_of_the_matrices_and_vectors_that_it_writes(torch, computes):
    device = mps.default_device()
    x, y, dx, other_dx = (torch.ones(3, 2) for _ in range(4))
    mean, variance, dgamma, dbeta = (torch.ones(2) for _ in range(4))
    forward = mps.MPSMatrixBatchNormalization(device)
    forward.compute_statistics = computes
    gradient = mps.MPSMatrixBatchNormalizationGradient(device)
    commands = device.make_command_queue().make_command_buffer()

    forward(x, mean, mps.MPSVector(variance), out=y)
    gradient(x, x, mean, variance, out=other_dx)
    gradient.encode(commands, x, x, mean, variance, None, None, mps.MPSMatrix(dx), dgamma, dbeta)
    commands.commit()

    assert [tensor._version for tensor in (y, dx, other_dx, dgamma, dbeta)] == [1] * 5
    assert (x._version, mean._version, variance._version) == (0, computes, computes)


def test_mkldnn_raises_the_version_of_the_handle_that_each_run_writes(torch):
    x, first, second = (torch.ones(4) for _ in range(3))
    source, target = (dnn.memory((md([4], format="x"), CPU), tensor) for tensor in (x, first))
    reorder = dnn.reorder(source, target)

    submit(reorder, reorder)
    target.set_data_handle(second)
    submit(reorder)

    assert (x._version, first._version, second._version) == (0, 2, 1)
