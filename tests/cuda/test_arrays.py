"""Arrays that are already on a GPU: the ways in and out, `out=`, and mixed devices."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import tilewright as tw
from tests.support.gpu.driver import LEGACY, PER_THREAD
from tests.support.gpu.lending import Lent, LentByInterface, LentUnversioned, taken
from tests.support.guards import guarded

X = np.arange(-12, 12, dtype=np.float32).reshape(2, 3, 4)
OTHER_STREAM = 0x7F00


def own(array=X):
    """Tilewright's copy on the GPU."""
    return tw.elementwise(Lent(array), ())


@pytest.mark.parametrize("lend", [Lent, LentUnversioned])
def test_arrays_come_and_go_without_a_copy(bindings, lend):
    x = lend(X.copy())
    y = tw.elementwise(x, "relu")
    assert (y.device, y.shape, y.dtype) == ("cuda:0", X.shape, X.dtype)
    assert x.streams == [1]  # the legacy default stream
    seen = taken(y)
    assert seen.ctypes.data in bindings.allocations and len(bindings.allocations) == 1
    assert not [call for call in bindings.calls if "Memcpy" in call]
    np.testing.assert_array_equal(seen, np.maximum(X, 0))


def test_a_lender_gets_its_array_back_only_when_the_kernels_are_done(bindings):
    x = X.copy()
    y, loan = tw.elementwise(Lent(x), "abs"), weakref.ref(x)
    assert not bindings.pending
    del x
    assert loan() is None
    np.testing.assert_array_equal(y.to_numpy(), abs(X))


@pytest.mark.parametrize("stream", [2, OTHER_STREAM])
def test_a_consumers_stream_waits_and_the_host_does_not(bindings, stream):
    seen = taken(tw.elementwise(own(), "abs"), stream)
    assert bindings.pending and np.isnan(seen).all()
    bindings.finish(stream)
    np.testing.assert_array_equal(seen, abs(X))


@pytest.mark.parametrize("stream", [None, 1, -1])
def test_the_same_stream_or_none_needs_no_event(bindings, stream):
    taken(own(), stream)
    assert "cuEventRecord" not in bindings.calls


@pytest.mark.parametrize("stream", [0, -2, 1.0, True])
def test_streams_that_dlpack_forbids(bindings, stream):
    with pytest.raises(ValueError, match="stream must be"):
        own().__dlpack__(stream=stream)


def test_a_consumer_keeps_the_memory_and_its_stream_is_awaited_before_reuse(bindings):
    seen = taken(own(), OTHER_STREAM)
    gc.collect()
    address, other = seen.ctypes.data, own(-X)
    assert other._address != address
    np.testing.assert_array_equal(seen, X)
    del seen
    assert "cuCtxSynchronize" not in bindings.calls
    assert own()._address == address
    assert "cuCtxSynchronize" in bindings.calls


def test_only_an_explicit_request_copies_to_the_host(bindings):
    y = own(X.T)
    assert y.strides == y.to_numpy().strides == X.T.strides
    with pytest.raises(tw.DTypeError, match=r"\.to_numpy\(\)"):
        np.asarray(y)
    with pytest.raises(tw.DTypeError, match=r"\.to_numpy\(\)"):
        pickle.dumps(y)
    with pytest.raises(BufferError):
        y.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(BufferError):
        y.__dlpack__(dl_device=(2, 1))
    np.testing.assert_array_equal(np.from_dlpack(y, device="cpu"), X.T)


def test_one_primitive_takes_any_strides_and_addresses_in_place(bindings):
    primitive = tw.plan(tw.Elementwise(Lent(X), "abs"), "cuda").compile()
    shifted = guarded(tw.TensorSpec((X.size + 1,)), at_end=False)[1:].reshape(X.shape)
    shifted[...] = X
    for x in X, shifted, X[::-1, :, ::-1], np.asfortranarray(X), np.broadcast_to(X[0], X.shape):
        bindings.calls.clear()
        np.testing.assert_array_equal(primitive(Lent(x)).to_numpy(), abs(x))
        assert bindings.calls.count("cuLaunchKernel") == 1


