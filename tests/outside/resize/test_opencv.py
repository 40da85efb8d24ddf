"""Resizing under the "opencv" convention, against `cv2.resize`."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values
from tests.support.outside import require_module
from tests.support.pooling import pick
from tests.support.resizing import assert_agrees, random_sizes, sampled_result

cv2 = require_module("cv2")

PROBLEMS = 100
FLAGS = {
    "INTER_NEAREST": {"mode": "nearest"},
    "INTER_LINEAR": {"mode": "linear"},
    "INTER_CUBIC": {"mode": "cubic"},
    "INTER_AREA": {"antialias": True},
}


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int16"])
@pytest.mark.parametrize("flag", FLAGS)
def test_random_images(flag, dtype, rng):
    for number in range(PROBLEMS):
        before, after = random_sizes(rng, 2, 70)
        if flag == "INTER_AREA":  # see docs/resize.md for how it enlarges by other factors
            after, before = np.sort([before, after], 0).tolist()
            after = pick(rng, after, after, [2 * before[0], 4 * before[1]])
        x = any_values(rng, tw.TensorSpec((*before, pick(rng, 2, 3, 4)), dtype))
        expected = cv2.resize(x, after[::-1], interpolation=getattr(cv2, flag))

        operation = tw.Resize(x, after, axes=(0, 1), convention="opencv", **FLAGS[flag])

        assert_agrees(sampled_result(number, operation, x, 25), expected, operation)


@pytest.mark.parametrize("flag", ["INTER_NEAREST", "INTER_LINEAR", "INTER_CUBIC"])
def test_random_scales(flag, rng):
    for number in range(PROBLEMS):
        x = rng.standard_normal(rng.integers(10, 40, 2), np.float32)
        fy, fx = rng.choice([0.3, 0.7, 0.75, 1.1, 1.5, 2.5], 2).tolist()
        expected = cv2.resize(x, None, fx=fx, fy=fy, interpolation=getattr(cv2, flag))

        operation = tw.Resize(
            x, scales=(fy, fx), layout="spatial", convention="opencv", **FLAGS[flag]
        )

        assert_agrees(sampled_result(number, operation, x, 25), expected, operation)
