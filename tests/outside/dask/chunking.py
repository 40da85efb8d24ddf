"""Arrays in random, uneven chunks."""

import numpy as np

import tilewright as tw
from tests.support.outside import require_module

dask, da = require_module("dask"), require_module("dask.array")


def chunked(rng, array, most=16):
    """In about `most` blocks at the most. Some may be thinner than any halo, or empty."""
    chunks = [(size,) for size in array.shape]
    for axis in rng.permutation(array.ndim):
        count = int(rng.integers(1, min(most, 5) + 1))
        edges = np.sort(rng.integers(0, array.shape[axis] + 1, count - 1))
        chunks[axis] = tuple(np.diff([0, *edges, array.shape[axis]]).tolist())
        most //= count
    return da.from_array(array, tuple(chunks))


def each_result(results):
    """The bare arrays of what a function returned."""
    given = [r for r in (results if isinstance(results, tuple) else [results]) if r is not None]
    return [result.q if isinstance(result, tw.Quantized) else result for result in given]


def computed(results):
    """Each must be lazy, and its blocks must be as it says."""
    lazy = each_result(results)
    assert all(isinstance(result, da.Array) for result in lazy)
    lazy = dask.persist(*lazy)
    for result in lazy:
        for index in np.ndindex(result.numblocks):
            block = result.dask[result.name, *index]
            promised = tuple(sizes[i] for sizes, i in zip(result.chunks, index, strict=True))
            assert (block.shape, block.dtype) == (promised, result.dtype)
    return list(map(np.asarray, dask.compute(*lazy)))