def test_other_arrays_are_converted_on_the_gpu(bindings):
    w, bias = np.arange(6).reshape(2, 3, 1), np.array([1, 2], np.float16)
    y = tw.conv(Lent(X), Lent(w), Lent(bias), post_ops=tw.post.multiply(2))
    np.testing.assert_array_equal(y.to_numpy(), 2 * tw.conv(X, w, bias))


def test_quantised_arrays_stay_on_the_gpu(bindings):
    q = tw.elementwise(Lent(X), (), quantize=(0.5, 3, "int8"))
    y = tw.pool(tw.Quantized(Lent(q.q.to_numpy()), 0.5, 3), "max", 2)
    assert y.scale == 0.5
    np.testing.assert_array_equal(tw.elementwise(y, ()).to_numpy(), X[..., 1::2])


def test_out_may_be_an_input_or_overlap_one(bindings):
    x = Lent(X.copy())
    assert tw.elementwise(x, "abs", out=x) is x and not bindings.allocations
    np.testing.assert_array_equal(x.array, abs(X))
    row = np.arange(3000, dtype=np.float32)
    tw.elementwise(Lent(row[:-1]), (), out=Lent(row[1:]))
    np.testing.assert_array_equal(row[1:], np.arange(2999))


def test_a_bad_out_is_refused_and_nothing_is_written(bindings):
    zeros, frozen = np.zeros(X.shape, np.float32), np.zeros(X.shape, np.float32)
    frozen.flags.writeable = False
    repeating = np.lib.stride_tricks.as_strided(zeros, X.shape, (0, 16, 4))
    for out, message in [
        (Lent(frozen), "read-only"),
        (Lent(zeros[:1]), "out has shape"),
        (Lent(zeros.view(np.float16)[..., ::2]), "out has type"),
        (Lent(repeating), "overlaps itself"),
        (zeros, r"x lies on cuda:0, but out\[0\] in the host's memory"),
    ]:
        with pytest.raises(tw.Error, match=message):
            tw.elementwise(Lent(X), "abs", out=out)
    with pytest.raises(tw.ArgumentError, match="overlap each other"):
        tw.moments(Lent(X), 0, out=(Lent(zeros[0]), Lent(zeros[0])))
    with pytest.raises(tw.ArgumentError, match="must lie on cuda:0 too"):
        tw.reduce(Lent(X), "sum", out=zeros[0, 0, 0, ...])
    assert "cuLaunchKernel" not in bindings.calls and not zeros.any()


def test_arrays_choose_their_gpu(bindings):
    for engine in None, "cuda", "cuda:1":
        assert tw.elementwise(Lent(X, 1), "abs", engine=engine).device == "cuda:1"
    assert tw.elementwise(Lent(X), "abs").device == "cuda:0"
    assert not bindings.contexts


def test_mixed_devices_are_named(bindings):
    w = np.ones((2, 3, 1), np.float32)
    primitive = tw.plan(tw.Conv(X, w), "cuda").compile()
    for call, message in [
        (lambda: tw.conv(Lent(X), w), "conv: x lies on cuda:0, but w in the host's memory"),
        (lambda: tw.conv(X, Lent(w)), "w lies on cuda:0, but x in the host's memory"),
        (lambda: tw.conv(Lent(X), Lent(w, 1)), "x lies on cuda:0, but w on cuda:1"),
        (lambda: tw.conv(Lent(X), Lent(w), engine="cpu"), "on cuda:0, but the engine is cpu"),
        (lambda: tw.conv(Lent(X), Lent(w), engine="cuda:1"), "but the engine is cuda:1"),
        (lambda: primitive(Lent(X), w.tolist()), "but w in the host's memory"),
        (lambda: primitive(Lent(X, 1), Lent(w, 1)), "on cuda:1, but the engine is cuda:0"),
        (lambda: tw.plan(tw.Conv(X, w)).compile()(Lent(X), w), "x lies on cuda:0, but is needed"),
    ]:
        with pytest.raises(tw.ArgumentError, match=message):
            call()
    with pytest.raises(tw.ShapeError, match="was planned with"):
        primitive(Lent(X[:1]), Lent(w))


