"""Uses of operators that ONNX's own cases are too small for, beside ONNX Runtime."""

import numpy as np
import pytest

from tests.support.networks import assert_agrees_with_onnxruntime
from tests.support.onnx_files import one_operator


def assert_agrees(operator, x, *constants, **options):
    model = one_operator(operator, x, *constants, version=19, **options)
    assert_agrees_with_onnxruntime(model, x, f"{operator} {options}")


UNUSUAL_ACTIVATIONS = {
    "activations": [
        "HardSigmoid",
        "ScaledTanh",
        "Softplus",
        "Sigmoid",
        "ThresholdedRelu",
        "Affine",
    ],
    "activation_alpha": [0.3, 1.5, 0.1, 0.4],
    "activation_beta": [0.4, 0.7, -0.1],
}


@pytest.mark.parametrize(
    ("operator", "gates", "attributes"),
    [
        ("RNN", 1, {}),
        ("RNN", 1, {"activations": ["Relu", "Softsign"], "clip": 0.7}),
        ("GRU", 3, {}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("GRU", 3, {"clip": 0.5, "activations": ["HardSigmoid", "Elu", "Sigmoid", "LeakyRelu"]}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"clip": 0.4}),
        ("LSTM", 4, {"input_forget": 1}),
        ("LSTM", 4, {"peepholes": True}),
        ("LSTM", 4, {"peepholes": True, "input_forget": 1, "clip": 0.6}),
        ("LSTM", 4, UNUSUAL_ACTIVATIONS),
    ],
)
def test_sequences_of_several_lengths_in_both_directions(operator, gates, attributes, rng):
    def random(*shape):
        return rng.standard_normal(shape, np.float32) / 2

    width, states = gates * 9, [random(2, 3, 9) for _ in range(1 + (operator == "LSTM"))]
    weights = random(2, width, 4), random(2, width, 9), random(2, 2 * width)
    attributes = {"direction": "bidirectional", "hidden_size": 9, **attributes}

    peepholes = [random(2, 27)] if attributes.pop("peepholes", False) else []
    x, others = random(6, 3, 4), (np.int32([6, 2, 4]), *states, *peepholes)
    assert_agrees(operator, x, *weights, *others, results=1 + len(states), **attributes)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(
    "attributes",
    [
        {
            "mode": "nearest",
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": "floor",
        },
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic"},
    ],
)
def test_an_image_grows_along_one_axis_and_shrinks_along_the_other(
    attributes, is_channels_last, rng
):
    x = rng.standard_normal((2, 16, 40, 11), np.float32).transpose(0, 3, 1, 2)
    x = x if is_channels_last else x.copy()

    assert_agrees("Resize", x, None, None, np.int64([2, 11, 37, 16]), **attributes)


@pytest.mark.parametrize(("axis", "largest"), [(0, 1), (1, 1), (1, 0)])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_the_first_of_equal_values_reach_the_top(dtype, axis, largest, rng):
    x = rng.integers(-9, 9, (30, 200)).astype(dtype)

    assert_agrees("TopK", x, np.int64([17]), results=2, axis=axis, largest=largest)


def test_ceil_mode_counts_the_padding_but_not_what_lies_beyond_it(rng):
    x = rng.standard_normal((1, 2, 12, 12, 12), np.float32)
    window = {"kernel_shape": [3] * 3, "strides": [3] * 3, "dilations": [2] * 3, "pads": [1] * 6}

    assert_agrees("AveragePool", x[..., :10], ceil_mode=1, count_include_pad=1, **window)
