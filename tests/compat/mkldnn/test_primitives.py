"""What the primitives compute, against formulas that are written out here."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
import tilewright.compat.mkldnn as dnn
from tests.support.fast_layer import check_contract
from tests.support.mkldnn import (
    CPU,
    Convolution,
    Pooling,
    attributes,
    by_definition,
    holding,
    md,
    run,
    sampled,
    submit,
    values_of,
)
from tests.support.types import dtype_named
from tilewright.compat.mkldnn import memory

LAYER = Convolution((2, 8, 6, 6), (16, 8, 3, 3), (2, 16, 6, 6))


def operands(problem, rng, limit=3):
    shapes = problem.src, problem.weights, problem.dst
    return [rng.integers(-limit, limit + 1, dims).astype(float) for dims in shapes]


def test_random_convolutions_in_random_formats(rng):
    # MKL-DNN divides toward zero, and so takes this window of 3 on an input of 2.
    oversized = Convolution((1, 2, 2), (3, 2, 3), (1, 3, 1), (2,), (0,), (0,), (0,))
    empty = replace(LAYER, src=(0, 8, 6, 6), dst=(0, 16, 6, 6))
    problems = [Convolution.random(rng, (1, 2, 2)) for _ in range(12)]
    for number, problem in enumerate([*problems, oversized], 1):
        x, w, dy = operands(problem, rng)
        for_data = problem.backward(dnn.convolution_backward_data)
        for_weights = problem.backward(dnn.convolution_backward_weights)

        (y,) = run(dnn.convolution_forward, sampled(problem.forward(), number), x, w)
        (dx,) = run(dnn.convolution_backward_data, sampled(for_data, number), dy, w)
        (dw,) = run(dnn.convolution_backward_weights, sampled(for_weights, number), x, dy)

        for actual, wanted in zip((y, dx, dw), by_definition(problem, x, w, dy), strict=True):
            assert_array_equal(actual, wanted, err_msg=str(problem))
    pd = empty.backward(dnn.convolution_backward_weights)
    assert not run(dnn.convolution_backward_weights, pd, 0, 0)[0].any()


@pytest.mark.parametrize(("half", "result"), [("bf16", "bf16"), ("bf16", "f32"), ("f16", "f16")])
def test_halves_are_summed_in_float32_and_rounded_once(half, result, rng):
    x, w, dy = operands(LAYER, rng, 30)
    types = half, half, result
    for_data = LAYER.backward(dnn.convolution_backward_data, types[::-1])
    for_weights = LAYER.backward(dnn.convolution_backward_weights, (half, result, half), "f32")

    (y,) = run(dnn.convolution_forward, LAYER.forward(types), x, w)
    (dx,) = run(dnn.convolution_backward_data, for_data, dy, w)
    dw, dbias = run(dnn.convolution_backward_weights, for_weights, x, dy)

    dtype = dtype_named({"bf16": "bfloat16", "f16": "float16", "f32": "float32"}[result])
    for actual, wanted in zip((y, dx, dw), by_definition(LAYER, x, w, dy), strict=True):
        assert_array_equal(actual, wanted.astype(dtype).astype(float))
    assert_array_equal(dbias, dy.sum((0, 2, 3)))


def test_int8_adds_the_bias_then_scales_sums_activates_rounds_and_saturates(rng):
    x, w, old = operands(LAYER, rng, 100)
    bias, scales = rng.integers(-5000, 5000, 16), np.arange(-8, 8) / 1024
    attr = attributes(2, scales, [(0.5,), (2, "eltwise_relu", 0.25, 0)], "round_down")
    pd = LAYER.forward(("s8", "s8", "s8"), "s32", attr)

    (y,) = run(dnn.convolution_forward, pd, x, w, bias, old=old)

    sums = by_definition(LAYER, x, w, old)[0]
    total = (sums + bias[:, None, None]) * scales[:, None, None] + old / 2
    assert_array_equal(y, np.floor(2 * np.where(total > 0, total, total / 4)).clip(-128, 127))


def test_int8_backward_data_is_exact_at_the_extremes_and_takes_scales():
    wide = Convolution((1, 2, 3, 3), (700, 2, 3, 3), (1, 700, 3, 3))
    attr = attributes(2, [1, -2])
    pd = wide.backward(dnn.convolution_backward_data, ("s32", "s8", "u8"), attr=attr)

    (dx,) = run(dnn.convolution_backward_data, pd, 255, -127)

    assert dx[0, :, 1, 1].tolist() == [scale * 700 * 9 * 255 * -127 for scale in (1, -2)]


def test_a_result_may_lie_on_an_input_but_not_on_another_result(rng):
    square = Convolution((2, 8, 6, 6), (8, 8, 3, 3), (2, 8, 6, 6))
    (x, w, dy), pd = operands(square, rng), square.forward()
    data = holding(pd.src_primitive_desc(), x)

    submit(dnn.convolution_forward(pd, data, holding(pd.weights_primitive_desc(), w), data))

    assert_array_equal(values_of(data), by_definition(square, x, w, dy)[0])
    kind = dnn.batch_normalization_forward
    pd = kind.primitive_desc(kind.desc(dnn.forward, md(square.src), 0.5), CPU)
    with pytest.raises(dnn.error, match="overlap each other"):
        submit(kind(pd, data, data, *[memory(pd.mean_primitive_desc())] * 2))


def test_weights_are_packed_once_but_never_go_stale():
    pd = LAYER.forward(mode="forward_inference")
    source = holding(memory.primitive_desc(md(LAYER.weights, "f32", "oihw"), CPU), 1)
    weights, dst = memory(pd.weights_primitive_desc()), memory(pd.dst_primitive_desc())
    load = dnn.reorder(source, weights)
    convolve = dnn.convolution_forward(pd, holding(pd.src_primitive_desc(), 1), weights, dst)

    def weight_found():
        submit(convolve, convolve, convolve)
        return dst.get_data_handle().max() / 72

    counted = {"autospec": True, "side_effect": tw.Primitive.prepare}
    with mock.patch.object(tw.Primitive, "prepare", **counted) as prepare:
        submit(load)
        assert (weight_found(), weight_found(), prepare.call_count) == (1, 1, 1)
        source.get_data_handle()[...] = 2
        submit(load)
        assert (weight_found(), prepare.call_count) == (2, 2)
        handle = weights.get_data_handle()
        for handle[...] in (3, 4):
            assert weight_found() == handle.max()


@pytest.mark.parametrize("kernel", [(3, 2), (15, 17)])
@pytest.mark.parametrize("is_read", [False, True])
def test_the_workspace_holds_positions_within_the_windows(kernel, is_read, rng):
    """The first row of windows lies on padding alone."""
    (rows, columns), dims = kernel, (1, 2, 2 * kernel[0], 2 * kernel[1])
    problem = Pooling("pooling_max", dims, (1, 2, 3, 2), kernel, kernel, (rows, 0), (0, 0))
    x, dy = rng.permutation(np.prod(dims)).reshape(dims), rng.integers(1, 9, problem.dst)
    hint = problem.forward()
    pd = problem.backward(hint)
    y, workspace = memory(hint.dst_primitive_desc()), memory(hint.workspace_primitive_desc())
    dx, copy = holding(pd.diff_src_primitive_desc()), memory(pd.workspace_primitive_desc())

    submit(
        dnn.pooling_forward(hint, holding(hint.src_primitive_desc(), x), y, workspace),
        *([dnn.reorder(workspace, copy)] if is_read else []),
        dnn.pooling_backward(
            pd, holding(pd.diff_dst_primitive_desc(), dy), copy if is_read else workspace, dx
        ),
    )

    windows = x.reshape(1, 2, 2, rows, 2, columns).swapaxes(3, 4).reshape(1, 2, 2, 2, -1)
    dtype, empty = (np.uint8, 255) if rows * columns < 255 else (np.int32, -1)
    assert workspace.get_data_handle().dtype == dtype
    assert_array_equal(values_of(workspace)[:, :, 1:], windows.argmax(-1))
    assert_array_equal(values_of(workspace)[:, :, 0], empty)
    assert_array_equal(values_of(y)[:, :, 0], np.finfo(np.float32).min)
    spread = [a.repeat(rows, 2).repeat(columns, 3) for a in (windows.max(-1), dy[:, :, 1:])]
    assert_array_equal(values_of(dx), (x == spread[0]) * spread[1])


def test_a_workspace_of_nonsense_sends_no_gradient_anywhere():
    problem = Pooling("pooling_max", (1, 2, 4), (1, 2, 2), (2,), (2,), (0,), (0,))

    (dx,) = run(dnn.pooling_backward, problem.backward(problem.forward()), 1, 200)

    assert not dx.any()


@pytest.mark.parametrize(
    ("algorithm", "data_type", "x", "wanted"),
    [
        ("pooling_avg", "u8", [1, 2, 3, 2, 5], [1, 2, 4]),
        ("pooling_avg_include_padding", "s8", [1, -2, -3, 2, 5], [0, -2, 4]),
        ("pooling_avg", "s32", [1, 2**30, 2**30 + 2, 2, 3], [1, 2**30 + 1, 2]),
        ("pooling_max", "s32", [-5, 2**30, 2**30 + 1, 2, 3], [-5, 2**30 + 1, 3]),
        ("pooling_avg", "f16", [1, 60000, 60000, 2, 3], [1, 60000, 2.5]),
    ],
)
def test_narrow_pooling_rounds_halves_to_even(algorithm, data_type, x, wanted):
    problem = Pooling(algorithm, (1, 1, 5), (1, 1, 3), (2,), (2,), (1,), (0,))

    y = run(dnn.pooling_forward, problem.forward(data_type), x)[0]

    assert y.ravel().tolist() == wanted


def test_an_average_without_its_padding_needs_data_in_each_window():
    with pytest.raises(dnn.error, match="less padding than the kernel"):
        Pooling("pooling_avg", (1, 1, 4), (1, 1, 3), (2,), (2,), (2,), (0,)).forward()


@pytest.mark.parametrize("flags", range(8))
def test_batch_normalization(flags, rng):
    is_given, is_scaled, is_fused = (flags & bit for bit in dnn.batch_normalization_flag)
    x, dy = rng.integers(-4, 5, (2, 6, 3))
    x[:, 0] = -2, -1, 0, 0, 1, 2  # without a shift, two results are exactly 0
    weights = np.array([[1, -2, 3], [0, 1, -1]] if is_scaled else [[1] * 3, [0] * 3])
    mean, variance = ([0, 1, 2], [1, 2, 3]) if is_given else (x.mean(0), x.var(0))
    data, gradient = md(x.shape, "f32", "nc"), md(x.shape)
    forward, backward = dnn.batch_normalization_forward, dnn.batch_normalization_backward
    hint = forward.primitive_desc(forward.desc(dnn.forward, data, 0.5, flags), CPU)
    inference = forward.primitive_desc(forward.desc(dnn.forward_scoring, data, 0.5, flags), CPU)
    given, scaled = [mean, variance] * bool(is_given), [weights] * bool(is_scaled)

    y, *others = run(forward, hint, x, *given, *scaled)

    z = (x - mean) / np.sqrt(np.add(variance, 0.5))
    linear = weights[0] * z + weights[1]
    passes = (linear > 0) | (not is_fused)
    assert_allclose(y, linear * passes, atol=1e-5)
    assert_array_equal(run(forward, inference, x, *given, *scaled), [y])
    assert_allclose(given or others[:2], [mean, variance], atol=1e-5)
    assert hint.mean_primitive_desc() == hint.query_mpd("src_pd" if is_given else "dst_pd", 1)
    sums = np.array([(dy * passes * z).sum(0), (dy * passes).sum(0)])
    centred = dy * passes - (not is_given) * (sums[1] + z * sums[0]) / len(x)
    for kind in (dnn.backward, dnn.backward_data):
        pd = backward.primitive_desc(backward.desc(kind, gradient, data, 0.5, flags), CPU, hint)
        workspace = others[-1:] * bool(is_fused)
        dx, *rest = run(backward, pd, x, mean, variance, dy, *scaled, *workspace)
        assert_allclose(dx, weights[0] / np.sqrt(np.add(variance, 0.5)) * centred, atol=1e-5)
        assert_allclose(rest, [sums] if is_scaled and kind is dnn.backward else [], atol=1e-5)


def test_int8_batch_normalization_with_a_post_op():
    kind, attr = dnn.batch_normalization_forward, attributes(entries=[(1, "eltwise_relu", 0, 0)])
    desc = kind.desc(dnn.forward_inference, md((4, 1), "s8", "nc"), 0, dnn.use_global_stats)

    (y,) = run(kind, kind.primitive_desc(desc, attr, CPU), [[-9], [3], [4], [99]], 1, 0.25)

    assert y.ravel().tolist() == [0, 4, 6, 127]


@pytest.mark.parametrize("data_type", ["f32", "s8"])
def test_eltwise_in_place(data_type):
    desc = dnn.eltwise_forward.desc(dnn.forward, dnn.eltwise_relu, md([3], data_type, "x"), 0.5)
    pd = dnn.eltwise_forward.primitive_desc(desc, CPU)
    data = holding(pd.src_primitive_desc(), [-6, 0, 5])

    submit(dnn.eltwise_forward(pd, data, data))

    assert values_of(data).tolist() == [-3, 0, 5]


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        ("eltwise_sqrt", [0, 0, 2, 3]),
        ("eltwise_square", [25, 9, 9, 127]),
        ("eltwise_relu", [-2, -2, 3, 12]),
    ],
)
def test_eltwise_of_integers_rounds_and_saturates(algorithm, expected):
    desc = dnn.eltwise_forward.desc(dnn.forward, algorithm, md([4], "s8", "x"), 0.5)

    (y,) = run(dnn.eltwise_forward, dnn.eltwise_forward.primitive_desc(desc, CPU), [-5, -3, 3, 12])

    assert y.tolist() == expected


def test_convolution_auto_keeps_the_accuracy_contract(rng):
    def convolve(x, w, dy):
        layer = Convolution(x.shape, w.shape, dy.shape, algorithm="convolution_auto")
        for_data, for_weights = dnn.convolution_backward_data, dnn.convolution_backward_weights
        return [
            *run(dnn.convolution_forward, layer.forward(), x, w),
            *run(for_data, layer.backward(for_data), dy, w),
            *run(for_weights, layer.backward(for_weights), x, dy),
        ]

    check_contract(rng, convolve)
