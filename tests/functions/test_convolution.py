"""Convolutions that other libraries have got wrong."""

import contextlib
import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from tests.functions.test_inputs import OnlyDLPack
from tests.support.checks import assert_matches_reference, relative_error, small_integers
from tests.support.guards import untouched_bytes
from tests.support.problems import three_directions
from tilewright import TensorSpec, reference
from tilewright.cpu.engine import CpuEngine
from tilewright.runtime.arrays import view_as


def signal(*values):
    return np.array([[values]], np.float32)


def test_gaps_between_strided_windows_are_written():
    out = signal(*[np.nan] * 4)
    tw.conv_backward_data(signal(3, 5), signal(2), out.shape, stride=2, out=out)
    np.testing.assert_array_equal(out, signal(6, 0, 10, 0))


def test_several_input_sizes_share_an_output_size():
    def gradient(size):
        return tw.conv_backward_data(signal(1, 10), signal(1, 2, 3), (1, 1, size), stride=2)

    np.testing.assert_array_equal(gradient(5), signal(1, 2, 13, 20, 30))
    np.testing.assert_array_equal(gradient(6), signal(1, 2, 13, 20, 30, 0))
    with pytest.raises(tw.ShapeError, match="2 outputs need a size of 5 to 6"):
        gradient(7)


def test_a_window_larger_than_the_input_is_named():
    with pytest.raises(tw.ShapeError, match=r"axis 0, the window of 3 .* size 1"):
        tw.conv(signal(1), signal(1, 1, 1), stride=2)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_a_view_is_read_by_its_strides(wrap):
    y = tw.conv(signal(1, 2, 3), wrap(signal(0, 1, 2, 3)[..., ::2]))
    np.testing.assert_array_equal(y, signal(4, 6))


def test_an_empty_batch():
    x, w = np.empty((0, 1, 4), np.float32), signal(1, 2, 3)
    y = tw.conv(x, w)
    dw, dbias = tw.conv_backward_weights(y, x, w.shape, with_bias=True, out=(w * np.nan, None))

    assert y.shape == (0, 1, 2)
    assert tw.conv_backward_data(y, w, x.shape).shape == x.shape
    assert (dw.tolist(), dbias.tolist()) == ([[[0, 0, 0]]], [0])


def test_no_input_channels_leave_the_bias():
    y = tw.conv(np.empty((1, 0, 3)), np.empty((1, 0, 2)), [7])
    np.testing.assert_array_equal(y, signal(7, 7))


def test_denormal_weights_count_unless_they_are_flushed():
    x, w = signal(1, 2, 3), signal(1e-40, 2e-40)
    exact = w[..., 0] * x[..., :-1] + w[..., 1] * x[..., 1:]
    try:
        tw.set_flush_denormals(True)
        assert not tw.conv(x, w).any()
        assert (w * 2).all(), "the caller's own arithmetic must not change"
    finally:
        tw.set_flush_denormals(False)
    np.testing.assert_array_equal(tw.conv(x, w), exact)


@contextlib.contextmanager
def at_most_bytes(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "window",
    [
        {"dilation": 2**32, "padding": "same"},
        {"dilation": 2**48, "padding": 2**48},
        {"stride": 2**48},
        {"stride": 2**32, "padding": 2**32},
        {"padding": ((2**40, -(2**40)), (1, 1))},
    ],
    ids=str,
)
@pytest.mark.parametrize(("channels", "order"), [(1, "C"), (16, "channels_last")])
def test_absurd_windows_give_the_right_result_in_little_memory(window, channels, order, rng):
    x, w = TensorSpec((2, channels, 5, 6), order=order), TensorSpec((channels, channels, 3, 3))
    for operation in three_directions(x, w, **window):
        arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
        with at_most_bytes(20 << 20):
            plan = tw.plan(operation)
            assert plan.scratch_bytes < tw.get_threads() * 20 << 20, plan
        [wanted] = reference.evaluate(operation, *arrays)
        np.testing.assert_allclose(plan.compile()(*arrays), wanted, atol=1e-3, err_msg=str(plan))


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 3])
def test_every_channel_count(groups, cpu, rng):
    for channels in range(1, 66):
        x = TensorSpec((1, groups * channels, 3, 4), order="channels_last")
        w = TensorSpec((groups * channels, channels, 2, 2))
        plan = tw.plan(tw.Conv(x, w, groups=groups, algorithm="direct"), cpu)

        assert_matches_reference(plan, small_integers(rng, x), small_integers(rng, w))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["C", "channels_last"])
def test_offsets_past_two_to_the_31_bytes(order, rng):
    """Only a few rows of x hold data, so its other pages are never really allocated."""
    spec, window = TensorSpec((1, 16, 8401, 4400), order=order), {"stride": (8, 1)}
    x = view_as(spec, untouched_bytes(spec.nbytes))
    w, rows = small_integers(rng, TensorSpec((16, 16, 1, 2))), np.array([0, 4000, 8400])
    x[:, :, rows] = sample = small_integers(rng, TensorSpec((1, 16, len(rows), 4400)))
    assert x.nbytes > 2**31

    y = tw.conv(x, w, **window)
    dw = tw.conv_backward_weights(y, x, w.shape, **window)
    dx = tw.conv_backward_data(y, w, x.shape, **window)

    exact = {"algorithm": "reference", "engine": CpuEngine()}  # even where a GPU is the default
    dy = tw.conv(sample, w, **exact)
    assert relative_error(y[:, :, rows // 8], dy) < 5e-6
    assert relative_error(dw, tw.conv_backward_weights(dy, sample, w.shape, **exact)) < 5e-6
    dx_sample = tw.conv_backward_data(dy, w, sample.shape, **exact)
    assert relative_error(dx[:, :, rows], dx_sample) < 5e-6


@pytest.mark.parametrize("stride", [(1.0, 1.0), (True, True), 1.0, True])
def test_a_repeated_call_does_not_let_an_equal_value_of_another_type_through(stride):
    x, w = np.ones((1, 1, 4, 4), np.float32), np.ones((1, 1, 3, 3), np.float32)
    for valid in (1, (1, 1)):
        tw.conv(x, w, stride=valid)
    with pytest.raises(tw.ArgumentError, match="stride"):
        tw.conv(x, w, stride=stride)
