"""`compat.ndimage` beside SciPy, on seeded random calls."""

import inspect

import numpy as np
import pytest

import tilewright as tw
from tests.outside.dask.chunking import chunked, computed, da, dask
from tests.support.outside import require_module
from tests.support.pooling import pick
from tilewright.compat import ndimage
from tilewright.operations.elements import range_of

scipy = require_module("scipy.ndimage")

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
MODES += ["constant", "grid-mirror", "grid-constant", "grid-wrap"]
TYPES = [
    "f4",
    "f4",
    "f8",
    "u1",
    "u1",
    "i1",
    "u2",
    "i2",
    "i4",
    "u4",
    "i8",
    "u8",
    "?",
    "f2",
    ">f4",
    ">i2",
]
each_filter = pytest.mark.parametrize("name", ndimage.__all__)


@pytest.fixture(autouse=True)
def one_task_at_a_time():
    with dask.config.set(scheduler="synchronous"):
        yield


def random_input(rng, least_rank):
    rank = max(least_rank, pick(rng, 0, 1, 1, 2, 2, 2, 2, 3, 3, 4, 5))
    shape = rng.integers(0 if rng.random() < 0.05 else 1, [0, 40, 24, 10, 6, 5][rank], rank)
    dtype = np.dtype(pick(rng, *TYPES))
    low, high = range_of(dtype)
    if dtype.kind == "f":
        x = np.asarray(rng.standard_normal(shape) * 50).astype(dtype)
    else:
        x = rng.integers(max(low, -(10**6)), min(high, 10**6) + 1, shape).astype(dtype)
    return pick(rng, x, x, x.T, np.flip(x)[...] if rank else x)


