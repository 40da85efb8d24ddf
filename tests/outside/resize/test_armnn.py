"""Resizing under the "armnn" convention, against Arm NN itself."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.support.armnn import call_with_real_armnn
from tests.support.armnn_networks import Layer, Typed, run_network
from tests.support.checks import any_values
from tests.support.pooling import pick
from tests.support.resizing import assert_agrees, random_sizes, sampled_result

PROBLEMS = 200
METHODS = {"nearest": "ResizeMethod_NearestNeighbor", "linear": "ResizeMethod_Bilinear"}


def layers(y_shape, mode, coordinates, layout):
    size = y_shape[2:] if layout == "nchw" else y_shape[1:3]
    members = {
        "TargetHeight": size[0],
        "TargetWidth": size[1],
        "Method": METHODS[mode],
        "DataLayout": f"DataLayout_{layout.upper()}",
        "AlignCorners": coordinates == "align_corners",
        "HalfPixelCenters": coordinates == "half_pixel",
    }
    return [Layer("Resize", members, shape=y_shape)]


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_random_descriptors(dtype, rng):
    operations, calls = [], []
    for _ in range(PROBLEMS):
        (before, after), layout = random_sizes(rng, 2, 60), pick(rng, "nchw", "nhwc")
        x = any_values(
            rng, tw.TensorSpec((1, 2, *before) if layout == "nchw" else (1, *before, 2), dtype)
        )
        coordinates = pick(rng, None, "half_pixel", "align_corners")
        keywords = {"mode": pick(rng, *METHODS), "coordinates": coordinates, "layout": layout}
        typed = Typed("QAsymmU8", 0.1, int(rng.integers(256))) if dtype == "uint8" else None
        given = tw.Quantized(x, *typed[1:]) if typed else x
        operations.append(tw.Resize(given, after, convention="armnn", **keywords))
        calls.append((x, layers(operations[-1].outputs["y"].shape, **keywords), typed))

    results = call_with_real_armnn(run_network, calls)

    for number, (operation, (x, *_), y) in enumerate(zip(operations, calls, results, strict=True)):
        actual = sampled_result(number, operation, x, 20)
        assert_agrees(actual, y.reshape(actual.shape), operation)


def test_halves_round_away_from_the_zero_point(rng):
    q = rng.integers(0, 256, (1, 2, 9, 20), np.uint8)
    call = (q, layers((1, 2, 18, 40), "linear", None, "nchw"), Typed("QAsymmU8", 0.25, 100))

    (expected,) = call_with_real_armnn(run_network, [call])

    y = tw.resize(tw.Quantized(q, 0.25, 100), (18, 40), convention="armnn")
    assert_array_equal(y.q.ravel(), expected.ravel())
