"""The min, the padding modes and axes without a window, against NumPy and against other calls."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.support.pooling import EXTREMES, KINDS, REPEATING, by_definition, pick, random_keywords
from tilewright import reference


def random_window(rng, mode):
    """Data with many ties, and windows whose padding may be several times as long, or crop."""
    while True:
        rank = pick(rng, 1, 2)
        x = rng.integers(-2, 3, rng.integers(1, 8, rank)).astype(float)
        size, stride, dilation = rng.integers(1, 4, (3, rank)).tolist()
        window = {"size": size, "stride": stride, "dilation": dilation, "layout": "spatial"}
        window |= {"padding": rng.integers(-2, 18, (rank, 2)).tolist(), "padding_mode": mode}
        try:
            return x, tw.Pool(x, "max", **window).outputs["y"].shape, window
        except tw.ShapeError:
            continue


def taps_by_numpy(x, size, stride, dilation, padding, padding_mode, layout):
    """Each window's taps, along a last axis."""
    x = x[tuple(slice(after if after < 0 else None) for _, after in padding)]
    x = np.pad(x, np.maximum(padding, 0), padding_mode)
    x = x[tuple(slice(max(0, -before), None) for before, _ in padding)]
    spans = [(taps - 1) * step + 1 for taps, step in zip(size, dilation, strict=True)]
    taps = sliding_window_view(x, spans)[tuple(slice(None, None, n) for n in stride + dilation)]
    return taps.reshape(*taps.shape[: x.ndim], -1)


@pytest.mark.parametrize("mode", REPEATING)
def test_the_definition_pools_what_numpy_pads(mode, rng):
    for _ in range(60):
        x, _, window = random_window(rng, mode)
        taps = taps_by_numpy(x, **window)
        places = taps_by_numpy(np.arange(x.size).reshape(x.shape), **window)

        assert_allclose(by_definition(tw.Pool(x, "average", **window), x), taps.mean(-1))
        assert_allclose(by_definition(tw.Pool(x, "l2", **window), x), np.linalg.norm(taps, axis=-1))
        for kind in EXTREMES:
            y, indices = reference.evaluate(tw.Pool(x, kind, return_indices=True, **window), x)
            assert_array_equal(y, getattr(taps, kind)(-1))
            assert_array_equal(indices, np.where(taps == y[..., None], places, x.size).min(-1))


@pytest.mark.parametrize("mode", REPEATING)
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_of_the_definition_is_its_adjoint(kind, mode, rng):
    """Each kind scales with x, so that <dy, y> = <dx, x> holds for all of them."""
    for _ in range(30):
        x, y_shape, window = random_window(rng, mode)
        x, dy = x + rng.standard_normal(x.shape), rng.standard_normal(y_shape)

        y = by_definition(tw.Pool(x, kind, **window), x)
        dx = by_definition(tw.PoolBackward(dy, x, kind, **window), dy, x)

        assert_allclose(np.vdot(dx, x), np.vdot(dy, y), atol=1e-11)


def test_the_definition_of_a_min_mirrors_that_of_a_max(rng):
    for _ in range(200):
        x = rng.choice([-np.inf, -1, 0, 1, 2, np.inf, np.nan], (1, 2, 9, 23))
        keywords = random_keywords(rng, x.shape[2:]) | {"empty": None, "return_indices": True}
        initial = pick(rng, None, None, 1)
        try:
            least = tw.Pool(x, "min", initial=initial, **keywords)
        except tw.ShapeError:
            continue
        greatest = tw.Pool(x, "max", initial=initial and -initial, **keywords)

        (y, indices), mirror = reference.evaluate(least, x), reference.evaluate(greatest, -x)

        assert_array_equal(y, -mirror[0])
        assert_array_equal(indices, mirror[1])


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int16, np.int64, np.uint64])
def test_a_min_keeps_integers_and_is_their_greatest_where_empty(dtype):
    top = 1 if dtype is bool else np.iinfo(dtype).max
    x = np.array([top, top - 1, 1, 0], dtype)

    y = tw.pool(x, "min", 2, padding=[(2, 0)], layout="spatial")

    assert_array_equal(y, np.array([top, top - 1, 0], dtype), strict=True)


def test_a_min_keeps_a_scale():
    x = tw.Quantized(np.int8([5, -7, 9, 100]), 0.5, 3)

    y = tw.pool(x, "min", 2, padding=1, padding_mode="zeros", layout="spatial")

    assert_array_equal(y.q, np.int8([3, -7, 3]), strict=True)
    assert (y.scale, y.zero_point) == (0.5, 3)


@pytest.mark.parametrize("mode", REPEATING)
def test_absurd_padding_costs_nothing(mode):
    x, far = np.float32([1, 2, 4]), 12 << 32  # whole periods of each mode
    window = {"stride": 1, "dilation": far, "padding": [(far, 0)], "layout": "spatial"}
    first = x[0] if mode == "edge" else x

    y = tw.pool(x, "average", 2, padding_mode=mode, **window)
    dx = tw.pool_backward(x, x.shape, "average", 2, padding_mode=mode, **window)

    assert_array_equal(y, (first + x) / 2)
    assert_array_equal(dx, [4, 1, 2] if mode == "edge" else x)


def test_axes_without_a_window_count_in_the_indices(rng):
    x = rng.permutation(2 * 6 * 3 * 8 * 5).reshape(2, 6, 3, 8, 5).astype(np.float32)
    window = {"size": (1, 2, 1, 4, 1), "layout": "spatial"}

    y, indices = tw.pool(x, "min", return_indices=True, **window)

    assert_array_equal(y, x.reshape(2, 3, 2, 3, 2, 4, 5).min((2, 5)))
    assert_array_equal(x.ravel()[indices], y)
    for given in {"x": x}, {"x": x.shape, "indices": indices}:
        dx = tw.pool_backward(y, kind="min", **given, **window)
        assert_array_equal(dx, np.where(np.isin(x, y), x, 0))


@pytest.mark.parametrize(
    "window",
    [
        {},
        {"size": 2},
        {"size": (2, 2, 2, 1), "stride": 2},
        {"size": (2, 2, 2, 1), "padding": 1},
        {"output_size": 3},
    ],
)
def test_four_axes_with_a_window_are_refused(window):
    with pytest.raises(tw.ShapeError, match=r"4, 4\) and a window along axes \(0, 1, 2, 3\)"):
        tw.Pool(tw.TensorSpec((4, 4, 4, 4)), "max", layout="spatial", **window)


@pytest.mark.parametrize(
    ("x", "kind", "post_ops", "y"),
    [
        (np.float32([-9, -3, 1, 2.6, 300, 7]), "max", (), [0, 3, 255]),
        (np.float32([-9, -3, 3, 2.6, 300, 700]), "min", (), [0, 3, 255]),
        (np.uint8([1, 2, 2, 3, 255, 255]), "average", (), [2, 2, 255]),
        (np.int16([-9, -3, 1, 3, 300, 7]), "max", (), [0, 3, 255]),
        (np.uint8([1, 9, 3, 9, 200, 250]), "min", tw.post.linear(1.6), [2, 5, 255]),
    ],
)
def test_an_out_of_other_integers_is_rounded_and_saturated(x, kind, post_ops, y):
    out = np.empty(3, np.uint8)

    tw.pool(x, kind, 2, post_ops=post_ops, layout="spatial", out=out)

    assert_array_equal(out, y)
