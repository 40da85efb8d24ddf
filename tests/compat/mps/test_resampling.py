"""Upsampling and the image scalers."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.mps_formulas import assert_adjoint, nans, run, shifted
from tilewright.compat import mps


def lanczos(distances, scale):
    stretched = distances * min(scale, 1)
    return np.sinc(stretched) * np.sinc(stretched / 3) * (abs(stretched) < 3)


FILTERS = {"Bilinear": lambda distances, _: np.maximum(1 - abs(distances), 0), "Lanczos": lanczos}


def resampled(x, places, weigh, edge_mode="clamp", scales=(1, 1)):
    """The samples at some rows and columns, where pixel i lies at i."""
    for axis, at, scale in zip((1, 2), places, scales, strict=True):
        pixels = np.arange(-60, 60)
        weights = weigh(pixels - at[:, None], scale)
        weights /= weights.sum(1, keepdims=True)
        if edge_mode == "zero":
            weights *= (pixels >= 0) & (pixels < x.shape[axis])
        taken = x.take(pixels, axis, mode="clip")
        x = np.moveaxis(np.tensordot(weights, taken, (1, axis)), 0, axis)
    return x


def enlarged(x, name, corners):
    if name == "Nearest":
        return x.repeat(3, 1).repeat(2, 2)
    places = [
        np.linspace(0, size - 1, size * n) if corners else (np.arange(size * n) + 0.5) / n - 0.5
        for size, n in zip(x.shape[1:3], (3, 2), strict=True)
    ]
    return resampled(x, places, FILTERS["Bilinear"])


@pytest.mark.parametrize(("name", "corners"), [("Nearest", 0), ("Bilinear", 0), ("Bilinear", 1)])
@pytest.mark.parametrize("offset", [(0, 0), (-1, 1)])
def test_upsampling_and_its_gradient(name, corners, offset, device, rng):
    kernel = getattr(mps, f"MPSCNNUpsampling{name}")(device, 2, 3, corners)
    gradient = getattr(mps, f"MPSCNNUpsampling{name}Gradient")(device, 2, 3)
    kernel.offset = offset
    x, dy = rng.random((2, 3, 4, 4), np.float32), rng.random((2, 9, 8, 4), np.float32)

    def formula(x):
        return shifted(enlarged(x, name, corners), (2 * offset[0], 3 * offset[1]), (9, 8), "zero")

    np.testing.assert_allclose(kernel(x), formula(x), atol=1e-6)
    dx = run(device, lambda commands: gradient.encode(commands, dy, x, kernel.result_state()))
    assert_adjoint(dx.array, formula, dy, rng)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("edge_mode", ["zero", "clamp"])
@pytest.mark.parametrize("transform", [None, (0.4, 1.5, -0.7, 2.25)])
@pytest.mark.parametrize("sizes", [(7, 5), (1, 12)])
def test_scalers(name, edge_mode, transform, sizes, device, rng):
    kernel, x = getattr(mps, f"MPSImage{name}Scale")(device), rng.random((1, *sizes, 4), np.float32)
    kernel.edge_mode, kernel.scale_transform = edge_mode, transform
    kernel.clip_rect = mps.MTLRegionMake2D(1, 0, 99, 99)

    y = kernel(x, out=nans(1, 4, 9, 4))

    scale_x, scale_y, right, down = transform or (9 / sizes[1], 4 / sizes[0], 0, 0)
    rows, columns = (np.arange(4) + 0.5 - down) / scale_y, (np.arange(8) + 0.5 - right) / scale_x
    wanted = resampled(x, (rows - 0.5, columns - 0.5), FILTERS[name], edge_mode, (scale_y, scale_x))
    np.testing.assert_allclose(y[:, :, 1:], wanted, atol=1e-5)
    assert np.isnan(y[:, :, 0]).all()


def test_a_scaler_takes_a_photograph_of_bytes_to_three_channels_of_floats(device, rng):
    photograph = rng.integers(0, 256, (4, 6, 4), np.uint8)
    kernel = mps.MPSImageBilinearScale(device)

    y = kernel(mps.MPSImage(photograph).texture, out=nans(2, 3, 3))

    np.testing.assert_allclose(
        y, photograph.reshape(2, 2, 3, 2, 4).mean((1, 3))[..., :3] / 255, 1e-6
    )
    with pytest.raises(tw.ArgumentError, match="needs a destination, or else a scale_transform"):
        kernel(photograph)
    with pytest.raises(tw.ArgumentError, match="with positive scales"):
        kernel.scale_transform = mps.MPSScaleTransform(scale_x=0)
    kernel.scale_transform = mps.MPSScaleTransform(0.5, 0.5)
    np.testing.assert_allclose(kernel(photograph)[..., :3], y, 1e-6)
