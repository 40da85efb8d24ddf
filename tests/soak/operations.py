"""A random operation of any kind, with arrays to run it on."""

import math
from importlib.util import find_spec

import numpy as np

import tilewright as tw
from tests.support import resizing
from tests.support.checks import any_values
from tests.support.pooling import EXTREMES, KINDS, pick, random_keywords
from tests.support.problems import forward_results
from tests.support.types import INTEGERS, QUANTIZED, spec_named
from tilewright import reference
from tilewright.operations import layouts, post_ops
from tilewright.operations.elements import is_float
from tilewright.operations.windows import PADDING_MODES

MOST_ELEMENTS = 150_000
# The others serve only networks, and are tested with those.
PUBLIC_NAMES = frozenset(name for name in reference._DEFINITIONS if hasattr(tw, name))

_BFLOAT16 = "bfloat16" if find_spec("ml_dtypes") else "float16"
_TYPES = (
    *["float32"] * 12,
    *["float64"] * 4,
    *("float16", _BFLOAT16, "bool", "uint8", "int16", "int32", "qint8", "quint8", *QUANTIZED),
)
# Around vectors, tiles and blocks.
_CHANNELS = (1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 130)
_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 14, 15, 16, 17, 23, 28, 31, 33, 49, 65, 130, 700)
_PAIRED_SIZES = (
    32,
    33,
    37,
    47,
    48,
    49,
    64,
    96,
    128,
    129,
    130,
    512,
    513,
)  # around rounds and chunks
# Ties would put many of their terms on a post-op's kink, where either slope is right.
_SUMS_OVER_KINKS = (
    tw.BatchNormBackward | tw.LayerNormBackward | tw.GroupNormBackward | tw.ConvTransposeBackward
)


def random_operation(rng):
    family = pick(rng, *_FAMILIES)
    return _small_operation(rng, lambda draw: draw.finish(family(draw)))


def some_of_every_kind(rng, count):
    """So many random operations, then one of each kind that was not among them."""
    missing = set(PUBLIC_NAMES)
    for number in range(2000):
        if (operation := random_operation(rng)).name in missing or number < count:
            missing.discard(operation.name)
            yield operation
        if number >= count and not missing:
            return
    raise AssertionError(f"tests/soak/operations.py never draws {missing}")


def random_filter(rng):
    """A convolution or one of its relatives, on data of more than three spatial axes."""
    while True:
        operation = _small_operation(rng, lambda draw: draw.finish(_many_axes(draw)))
        if operation.geometry.layout.rank > 3 and all(s.size for s in operation._specs.values()):
            return operation


def random_convolution(rng):
    """In one float type, with no post-ops. Some ask for the FFT or pairs, as few would choose."""
    while True:
        operation = _small_operation(rng, pick(rng, *[_convolution] * 6, _paired_layer))
        specs = (*operation.inputs.values(), *operation.outputs.values())
        if not operation._converted and all(spec.size for spec in specs):
            asked = operation.algorithm
            return operation._replace(algorithm=pick(rng, asked, asked, "fft"))


def _small_operation(rng, describe):
    while True:
        try:
            operation = describe(_Draw(rng))
            if operation.algorithm == "paired" and is_small(operation):
                tw.plans(operation)  # which refuses what pairs cannot serve
        except (tw.ShapeError, tw.UnsupportedError):  # as when the window does not fit
            continue
        if is_small(operation):
            return operation


def is_small(operation):
    specs = [*operation.inputs.values(), *operation.outputs.values()]
    return all(
        spec.size <= MOST_ELEMENTS and (spec.strides is None or spec.span <= 40 * MOST_ELEMENTS)
        for spec in specs
    )


