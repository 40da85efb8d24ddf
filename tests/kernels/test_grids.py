from math import prod

import pytest

from tilewright.kernels.grids import Grid


def test_a_stretched_grid_covers_its_sizes_in_whole_granules(rng):
    for _ in range(2000):
        old, granules = rng.integers(2, 200, 3).tolist(), rng.choice([1, 4, 16], 3).tolist()
        steps = [min(n, g * int(rng.integers(1, 40))) for n, g in zip(old, granules, strict=True)]
        sizes = tuple(int(rng.integers(n // 2, 2 * n)) for n in old)

        grid = Grid(tuple(old), tuple(steps)).stretched(sizes, granules)

        assert grid.sizes == sizes
        for size, step, granule in zip(sizes, grid.steps, granules, strict=True):
            assert step > 0
            assert step >= size or step % granule == 0


@pytest.mark.parametrize("rows", [32, 47, 64, 101, 127])
def test_a_stretched_grid_keeps_its_boxes_even_and_of_about_their_volume(rows):
    grid = Grid((64, 256), (16, 256)).stretched((rows, 256))

    assert grid.boxes % 4 == 0
    assert 0.5 <= prod(grid.steps) / (16 * 256) <= 1.5
