"""The closed forms of window geometry, against listing every tap."""

from itertools import product

import numpy as np
import pytest

from tilewright.kernels.windows import Axis, Windows, indices_within
from tilewright.operations.windows import slide

SLIDES = [
    slide("test", 0, size, taps, stride, dilation, (before, after))
    for size, taps, stride, dilation, before, after in product(
        (1, 2, 7), (1, 2, 3), (1, 2, 3), (1, 2), (-1, 0, 1, 4), (0, 4)
    )
    if size + before + after > (taps - 1) * dilation
]


def positions(s, output):
    return [output * s.stride + tap * s.dilation - s.before for tap in range(s.taps)]


def test_indices_within_a_range():
    for start, step, count, low in product(range(-5, 6), (1, 2, 3), (0, 1, 4), (-2, 0, 3)):
        wanted = [i for i in range(count) if low <= start + i * step < 4]
        assert list(range(*indices_within(start, step, count, low, 4))) == wanted


@pytest.mark.parametrize("mode", ["ignore", "edge", "reflect", "symmetric", "wrap"])
def test_windows_know_what_they_read(mode):
    for s in SLIDES:
        windows = Windows(s.size, s.outputs, s.taps, s.stride, s.dilation, s.before)
        windows = windows.repeating(mode)
        for output in range(s.outputs):
            on_data = [p for p in positions(s, output) if 0 <= p < s.size]
            assert windows.count_taps(output, 0, s.size) == len(on_data)
            read = on_data
            if mode != "ignore":
                read = [np.pad(range(s.size), 9, mode)[p + 9] for p in positions(s, output)]
            assert not read or windows.is_periodic or windows.first_read(output) == read[0]
            for element in read:
                assert element in range(*windows.inputs_of(output, output + 1))
                assert output in range(*windows.outputs_of(element, element + 1))


def test_adaptive_windows_cover_just_what_they_read():
    for size, outputs in product(range(1, 9), repeat=2):
        windows = Windows(size, outputs, size, 1, 1, 0, is_adaptive=True)
        for element, output in product(range(size), range(outputs)):
            is_read = element in range(*windows.bounds(output))
            assert is_read == (output in range(*windows.covering(element)))


@pytest.mark.parametrize("direction", [Axis.forward, Axis.adjoint])
def test_bands_list_each_product_on_data_once(direction):
    for s in SLIDES:
        axis, listed = direction(s).trimmed(), []
        for first, stop, r, taps in axis.bands:
            cells = range(first, stop)
            offsets, weights = axis.phases[r]
            for cell, tap in product(cells, taps):
                pair = cell * axis.up + r, cell * axis.down + offsets[tap]
                listed.append((*(pair if direction == Axis.forward else pair[::-1]), weights[tap]))
        every = ((o, p, tap) for o in range(s.outputs) for tap, p in enumerate(positions(s, o)))
        assert sorted(listed) == [(o, p, tap) for o, p, tap in every if 0 <= p < s.size]
