"""The accuracy contract of convolution, and the data and weights that put it to the test.

Each kind takes normal values [batch or filter, channel, ...] in float64, and changes them.
"""

import numpy as np

import tilewright as tw
from tests.support.pooling import pick
from tilewright import reference
from tilewright.operations.convolution import WindowOptions


def _region(rng, x):
    """A box of pixels, in some images, and in all channels, some or one."""
    region = np.ones(x.shape, bool)
    for axis, size in enumerate(x.shape):
        along = np.arange(size).reshape(-1, *[1] * (x.ndim - 1 - axis))
        if axis == 1:
            some = (along < size / 2, rng.random(along.shape) < 0.9, along == rng.integers(size))
            region &= pick(rng, True, True, True, *some)
        elif rng.random() < 0.7:
            first, last = sorted(rng.integers(size, size=2))
            region &= (first <= along) & (along <= last)
    return region


def _decades(rng, shape, most):
    return 10.0 ** rng.uniform(-most, most, shape)


def _each(x, *axes):
    """The shape of an array that varies along just these axes."""
    return [size if axis in axes else 1 for axis, size in enumerate(x.shape)]


def _space(x):
    return range(2, x.ndim)


def _spikes(rng, x):
    shape = pick(rng, x.shape, _each(x, 0, *_space(x)))
    is_spike = rng.random(shape) < pick(rng, 1, 5, 30) / np.prod(shape)
    return np.where(is_spike, x * pick(rng, 30, 300, 1e4, 1e7, 1e25), x)


def _ramp(rng, x):
    axis = pick(rng, *_space(x))
    decades = min(pick(rng, 0.1, 0.3, 0.5, 1, 3) * x.shape[axis], 24) * pick(rng, -1, 1)
    return x * np.logspace(-decades / 2, decades / 2, x.shape[axis]).reshape(_each(x, axis))


def _whole(rng, x):
    return np.rint(x * pick(rng, 1, 5, 100))


def _sparse(rng, x):
    return x * (rng.random(x.shape) < pick(rng, 0.003, 0.02, 0.1, 0.5))


def _faint(rng):
    """What stands for nothing."""
    return pick(rng, 0, 0, 0, 1e-7, 1e-3, 0.02, 0.1)


DATA = {
    "normal": lambda rng, x: x,
    "rectified": lambda rng, x: np.maximum(x, 0),
    "positive": lambda rng, x: abs(x) + pick(rng, 0, 3),
    "zero block": lambda rng, x: np.where(
        _region(rng, x) ^ pick(rng, True, False), x, x * _faint(rng)
    ),
    "spikes": _spikes,
    "fill value": lambda rng, x: np.where(_region(rng, x), pick(rng, -99.5, -9999, -3.4e30), x),
    "ramp": _ramp,
    "uneven pixels": lambda rng, x: x * _decades(rng, _each(x, 0, *_space(x)), pick(rng, 1, 3)),
    "uneven channels": lambda rng, x: x * _decades(rng, _each(x, 1), pick(rng, 1, 4)),
    "sparse": _sparse,
    "mask": lambda rng, x: 1.0 * (x > pick(rng, -1, 0, 2)),
    "whole": _whole,
    "tiny or huge": lambda rng, x: x * pick(rng, 1e-30, 1e-20, 1e-12, 1e12, 1e20),
}