def random_inputs(rng, operation):
    """Now and then with many ties, or with a few values that are not finite."""
    has_ties = rng.random() < 0.3 and not isinstance(operation, _SUMS_OVER_KINKS)
    arrays = {name: _values(rng, spec, has_ties) for name, spec in operation.inputs.items()}
    if "variance" in arrays:
        arrays["variance"] = np.abs(arrays["variance"])
    if "indices" in arrays:
        arrays["indices"] = _winners(rng, operation)
    if "mask" in arrays and arrays["mask"].dtype != bool:
        arrays["mask"][rng.random(arrays["mask"].shape) < pick(rng, 0, 0.3, 0.9)] = -np.inf
    if isinstance(operation, tw.SoftmaxBackward):
        arrays["y"] = _probabilities(rng, operation)
    data = arrays.get("x", next(iter(arrays.values())))
    if isinstance(operation, tw.ConvTransposeBackward):  # whose x may be multiplied by padding
        data = arrays["dy"]
    if "q" in arrays:
        data = pick(rng, *(arrays[n] for n in ("dy", "q", "k", "v", "mask") if n in arrays))
    if rng.random() < 0.15 and is_float(data.dtype) and data.size:
        places = rng.integers(data.size, size=pick(rng, 1, 1, 5))
        data.flat[places] = pick(rng, np.nan, np.inf, -np.inf)
    if isinstance(operation, tw.AttentionBackward):
        arrays |= forward_results(operation, arrays)
    return list(arrays.values())


def _values(rng, spec, has_ties):
    if spec.dtype.itemsize > 2 and spec.dtype.kind in "iu":
        return np.array(rng.integers(-50, 50, spec.shape), spec.dtype)
    values = np.array(any_values(rng, spec))
    return np.array(np.rint(values), spec.dtype) if has_ties and is_float(spec.dtype) else values


def _winners(rng, operation):
    backward_only = ("dy", "x", "indices", "out")
    keywords = {k: v for k, v in operation._arguments.items() if k not in backward_only}
    forward = tw.Pool(
        x := rng.standard_normal(operation.geometry.x_shape), return_indices=True, **keywords
    )
    return reference.evaluate(forward, x)[1]


def _probabilities(rng, operation):
    spec = operation.inputs["y"]
    x = 3 * rng.standard_normal(spec.shape)
    (y,) = reference.evaluate(tw.Softmax(x, operation.axes, log=operation.log), x)
    return np.array(reference.encode(y, spec, "half_even"))