def random_keywords(rng, name, rank):
    """The arguments of a filter, and a bound on how much its sums enlarge the data."""
    parameters = inspect.signature(getattr(scipy, name)).parameters
    keywords = {"cval": pick(rng, 0.0, 0.0, 1, 7.0, -2.25, 300)}
    count = 1 if name.endswith("1d") else rank
    if "axis" in parameters:
        keywords["axis"] = int(rng.integers(-rank, rank))
    elif rng.random() < 0.5:
        count = int(rng.integers(rank + 1))
        axes = [int(axis) - pick(rng, 0, rank) for axis in rng.permutation(rank)[:count]]
        is_single = count == 1 and axes[0] >= 0  # SciPy's correlate fails on a bare negative one
        keywords["axes"] = axes[0] if is_single else pick(rng, list, tuple)(axes)

    def some(*options, length=count):
        if name.endswith("1d") or rng.random() < 0.5:
            return pick(rng, *options)
        return pick(rng, list, tuple, np.array)([pick(rng, *options) for _ in range(length)])

    def origins(sizes):
        each = [int(rng.integers(-(n // 2), (n + 1) // 2)) for n in np.broadcast_to(sizes, count)]
        return pick(rng, 0, each[0] if name.endswith("1d") else each)

    keywords["mode"] = some(*MODES)
    if name.startswith(("correlate", "convolve")):
        shape = rng.permutation([pick(rng, 1, 2, 3, 4, 7) if i < 3 else 1 for i in range(count)])
        weights = pick(rng, rng.standard_normal(shape), rng.integers(-2, 3, shape).tolist())
        # The weights follow the array's order of axes. Unless all are given, origins follow `axes`.
        is_reordered = "axes" in keywords and count < rank
        sides = shape[np.argsort(np.argsort(np.mod(axes, rank)))] if is_reordered else shape
        keywords |= {"weights": weights, "mode": pick(rng, *MODES), "origin": origins(sides)}
        return keywords, np.abs(weights).sum()
    if name.startswith("gaussian"):
        sigmas = [0.1, 0.5, 0.8, 1, 2.5][: 5 if rank < 4 else 3]
        keywords["sigma"] = some(*sigmas, *([] if name.endswith("1d") else [0]))
        keywords |= pick(rng, {}, {"truncate": pick(rng, 0, 1.3, 6)})
        if rng.random() < 0.3:
            keywords["radius"] = some(
                0, 1, 3, None, length=count if "order" in parameters else rank
            )
        if "order" in parameters:
            keywords["order"] = some(0, 0, 0, 1, 2, 3)
        sigma = np.broadcast_to(np.where(keywords["sigma"], keywords["sigma"], 1), count)
        if name == "gaussian_laplace":
            return keywords, np.maximum(1, sigma**-2.0).sum() or 1
        return keywords, np.maximum(1, sigma ** -np.asarray(keywords["order"], float)).prod()
    if "size" in parameters:
        size = some(1, 2, 3, 3, 4, 5, 11 if rank < 4 else 2)
        if "footprint" in parameters and rng.random() < 0.3:
            keywords["footprint"] = np.ones(np.broadcast_to(size, count), bool)
        else:
            keywords["size"] = size
        return keywords | {"origin": origins(size)}, 1
    return keywords, 4 * max(count, 1) if name == "laplace" else 2 * 4 ** (rank - 1)


def in_float64(name, x, keywords):
    """SciPy's result, with nothing rounded on the way."""
    x, function = x.astype(np.float64), getattr(scipy, name)
    is_reflected = name in ("correlate", "convolve") and keywords["mode"] in (
        "reflect",
        "grid-mirror",
    )
    if is_reflected and x.size and x.ndim:
        # SciPy reads outside an array that such a window overhangs several times.
        widths = [(7, 7) if size <= 2 else (0, 0) for size in x.shape]
        inner = [slice(before, before + n) for (before, _), n in zip(widths, x.shape, strict=True)]
        return function(np.pad(x, widths, "symmetric"), **keywords)[*inner]
    return function(x, **keywords)


def stored(values, dtype):
    if dtype.kind != "f":
        values = np.clip(np.rint(values), *map(float, range_of(dtype)))
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(dtype)


def check_a_random_call(rng, name, is_lazy):
    x = random_input(rng, least_rank=int(name.endswith("1d") or name in ("sobel", "prewitt")))
    keywords, gain = random_keywords(rng, name, x.ndim)
    wanted = in_float64(name, x, keywords)
    dtype, output = x.dtype.newbyteorder("="), None
    if rng.random() < 0.5:
        dtype = np.dtype(pick(rng, *TYPES))
        output = pick(rng, dtype, dtype.str if dtype.kind != "b" else bool)
    if not is_lazy and rng.random() < 0.4:
        output = pick(rng, x, np.ones(x.shape, dtype), np.ones(x.shape[::-1], dtype).T)
        dtype = output.dtype
    is_wide = any(t.itemsize == 8 and t.kind == "f" for t in (x.dtype, dtype))
    is_wide = is_wide or (x.dtype.kind in "iu" and x.dtype.itemsize > 2)
    slack = (
        (1e-14 if is_wide else 1e-6)
        * gain
        * np.max(abs(x.astype(float)), initial=abs(keywords["cval"]))
    )
    if name.startswith(("minimum", "maximum")):
        slack = 0
    context, before = f"{name}({x.dtype}{x.shape}, output={dtype}, {keywords})", x.copy()

    if is_lazy:
        lazy = chunked(rng, x, most=6)
        result = getattr(ndimage, name)(lazy, output=output, **keywords)
        assert result.chunks == lazy.chunks, context
        (result,) = computed(result)
    else:
        result = getattr(ndimage, name)(x, output=output, **keywords)
        is_given = isinstance(output, np.ndarray)
        assert result is output if is_given else result.flags.c_contiguous, context
        assert output is x or not np.shares_memory(result, x), context

    assert (type(result), result.shape, result.dtype) == (np.ndarray, x.shape, dtype), context
    low, high = stored(wanted - slack, dtype), stored(wanted + slack, dtype)
    assert ((low <= result) & (result <= high)).all(), context
    assert output is x or np.array_equal(x, before), context


@each_filter
def test_the_signature_is_scipys(name):
    def form(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, repr(p.default)) for p in parameters]

    assert form(ndimage) == form(scipy)


@each_filter
def test_random_calls(name, rng, without_kernels):
    for _ in range(150):
        check_a_random_call(rng, name, is_lazy=False)


@each_filter
def test_random_calls_in_random_chunks(name, rng, without_kernels):
    for _ in range(25):
        check_a_random_call(rng, name, is_lazy=True)


@each_filter
def test_random_calls_on_the_kernels(name, rng):
    for is_lazy in (False, False, False, False, True):
        check_a_random_call(rng, name, is_lazy)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
@pytest.mark.parametrize(
    ("name", "arguments", "gain"),
    [
        ("gaussian_filter", (2,), 1),
        ("gaussian_filter", (30,), 1),  # too many weights for one window
        ("gaussian_laplace", (1.5,), 1),
        ("uniform_filter", (6,), 1),
        ("minimum_filter", (7,), 0),
        ("maximum_filter", ((3, 16),), 0),
        ("sobel", (0,), 8),
        ("laplace", (), 8),
    ],
)
def test_a_photograph(name, arguments, gain, dtype):
    image = require_module("skimage.data").camera().astype(dtype)
    wanted, slack = getattr(scipy, name)(image.astype(float), *arguments), 255e-6 * gain

    result = getattr(ndimage, name)(image, *arguments)

    low, high = stored(wanted - slack, image.dtype), stored(wanted + slack, image.dtype)
    np.testing.assert_array_equal(result, result.clip(low, high).astype(dtype), strict=True)


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning:scipy")
@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("laplace", {}),
        ("sobel", {}),
        ("prewitt", {"axis": 0}),
        ("correlate1d", {"weights": [1, 0, 0, 2]}),
        ("gaussian_filter", {"sigma": 1}),
        ("gaussian_filter", {"sigma": 0.5, "radius": 6}),  # whose corners float32 cannot hold
        ("gaussian_filter", {"sigma": 1, "order": (0, 1)}),
        ("gaussian_laplace", {"sigma": 1.1}),
    ],
)
def test_nan_and_infinity_spread_as_in_scipy(name, keywords, special, rng):
    x = rng.standard_normal((40, 50), np.float32)
    x[0, 0] = x[20, 25] = special

    result = getattr(ndimage, name)(x, **keywords)

    np.testing.assert_allclose(result, getattr(scipy, name)(x, **keywords), 0, 1e-5, strict=True)


@pytest.mark.parametrize("cval", [np.nan, np.inf])
def test_the_laplacian_of_integers_beside_a_constant_that_is_not_finite(cval, rng):
    x, keywords = rng.integers(0, 9, (5, 6)), {"mode": "constant", "cval": cval, "output": float}

    np.testing.assert_array_equal(ndimage.laplace(x, **keywords), scipy.laplace(x, **keywords))


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("name", [n for n in ndimage.__all__ if "imum" not in n])
def test_complex_input(name, is_lazy, rng, without_kernels):
    x = rng.standard_normal((9, 12, 2)).view(complex)[..., 0].astype(pick(rng, "c8", "c16"))
    keywords, gain = random_keywords(rng, name, 2)
    keywords |= {"mode": "constant", "cval": 1 - 2j}

    result = getattr(ndimage, name)(chunked(rng, x, most=4) if is_lazy else x, **keywords)

    assert isinstance(result, da.Array) == is_lazy
    wanted, slack = getattr(scipy, name)(x, **keywords), 40 * gain * np.finfo(x.dtype).eps
    np.testing.assert_allclose(np.asarray(result), wanted, 0, slack, strict=True)


X = np.ones((4, 5))
MISTAKES = [
    lambda m: m.correlate(X, np.ones(3)),
    lambda m: m.correlate(X, np.ones((0, 3))),
    lambda m: m.correlate(X, X, mode=["wrap", "wrap"]),
    lambda m: m.correlate(X, np.ones((2, 2)), origin=1),
    lambda m: m.convolve(X, np.ones((2, 2)), origin=(0, 1)),
    lambda m: m.convolve1d(X, [1, 1, 1], origin=-2),
    lambda m: m.correlate1d(X, []),
    lambda m: m.correlate1d(X, X),
    lambda m: m.correlate1d(X, [1], axis=2),
    lambda m: m.sobel(3.0),
    lambda m: m.sobel(X, mode="edge"),
    lambda m: m.sobel(X, output=np.ones((5, 4))),
    lambda m: m.sobel(X, output=complex),
    lambda m: m.sobel(X * 1j, output=X.copy()),
    lambda m: m.sobel(X, mode="constant", cval=1j),
    lambda m: m.laplace(X, axes=(0, -2)),
    lambda m: m.laplace(X, axes=(0, 2)),
    lambda m: m.gaussian_filter(X, (1, 2, 3)),
    lambda m: m.gaussian_filter(X, 1, order=-1),
    lambda m: m.gaussian_filter(X, 1, radius=1.5),
    lambda m: m.gaussian_filter(X, 1, radius=-1),
    lambda m: m.gaussian_filter(X, 1, truncate=-3),
    lambda m: m.gaussian_filter1d(X, -1),
    lambda m: m.uniform_filter(X, 3, origin=2),
    lambda m: m.uniform_filter1d(X, 0),
    lambda m: m.minimum_filter(X),
    lambda m: m.minimum_filter(X, footprint=np.zeros((3, 3))),
    lambda m: m.minimum_filter(X, footprint=np.ones(3)),
    lambda m: m.maximum_filter(X * 1j, 3),
    lambda m: m.maximum_filter1d(X, 4, origin=2),
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_can_be_caught_as_scipys_is(mistake):
    with pytest.raises((RuntimeError, ValueError, TypeError)) as theirs:
        mistake(scipy)
    with pytest.raises(theirs.type) as ours:
        mistake(ndimage)
    assert isinstance(ours.value, tw.Error)


def test_a_lazy_data_array_stays_lazy(rng):
    x = rng.standard_normal((12, 14))
    labelled = require_module("xarray").DataArray(da.from_array(x, 5))

    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed")):
        result = ndimage.gaussian_laplace(labelled, 1, mode="constant", cval=3)

    assert result.chunks == labelled.chunks
    wanted = scipy.gaussian_laplace(x, 1, mode="constant", cval=3)
    np.testing.assert_allclose(result.compute(), wanted, 0, 1e-14)


def test_what_a_lazy_call_cannot_do_is_refused():
    lazy = da.ones((4, 5), chunks=2)

    with pytest.raises(tw.ArgumentError, match=r"dask\.array\.store"):
        ndimage.sobel(lazy, output=X.copy())
    with pytest.raises(tw.ArgumentError, match="no memory to fill"):
        ndimage.sobel(X, output=lazy)
    with pytest.raises(tw.ShapeError, match="compute_chunk_sizes"):
        ndimage.sobel(lazy[lazy > 0])
