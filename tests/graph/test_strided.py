"""The views that are worked out with no array lie where NumPy's do."""

import numpy as np
import pytest

import tilewright as tw
from tilewright.graph.layers.strided import Strided


def random_view(shape, rng):
    """A function that makes one view of an array of this shape."""
    rank, size = len(shape), int(np.prod(shape))
    match rng.integers(5):
        case 0:
            axes = rng.permutation(rank).tolist()
            return lambda x: x.transpose(axes)
        case 1:
            ends, steps = [None, None, *range(-7, 8)], [None, 1, 2, -1, -3]
            index = [slice(*map(rng.choice, (ends, ends, steps))) for _ in shape[1:]]
            return lambda x: x[(*index, ...)]
        case 2:
            wider = (2, *(3 if n == 1 else n for n in shape))
            return lambda x: np.broadcast_to(x, wider)
        case 3:
            return lambda x: x.squeeze(None)
    first = int(rng.choice([n for n in range(1, 13) if size % n == 0]))
    new = [(first, -1), (-1, first, 1), (1, first, -1)][rng.integers(3)]
    return lambda x: x.reshape(new)


def test_a_chain_of_views_picks_the_elements_that_numpy_does(rng):
    copies = 0
    for _ in range(1500):
        shape = tuple(rng.choice([1, 2, 3, 4, 6], rng.integers(1, 5)).tolist())
        memory = np.arange(np.prod(shape))
        array, place = memory.reshape(shape), Strided.of(tw.TensorSpec(shape))
        while array.size and not place.is_copy and rng.random() < 0.8:
            view = random_view(array.shape, rng)
            array, place = view(array), view(place)
        copies += place.is_copy

        assert place.shape == array.shape
        if array.size:
            assert place.is_copy != np.shares_memory(array, memory)
        if not place.is_copy:
            steps = zip(np.indices(place.shape), place.strides, strict=True)
            np.testing.assert_array_equal(array, place.offset + sum(i * s for i, s in steps))

    assert copies


@pytest.mark.parametrize("shape", [(5,), (-1, 4), (-1, -1), (0, -1)])
def test_a_shape_of_another_size_is_refused(shape):
    with pytest.raises(ValueError, match="differ in size"):
        Strided.of(tw.TensorSpec((2, 3))).reshape(shape)