class _Draw:
    """The choices of one problem. Most of its arrays share a type and a memory order."""

    def __init__(self, rng):
        self.rng, self.type = rng, pick(rng, *_TYPES)
        self.order = self.pick("C", "C", "channels_last", "channels_last", "F", "any")
        self.is_tidy = self.chance(0.6)

    def pick(self, *options):
        return pick(self.rng, *options)

    def chance(self, share):
        return bool(self.rng.random() < share)

    def each(self, count, *options):
        """Alike on every axis, as often as not."""
        if self.chance(0.5):
            return [self.pick(*options)] * count
        return [self.pick(*options) for _ in range(count)]

    def sizes(self, count):
        return [0 if self.chance(0.003) else self.pick(*_SIZES) for _ in range(count)]

    def shape(self):
        return tuple(self.sizes(self.pick(0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5)))

    def memory(self, shape):
        """Keywords of a spec: dense, or a view with gaps, reversed axes and an order of its own."""
        if self.is_tidy or self.chance(0.5):
            return {"order": self.order}
        order = self.pick("C", "channels_last", self.rng.permutation(len(shape)).tolist())
        strides, reach = [0] * len(shape), 1
        for axis in reversed(tw.TensorSpec([2] * len(shape), order=order).order):
            strides[axis] = reach * self.pick(1, 1, 1, 1, 1, 2, 3, -1)
            reach = abs(strides[axis]) * shape[axis] + self.pick(0, 0, 1, 5)
        return {"strides": strides}

    def tensor(self, shape, name=None):
        name = name or (self.type if self.is_tidy or self.chance(0.8) else self.pick(*_TYPES))
        spec = spec_named(name, shape, **self.memory(shape))
        if name in QUANTIZED and shape and self.chance(0.15):
            return self.per_channel(spec, self.rng.integers(len(shape)))
        return spec

    def per_channel(self, spec, axis):
        scales = spec.scale * self.rng.uniform(0.5, 2, max(1, spec.shape[axis]))
        return tw.Quantized(spec.q, scales, spec.zero_point, int(axis))

    def vector(self, size, share=1.0):
        return self.tensor((size,), "float32") if self.chance(share) else None

    def axes(self, rank):
        return [axis for axis in range(rank) if self.chance(0.5)]

    def results(self, *names):
        return [name for name in names if self.chance(0.7)] or names

    def post_ops(self, shape, share=0.4):
        count = self.pick(1, 1, 2, 3) if self.chance(share) else 0
        return [self._post_op(shape) for _ in range(count)]

    def _post_op(self, shape):
        kind = self.pick("relu", "add", self.pick(*post_ops.KINDS), self.pick(*post_ops.KINDS))
        numbers = sorted(self.pick(0.25, 0.5, 1.5, 2, 3) for _ in post_ops.KINDS[kind])
        operand = None
        if kind in post_ops.WITH_OPERAND:
            broadcast = [self.pick(size, 1) for size in shape][self.pick(0, 0, 1, 9) :]
            operand = self.tensor(self.pick(shape, tuple(broadcast)))
        return post_ops.PostOp(kind, tuple(numbers), operand)

    def _integer_out(self, operation):
        first, *others = operation.outputs.values()
        return tw.TensorSpec(first.shape, self.pick(*INTEGERS), self.order), *[None] * len(others)

    def finish(self, operation):
        """Add post-ops, an integer result and views for results, where the operation has them."""
        changes, shape = {"out": None}, next(iter(operation.outputs.values())).shape
        if "results" in operation._arguments:  # whose post-ops are the forward call's
            shape = operation.inputs["dy"].shape
        if "post_ops" in operation._arguments:
            is_the_point = operation.name.startswith("elementwise")
            changes["post_ops"] = self.post_ops(shape, 0.9 if is_the_point else 0.4)
        may_quantize = operation.name in _QUANTIZING and "arg" not in getattr(operation, "kind", "")
        if may_quantize and self.chance(0.5 if self.type in QUANTIZED else 0.03):
            name = self.pick(*QUANTIZED)
            changes["quantize"] = (self.pick(0.02, 0.11, 1), QUANTIZED[name][1], name[1:])
            changes["rounding"] = self.pick(None, None, "armnn", "down")
        elif may_quantize and self.chance(0.1):
            changes["out"] = self._integer_out(operation)
            changes["rounding"] = self.pick(None, None, "armnn", "down")
        operation = operation._replace(**changes)
        if self.is_tidy:
            return operation
        return operation._with_specs(
            {
                name: spec._changed(**self.memory(spec.shape))
                for name, spec in operation.outputs.items()
            }
        )


_QUANTIZING = (
    *("conv", "conv_backward_data", "conv_transpose", "matmul"),
    *("pool", "batch_norm", "reduce", "elementwise"),
    *("softmax", "layer_norm", "group_norm", "resize"),
)


def _images(draw, channels):
    """A layout, and a shape in it."""
    rank = draw.pick(1, 2, 2, 2, 2, 3)
    name = draw.pick("channels_first", "channels_first", "channels_last")
    name = "spatial" if channels == 1 and draw.chance(0.5) else name
    layout = layouts.data_layout("x", name, (1,) * (rank if name == "spatial" else rank + 2))
    return layout, layout.physical((draw.pick(1, 1, 2, 3, 9), channels, *draw.sizes(rank)))


