"""Convolutions that are composed of other operations: padding modes and the bias gradient."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans, small_integers
from tilewright import post, reference
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import host_caches
from tilewright.operations.windows import PADDING_MODES
from tilewright.planning.lookup import CPU

Spec = tw.TensorSpec
MODES = PADDING_MODES[1:]


def check(operation, rng, engine=CPU):
    plan = kernel_plans(operation, engine)[0]
    assert_matches_reference(plan, *(small_integers(rng, s) for s in operation.inputs.values()))


def all_four(x, w, **window):
    window = {"algorithm": "direct", **window}
    forward = tw.Conv(x, w, **window)
    y, layout = forward.outputs["y"], forward.geometry.layout
    transposed = tw.ConvTranspose(y, w, **window).outputs["y"]
    y_bias, x_bias = (Spec([layout.logical(s.shape, 1)[1]]) for s in (y, x))
    return [
        tw.Conv(x, w, y_bias, post_ops=[post.add(y), "relu"], **window),
        tw.ConvBackwardData(y, w, x.shape, post_ops=[post.multiply(x)], **window),
        tw.ConvBackwardWeights(y, x, w.shape, with_bias=True, **window),
        tw.ConvTranspose(y, w, x_bias, post_ops=[post.add(transposed), "relu"], **window),
    ]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("x", "w", "window"),
    [
        (Spec((2, 4, 7, 9)), (6, 2, 3, 3), {"padding": [(1, 2), (3, -1)], "groups": 2}),
        (Spec((2, 7, 9, 3)), (3, 3, 3, 5), {"padding": 1, "stride": 2, "layout": "nhwc"}),
        (Spec((2,)), (3,), {"padding": [(7, 4)], "dilation": 2, "layout": "spatial"}),
        (Spec((9,)), (3,), {"padding": [(-1, 0)], "dilation": 2, "layout": "spatial"}),
    ],
)
def test_all_four_convolutions_match_the_reference(mode, x, w, window, rng):
    for operation in all_four(x, Spec(w), padding_mode=mode, **window):
        check(operation, rng)


@settings(max_examples=15)
@given(
    mode=st.sampled_from(MODES),
    size=st.integers(3, 12),
    pads=st.tuples(st.integers(-1, 14), st.integers(1, 14)),
    stride=st.integers(1, 2),
)
def test_the_gradients_are_exact_adjoints(mode, size, pads, stride):
    rng = np.random.default_rng(0)
    window = {"padding": [pads], "stride": stride, "padding_mode": mode, "algorithm": "direct"}
    x, w = small_integers(rng, Spec((2, 3, size))), small_integers(rng, Spec((4, 3, 3)))
    y = tw.conv(x, w, **window)
    dy = small_integers(rng, y)

    dx = tw.conv_backward_data(dy, w, x.shape, **window)
    dw = tw.conv_backward_weights(dy, x, w.shape, **window)

    assert (y * dy).sum() == (x * dx).sum() == (w * dw).sum()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("x", "w", "window"),
    [
        (Spec((50, 60)), (5, 3), {"padding": [(4, 3), (2, -1)], "layout": "spatial"}),
        (
            Spec((2, 30, 2, 2)),
            (3, 3, 2, 2),
            {"padding": [2, (1, 0)], "stride": 2, "layout": "nhwc"},
        ),
    ],
)
def test_a_large_adjoint_computes_only_its_margins_apart(mode, x, w, window, rng):
    engine = CpuEngine(caches=host_caches()._replace(l3=1))
    for operation in all_four(x, Spec(w), padding_mode=mode, **window)[1::2]:
        assert "pad_backward, elementwise, conv_backward_data" in str(engine.plans(operation)[0])
        check(operation, rng, engine)


def test_each_plan_of_the_inner_convolution_is_offered():
    w = Spec((32, 32, 3, 3))
    inner = tw.plans(tw.Conv(Spec((2, 32, 30, 30)), w), constant="w")

    outer = tw.plans(tw.Conv(Spec((2, 32, 28, 28)), w, padding=1, padding_mode="wrap"), None, "w")

    padded = [p.name for p in outer if "steps: pad, conv" in str(p)]
    assert padded == [p.name for p in inner if p.name != "reference"]


def test_any_input_may_be_prepared(rng):
    x, w = Spec((2, 7, 9, 3)), Spec((3, 3, 3, 5))
    for operation in all_four(x, w, padding=1, stride=2, layout="nhwc", padding_mode="reflect"):
        arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
        expected = reference.evaluate(operation, *arrays)[0]
        primitive = tw.plan(operation, constant=list(operation.inputs)).compile()
        prepared = list(map(primitive.prepare, operation.inputs, arrays))
        for array in arrays:
            array[...] = np.nan

        result = primitive(*prepared)

        np.testing.assert_array_equal(result[0] if isinstance(result, tuple) else result, expected)


def test_a_huge_padding_that_is_hardly_read_is_not_made():
    x, w, far = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10, 100]]]), 2**32
    window = {"padding": far, "dilation": far, "padding_mode": "edge"}

    np.testing.assert_array_equal(tw.conv(x, w, **window), [[[311, 321, 331]]])
    with pytest.raises(tw.UnsupportedError, match="would dwarf the data"):
        tw.conv_transpose(x, w, algorithm="direct", **window)


@pytest.mark.parametrize("order", ["C", "channels_last"])
def test_the_bias_gradient_may_go_to_a_strided_result(order, rng):
    x, dy = Spec((3, 4, 8, 8), order=order), Spec((3, 19, 6, 6), order=order)
    out = (None, Spec((19,), strides=(-2,)))

    check(
        tw.ConvBackwardWeights(dy, x, (19, 4, 3, 3), with_bias=True, out=out, algorithm="direct"),
        rng,
    )


def test_a_plan_lists_the_steps_of_its_parts_too():
    x, window = Spec((2, 4, 6, 6)), {"padding": 1, "padding_mode": "edge"}

    plans = tw.plans(tw.ConvBackwardWeights(x, x, (4, 4, 3, 3), with_bias=True, **window))

    assert any("steps: pad, conv_backward_weights, reduce" in str(plan) for plan in plans)


@pytest.mark.parametrize("mode", MODES)
def test_margins_with_an_output_padding_of_a_whole_stride(mode, rng):
    window = {"dilation": 2, "output_padding": 1, "padding": 2, "padding_mode": mode}
    operation = tw.ConvTranspose(Spec((1, 2, 20, 21)), Spec((2, 3, 2, 2)), **window)
    check(operation, rng, CpuEngine(caches=host_caches()._replace(l3=1000)))