def _causal(rng, w):
    taps = np.arange(np.prod(w.shape[2:])).reshape(w.shape[2:])
    return np.where(taps <= taps.size // 2, w, w * _faint(rng))


def _selecting(rng, w):
    """Each filter, or each of its windows, takes one element."""
    draws = rng.random(w.shape)
    is_taken = draws == draws.max(tuple(range(pick(rng, 1, 2), w.ndim)), keepdims=True)
    return np.where(is_taken, pick(rng, 1, w), w * _faint(rng))


def _dead(rng, w):
    shape = _each(w, *pick(rng, [0], [1], [0, 1], [0, *_space(w)], _space(w)))
    return np.where(rng.random(shape) < pick(rng, 0.03, 0.3, 0.8), w * _faint(rng), w)


def _outer_product(rng, w):
    factors = (rng.standard_normal(_each(w, 0, 1, axis)) for axis in _space(w))
    rounding = pick(rng, np.abs, np.positive, lambda factor: np.rint(3 * factor))
    return np.prod(np.broadcast_arrays(*map(rounding, factors)), axis=0)


def _bell(rng, w):
    grid = np.meshgrid(*(np.linspace(-1, 1, size) for size in w.shape[2:]), indexing="ij")
    return w * np.exp(-pick(rng, 1, 3, 8) * sum(map(np.square, grid)))


WEIGHTS = {
    "normal": lambda rng, w: w,
    "positive": DATA["positive"],
    "causal": _causal,
    "selecting": _selecting,
    "dead": _dead,
    "pruned": _sparse,
    "uneven": lambda rng, w: (
        w * _decades(rng, _each(w, *pick(rng, [0], [1], [0, 1])), pick(rng, 1, 3))
    ),
    "bell": _bell,
    "outer product": _outer_product,
    "ones": lambda rng, w: np.ones_like(w),
    "whole": _whole,
}


def hard_inputs(rng, operation, data=None, weights=None):
    """The arrays of a convolution. Each factor is of the kinds named, or else of one or two."""
    geometry, arrays = operation.geometry, []
    for name, spec in operation.inputs.items():
        arrays.append(values := rng.standard_normal(spec.shape))
        if name not in ("x", "dy", "w") or not values.size:
            continue
        kinds, names = (WEIGHTS, weights) if name == "w" else (DATA, data)
        view = (geometry.weights_layout if name == "w" else geometry.layout).view(values)
        for kind in names or rng.choice(list(kinds), pick(rng, 1, 1, 2)):
            view[...] = kinds[kind](rng, view).clip(-1e36, 1e36)
    if "dw" in operation.outputs and rng.random() < 0.3:
        _mask_out_fill_values(rng, operation, *arrays)
    with np.errstate(over="ignore"):
        return [a.astype(s.dtype) for a, s in zip(arrays, operation.inputs.values(), strict=True)]


def _mask_out_fill_values(rng, operation, dy, x):
    """A region of x holds a fill value, and dy is zero wherever a window reads it."""
    view = operation.geometry.layout.view(marked := np.zeros(x.shape))
    view[_region(rng, view)] = 1
    x[marked > 0] = pick(rng, -9999, -3.4e30)
    forward = _forward(operation)
    (reads,) = reference.evaluate(forward, marked, np.ones(forward.inputs["w"].shape))
    dy[reads > 0] = 0


def _forward(gradient):
    window = {key: gradient._arguments[key] for key in WindowOptions.__annotations__}
    x, w = (
        tw.TensorSpec(spec.shape, "float64")
        for spec in (gradient.inputs["x"], gradient.outputs["dw"])
    )
    return tw.Conv(x, w, **window)


class Contract:
    """What the first result of a convolution with no post-ops must be, for some arrays."""

    def __init__(self, operation, arrays):
        limits = np.finfo(operation.compute_type)
        with np.errstate(all="ignore"):
            self.wanted, *_ = reference.evaluate(operation, *arrays)
            sums, *_ = reference.evaluate(operation, *map(abs, arrays))
        if "dw" in operation.outputs:
            view = operation.geometry.weights_layout.view(sums)
            view[...] = np.fmax.reduce(view, tuple(_space(view)), keepdims=True)
        # No kernel can keep the digits of a product that underflows.
        self.allowed = 1e-4 * limits.eps / np.finfo(np.float32).eps * sums
        self.allowed += np.where(sums > 0, limits.tiny, 0)
        if all((array == np.rint(array)).all() for array in arrays):
            self.allowed[sums < 2 / limits.eps] = 0
        self.may_overflow = np.isfinite(sums) & (sums > limits.max)

    def excess(self, result):
        """The greatest error, over what is allowed."""
        with np.errstate(all="ignore"):
            is_same = (result == self.wanted) | np.isnan(result) & np.isnan(self.wanted)
            shares = np.nan_to_num(abs(result - self.wanted) / self.allowed, nan=np.inf)
        return np.where(is_same | self.may_overflow, 0, shares).max(initial=0)

    def check(self, result, context):
        excess = self.excess(result)
        assert excess <= 1, f"an error is {excess:.3g} times what the contract allows\n{context}"