def _convolution(draw, directions="ffffdddwwwt", has_many_axes=False):
    groups, depth, filters = 1, draw.pick(*_CHANNELS), draw.pick(*_CHANNELS)
    style = draw.pick("plain", "plain", "3x3", "3x3", "grouped", "depthwise", "filter")
    style = "filter" if has_many_axes else style
    if style == "grouped":
        groups, depth, filters = (draw.pick(*_CHANNELS[2:12]) for _ in range(3))
    elif style == "depthwise":
        groups, depth, filters = depth, 1, draw.pick(1, 1, 1, 2, 3)
    elif style == "filter":
        depth = filters = 1
    layout, x_shape = _images(draw, groups * depth)
    rank, is_spatial = layout.rank, layout.name == "spatial"
    if has_many_axes and not is_spatial:
        raise tw.ShapeError("only the spatial layout has many axes")
    filters = 1 if is_spatial else filters
    amounts = (0, 0, 1, 1, 1, 2, 3, 8, -1)
    window = {
        "padding": draw.pick(
            "same",
            1,
            0,
            list(zip(draw.each(rank, *amounts), draw.each(rank, *amounts), strict=True)),
        ),
        "padding_mode": draw.pick("zeros", "zeros", draw.pick(*PADDING_MODES)),
        "weights_layout": None if is_spatial else draw.pick(None, None, "oihw", "hwio", "ohwi"),
    }
    taps = [3] * rank
    if style != "3x3":
        large = (9, 15, 24) if style == "filter" and rank < 3 else ()
        taps = draw.each(rank, 1, 1, 2, 3, 3, 4, 5, 7, *large)
        window["stride"] = draw.each(rank, 1, 1, 1, 2, 2, 3, 4)
        window["dilation"] = draw.each(rank, 1, 1, 1, 1, 2, 3)
    weights_layout = layouts.weights_layout("w", window["weights_layout"], layout)
    w_shape = weights_layout.physical((groups * filters, depth, *taps))
    window |= {"groups": groups, "layout": layout.name}
    if is_spatial and (has_many_axes or draw.chance(0.3)):
        x_shape, w_shape, window = _with_plain_axes(draw, x_shape, w_shape, window)

    is_bytes = draw.type in ("qint8", "quint8") and draw.chance(0.8)
    x, w = draw.tensor(x_shape), draw.tensor(w_shape, "qint8" if is_bytes else "float32")
    y_shape = tw.Conv(x, w, **window).outputs["y"].shape
    if math.prod(y_shape) * depth * math.prod(taps) > 200 * MOST_ELEMENTS:
        raise tw.ShapeError("the reference would take too long")
    dy, direction = draw.tensor(y_shape), draw.pick(*directions)
    if direction == "f":
        return tw.Conv(x, w, draw.vector(groups * filters, 0.5), **window)
    if direction == "d":
        return tw.ConvBackwardData(dy, w, x_shape, **window)
    if direction == "w":
        return tw.ConvBackwardWeights(dy, x, w_shape, with_bias=draw.chance(0.5), **window)
    if direction == "b":
        return tw.ConvBackward(dy, x, w, **window)
    if window["padding"] != "same" and "stride" in window:
        limits = np.maximum(window["stride"], window["dilation"])
        window["output_padding"] = draw.rng.integers(limits).tolist()
    forward = tw.ConvTranspose(dy, w, bias := draw.vector(groups * depth, 0.5), **window)
    if direction == "t":
        return forward
    gradient, results = draw.tensor(forward.outputs["y"].shape), draw.results("dx", "dw")
    return tw.ConvTransposeBackward(gradient, dy, w, bias, results=results, **window)


def _with_plain_axes(draw, x_shape, w_shape, window):
    """The same window, on data with more axes that have none."""
    rank = len(x_shape)
    rows = {"x": x_shape, "w": w_shape}
    for key in ("padding", "stride", "dilation"):
        if (given := window.get(key, 1)) != "same":
            rows[key] = given if isinstance(given, list) else [given] * rank
    rows = {key: list(row) for key, row in rows.items()}
    for count in range(draw.pick(1, 2, 3, 3, 4, 6)):
        axis = draw.rng.integers(rank + count + 1)
        plain = {"x": draw.pick(1, 2, 2, 3, 3, 5), "w": 1, "padding": 0, "stride": 1}
        for key, row in rows.items():
            row.insert(axis, plain.get(key, draw.pick(1, 1, 2)))
    return tuple(rows.pop("x")), tuple(rows.pop("w")), window | rows


