"""An array of xarray that holds a Dask array counts as that array."""

import numpy as np
import pytest

import tilewright as tw
from tests.outside.dask.chunking import chunked, da, dask, each_result
from tests.soak.operations import random_inputs, some_of_every_kind
from tests.support.outside import require_module
from tests.support.problems import call_function
from tests.support.processes import run_script

xr = require_module("xarray")


def variable(array):
    return xr.Variable([f"axis{i}" for i in range(array.ndim)], array)


@pytest.fixture(params=[xr.DataArray, variable])
def labelled(request):
    return request.param


def nothing_may_run():
    def refuse(*arguments, **options):
        raise AssertionError("a Dask array was computed")

    return dask.config.set(scheduler=refuse)


def test_every_argument_of_every_function_stays_lazy(labelled, rng):
    seen = set()
    for operation in some_of_every_kind(rng, 100):
        arrays = random_inputs(rng, operation := operation._settled())
        for i, (name, spec) in enumerate(operation.inputs.items()):
            lazy = chunked(rng, arrays[i], most=2)
            with nothing_may_run():
                results, bare = (
                    each_result(call_function(operation, [*arrays[:i], given, *arrays[i + 1 :]]))
                    for given in (labelled(lazy), lazy)
                )

            assert [(type(r), r.chunks, r.dtype) for r in results] == [
                (da.Array, r.chunks, r.dtype) for r in bare
            ]
            seen.add("quantised" if spec.quantization else name)
    assert {"x", "w", "dy", "post_ops[0]", "quantised"} <= seen


def test_the_result_is_that_of_the_array_in_memory(labelled, rng):
    q, other = rng.integers(0, 256, (2, 6, 8), np.uint8)

    def call(wrap):
        return tw.elementwise(tw.Quantized(wrap(q), 0.5, 3), tw.post.add(wrap(other)))

    with nothing_may_run():
        lazy = call(lambda array: labelled(da.from_array(array, 4)))

    assert lazy.chunks == ((4, 2), (4, 4))
    in_memory = call(labelled)
    assert type(in_memory) is np.ndarray
    np.testing.assert_array_equal(in_memory, (q - 3.0) / 2 + other)
    np.testing.assert_array_equal(lazy.compute(), in_memory, strict=True)


def test_lazy_coordinates_do_not_make_the_data_lazy():
    x = xr.DataArray(np.ones(4), {"height": ("x", da.ones(4))}, "x")

    with nothing_may_run():
        assert type(tw.elementwise(x)) is np.ndarray


def test_it_is_refused_as_out(labelled):
    x, out = np.ones(4, np.float32), labelled(da.zeros(4, dtype=np.uint8))

    for target in (out, tw.Quantized(out, 1)):
        with nothing_may_run(), pytest.raises(tw.ArgumentError, match="no memory to fill"):
            tw.elementwise(x, out=target)


def test_xarray_is_not_imported():
    run_script("""
        import sys
        import dask.array as da
        import tilewright as tw
        sys.modules.pop("xarray", None)  # some versions of Dask import it
        tw.reduce(da.ones(3), "sum"), tw.reduce([1.0, 2.0], "sum")
        assert "xarray" not in sys.modules
    """)
