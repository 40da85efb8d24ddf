import itertools

import numpy as np
import pytest

import tilewright as tw
from tilewright.compat import mps

AXES = {"Column": 1, "Row": 2, "FeatureChannels": 3}
FORMULAS = {"Min": np.min, "Max": np.max, "Mean": np.mean, "Sum": np.sum}
POSITIONS = {"ArgumentMin": np.argmin, "ArgumentMax": np.argmax}
KERNELS = [
    *itertools.product(["Image"], ["Row", "Column"], FORMULAS),
    *itertools.product(["NN"], AXES, FORMULAS),
    *itertools.product(["NN"], ["FeatureChannels"], POSITIONS),
]


@pytest.mark.parametrize(("family", "axis", "kind"), KERNELS)
def test_a_region_is_reduced_to_the_origin_of_clip_rect(family, axis, kind, device, rng):
    kernel = getattr(mps, f"MPS{family}Reduce{axis}{kind}")(device)
    formula = (FORMULAS | POSITIONS)[kind]
    x = rng.integers(-3, 4, (3, 6, 7, 5)).astype(np.float32)  # with many ties

    np.testing.assert_allclose(kernel(x), formula(x, AXES[axis], keepdims=True), rtol=1e-6)

    kernel.offset = (1, 1, 1)
    kernel.clip_rect_source = mps.MTLRegionMake3D(2, 1, 1, 100, 4, 2)
    kernel.clip_rect = mps.MTLRegion((1, 2, 0), mps.MPSRectNoClip.size)
    result = formula(x[1:3, 1:5, 2:], AXES[axis], keepdims=True)
    expected = np.full((3, 8, 8, 6), 77, np.float32)
    y = expected.copy()
    count, height, width, channels = result.shape
    expected[:count, 2 : 2 + height, 1 : 1 + width, :channels] = result

    np.testing.assert_allclose(kernel(x, out=y), expected, rtol=1e-6)


def test_pixels_outside_a_small_clip_rect_stay(device):
    kernel = mps.MPSImageReduceRowSum(device)
    kernel.clip_rect = mps.MTLRegionMake2D(1, 0, 2, 2)

    y = kernel(np.ones((3, 4)), out=np.zeros((3, 3)))

    np.testing.assert_array_equal(y, [[0, 4, 0], [0, 4, 0], [0, 0, 0]])


def test_the_scalar_weight(device, rng):
    kernel, x = mps.MPSNNReduceFeatureChannelsSum(device), rng.standard_normal((2, 3, 9))
    kernel.weight, kernel.source_feature_channel_offset = -0.25, 4

    np.testing.assert_allclose(kernel(x), -0.25 * x[..., 4:].sum(-1, keepdims=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_image_of_weights(dtype, device, rng):
    x = rng.standard_normal((4, 5, 6)).astype(dtype)
    w = rng.choice([0, 0.5, 3, np.finfo(dtype).smallest_subnormal], (5, 5, 6)).astype(dtype)
    w[..., 0], w[2, 2] = 1, 0
    sums = (x[:3, 1:].astype(float) * w[2:, :4]).sum(-1, keepdims=True)

    def run(kernel):
        kernel.primary_source_clip_rect = mps.MTLRegionMake2D(1, 0, 9, 3)
        kernel.secondary_source_clip_rect = mps.MTLRegionMake2D(0, 2, 4, 9)
        return kernel(x, w)

    plain = run(mps.MPSNNReduceFeatureChannelsAndWeightsSum(device))
    counted = run(mps.MPSNNReduceFeatureChannelsAndWeightsSum(device, True))
    mean = run(mps.MPSNNReduceFeatureChannelsAndWeightsMean(device))

    counts = np.count_nonzero(w[2:, :4], -1, keepdims=True)
    np.testing.assert_allclose(plain, sums, atol=2e-6)
    np.testing.assert_allclose(counted, sums / np.maximum(counts, 1), atol=2e-6)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(mean, sums / w[2:, :4].sum(-1, keepdims=True), atol=2e-6)


def test_weights_broadcast(device, rng):
    x, w = rng.standard_normal((2, 3, 4)), rng.standard_normal((1, 1, 4))
    kernel = mps.MPSNNReduceFeatureChannelsAndWeightsSum(device)

    np.testing.assert_allclose(kernel(x, w)[..., 0], x @ w[0, 0])
    with pytest.raises(tw.ShapeError, match="does not broadcast"):
        kernel(x, w[..., :3])


def test_an_empty_region_and_a_small_destination_are_refused(device):
    kernel, x = mps.MPSNNReduceRowMean(device), np.ones((3, 4), np.float32)

    with pytest.raises(tw.ShapeError, match=r"\(1, 3, 1\), which does not fit"):
        kernel(x, out=np.zeros((1, 3), np.float32))
    kernel.clip_rect_source = mps.MTLRegionMake2D(4, 0, 2, 2)
    with pytest.raises(tw.ShapeError, match="holds no pixel"):
        kernel(x)


def test_eight_bit_pixels_stand_for_numbers_from_0_to_1(device):
    x = np.array([[0, 51, 255], [10, 11, 14]], np.uint8)
    mean, total = mps.MPSImageReduceRowMean(device), mps.MPSImageReduceRowSum(device)

    np.testing.assert_allclose(total(x), [[1.2], [35 / 255]], rtol=1e-6)
    np.testing.assert_array_equal(total(x, out=np.zeros((2, 1), np.uint8)), [[255], [35]])
    np.testing.assert_array_equal(mean(x, out=np.zeros((2, 1), np.uint8)), [[102], [12]])