def _many_axes(draw):
    return _convolution(draw, "ffffddwwtbg", has_many_axes=True)


def _both_gradients(draw):
    return _convolution(draw, "bg")._replace(algorithm=draw.pick("auto", "direct"))


def _paired_layer(draw):
    depth, filters = draw.each(2, *_PAIRED_SIZES)
    layout, shape = _images(draw, depth)
    window = {"layout": layout.name, "algorithm": "paired"}
    w_shape = layouts.weights_layout("w", None, layout).physical(
        (filters, depth, *[1] * layout.rank)
    )
    x, w = draw.tensor(shape), draw.tensor(w_shape, "float32")
    forward = tw.Conv(x, w, draw.vector(filters, 0.5), **window)
    dy = draw.tensor(forward.outputs["y"].shape)
    adjoint = tw.ConvTranspose(dy, w, draw.vector(depth, 0.5), **window)
    return draw.pick(forward, forward, adjoint, tw.ConvBackwardData(dy, w, shape, **window))


def _paired_matmul(draw):
    return _matmul(draw, _PAIRED_SIZES)._replace(algorithm="paired")


def _matmul(draw, usual=_CHANNELS):
    rows, depth, columns = (draw.pick(*draw.sizes(1), draw.pick(*usual)) for _ in range(3))
    batch = [draw.pick(1, 2, 3, 5) for _ in range(draw.pick(0, 0, 1, 2))]

    def shape(*matrix):
        own = [draw.pick(size, size, 1) for size in batch][draw.pick(0, 0, 1, 9) :]
        return (depth,) if draw.chance(0.08) else (*own, *matrix)

    is_bytes = draw.type in ("qint8", "quint8") and draw.chance(0.8)
    a = draw.tensor(shape(rows, depth))
    b = draw.tensor(shape(depth, columns), "qint8" if is_bytes else draw.pick(None, "float32"))
    forward = tw.Matmul(a, b)
    if draw.chance(0.6):
        return tw.Matmul(a, b, draw.vector(columns, 0.5 * bool(forward.sizes.columns)))
    dy, results = draw.tensor(forward.outputs["y"].shape), draw.pick("da", "db", ("da", "db"))
    return tw.MatmulBackward(dy, a, b, results=results)


def _pooling(draw):
    layout, shape = _images(draw, draw.pick(*_CHANNELS))
    if draw.chance(0.2):  # any of the axes may have a window
        layout = layouts.data_layout("x", "spatial", shape)
    x, kind = draw.tensor(shape), draw.pick(*KINDS)
    keywords = random_keywords(draw.rng, range(layout.rank)) | {"layout": layout.name}
    with_indices = kind in EXTREMES and draw.chance(0.4)
    forward = tw.Pool(x, kind, return_indices=with_indices, **keywords)
    if draw.chance(0.55):
        return forward
    y_shape = forward.outputs["y"].shape
    indices = draw.tensor(y_shape, "int64") if with_indices else None
    x = draw.pick(x, shape) if with_indices or kind == "average" else x
    return tw.PoolBackward(draw.tensor(y_shape), x, kind, indices=indices, **keywords)


def _normalization(draw):
    shape = (*draw.shape()[:3], *draw.sizes(1))
    axis = int(draw.rng.integers(len(shape)))
    x, channels = draw.tensor(shape), shape[axis]
    keywords = {name: draw.vector(channels, 0.7) for name in ("scale", "shift")}
    keywords |= {"axis": axis, "epsilon": draw.pick(0.01, 1.0)}
    statistics = {name: draw.vector(channels) for name in ("mean", "variance")}
    if draw.chance(0.5):
        return tw.BatchNorm(x, **keywords, **draw.pick({}, {}, statistics))
    dy = draw.tensor(shape)
    return tw.BatchNormBackward(dy, x, training=draw.chance(0.6), **keywords, **statistics)