def test_arrays_that_kernels_cannot_read(bindings):
    class Refusing(Lent):
        def __dlpack__(self, **options):
            raise BufferError("it needs a gradient")

    class Confused(Lent):
        def __dlpack__(self, **options):
            return self.array.__dlpack__()

    for x, message in [
        (Refusing(X), "it needs a gradient"),
        (Confused(X), "exports device type 1"),
        (Lent(X.astype(np.complex64)), "real numbers"),
        (Lent(np.zeros(17, np.uint8)[1:].view(np.float32)), "no multiple of an element's size"),
    ]:
        with pytest.raises(tw.DTypeError, match=message):
            tw.elementwise(x, "abs")


def test_empty_arrays_and_single_numbers(bindings):
    empty = np.zeros((0, 3), np.float32)
    assert tw.elementwise(Lent(empty), "abs").to_numpy().shape == (0, 3)
    assert tw.reduce(Lent(empty), "sum", 0).to_numpy().tolist() == [0, 0, 0]
    assert tw.pad(empty, (1, 0), value=2, engine="cuda").tolist() == [[2, 2, 2]] * 2
    assert tw.elementwise(tw.reduce(Lent(X), "min"), "abs").to_numpy() == 12


@pytest.mark.parametrize("x", [X, X[::-1, 1:, ::2], X.T], ids=["dense", "strided", "transposed"])
def test_an_array_with_only_the_cuda_array_interface_is_used_in_place(bindings, x):
    lent, out = LentByInterface(bindings, x, 1), LentByInterface(bindings, np.zeros_like(x), 1)
    primitive = tw.plan(tw.Elementwise(lent, "square"), "cuda:1").compile()

    assert tw.elementwise(lent, "abs", out=out) is out
    np.testing.assert_array_equal(out.array, abs(x))
    primitive(lent, out=out)
    np.testing.assert_array_equal(out.array, x**2)
    assert not bindings.allocations and not [call for call in bindings.calls if "Memcpy" in call]
    assert tw.elementwise(lent).device == "cuda:1"


def test_quantised_and_empty_arrays_by_the_interface(bindings):
    q = tw.Quantized(LentByInterface(bindings, X.astype(np.int8)), 0.5)
    np.testing.assert_array_equal(tw.elementwise(q).to_numpy(), X / 2)
    assert tw.elementwise(LentByInterface(bindings, X[:0], data=(0, False))).shape == (0, 3, 4)


@pytest.mark.parametrize("stream", [2, OTHER_STREAM])
def test_the_stream_that_the_interface_names_is_awaited(bindings, stream):
    x, out = np.zeros_like(X), np.zeros_like(X)
    queued = bindings.streams[LEGACY if stream == PER_THREAD else stream].pending
    queued.append(lambda: np.copyto(x, X))
    bindings.streams[99].pending.append(lambda: out.fill(7))

    lent = LentByInterface(bindings, x, stream=stream)
    tw.elementwise(lent, "abs", out=LentByInterface(bindings, out, stream=99))

    assert not bindings.pending
    np.testing.assert_array_equal(out, abs(X))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": X}, "it has a mask"),
        ({"typestr": ">f4"}, "byte-swapped"),
        ({"typestr": "<c8"}, "real numbers|no multiple"),
        ({"stream": 0}, "its stream is 0"),
        ({"strides": (48, 16, 2)}, r"strides \(48, 16, 2\) are no multiples"),
        ({"data": (64, False)}, "finds no GPU at address 0x40"),
        ({"data": (X.ctypes.data, True)}, "out is read-only"),
    ],
)
def test_interfaces_that_kernels_cannot_use(bindings, changes, message):
    lent = LentByInterface(bindings, X, **changes)
    with pytest.raises(tw.Error, match=message):
        tw.elementwise(lent, "abs", out=lent)
    assert "cuLaunchKernel" not in bindings.calls
