"""The MKL-DNN interface against the real oneDNN, on seeded random problems."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright.compat.mkldnn as dnn
from tests.outside.mkldnn import peer
from tests.support.mkldnn import (
    CPU,
    DATA_FORMATS,
    TYPES,
    Convolution,
    Pooling,
    attributes,
    md,
    run,
    sampled,
    submit,
)
from tests.support.pooling import pick
from tilewright.compat.mkldnn import memory

FUNCTIONS = [kind.name for kind in dnn.algorithm if kind.name.startswith("eltwise")]


def whole_numbers(rng, shape, data_type="f32", limit=3):
    low = 0 if data_type == "u8" else -limit
    return rng.integers(low, limit + 1, shape).astype(TYPES[data_type])


def test_convolution_and_its_gradients(onednn_process, rng):
    for number in range(60):
        problem = Convolution.random(rng, is_plain=number >= 8)
        dims = problem.src, problem.weights, problem.dst
        x, w, dy, bias = (whole_numbers(rng, shape) for shape in (*dims, problem.dst[1:2]))
        hint = problem.forward(bias="f32")
        for_data = problem.backward(dnn.convolution_backward_data, hint=hint)
        for_weights = problem.backward(dnn.convolution_backward_weights, bias="f32", hint=hint)

        ours = [
            *run(dnn.convolution_forward, sampled(hint, number, 15), x, w, bias),
            *run(dnn.convolution_backward_data, sampled(for_data, number, 15), dy, w),
            *run(dnn.convolution_backward_weights, sampled(for_weights, number, 15), x, dy),
        ]

        theirs = onednn_process.call(peer.convolution, dims, problem.window, x, w, bias, dy)
        for actual, wanted in zip(ours, theirs, strict=True):
            assert_array_equal(actual, wanted, err_msg=str(problem))


@pytest.mark.parametrize("source", ["f32", "u8", "s8"])
def test_output_scales_and_post_ops(source, onednn_process, rng):
    """The scales are sixty-fourths, so that no result depends on the order of the arithmetic."""
    for number in range(30):
        problem, is_float = Convolution.random(rng, is_plain=True), source == "f32"
        result, bias_type = (pick(rng, "f32", "s32", "s8", "u8") for _ in range(2))
        types = ("f32",) * 4 if is_float else (source, "s8", result, bias_type)
        shapes = problem.src, problem.weights, problem.dst, problem.dst[1:2]
        x, w, old, bias = map(whole_numbers, [rng] * 4, shapes, types, (40, 20, 100, 100))
        if source == "s8":  # without VNNI, oneDNN halves these weights and loses their last bit
            w &= ~1
        scales = (rng.integers(1, 20, bias.shape) / 64).astype(np.float32)
        function = pick(rng, "eltwise_relu", "eltwise_bounded_relu", "eltwise_linear")
        entries = [(0.5,), (2.0, function, pick(rng, 0.25, 8), 1.0)]
        entries = [entry for entry in entries if rng.random() < 0.6]
        pd = problem.forward(types[:3], types[3], attributes(2, scales, entries))

        (y,) = run(dnn.convolution_forward, sampled(pd, number, 15), x, w, bias, old=old)

        arguments = problem.window, x, w, bias, old, scales, entries
        wanted = onednn_process.call(peer.fused_convolution, *arguments)
        assert_array_equal(y, wanted, err_msg=f"{problem} {types} {entries}")


@pytest.mark.parametrize("algorithm", list(peer._POOLINGS))
def test_pooling_and_its_gradient(algorithm, onednn_process, rng):
    for number in range(40):
        problem = Pooling.random(rng, algorithm, is_plain=number >= 3)
        data_type = "f32" if number % 2 == 0 else pick(rng, "u8", "s8", "s32")
        x, dy = (whole_numbers(rng, dims, data_type, 9) for dims in (problem.src, problem.dst))
        hint = problem.forward(data_type)

        y, *workspace = run(dnn.pooling_forward, sampled(hint, number, 21), x)
        ours = [y]
        if data_type == "f32":
            pd = sampled(problem.backward(hint), number, 21)
            ours += run(dnn.pooling_backward, pd, dy, *workspace)

        window = problem.strides, problem.kernel, problem.padding_l, problem.padding_r
        theirs = onednn_process.call(peer.pooling, algorithm, window, x, dy)
        for actual, wanted in zip(ours, theirs, strict=True):
            assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5, err_msg=f"{problem} {data_type}")


def test_batch_normalization_and_its_gradient(onednn_process, rng):
    for number in range(40):
        flags, rank = number % 8, pick(rng, 0, 1, 2, 2, 3)
        dims = (4, pick(rng, 1, 3, 16), *rng.integers(1, 5, rank).tolist())
        data = md(dims, "f32", pick(rng, *DATA_FORMATS[rank][:3]) if rank else "nc")
        x, dy = rng.standard_normal((2, *dims), np.float32)
        mean, variance, *weights = rng.uniform(0.2, 1, (4, dims[1])).astype(np.float32)
        given = [mean, variance] if flags & dnn.use_global_stats else []
        scaled = [weights] if flags & dnn.use_scale_shift else []
        forward, backward = dnn.batch_normalization_forward, dnn.batch_normalization_backward
        hint = forward.primitive_desc(forward.desc(dnn.forward_training, data, 0.01, flags), CPU)
        desc = backward.desc(dnn.backward, data, data, 0.01, flags)
        pd = backward.primitive_desc(desc, CPU, hint)

        y, *others = run(forward, sampled(hint, number, 15), x, *given, *scaled)
        statistics, workspace = (given, others) if given else (others[:2], others[2:])
        dx, *sums = run(backward, sampled(pd, number, 15), x, *statistics, dy, *scaled, *workspace)

        arguments = flags, 0.01, x, dy, mean, variance, weights
        theirs = onednn_process.call(peer.normalization, *arguments)
        ours = y, *statistics, dx, *(sums[0] if sums else ())
        for actual, wanted in zip(ours, theirs, strict=True):
            assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, err_msg=str(desc))


@pytest.mark.parametrize("algorithm", FUNCTIONS)
def test_eltwise_and_its_gradient(algorithm, onednn_process, rng):
    x, dy = rng.standard_normal((2, 3, 40), np.float32) * 2
    x[0, :2] = 0, 1.5  # the corners
    if algorithm == "eltwise_sqrt":  # oneDNN 3 no longer gives 0 for the others
        x = abs(x) + 0.1
    data, numbers = md(x.shape, "f32", "nc"), (1.5, -0.25)
    desc = dnn.eltwise_forward.desc(dnn.forward, algorithm, data, *numbers)
    hint = dnn.eltwise_forward.primitive_desc(desc, CPU)
    desc = dnn.eltwise_backward.desc(algorithm, data, data, *numbers)
    pd = dnn.eltwise_backward.primitive_desc(desc, CPU, hint)

    ours = *run(dnn.eltwise_forward, hint, x), *run(dnn.eltwise_backward, pd, x, dy)

    theirs = onednn_process.call(peer.eltwise, algorithm, *numbers, x, dy)
    if algorithm == "eltwise_bounded_relu":  # oneDNN 3's clip passes the gradient at its limit
        theirs[1][0, 1] = 0
    assert_allclose(ours, theirs, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("name", ["relu", "linear"])  # oneDNN 3 has no others for integers
def test_eltwise_of_integers(name, onednn_process):
    x, function = np.arange(-128, 128, dtype=np.int8), f"eltwise_{name}"
    desc = dnn.eltwise_forward.desc(dnn.forward_inference, function, md(x.shape, "s8", "x"), 1.5, 2)

    (y,) = run(dnn.eltwise_forward, dnn.eltwise_forward.primitive_desc(desc, CPU), x)

    assert y.tolist() == onednn_process.call(peer.eltwise_inference, function, 1.5, 2, x).tolist()


@pytest.mark.parametrize("data_type", ["s32", "s8", "u8"])
def test_a_reorder_rounds_and_saturates(data_type, onednn_process):
    x = np.arange(-300, 300, 0.25, np.float32)
    pds = (memory.primitive_desc(md(x.shape, each, "x"), CPU) for each in ("f32", data_type))

    (y,) = run(dnn.reorder, dnn.reorder.primitive_desc(*pds), x)

    assert_array_equal(y, onednn_process.call(peer.converted, x, TYPES[data_type]))


def test_formats_lie_alike(onednn_process, rng):
    arrays = {}
    for name in memory.format.__members__.keys() - {"any"}:
        letters = sorted(set(name.lower()) - set("0123456789"), key="gnoicdhwx".index)
        dims = [{"c": 19, "o": 19, "i": 17, "g": 3, "w": 3}.get(letter, 2) for letter in letters]
        arrays[name] = 1 + np.arange(np.prod(dims), dtype=np.float32).reshape(dims)

    theirs = onednn_process.call(peer.in_formats, arrays)

    assert len(theirs) > 80
    for name, wanted in sorted(theirs.items()):
        array = arrays[name]
        plain = ["x", "nc", "ncw", "nchw", "ncdhw", "goidhw"][array.ndim - 1]
        target = memory((md(array.shape, "f32", name), CPU))
        submit(dnn.reorder(memory((md(array.shape, "f32", plain), CPU), array), target))
        assert_array_equal(target.get_data_handle().ravel(), wanted, err_msg=name)
