"""Engines, memory, reorders and streams."""

import array

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.compat.mkldnn as dnn
from tests.support.mkldnn import CPU, attributes, holding, md, offsets, run, submit, values_of
from tilewright.compat.mkldnn import engine, memory, reorder, stream

DIMS = (2, 3, 4, 5)
X = np.arange(120, dtype=np.float32).reshape(DIMS)


def mpd(format, data_type="f32", dims=DIMS):
    return memory.primitive_desc(md(dims, data_type, format), CPU)


def test_engines():
    assert engine(engine.kind.cpu, 0) == engine("any") == CPU == engine.query(mpd("nchw"))
    assert engine.get_count(engine.cpu) == 1
    with pytest.raises(dnn.error, match="index 0; got 1"):
        engine(engine.cpu, 1)
    if not engine.get_count(engine.gpu):
        with pytest.raises(tw.UnsupportedError, match="cuda"):
            engine(engine.gpu, 0)


def test_descriptors_compare_by_how_their_data_lies():
    assert mpd("nchw") == mpd(memory.oihw) and hash(mpd("nchw")) == hash(mpd("oihw"))
    assert mpd("nchw") not in (mpd("nhwc"), mpd("nchw", "s32"), mpd("nchw", dims=(2, 3, 5, 4)))
    assert (mpd("nchw", "u8").get_size(), mpd("nChw8c").get_size()) == (120, 2 * 8 * 20 * 4)
    data = mpd("nhwc").desc().data
    assert (data.ndims, data.dims, data.data_type) == (4, DIMS, memory.data_type.f32)
    assert data.format is memory.format.nhwc


def test_a_memory_lies_in_the_array_that_it_is_given():
    pixels = np.ascontiguousarray(X.transpose(0, 2, 3, 1))
    arena = np.append(pixels, [1, 2]).astype(np.float32)
    handles = pixels, pixels.transpose(0, 3, 1, 2), pixels.reshape(40, 3), arena
    for handle in (*handles, memoryview(pixels.tobytes()), array.array("f", pixels.ravel())):
        held = memory(((DIMS, memory.f32, memory.nhwc), CPU), handle)

        assert_array_equal(held.get_data_handle(), pixels)
        assert np.shares_memory(held.get_data_handle(), np.asarray(handle))


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: md(DIMS, "f32", "nc"), tw.ShapeError, "nc has 2 axes"),
        (lambda: md(DIMS, "f64"), tw.ArgumentError, "data_type must be"),
        (lambda: md(DIMS, "f32", "NCHW"), tw.ArgumentError, "format must be"),
        (lambda: md((2, -1)), tw.ShapeError, "at least 0"),
        (lambda: md(()), tw.ShapeError, "1 to 6"),
        (lambda: md((1 << 30, 1 << 30)), tw.ShapeError, "16 TiB"),
        (lambda: mpd("any"), tw.ArgumentError, "no layout yet"),
        (lambda: memory(md(DIMS, "f32", "nchw")), tw.ArgumentError, r"\(desc, engine\)"),
        (lambda: memory(mpd("nchw"), X.astype(float)), tw.DTypeError, "float64"),
        (lambda: memory(mpd("nchw"), X.tolist()), tw.DTypeError, "must be an array"),
        (lambda: memory(mpd("nchw"), X[:1]), tw.ShapeError, "needs 120 elements"),
        (lambda: memory(mpd("nhwc"), X), tw.ShapeError, r"shape \(2, 4, 5, 3\)"),
        (lambda: memory(mpd("nchw"), X[..., ::-1]), tw.ShapeError, "does not lie"),
        (lambda: reorder(X, memory(mpd("nhwc"))), tw.ArgumentError, "wraps an array"),
        (lambda: reorder(memory(mpd("nchw"))), tw.ArgumentError, "reorder"),
        (lambda: reorder.primitive_desc(mpd("nchw"), mpd("x", dims=[120])), tw.ShapeError, "dims"),
        (lambda: stream().submit([mpd("nchw")]), tw.ArgumentError, "list of primitives"),
    ],
)
def test_mistakes_are_named(make, kind, message):
    with pytest.raises(kind, match=message) as caught:
        make()

    assert isinstance(caught.value, dnn.error)
    assert caught.value.status == dnn.status.invalid_arguments


