"""Deconvolution, the inner product, LRN and softmax, against formulas that are written out here."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright.compat.mkldnn as dnn
from tests.support.mkldnn import (
    DATA_FORMATS,
    Convolution,
    attributes,
    backward_pd,
    by_definition,
    each_pd,
    forward_pd,
    holding,
    md,
    run,
    sampled,
    submit,
    values_of,
)
from tests.support.pooling import pick
from tilewright.compat.mkldnn import memory

MAPS = (2, 7, 4, 3)


def whole(rng, *shapes):
    return [rng.integers(-3, 4, shape).astype(float) for shape in shapes]


def three_passes(layer, before, tensors, after, arrays, number):
    """y, dx, dw and dbias of a layer with weights."""
    (src, weights, bias, dst), (x, w, b, dy) = tensors, arrays
    forward, for_data, for_weights = (
        getattr(dnn, f"{layer}_{name}") for name in ("forward", "backward_data", "backward_weights")
    )
    hint = forward_pd(forward, *before, *tensors, *after)
    data_pd = backward_pd(for_data, hint, *before, src, weights, dst, *after)
    weights_pd = backward_pd(for_weights, hint, *before, src, weights, bias, dst, *after)
    return [
        *run(forward, sampled(hint, number), x, w, b),
        *run(for_data, sampled(data_pd, number), dy, w),
        *run(for_weights, sampled(weights_pd, number), x, dy),
    ]


def test_a_deconvolution_is_the_adjoint_of_a_convolution(rng):
    oversized = Convolution((1, 2, 2), (3, 2, 3), (1, 3, 1), (2,), (0,), (0,), (0,))
    for number, conv in enumerate([*(Convolution.random(rng) for _ in range(11)), oversized], 1):
        dy, w, x, b = whole(rng, conv.src, conv.weights, conv.dst, conv.src[1:2])
        swap = (1, 2) if w.ndim > x.ndim else (0, 1)
        arrays, formats = (x, w.swapaxes(*swap), b, dy), (*conv.formats[:2], "x", conv.formats[2])
        tensors = [md(a.shape, "f32", format) for a, format in zip(arrays, formats, strict=True)]

        found = three_passes(
            "deconvolution", [dnn.deconvolution_direct], tensors, conv.window, arrays, number
        )

        dx, y, dw = by_definition(conv, dy, w, x)
        space = tuple(range(2, dy.ndim))
        wanted = y + np.expand_dims(b, (0, *space)), dx, dw.swapaxes(*swap), dy.sum((0, *space))
        for pair in zip(found, wanted, strict=True):
            assert_array_equal(*pair, err_msg=str(conv))


@pytest.mark.parametrize(
    ("number", "src", "formats"),
    [
        (0, (3, 5, 2, 3), ("nhwc", "any")),
        (1, (3, 5, 2, 3), ("nhwc", "oihw")),
        (2, (3, 9, 2, 3), ("nChw8c", "oIhw8i")),
        (3, (3, 5, 2, 1), ("chwn", "iohw")),
        (4, (1, 5), ("nc", "io")),
        (5, (0, 5), ("any", "any")),
        (6, (2, 1, 4), ("any", "wio")),
        (7, (2, 3, 2, 2, 3), ("ncdhw", "dhwio")),
    ],
)
def test_inner_product(number, src, formats, rng):
    x, w, b, dy = arrays = whole(rng, src, (6, *src[1:]), (6,), (src[0], 6))
    tensors = md(src, "f32", formats[0]), md(w.shape, "f32", formats[1]), md([6]), md(dy.shape)

    found = three_passes("inner_product", [], tensors, [], arrays, number)

    y = np.tensordot(x, w, [range(1, x.ndim)] * 2) + b
    wanted = y, np.tensordot(dy, w, 1), np.tensordot(dy.T, x, 1), dy.sum(0)
    for pair in zip(found, wanted, strict=True):
        assert_array_equal(*pair)


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ("any any", "nchw oihw"),
        ("nhwc any", "nhwc hwio"),
        ("any hwio", "nhwc hwio"),
        ("nChw8c any", "nChw8c oihw"),
    ],
)
def test_an_inner_product_chooses_formats_that_go_together(given, chosen):
    src, weights = (md(MAPS, "f32", format) for format in given.split())

    pd = forward_pd(dnn.inner_product_forward, src, weights, md((2, 2)), mode="forward_inference")

    assert [each.desc().format.name for each in each_pd(pd, "input_pd")] == chosen.split()


@pytest.mark.parametrize("kind", [dnn.inner_product_forward, dnn.deconvolution_forward])
def test_bytes_take_every_attribute(kind, rng):
    space = (1, 1) * (kind is dnn.deconvolution_forward)
    x, w, b, old = whole(rng, (2, 9, *space), (4, 9, *space), (4,), (2, 4, *space))
    x, scales = 80 * abs(x), np.array([0.125, 0.25, 0.5, 1])
    problem = list(map(md, (x.shape, w.shape, b.shape, old.shape), ("u8", "s8", "s32", "s8")))
    problem = [dnn.deconvolution_direct, *problem, space, (0, 0)] if space else problem
    attr = attributes(2, scales, [(2,), (1, "eltwise_relu", 0.5, 0)], "round_down")

    (y,) = run(kind, forward_pd(kind, *problem, attr=attr), x, w, b, old=old)

    wanted = (x.squeeze() @ w.squeeze().T + b) * scales + 2 * old.squeeze()
    assert_array_equal(y.squeeze(), np.floor(np.maximum(wanted, wanted / 2)).clip(-128, 127))


def test_blocked_weights_of_an_inner_product_are_kept_between_runs_but_never_go_stale():
    dims, kind = (64, 8, 2, 2), dnn.inner_product_forward
    pd = forward_pd(kind, md(dims), md(dims, "f32", "oIhw8i"), md((64, 64)))
    source = holding(pd.src_primitive_desc(), 1)
    weights, dst = memory(pd.weights_primitive_desc()), memory(pd.dst_primitive_desc())
    multiply = kind(pd, holding(pd.src_primitive_desc(), 1), weights, dst)

    for value, runs in enumerate([4, 1, 1, 3], 1):
        source.get_data_handle()[...] = value
        submit(dnn.reorder(source, weights), *[multiply] * runs)
        assert_array_equal(values_of(dst), np.full((64, 64), 32 * value))
    weights.get_data_handle()[...] = 9
    submit(multiply)
    assert_array_equal(values_of(dst), np.full((64, 64), 32 * 9))


def lrn_by_definition(x, algorithm, size, alpha, beta, k):
    """The result and the base. It takes complex numbers too."""
    axes, reach = (1,) if algorithm == "lrn_across_channels" else (2, 3), (size - 1) // 2
    sums = x * x
    for axis in axes:
        places = np.arange(x.shape[axis])
        is_near = abs(places - places[:, None]) <= reach
        sums = np.moveaxis(np.tensordot(is_near, sums, (1, axis)), 0, axis)
    base = k + alpha * sums / size ** len(axes)
    return x * base**-beta, base


def gradient(function, x, dy):
    """By a complex step along each element, which is exact to rounding."""
    steps = 1e-30j * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(function(x + step) * dy).imag.sum() * 1e30 for step in steps], x.shape)


@pytest.mark.parametrize(
    ("format", "problem"),
    [
        ("any", ("lrn_across_channels", 5, 0.5, 0.75, 2)),
        ("nChw4c", ("lrn_across_channels", 4, 2, 1.25, 1)),
        ("chwn", ("lrn_across_channels", 2**30 + 1, 2**29, 0.5, 1)),
        ("nchw", ("lrn_within_channel", 3, 1, 0.75, 1)),
    ],
)
def test_lrn(format, problem, rng):
    (algorithm, *numbers), data = problem, md(MAPS, "f32", format)
    hint = forward_pd(dnn.lrn_forward, algorithm, data, *numbers)
    pd = backward_pd(dnn.lrn_backward, hint, algorithm, data, md(MAPS), *numbers)
    x, dy = rng.standard_normal((2, *MAPS), np.float32).astype(float)
    src, diff_dst = holding(hint.src_primitive_desc(), x), holding(pd.diff_dst_primitive_desc(), dy)
    dst, base = holding(hint.dst_primitive_desc()), holding(hint.workspace_primitive_desc())
    diff_src = holding(pd.diff_src_primitive_desc())

    submit(
        dnn.lrn_forward(hint, src, base, dst),
        dnn.lrn_backward(pd, src, diff_dst, base, diff_src),
        dnn.lrn_backward(pd, src, diff_dst, diff_dst),
    )

    dx = gradient(lambda z: lrn_by_definition(z, *problem)[0], x, dy)
    wanted = *lrn_by_definition(x, *problem), dx, dx
    for held, values in zip((dst, base, diff_src, diff_dst), wanted, strict=True):
        assert_allclose(values_of(held), values, rtol=2e-6, atol=1e-6)


def test_lrn_of_halves_in_place_rounds_once(rng):
    (x,), data = whole(rng, MAPS), md(MAPS, "f16", "nhwc")
    pd = forward_pd(
        dnn.lrn_forward, "lrn_across_channels", data, 3, 1, 0.75, mode="forward_scoring"
    )
    held = holding(pd.src_primitive_desc(), x)

    submit(dnn.lrn_forward(pd, held, held))

    wanted, _ = lrn_by_definition(x, "lrn_across_channels", 3, 1, 0.75, 1)
    assert_allclose(values_of(held), wanted, rtol=2**-11 + 1e-6)


@pytest.mark.parametrize("dims", [(0, 3, 2, 2), (2, 0, 2, 2), (2, 3, 2, 0)])
def test_lrn_of_nothing(dims):
    problem = "lrn_across_channels", md(dims), md(dims), 5, 1, 0.75

    (dx,) = run(dnn.lrn_backward, backward_pd(dnn.lrn_backward, None, *problem), 0, 0, 0)

    assert dx.shape == run(dnn.lrn_forward, lrn(dims), 0)[0].shape == dims


def test_softmax_along_each_axis(rng):
    for axis in range(4):
        data, diff = (md(MAPS, "f32", pick(rng, *DATA_FORMATS[2])) for _ in "xy")
        hint = forward_pd(dnn.softmax_forward, data, axis)
        pd = backward_pd(dnn.softmax_backward, hint, diff, data, axis)
        x, dy = whole(rng, MAPS, MAPS)

        (y,) = run(dnn.softmax_forward, sampled(hint, axis), x + 500)
        (dx,) = run(dnn.softmax_backward, sampled(pd, axis), y, dy)

        def softmax(z, axis=axis):
            return np.exp(z) / np.exp(z).sum(axis, keepdims=True)

        assert_allclose(y, softmax(x), rtol=2e-6)
        assert_allclose(dx, gradient(softmax, x, dy), atol=1e-6)


def inner_product(*dims):
    return dnn.inner_product_forward.desc(dnn.forward, *map(md, dims))


def deconvolution(weights=(5, 7, 2, 2), dst=(2, 5, 8, 6), algorithm="deconvolution_direct"):
    tensors = map(md, (MAPS, weights, dst))
    return dnn.deconvolution_forward.desc(dnn.forward, algorithm, *tensors, (2, 2), (0, 0))


def lrn(dims=MAPS, size=5, data_type="f32"):
    return forward_pd(dnn.lrn_forward, "lrn_across_channels", md(dims, data_type), size, 1, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: inner_product(MAPS, (5, 84), (2, 5)), r"needs \(O, 7, 4, 3\)"),
        (lambda: inner_product((2, 3), (5, 3), (5, 2)), r"give \(2, 5\)"),
        (lambda: inner_product((2, 3), (5, 3), (4,), (2, 5)), r"bias .* needs \(5,\)"),
        (lambda: inner_product((3,), (3,), (3, 3)), "2 to 5 dims"),
        (lambda: inner_product((2, 3), (5, 3)), r"\[bias_desc\], dst_desc; got 2 memory"),
        (lambda: deconvolution(weights=(7, 5, 2, 2)), "has 7 channels, but the weights .* take 5"),
        (lambda: deconvolution(dst=(2, 4, 8, 6)), "needs 5 channels"),
        (lambda: deconvolution(dst=(2, 5, 10, 6)), r"src has dims .* give \(2, 7, 5, 3\)"),
        (lambda: deconvolution(algorithm="convolution_direct"), "one of deconvolution_direct"),
        (lambda: lrn(dims=(2, 3)), r"\(N, C, H, W\)"),
        (lambda: lrn(size=0), "local_size must be at least 1"),
        (lambda: lrn(data_type="s8"), "has type s8"),
        (lambda: dnn.lrn_forward(lrn(), None, None), r"\(src, workspace, dst\), got 2"),
        (lambda: forward_pd(dnn.softmax_forward, md(MAPS), 4), "have axes 0 to 3"),
        (lambda: forward_pd(dnn.softmax_forward, md(MAPS), -1), "at least 0"),
        (lambda: forward_pd(dnn.softmax_forward, md(MAPS, "u8"), 1), "has type u8"),
        (
            lambda: backward_pd(
                dnn.lrn_backward, lrn(), "lrn_across_channels", *[md(MAPS)] * 2, 3, 1, 1
            ),
            "it has local_size 5, not 3",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(dnn.error, match=message):
        make()