def _sample_norm(draw):
    shape, keywords = draw.shape(), {"epsilon": draw.pick(1e-5, 0.01, 1.0)}
    if draw.chance(0.5):
        kinds = tw.LayerNorm, tw.LayerNormBackward
        keywords |= {"axis": _row_axes(draw, shape), "center": draw.chance(0.6)}
    else:
        kinds, groups = (tw.GroupNorm, tw.GroupNormBackward), draw.pick(*_CHANNELS[:12])
        axis = min(draw.pick(0, 1, 1, 1, 3), len(shape := shape[:3]))
        shape = (*shape[:axis], groups * draw.pick(*_CHANNELS[:12]), *shape[axis:])
        keywords |= {"axis": axis, "groups": groups}
    plain = kinds[0](x := draw.tensor(shape), **keywords)

    def small(shape):
        return draw.tensor(shape, draw.pick("float32", "float32", "float64", None))

    keywords |= {n: small(plain._channels_shape) for n in ("scale", "shift") if draw.chance(0.7)}
    if draw.chance(0.5):
        return kinds[0](x, **keywords)
    statistics = plain._reduced_shape(keepdims="center" in keywords and draw.chance(0.3))
    keywords |= {n: draw.tensor(statistics, plain.compute_type.name) for n in ("mean", "variance")}
    results = draw.results("dx", "dscale", "dshift")
    return kinds[1](draw.tensor(shape), x, results=results, **keywords)


def _row_axes(draw, shape):
    rank = len(shape)
    return draw.pick(-1, int(draw.rng.integers(rank)), draw.axes(rank)) if rank else None


def _softmax(draw):
    x, log = draw.tensor(shape := draw.shape()), draw.chance(0.4)
    forward = tw.Softmax(x, axes := _row_axes(draw, shape), log=log)
    if draw.chance(0.5):
        return forward
    y = draw.tensor(shape, draw.pick(*[forward.outputs["y"].dtype.name] * 4, "float64", "qint8"))
    return tw.SoftmaxBackward(draw.tensor(shape), y, axes, log=log)


def _attention(draw):
    batch = [draw.pick(1, 2, 3) for _ in range(draw.pick(0, 0, 1, 1, 2))]
    shared, group = draw.pick(1, 1, 2, 3), draw.pick(1, 1, 2, 3)
    (queries, keys), (size, value_size) = draw.sizes(2), draw.each(2, *_CHANNELS)
    queries = 1 if draw.chance(0.15) else queries  # as in decoding
    if math.prod([*batch, shared, group, queries, keys, size + value_size]) > 40 * MOST_ELEMENTS:
        raise tw.ShapeError("the reference would take too long")

    def tensor(heads, *matrix):
        own = [draw.pick(n, n, n, 1) for n in batch][draw.pick(0, 0, 0, 1, 9) :]
        return draw.tensor((*own, heads, *matrix)[heads == 1 and not own and draw.chance(0.5) :])

    q = tensor(shared * group, queries, size)
    k, v = tensor(shared, keys, size), tensor(shared, keys, value_size)
    forward, keywords = tw.Attention(q, k, v), {"causal": draw.chance(0.4)}
    # In scores of millions, as integers would give, float32 has no digit left for the exponential.
    if (reach := _reach(q) * _reach(k)) > 1 or draw.chance(0.4):
        keywords["scale"] = draw.pick(1, 1, 0.3, 3, -1, 0) * forward.scale / reach
    if draw.chance(0.5):
        shape = [draw.pick(n, n, 1) for n in (*forward.sizes.rows, keys)][draw.pick(0, 0, 1, 2) :]
        name = draw.pick("bool", "bool", "bool", "float32", "float32", "float64", "float16")
        keywords["mask"] = draw.tensor(tuple(shape), name)
    if draw.chance(0.5):
        return tw.Attention(q, k, v, **keywords)
    dy = draw.tensor(forward.sizes.result)
    keywords["y"] = draw.tensor(dy.shape, forward.outputs["y"].dtype.name)
    keywords["log_sum"] = draw.tensor(forward.sizes.rows, forward.compute_type.name)
    return tw.AttentionBackward(dy, q, k, v, results=draw.results("dq", "dk", "dv"), **keywords)


