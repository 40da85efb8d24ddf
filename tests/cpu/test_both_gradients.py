"""`conv_backward`: both gradients in one pass over dy, or one after the other."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.balance import planned_for
from tests.support.checks import assert_matches_reference, kernel_plans, normal, small_integers
from tests.support.convolutions import HOST
from tests.support.types import spec_named
from tilewright.planning.lookup import CPU

# The shapes of x and w, the keywords, and the kernel that can take both gradients.
LAYERS = {
    "pointwise": ((3, 19, 13, 11), (37, 19, 1, 1), {}, "direct"),
    "pointwise, narrowing": ((2, 70, 9, 23), (5, 70, 1, 1), {}, "direct"),
    "strided, in groups": ((2, 6, 21, 18), (40, 3, 3, 3), {"stride": 2, "groups": 2}, "direct"),
    "depthwise": ((2, 83, 17, 19), (83, 1, 3, 3), {"groups": 83}, "depthwise"),
    "strided depthwise": ((3, 20, 15, 34), (20, 1, 3, 3), {"groups": 20, "stride": 2}, "depthwise"),
    "multiplied, on a signal": ((2, 9, 301), (18, 1, 5), {"groups": 9}, "depthwise"),
}


def gradients_of(x, w, options, dtype="float32", order="channels_last"):
    options = {"padding": w[-1] // 2, "algorithm": "direct", **options}
    dy = tw.Conv(tw.TensorSpec(x), tw.TensorSpec(w), **options).outputs["y"].shape
    specs = [spec_named(dtype, shape, order=order) for shape in (dy, x, w)]
    return tw.ConvBackward(*specs, **options)


def in_one_pass(plans, kernel):
    return next(plan for plan in plans if plan.name == f"{kernel}, in one pass")


@pytest.mark.parametrize("name", LAYERS)
def test_one_pass_is_exact_on_whole_numbers(name, cpu, rng):
    *layer, kernel = LAYERS[name]
    operation = gradients_of(*layer)
    arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
    assert_matches_reference(in_one_pass(cpu.plans(operation), kernel), *arrays)


@pytest.mark.parametrize(("name", "dtype"), [("pointwise", "float64"), ("depthwise", "bfloat16")])
def test_one_pass_in_other_types(name, dtype, rng):
    *layer, kernel = LAYERS[name]
    operation = gradients_of(*layer, dtype)
    arrays = [normal(rng, spec) for spec in operation.inputs.values()]
    error = 1e-14 if dtype == "float64" else 2e-6
    assert_matches_reference(in_one_pass(CPU.plans(operation), kernel), *arrays, error=error)


@pytest.mark.parametrize(
    "options", [{"padding": 0}, {"padding_mode": "reflect"}, {"algorithm": "winograd"}], ids=str
)
def test_other_layers_take_two_convolutions(options, rng):
    operation = gradients_of((2, 5, 9, 8), (7, 5, 3, 3), options, order="C")
    plan = kernel_plans(operation, CPU)[0]

    assert "one pass" not in plan.name
    assert_matches_reference(plan, *(normal(rng, s) for s in operation.inputs.values()), error=1e-5)


@pytest.mark.parametrize(
    ("w", "groups", "kernel"), [((96, 24, 1, 1), 1, "direct"), ((24, 1, 3, 3), 24, "depthwise")]
)
def test_one_pass_has_the_bits_of_two_calls_on_any_threads(w, groups, kernel, rng):
    operation = gradients_of((2, 24, 56, 56), w, {"groups": groups})
    dy, x, weights = (
        np.moveaxis(np.moveaxis(normal(rng, s), 1, -1).copy(), -1, 1)
        for s in operation.inputs.values()
    )
    dx = tw.conv_backward_data(dy, weights, x.shape, **operation._window)
    dw = tw.conv_backward_weights(dy, x, w, **operation._window)

    for threads in (1, 64):
        plan = in_one_pass(planned_for(threads, operation, HOST), kernel)
        for actual, right in zip(plan.compile()(dy, x, weights), (dx, dw), strict=True):
            np.testing.assert_array_equal(actual, right)


def test_a_dy_of_the_wrong_shape_is_named():
    with pytest.raises(tw.ShapeError, match=r"^conv_backward: dy has shape \(1, 4, 8\)"):
        tw.conv_backward(np.ones((1, 4, 8)), np.ones((1, 3, 8)), np.ones((4, 3, 3)))


def test_bytes_whose_sums_could_overflow_int32_are_summed_in_floats():
    filters = 70_000
    dy, x = (tw.Quantized(np.full((1, n, 2), 255, np.uint8), 1) for n in (filters, 1))
    w = tw.Quantized(np.full((filters, 1, 1), -128, np.int8), 1)

    dx, dw = tw.conv_backward(dy, x, w)

    np.testing.assert_allclose(dx, filters * 255 * -128, rtol=1e-4)
    np.testing.assert_array_equal(dw, 2 * 255**2)