@pytest.mark.parametrize("name", ["nhwc", "nChw8c", "OIhw4i16o4i", "IOhw8o16i2o"])
def test_a_reorder_there_and_back(name):
    there, back = holding(mpd(name)), holding(mpd("nchw"))
    first = reorder(memory(mpd("nchw"), X), there)

    submit(first, reorder(dnn.primitive.at(first, 0), back))

    wanted = np.zeros(there.get_data_handle().size)  # the padding too
    wanted[offsets(mpd(name).desc())] = X
    assert_array_equal(there.get_data_handle().ravel(), wanted)
    assert_array_equal(back.get_data_handle(), X)


@pytest.mark.parametrize(
    ("mode", "rounding"), [("round_nearest", np.rint), ("round_down", np.floor)]
)
def test_a_reorder_scales_accumulates_rounds_and_saturates(mode, rounding):
    scales = np.arange(-5, 7).reshape(1, 3, 4, 1) / 2
    attr = attributes(0b110, scales.ravel(), [(2.0,)], mode)
    pd = reorder.primitive_desc(mpd("nchw"), mpd("nChw8c", "s8"), attr)

    (y,) = run(reorder, pd, X, old=X % 7)

    assert_array_equal(y, rounding(X * scales + 2 * (X % 7)).clip(-128, 127))


def test_wide_integers_are_copied_exactly():
    x = X.astype(np.int32) + (2**31 - 200)

    (y,) = run(reorder, reorder.primitive_desc(mpd("nchw", "s32"), mpd("nhwc", "s32")), x)

    assert_array_equal(y, x)


def test_primitives_follow_a_new_handle():
    source, target = memory(mpd("nchw"), None), memory(mpd("nhwc"))
    copy = reorder(source, target)
    assert source.get_data_handle() is None
    with pytest.raises(dnn.error, match="reorder: input has no data"):
        submit(copy)

    for x in (X, -X):
        source.set_data_handle(x)
        submit(copy)
        assert_array_equal(values_of(target), x)


def test_a_read_only_array_is_never_written():
    fixed, free = memory(mpd("nchw"), X.tobytes()), memory(mpd("nhwc"))
    copy = reorder(fixed, free)
    submit(copy)
    with pytest.raises(dnn.error, match="output lies in a read-only array"):
        reorder(free, fixed)

    free.set_data_handle(X.tobytes())

    with pytest.raises(dnn.error, match="output lies in a read-only array"):
        submit(copy)


@pytest.mark.parametrize("kind", [stream.kind.eager, stream.lazy])
def test_streams(kind):
    total, ones = memory(mpd("nchw")), memory(mpd("nchw"), np.ones_like(X))
    pd = reorder.primitive_desc(mpd("nchw"), mpd("nchw"), attributes(entries=[(1,)]))
    increment, count = reorder(pd, ones, total), total.get_data_handle()

    running = stream(kind).submit([ones, increment]).submit([increment])
    assert count.max() == (2 if kind is stream.eager else 0)
    assert running.wait() and running.wait() and count.max() == 2
    assert running.rerun().wait() and count.max() == 4
    assert running.submit([increment]).rerun().wait() and count.max() == 6


def test_copy_constructors():
    pd = mpd("nhwc")
    desc = dnn.eltwise_forward.desc(dnn.forward, dnn.eltwise_relu, pd.desc())
    data, attr = memory(pd), attributes(entries=[(0.5,)])
    handles = CPU, stream(), attr, attr.get_post_ops(), data, reorder(data, memory(pd))

    for original in (pd, pd.desc(), desc, *handles):
        assert type(original)(original) == original
    assert memory.desc(pd.desc().data) == pd.desc()
    with pytest.raises(dnn.error, match=r"must be a memory\.primitive_desc"):
        memory(pd.desc())


def test_a_copy_of_a_primitive_descriptor_keeps_its_plan_and_outlives_the_original():
    with reorder.primitive_desc(mpd("nchw"), mpd("nhwc")) as original:
        twin, name = reorder.primitive_desc(original), original.impl_info_str()
        assert twin == original
        assert original.next_impl()

    assert twin.impl_info_str() == name
    with pytest.raises(dnn.error, match="closed"):
        reorder.primitive_desc(original)
