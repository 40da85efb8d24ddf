"""Resizing under the "onnx" convention, against ONNX Runtime."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.networks import onnxruntime_outputs
from tests.support.onnx_files import one_operator
from tests.support.pooling import pick
from tests.support.resizing import assert_agrees, random_sizes, sampled_result

PROBLEMS = 150
COORDINATES = (None, "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric")
ATTRIBUTES = {
    "coordinates": "coordinate_transformation_mode",
    "nearest": "nearest_mode",
    "cubic_coefficient": "cubic_coeff_a",
}


def run_resize(x, size=None, scales=None, **keywords):
    given = np.int64([*x.shape[:2], *size]) if size else np.float32([1, 1, *scales])
    attributes = {ATTRIBUTES.get(k, k): value for k, value in keywords.items() if value is not None}
    model = one_operator("Resize", x, None, *[None] * bool(size), given, version=19, **attributes)
    return onnxruntime_outputs(model, {"x": x})["y0"]


def random_keywords(rng, mode, before, after):
    keywords = {"mode": mode, "coordinates": pick(rng, *COORDINATES), "size": after}
    if (mode, keywords["coordinates"]) == ("nearest", "half_pixel_symmetric"):
        keywords["coordinates"] = None  # its ties fall by yet other rounding errors
    if rng.random() < 0.3 and not set(before) & set(after):
        scales = np.float32((after + rng.uniform(0.1, 0.9, len(after))) / before)
        keywords |= {"size": None, "scales": scales.tolist()}
    if mode == "nearest":
        return keywords | {"nearest": pick(rng, None, "floor", "ceil", "round_prefer_ceil")}
    keywords["antialias"] = len(after) == 2 and pick(rng, False, True)
    if mode == "cubic" or keywords["antialias"]:
        keywords["exclude_outside"] = pick(rng, None, True)
    return keywords | {"cubic_coefficient": pick(rng, None, -0.5)}


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_random_attributes(mode, rng):
    for number in range(PROBLEMS):
        rank = 2 if mode == "cubic" else pick(rng, 2, 2, 3)
        before, after = random_sizes(rng, rank, 60 if rank == 2 else 12)
        x = rng.standard_normal((1, pick(rng, 1, 3), *before), np.float32)
        keywords = random_keywords(rng, mode, before, after)

        operation = tw.Resize(x, convention="onnx", **keywords)

        assert_agrees(sampled_result(number, operation, x), run_resize(x, **keywords), operation)


def test_bytes_are_within_one_when_rounded_down_as_there(rng):
    for number in range(PROBLEMS // 3):
        before, after = random_sizes(rng, 2)
        x = rng.integers(0, 256, (1, 3, *before), np.uint8)

        operation = tw.Resize(x, after, convention="onnx", rounding="down")

        y, expected = sampled_result(number, operation, x), run_resize(x, after, mode="linear")
        assert_agrees(y, expected, operation)
        assert y.size < 100 or (y == expected).mean() > 0.8
