"""The pooling kernels against their formulas, written pixel by pixel."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tilewright.compat import mps
from tilewright.compat.mps import MPSNNPaddingMethod as Method

KINDS = {
    "max": (mps.MPSCNNPoolingMax, mps.MPSCNNPoolingMaxGradient),
    "average": (mps.MPSCNNPoolingAverage, mps.MPSCNNPoolingAverageGradient),
    "l2": (mps.MPSCNNPoolingL2Norm, mps.MPSCNNPoolingL2NormGradient),
    "dilated": (mps.MPSCNNDilatedPoolingMax, mps.MPSCNNDilatedPoolingMaxGradient),
}
UNTOUCHED = 77.0
each_kind_and_edge = pytest.mark.parametrize(
    ("kind", "edge"), list(itertools.product(KINDS, ["zero", "clamp"]))
)


def one_window(kind, kernel, plane, centre):
    """A window's value, and its derivative for each pixel of the plane."""
    height, width = plane.shape
    rates = (kernel.dilation_rate_y, kernel.dilation_rate_x) if kind == "dilated" else (1, 1)
    rows, columns = (
        [at - ((taps - 1) * rate + 1) // 2 + tap * rate for tap in range(taps)]
        for at, taps, rate in zip(
            centre, (kernel.kernel_height, kernel.kernel_width), rates, strict=True
        )
    )
    taps = list(itertools.product(rows, columns))
    inside = [(i, j) for i, j in taps if 0 <= i < height and 0 <= j < width]
    is_zero, slopes = kernel.edge_mode == mps.MPSImageEdgeMode.zero, np.zeros(plane.shape)
    if kind == "l2":
        if not is_zero:
            inside = [(min(max(i, 0), height - 1), min(max(j, 0), width - 1)) for i, j in taps]
        norm = np.sqrt(sum(float(plane[at]) ** 2 for at in inside))
        for at in inside:
            slopes[at] += plane[at] / norm
        return norm, slopes
    if not inside:
        return 0, slopes
    if kind == "average":
        y, x = kernel.zero_pad_size_y, kernel.zero_pad_size_x
        counted = [is_zero or (-y <= i < height + y and -x <= j < width + x) for i, j in taps]
        for at in inside:
            slopes[at] = 1 / sum(counted)
        return (slopes * plane).sum(), slopes
    best = max(inside, key=lambda at: plane[at])
    if is_zero and len(inside) < len(taps) and plane[best] < 0:
        return 0, slopes
    slopes[best] = 1
    return plane[best], slopes


def first_pixel(kind, kernel):
    """Of the first window, within the image."""
    rates = (kernel.dilation_rate_y, kernel.dilation_rate_x) if kind == "dilated" else (1, 1)
    spans = np.subtract((kernel.kernel_height, kernel.kernel_width), 1) * rates + 1
    return np.maximum(kernel.offset[1::-1] - spans // 2, 0)


def random_kernel(rng, device, kind, edge, is_gradient):
    window = [(3, 2, 2, 1), (2, 3, 1, 3)][rng.integers(2)]
    rates = (3, 2) if kind == "dilated" else ()
    kernel = KINDS[kind][is_gradient](device, *window[:2], *rates, *window[2:])
    kernel.edge_mode = edge
    kernel.offset = (*rng.integers(-3, 5, 2), rng.integers(2))
    kernel.clip_rect = ((*rng.integers(0, 3, 2), rng.integers(2)), (*rng.integers(1, 9, 2), 2))
    if kind == "average":
        kernel.zero_pad_size_x, kernel.zero_pad_size_y = rng.integers(0, 3, 2)
    return kernel


def clipped(kernel, shape):
    """Each destination pixel within clip_rect, with its place counted from the origin."""
    origin, size = (np.array(part[::-1]) for part in kernel.clip_rect)
    for at in np.ndindex(shape[:3]):
        if ((place := at - origin) >= 0).all() and (place < size).all():
            yield at, place


@each_kind_and_edge
def test_forward_at_offsets_regions_and_edges(kind, edge, device, rng):
    for _ in range(8):
        kernel = random_kernel(rng, device, kind, edge, is_gradient=False)
        x = rng.standard_normal((3, 6, 7, 2), np.float32)
        expected = np.full((3, 5, 6, 2), UNTOUCHED)
        for at, (n, i, j) in clipped(kernel, expected.shape):
            centre = kernel.offset.y + i * kernel.stride_y, kernel.offset.x + j * kernel.stride_x
            planes = x[kernel.offset.z + n].transpose(2, 0, 1)
            expected[at] = [one_window(kind, kernel, plane, centre)[0] for plane in planes]

        y = kernel(x, out=np.full(expected.shape, UNTOUCHED, np.float32))

        np.testing.assert_allclose(y, expected, atol=1e-6, err_msg=kernel.archive())


@each_kind_and_edge
def test_gradient_at_offsets_regions_and_edges(kind, edge, device, rng):
    for turn in range(8):
        kernel = random_kernel(rng, device, kind, edge, is_gradient=True)
        kernel.primary_offset = first = mps.MPSOffset(*rng.integers(-2, 3, 2), rng.integers(2))
        kernel.source_size = size = mps.MTLSize(*rng.integers(1, 8, 2), 2)
        if turn == 0:
            kernel.clip_rect = ((0, 0, 0), (7, 6, 2))
        x = rng.standard_normal((3, 6, 7, 2), np.float32)
        dy = rng.standard_normal((3, 4, 5, 2), np.float32)
        dx = np.zeros((2, *x.shape[1:]))
        for n, i, j, c in np.ndindex(2, size.height, size.width, 2):
            if 0 <= first.y + i < 4 and 0 <= first.x + j < 5:
                at = kernel.offset.y + i * kernel.stride_y, kernel.offset.x + j * kernel.stride_x
                slopes = one_window(kind, kernel, x[kernel.offset.z + n, :, :, c], at)[1]
                dx[n, :, :, c] += slopes * dy[first.z + n, first.y + i, first.x + j, c]
        kernel.in_source_coordinates = turn in (1, 2)
        top, left = kernel.clip_rect.origin[1::-1] if turn in (1, 2) else first_pixel(kind, kernel)
        moved = np.pad(dx, [(0, 0), (0, 9), (0, 9), (0, 0)])[:, top:, left:]
        expected = np.full((3, *rng.integers(4, 10, 2), 2) if turn % 2 else x.shape, UNTOUCHED)
        for at, place in clipped(kernel, expected.shape):
            expected[at] = moved[*place]

        actual = kernel(dy, x, out=np.full(expected.shape, UNTOUCHED, np.float32))

        np.testing.assert_allclose(actual, expected, atol=2e-6, err_msg=kernel.archive())


def test_a_gradients_clip_rect_starts_at_the_first_window(device):
    x, dy = np.array([[9.0, 9, 1, 2, 4, 3]]), [[5, 6]]
    gradient = mps.MPSCNNPoolingMaxGradient(device, 2, 1, 2, 1)
    gradient.offset = (3, 0)

    assert gradient(dy, x).tolist() == [[0, 0, 0, 5, 6, 0]]  # unclipped, it lies over x
    assert gradient(dy, x, out=np.ones((1, 4))).tolist() == [[0, 5, 6, 0]]
    gradient.clip_rect = mps.MTLRegionMake2D(1, 0, 6, 1)
    assert gradient(dy, x, out=np.ones((1, 8))).tolist() == [[1, 0, 5, 6, 0, 0, 0, 1]]
    gradient.offset = (2**40, 0)
    assert gradient(dy, x, out=np.ones((1, 8))).tolist() == [[1, 0, 0, 0, 0, 0, 0, 1]]


def test_a_dilated_window_of_even_span_leans_to_the_left(device):
    kernel = mps.MPSCNNDilatedPoolingMaxGradient(device, 2, 1, 3, 1)
    kernel.offset = (2, 0)

    assert kernel([[1]], [[5, 9, 9, 4, 9]]).tolist() == [[1, 0, 0, 0, 0]]
    assert kernel([[1]], [[4, 9, 9, 5, 9]]).tolist() == [[0, 0, 0, 1, 0]]


def test_l2_gradient_of_a_zero_window_is_zero(device):
    x = np.array([[0, 0, 3, -4]], np.float32)
    forward = mps.MPSCNNPoolingL2Norm(device, 2, 1, 2, 1)
    gradient = mps.MPSCNNPoolingL2NormGradient(device, 2, 1, stride_in_pixels_x=2)
    forward.offset = gradient.secondary_offset = (1, 0)

    np.testing.assert_array_equal(forward(x), [[0, 5]])
    np.testing.assert_allclose(gradient([[1, 1]], x), [[0, 0, 0.6, -0.8]])


def test_channel_offsets_choose_what_is_read_and_written(device, rng):
    x = rng.standard_normal((2, 2, 12), np.float32)
    kernel = mps.MPSCNNPoolingMax(device, 1, 1)
    kernel.source_feature_channel_offset, kernel.source_feature_channel_max_count = 8, 3
    kernel.destination_feature_channel_offset = 4
    expected = np.full((2, 2, 9), UNTOUCHED, np.float32)
    y = expected.copy()
    expected[..., 4:7] = x[..., 8:11]

    np.testing.assert_array_equal(kernel(x, out=y), expected)


@pytest.mark.parametrize(
    ("method", "window", "stride", "expected"),
    [
        (None, 2, 2, [1, 5, 9]),
        (Method.size_valid_only, 2, 1, [3, 5, 7, 9]),
        (Method.size_same, 2, 1, [1, 3, 5, 7, 9]),
        (Method.size_same | Method.add_remainder_to_bottom_right, 2, 1, [3, 5, 7, 9, 5]),
        (Method.size_same | Method.add_remainder_to_bottom_left, 2, 1, [1, 3, 5, 7, 9]),
        (Method.size_same | Method.align_top_left, 3, 2, [1, 6, 12]),
        (Method.size_same | Method.align_bottom_right, 3, 2, [6, 12, 5]),
        (Method.size_same | Method.exclude_edges, 2, 1, [1, 3, 5, 7, 9]),
        (Method.size_full, 3, 1, [1, 3, 6, 9, 12, 9, 5]),
    ],
)
def test_padding_sizes_the_destination(method, window, stride, expected, device):
    kernel = mps.MPSCNNPoolingAverage(device, window, 1, stride, 1)
    kernel.padding = method

    np.testing.assert_allclose(kernel([[1, 2, 3, 4, 5]]) * window, [expected])


def test_by_default_a_kernel_that_makes_its_destination_centres_the_windows(device):
    x, dy = np.arange(16.0).reshape(4, 4), [[1, 2], [3, 4]]
    forward = mps.MPSCNNPoolingMax(device, 2, 2, 2, 2)
    gradient = mps.MPSCNNPoolingMaxGradient(device, 2, 2, 2, 2)
    dx = np.kron(dy, [[0, 0], [0, 1]])

    assert forward(x, out=np.zeros((2, 2))).tolist() == [[0, 2], [8, 10]]  # no policy applies
    assert forward(x).tolist() == [[5, 7], [13, 15]]
    assert forward.offset == (1, 1, 0)
    assert forward(x[:3, :3]).tolist() == [[0, 2], [8, 10]]  # the remainder goes to the top left
    np.testing.assert_array_equal(gradient(dy, x), dx)


def test_a_chosen_offset_holds_unless_padding_is_chosen_too(device):
    x, kernel = np.arange(16.0).reshape(4, 4), mps.MPSCNNPoolingMax(device, 2, 2, 2, 2)
    kernel.offset = (0, 1)

    assert kernel(x).tolist() == tw.loads(tw.dumps(kernel))(x).tolist() == [[4, 6], [12, 14]]
    kernel.padding, kernel.offset = Method.size_same, (0, 1)
    assert kernel(x).tolist() == [[5, 7], [13, 15]]


def test_a_state_carries_the_forward_settings_to_the_gradient(device, commands, rng):
    x = rng.standard_normal((7, 6, 9))
    forward = mps.MPSCNNPoolingAverage(device, 3, 3, 2, 2)
    forward.edge_mode, forward.zero_pad_size_x, forward.offset = "clamp", 1, (0, 1)
    forward.clip_rect = mps.MTLRegionMake2D(1, 0, 2, 3)
    forward.source_feature_channel_offset, forward.destination_feature_channel_offset = 4, 8
    gradient = mps.MPSCNNPoolingAverageGradient(device, 3, 3, 2, 2)

    y = forward.encode(commands, mps.MPSImage(x))
    dy = rng.standard_normal(y.array.shape)
    dx = gradient.encode(commands, dy, x, forward.result_state())
    commands.commit()

    assert np.vdot(dx.array, x) == pytest.approx(np.vdot(dy, y.array))  # it is the adjoint
    assert gradient.secondary_offset == (0, 0, 0)


@pytest.mark.parametrize("offset", [-(2**40), 2**40])
def test_windows_far_outside_the_image(offset, device):
    x = np.full((2, 2), -3, np.float32)
    for kind in (mps.MPSCNNPoolingMax, mps.MPSCNNPoolingAverage, mps.MPSCNNPoolingL2Norm):
        kernel = kind(device, 2, 2)
        kernel.offset = (offset, 0)
        assert not kernel(x).any()
    kernel.edge_mode = "clamp"
    assert (kernel(x) == 6).all()


def test_images_that_do_not_fit_are_refused_when_encoding(device, commands):
    x = np.ones((2, 4, 4, 3), np.float32)
    forward = mps.MPSCNNPoolingMax(device, 2, 2)
    gradient = mps.MPSCNNPoolingMaxGradient(device, 2, 2)

    with pytest.raises(tw.ShapeError, match=r"writes 3 channels .* has 2"):
        forward.encode(commands, x, x[..., :2])
    with pytest.raises(tw.ShapeError, match=r"takes 2 images .* which has 1"):
        forward.encode(commands, x[0], x)
    with pytest.raises(tw.ShapeError, match="its channels"):
        gradient.encode(commands, x[..., :2], x)
    forward.padding = Method.size_valid_only
    with pytest.raises(tw.ShapeError, match="no window"):
        forward.encode(commands, x[:, :1])
