"""The sum of the magnitudes of each element's terms, to which its rounding error is proportional.

These are the operations for which the reference does not give that when it is run on magnitudes,
since they subtract or are not linear. Numbers that are not finite count as 0.
"""

from itertools import groupby
from operator import itemgetter

import numpy as np

from tilewright import reference
from tilewright.reference import attention, convolution, normalization
from tilewright.reference.post_ops import post_ops_gradient


def by_formula(operation, arrays):
    """The sums for each result and those for the first post-op's input, or None if no formula."""
    if not (formula := _FORMULAS.get(operation.name)):
        return None
    pairs = zip(operation.inputs.items(), arrays, strict=True)
    inputs = {
        n: a if n == "mask" and a.dtype == bool else reference.decode(a, s) for (n, s), a in pairs
    }
    with np.errstate(all="ignore"):
        sums = formula(operation, inputs)
    results = [_size(sums[name]).reshape(spec.shape) for name, spec in operation.outputs.items()]
    return results, _size(sums.get("y", 0))


def of_taps(taps, *arguments):
    """A resize's weights. Where they cancel, dividing by their sum magnifies their rounding."""
    for _, group in groupby(taps(*arguments), itemgetter(0)):
        own = list(group)
        gain = sum(abs(weight) for *_, weight in own)
        yield from ((output, source, gain * abs(weight)) for output, source, weight in own)


def _size(array):
    return np.where(np.isfinite(array), abs(array), 0)


def _softmax(operation, inputs):
    """An exponential turns the absolute error of its argument into a relative one."""
    axes, smallest = operation.axes, np.finfo(operation.compute_type).smallest_normal
    if "x" in inputs:
        (y,) = reference.softmax.forward(operation, inputs)
        return {"y": np.ones_like(y) if operation.log else y * (1 + _size(np.log(y))) + smallest}
    dy, y = _size(inputs["dy"]), inputs["y"]
    if operation.log:
        return {"dx": dy + np.exp(y) * (1 + _size(y)) * dy.sum(axes, keepdims=True)}
    return {"dx": abs(y) * (dy + np.sum(dy * abs(y), axes, keepdims=True)) + smallest}


def _sample_norm(operation, inputs):
    axes, shape, sums = operation.axes, operation.x_shape, {}

    def average(array):
        return array.reshape(shape).sum(axes, keepdims=True) / operation.count

    if "dy" not in inputs:
        sums = {"mean": average(_size(inputs["x"])), "variance": average(_size(inputs["x"]) ** 2)}
        *_, variance = normalization.samples_forward(operation, inputs)
        inputs = inputs | {"mean": sums["mean"], "variance": variance}
    sizes = _without_cancelling(inputs)
    z, deviation, scale, sums["y"] = map(_size, normalization._normalize_samples(operation, sizes))
    if "dy" not in inputs:
        return sums
    *_, y = normalization._normalize_samples(operation, inputs)
    dy = _passed_back(operation, inputs, y, sums["y"]).reshape(shape)
    others = tuple(set(range(len(shape))) - set(operation.channel_axes))
    dx = (dy * scale + average(dy * scale) + z * average(dy * scale * z)) / deviation
    return sums | {"dx": dx, "dscale": np.sum(dy * z, others), "dshift": np.sum(dy, others)}


def _batch_norm_gradient(operation, inputs):
    z, slope, size = map(_size, normalization._normalize(operation, _without_cancelling(inputs)))
    dy = _passed_back(operation, inputs, normalization._normalize(operation, inputs)[2], size)
    dscale, dshift = (np.sum(terms, operation.axes, keepdims=True) for terms in (dy * z, dy))
    dx = slope * (dy + operation.training * (dshift + z * dscale) / operation.count)
    return {"y": size, "dx": dx, "dscale": dscale, "dshift": dshift}


def _without_cancelling(inputs):
    return {name: -abs(array) if name == "mean" else abs(array) for name, array in inputs.items()}


def _passed_back(operation, inputs, y, size):
    """A steep post-op magnifies the rounding of each term's y, even where the terms then cancel."""
    step = np.finfo(operation.compute_type).eps
    dy, nudged = (
        post_ops_gradient(inputs["dy"], at, operation.post_ops, inputs)
        for at in (y, y + step * size)
    )
    return _size(dy) + _size(nudged - dy) / step


def _attention(operation, inputs):
    """A weight's relative error is the absolute error of its score and of its row's log_sum."""
    weights, log_sum = map(_size, attention._weights(operation, inputs))
    inputs = {name: np.where(np.isfinite(array), array, 0) for name, array in inputs.items()}
    q, (k, v) = inputs["q"], (attention._for_each_head(operation, inputs[name]) for name in "kv")
    scores = _dot_error(q, k) * abs(operation.scale) + abs(inputs.get("mask", 0))
    rows = 1 + log_sum + np.sum(weights * scores, -1)
    weights = weights * (scores + rows[..., None])
    if "dy" not in inputs:
        return {"y": weights @ abs(v), "log_sum": rows}
    dy = inputs["dy"]
    level = _dot_error(dy[..., None, :], inputs["y"][..., None, :])[..., 0]
    dscores = weights * (_dot_error(dy, v) + level) * abs(operation.scale)
    shared = {"dk": dscores.mT @ abs(q), "dv": weights.mT @ abs(dy)}
    sums = {name: attention._for_each_group(operation, array) for name, array in shared.items()}
    sums["dq"] = dscores @ abs(k)
    return {n: attention._summed_to(sums[n], spec.shape) for n, spec in operation.outputs.items()}


def _dot_error(a, b):
    """The size of the partial sums of a @ b.T. With magnitudes, the bounds would be far looser."""
    return abs(a @ b.mT) + np.sqrt(a**2 @ b.mT**2)


def _transpose_gradient(operation, inputs):
    geometry, x, w = operation.geometry, inputs["x"], inputs["w"]
    y = convolution._biased(operation, convolution._scattered(geometry, x, w), inputs)
    dy = _size(post_ops_gradient(inputs["dy"], y, operation.post_ops, inputs))
    sums = {
        "y": convolution._scattered(geometry, _size(x), _size(w)) + _size(y),
        "dx": convolution._correlated(geometry, dy, _size(w)),
        "dw": convolution._weights_gradient(geometry, dy, _size(x), w.shape),
    }
    return _largest(sums)


def _both_gradients(operation, inputs):
    sums = convolution.backward(operation, {name: _size(array) for name, array in inputs.items()})
    return _largest(dict(zip(operation.outputs, sums, strict=True)))


def _largest(sums):
    """Each element gets the largest sum, since the fast algorithms spread errors over a tile."""
    return {name: np.full_like(array, array.max(initial=0)) for name, array in sums.items()}


_FORMULAS = {
    **dict.fromkeys(["attention", "attention_backward"], _attention),
    **dict.fromkeys(["group_norm", "group_norm_backward"], _sample_norm),
    **dict.fromkeys(["layer_norm", "layer_norm_backward"], _sample_norm),
    **dict.fromkeys(["softmax", "softmax_backward"], _softmax),
    "batch_norm_backward": _batch_norm_gradient,
    "conv_backward": _both_gradients,
    "conv_transpose_backward": _transpose_gradient,
}
