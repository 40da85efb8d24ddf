"""`tw.conv_transpose_backward`, as it is called, against the reference."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans, normal, small_integers
from tests.support.types import dtype_named, spec_named
from tilewright import reference
from tilewright.operations.windows import PADDING_MODES
from tilewright.planning.lookup import CPU

SIGNALS, IMAGES = ((2, 4, 7), (4, 3, 3)), ((2, 4, 5, 6), (4, 3, 3, 2))
# The shapes of x and w, and the keywords.
LAYERS = {
    "doubling": (*IMAGES, {"stride": 2, "padding": 1, "output_padding": 1}),
    "same": (*IMAGES, {"stride": (3, 2), "padding": "same"}),
    "gaps between windows": (*SIGNALS, {"stride": 5, "output_padding": 4}),
    "uneven padding": (*SIGNALS, {"stride": 2, "padding": [(3, -2)]}),
    "groups": (*IMAGES, {"groups": 2, "dilation": (1, 2)}),
    "depthwise": ((2, 4, 7), (4, 1, 3), {"groups": 4, "stride": 2}),
    "output padding of a stride": (*SIGNALS, {"dilation": 2, "output_padding": 1}),
    "and of more": (*SIGNALS, {"stride": 2, "dilation": 6, "output_padding": 5, "padding": 1}),
    "channels last": ((2, 5, 6, 4), (3, 2, 3, 4), {"layout": "nhwc", "weights_layout": "hwio"}),
    "spatial": ((5, 6), (3, 2), {"layout": "spatial", "stride": 2}),
    "volume": ((1, 2, 3, 2, 4), (2, 3, 2, 2, 2), {"stride": 2}),
    **{
        mode: (*SIGNALS, {"padding_mode": mode, "padding": 2, "dilation": 4, "output_padding": 3})
        for mode in PADDING_MODES
    },
}


def arrays_for(rng, x, w, **window):
    """dy, x and w, in whole numbers."""
    forward = tw.ConvTranspose(tw.TensorSpec(x), tw.TensorSpec(w), **window)
    return [small_integers(rng, s) for s in (forward.outputs["y"], *forward.inputs.values())]


@pytest.mark.parametrize("name", LAYERS)
def test_both_gradients_are_exact_adjoints_of_the_forward_call(name, rng):
    *shapes, window = LAYERS[name]
    dy, x, w = arrays = arrays_for(rng, *shapes, **window)
    operation = tw.ConvTransposeBackward(*arrays, algorithm="direct", **window)

    dx, dw = gradients = tw.conv_transpose_backward(*arrays, algorithm="direct", **window)

    assert tw.plan(operation).name != "reference"
    for actual, right in zip(gradients, reference.evaluate_stored(operation, *arrays), strict=True):
        np.testing.assert_array_equal(actual, right, strict=True)
    y = tw.conv_transpose(x, w, algorithm="reference", **window)
    assert np.vdot(dy, y) == np.vdot(dx, x) == np.vdot(dw, w)


def test_gradients_pass_back_through_the_bias_and_the_post_ops(rng):
    dy, x, w = arrays_for(rng, *SIGNALS, stride=2)
    bias, gate = np.float32([-4.5, 0.5, 6.5]), small_integers(rng, dy[0])
    window = {"stride": 2, "algorithm": "direct"}
    slope = (tw.conv_transpose(x, w, bias, **window) > 0) * gate

    post_ops = ["relu", tw.post.multiply(gate)]
    gradients = tw.conv_transpose_backward(dy, x, w, bias, post_ops=post_ops, **window)

    plain = tw.conv_transpose_backward(dy * slope, x, w, **window)
    for actual, right in zip(gradients, plain, strict=True):
        np.testing.assert_array_equal(actual, right)


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
def test_the_fast_algorithms(algorithm, rng):
    data, w = tw.TensorSpec((1, 8, 8, 8), order="channels_last"), tw.TensorSpec((8, 8, 3, 3))
    operation = tw.ConvTransposeBackward(data, data, w, padding=1, algorithm=algorithm)
    plan = tw.plan(operation)

    assert plan.algorithm == algorithm
    assert_matches_reference(plan, *(normal(rng, spec) for spec in (data, data, w)), error=1e-5)


@pytest.mark.parametrize("post_ops", [(), "tanh"], ids=["plain", "tanh"])
@pytest.mark.parametrize("type_name", ["float64", "float16", "bfloat16"])
def test_nothing_is_rounded_between_the_steps(type_name, post_ops, rng):
    specs = [spec_named(type_name, shape) for shape in ((2, 3, 9), *SIGNALS)]
    operation = tw.ConvTransposeBackward(*specs, post_ops=post_ops, algorithm="direct")
    plan, error = kernel_plans(operation, CPU)[0], 1e-14 if type_name == "float64" else 2e-6

    assert {spec.dtype for spec in operation.outputs.values()} == {dtype_named(type_name)}
    assert_matches_reference(plan, *(normal(rng, spec) for spec in specs), error=error)


def test_an_int32_bias_counts_steps_as_in_the_forward_call():
    x = w = tw.Quantized(np.ones((1, 1, 1), np.int8), 0.5)
    dx, _ = tw.conv_transpose_backward([[[1]]], x, w, np.int32([3]), post_ops="square")

    assert dx.item() == 2 * tw.conv_transpose(x, w, np.int32([3])).item() * 0.5 == 1


@pytest.mark.parametrize(("name", "other"), [("dx", "dw"), ("dw", "dx")])
def test_a_gradient_may_be_asked_for_alone(name, other, rng):
    arrays = arrays_for(rng, *SIGNALS)
    wanted = getattr(tw.conv_transpose_backward(*arrays, algorithm="direct"), name)
    out = np.full_like(wanted, np.nan)

    alone = tw.conv_transpose_backward(*arrays, algorithm="direct", results=name, out=out)

    assert getattr(alone, name) is out and getattr(alone, other) is None
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize("post_ops", [(), "square"], ids=["plain", "square"])
def test_a_primitive_with_open_orders_and_prepared_weights(post_ops, rng):
    dy, x, w = arrays = arrays_for(rng, *SIGNALS)
    specs = (tw.TensorSpec(array.shape, order="any") for array in arrays)
    operation = tw.ConvTransposeBackward(*specs, post_ops=post_ops, algorithm="direct")
    primitive = tw.plan(operation, constant=("w",)).compile()

    gradients = primitive(dy, x, primitive.prepare("w", w))

    for actual, right in zip(gradients, reference.evaluate(operation, *arrays), strict=True):
        np.testing.assert_array_equal(actual, right)


@pytest.mark.parametrize("shapes", [((0, 4, 7), (4, 3, 3)), ((2, 4, 7), (4, 0, 3))])
def test_an_empty_dy_gives_gradients_of_zero(shapes, rng):
    gradients = tw.conv_transpose_backward(*arrays_for(rng, *shapes))
    for gradient, shape in zip(gradients, shapes, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros(shape, np.float32), strict=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stride": 2}, tw.ShapeError, r"dy has shape \(2, 3, 9\), .* gives \(2, 3, 15\)"),
        ({"x": np.ones((2, 5, 7))}, tw.ShapeError, "x has 5 channels .* expect 4"),
        ({"bias": np.ones(4)}, tw.ShapeError, r"bias has shape \(4,\), but needs \(3,\)"),
        ({"post_ops": tw.post.add(np.ones(7))}, tw.ShapeError, r".* not broadcast .* \(2, 3, 9\)"),
        ({"output_padding": 1}, tw.ArgumentError, "output_padding .* must be below the stride"),
        ({"results": "dbias"}, tw.ArgumentError, "results must be one of 'dx', 'dw'"),
        ({"out": np.ones((2, 4, 7), "f")}, tw.ArgumentError, "out needs an array for each of 2"),
    ],
)
def test_mistakes_are_named(options, error, message, rng):
    arrays = dict(zip(("dy", "x", "w"), arrays_for(rng, *SIGNALS), strict=True))
    with pytest.raises(error, match=f"^conv_transpose_backward: {message}"):
        tw.conv_transpose_backward(**arrays | options)


def test_an_algorithm_that_cannot_serve_says_so(rng):
    arrays = arrays_for(rng, (2, 4, 5, 6), (4, 3, 1, 1))
    with pytest.raises(tw.UnsupportedError, match=r"^conv_transpose_backward.*winograd"):
        tw.conv_transpose_backward(*arrays, algorithm="winograd")