def _reach(tensor):
    """The usual magnitude of the numbers that `_values` gives a tensor."""
    if tensor.dtype.kind not in "iu":
        return 1
    most = min(np.iinfo(tensor.dtype).max, 50 if tensor.dtype.itemsize > 2 else math.inf)
    return most * (float(np.mean(tensor.scale)) if isinstance(tensor, tw.Quantized) else 1)


def _resizing(draw):
    layout, shape = _images(draw, draw.pick(*_CHANNELS))
    keywords, axes = {"layout": layout.name}, layout.order(range(2, 2 + layout.rank))
    if draw.chance(0.2):
        axes = draw.rng.permutation(len(shape))[: draw.pick(1, 2, 3)].tolist()
        keywords = {"axes": axes}
    ratios = draw.each(len(axes), None, None, 1, 2, 2, 3, 1 / 2, 1 / 3)
    size = [
        math.ceil(shape[axis] * ratio) if ratio else draw.sizes(1)[0]
        for axis, ratio in zip(axes, ratios, strict=True)
    ]
    keywords |= resizing.random_keywords(draw.rng, len(axes))
    keywords["align_corners"] = not keywords["coordinates"] and draw.chance(0.3)
    keywords["index_arithmetic"] = draw.pick(None, None, "exact", "float32_scale", "float64_step")
    keywords["cubic_coefficient"] = draw.pick(None, None, -0.5, -1)
    forward = tw.Resize(draw.tensor(shape), size, **keywords)
    if draw.chance(0.55):
        return forward._replace(rounding=draw.pick(None, None, "half_even", "down"))
    return tw.ResizeBackward(draw.tensor(forward.outputs["y"].shape), shape, **keywords)


def _reduction(draw):
    x, keepdims = draw.tensor(shape := draw.shape()), draw.chance(0.5)
    axes = draw.axes(len(shape))
    if draw.chance(0.25):
        return tw.Moments(x, axes, keepdims=keepdims, ddof=draw.pick(0, 1))
    kind = draw.pick("sum", "mean", "min", "max", "argmin", "argmax")
    forward = tw.Reduce(x, kind, axes, keepdims=keepdims)
    if kind.startswith("arg") or draw.chance(0.6):
        return forward
    x = draw.pick(x, shape) if kind in ("sum", "mean") else x
    return tw.ReduceBackward(draw.tensor(forward.outputs["y"].shape), x, kind, axes)


def _elementwise(draw):
    x = draw.tensor(shape := draw.shape())
    return tw.Elementwise(x) if draw.chance(0.6) else tw.ElementwiseBackward(draw.tensor(shape), x)


def _pad(draw):
    x, mode = draw.tensor(shape := draw.shape()), draw.pick(*PADDING_MODES)
    widths = [draw.each(2, 0, 0, 0, 1, 2, 3, 20, -1, -2) for _ in shape]
    forward = tw.Pad(x, widths, mode=mode, value=draw.pick(0, 1.5) if mode == "zeros" else 0)
    if draw.chance(0.5):
        return forward
    return tw.PadBackward(draw.tensor(forward.outputs["y"].shape), widths, mode=mode)


_FAMILIES = (
    *[_convolution] * 10,
    *[_many_axes] * 3,
    *[_pooling] * 5,
    *[_sample_norm] * 4,
    *[_matmul, _normalization, _reduction, _attention, _resizing] * 3,
    *[_elementwise, _pad, _softmax] * 2,
    *[_both_gradients, _paired_layer, _paired_matmul],
)
