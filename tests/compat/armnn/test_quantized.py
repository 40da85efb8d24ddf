"""Quantised tensors, on numbers that can be checked by eye."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.compat.armnn as ann
from tests.support.armnn_networks import Layer, Typed, build, optimize, run_network

BYTES = Typed("QAsymmS8", 0.5, 3)
PAIRS = {"PoolType": "PoolingAlgorithm_Average", "PoolWidth": 2, "PoolHeight": 1}
AVERAGE = Layer("Pooling2d", PAIRS | {"StrideX": 2, "StrideY": 1})
X = np.array([3, 4, 3, 2, 5, 6, 127, 127], np.int8).reshape(1, 1, 1, 8)  # 0.5, -0.5, 2.5, 124 steps


def test_halves_round_away_from_zero_before_the_offset_is_added():
    assert run_network(ann, X, [AVERAGE], BYTES).ravel().tolist() == [4, 2, 6, 127]


def test_the_model_of_a_network_rounds_them_alike_and_can_be_saved(tmp_path):
    optimized, _ = optimize(ann, build(ann, X.shape, [AVERAGE], BYTES)[0])

    optimized.to_model().save(tmp_path / "pool.twm")

    outputs = tw.load_model(tmp_path / "pool.twm").run({"input_0": X})
    assert outputs["output_0"].ravel().tolist() == [4, 2, 6, 127]


@pytest.mark.parametrize("kind", ["Average", "L2"])
def test_a_saved_model_sums_a_window_in_arm_nns_order(kind, rng, tmp_path):
    """With this scale, the float32 rounding of each partial sum decides the ties."""
    scale, x = np.float32(0.1), rng.integers(0, 128, (1, 1, 2, 4000), np.int8)
    window = {"PoolType": f"PoolingAlgorithm_{kind}", "PoolHeight": 2, "StrideX": 2, "StrideY": 1}
    layer = Layer("Pooling2d", PAIRS | window)
    network, _ = build(ann, x.shape, [layer], Typed("QAsymmS8", float(scale)))
    cells = [x[0, 0, row, column::2] * scale for row in (0, 1) for column in (0, 1)]
    real = sum(cells) / 4 if kind == "Average" else np.sqrt(sum(c * c for c in cells) / 4)

    optimize(ann, network)[0].to_model().save(tmp_path / "pool.twm")

    y = tw.load_model(tmp_path / "pool.twm").run(x)["output_0"]
    np.testing.assert_array_equal(y.ravel(), np.floor(np.float64(real / scale) + 0.5))


def test_a_pad_holds_a_stored_integer():
    pad = Layer("Pad", {"PadList": [(1, 0)], "PadValue": -7.0}, typed=Typed("QAsymmS8", 0.25, 0))

    assert run_network(ann, np.int8([5]), [pad], BYTES).tolist() == [-7, 4]


def test_a_convolution_sums_exactly():
    """The first half of the sum is past 2**24 when the second starts to cancel it."""
    x, signs = np.full((1, 1, 1, 4001), 255, np.uint8), np.repeat([127, 1, -127], [2000, 1, 2000])
    weights = signs.astype(np.int8).reshape(x.shape), Typed("QSymmS8", 1.0)
    members = {"StrideX": 1, "StrideY": 1, "BiasEnabled": True, "DataLayout": "DataLayout_NHWC"}
    layer = Layer("Convolution2d", members, [weights, (np.int32([-55]), Typed("Signed32", 1.0))])

    assert run_network(ann, x, [layer], Typed("QAsymmU8", 1.0)).item() == 200


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (Typed("QAsymmU8", 0.0), "positive and finite"),
        (Typed("QAsymmU8", -1.0), "positive and finite"),
        (Typed("QAsymmU8", np.inf), "positive and finite"),
        (Typed("QAsymmU8", 1.0, 256), "from 0 to 255, got 256"),
        (Typed("QSymmS8", 1.0), "must be Float32 or"),
    ],
)
def test_a_wrong_scale_offset_or_type_is_refused_with_its_reason(typed, message):
    with pytest.raises(RuntimeError, match=message):
        optimize(ann, build(ann, X.shape, [AVERAGE], typed)[0])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((1.0, 0.02, 128, "int32"), 178),
        ((1.0, 0.02, 128, "int8"), 127),
        ((-1.0, 0.02, 128, "int8"), 78),
        ((1.0, 0.02, -20, "uint8"), 30),
        ((1.0, -0.02, 3, "int8"), -47),
        ((1e6, 0.003, 7, "int32"), 333_333_344),
        ((3e9, 1.0, -2 * 10**9, "int32"), 10**9),
    ],
)
def test_a_number_is_quantised_with_any_offset_and_either_sign_of_scale(arguments, expected):
    assert ann.quantize(*arguments) == expected


def test_a_number_is_dequantised_with_any_offset():
    assert ann.dequantize(178, 0.02, 128, "int32") == 1
    assert ann.dequantize(100, 0.25, 128, "int8") == -7
    assert ann.dequantize(2**31 - 1, 1.0, -1, "int32") == 2**31


@pytest.mark.parametrize(("value", "scale"), [(np.nan, 1), (1, np.nan), (1, 0)])
def test_a_number_without_a_quantised_value_is_refused(value, scale):
    with pytest.raises(RuntimeError, match="has no quantised value at scale"):
        ann.quantize(value, scale, 0, "int8")
