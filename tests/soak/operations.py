"""A random operation of any kind, with arrays to run it on."""

import math
from importlib.util import find_spec

import numpy as np

import tilewright as tw
from tests.support.checks import any_values
from tests.support.pooling import KINDS, pick, random_keywords
from tests.support.types import QUANTIZED, spec_named
from tilewright import reference
from tilewright.operations import layouts, post_ops
from tilewright.operations.elements import is_float
from tilewright.operations.windows import PADDING_MODES

MOST_ELEMENTS = 150_000

_BFLOAT16 = "bfloat16" if find_spec("ml_dtypes") else "float16"
_TYPES = (
    *["float32"] * 12,
    *["float64"] * 4,
    *("float16", _BFLOAT16, "bool", "uint8", "int16", "int32", "qint8", "quint8", *QUANTIZED),
)
# Around vectors, tiles and blocks.
_CHANNELS = (1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 130)
_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 14, 15, 16, 17, 23, 28, 31, 33, 49, 65, 130, 700)


def random_operation(rng):
    family = pick(rng, *_FAMILIES)
    return _small_operation(rng, lambda draw: draw.finish(family(draw)))


def random_convolution(rng):
    """In one float type, with no post-ops. Some ask for the FFT, which few would choose."""
    while True:
        operation = _small_operation(rng, _convolution)
        specs = (*operation.inputs.values(), *operation.outputs.values())
        if not operation._converted and all(spec.size for spec in specs):
            return operation._replace(algorithm=pick(rng, "auto", "auto", "fft"))


def _small_operation(rng, describe):
    while True:
        try:
            operation = describe(_Draw(rng))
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
    has_ties = rng.random() < 0.3 and not isinstance(operation, tw.BatchNormBackward)
    arrays = {name: _values(rng, spec, has_ties) for name, spec in operation.inputs.items()}
    if "variance" in arrays:
        arrays["variance"] = np.abs(arrays["variance"])
    if "indices" in arrays:
        arrays["indices"] = _winners(rng, operation)
    data = arrays.get("x", next(iter(arrays.values())))
    if rng.random() < 0.15 and is_float(data.dtype) and data.size:
        places = rng.integers(data.size, size=pick(rng, 1, 1, 5))
        data.flat[places] = pick(rng, np.nan, np.inf, -np.inf)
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

    def finish(self, operation):
        """Add post-ops, a quantised result and views for results, where the operation has them."""
        changes, shape = {"out": None}, next(iter(operation.outputs.values())).shape
        if "post_ops" in operation._arguments:
            is_the_point = operation.name.startswith("elementwise")
            changes["post_ops"] = self.post_ops(shape, 0.9 if is_the_point else 0.4)
        may_quantize = operation.name in _QUANTIZING and "arg" not in getattr(operation, "kind", "")
        if may_quantize and self.chance(0.5 if self.type in QUANTIZED else 0.03):
            name = self.pick(*QUANTIZED)
            changes["quantize"] = (self.pick(0.02, 0.11, 1), QUANTIZED[name][1], name[1:])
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
)


def _images(draw, channels):
    """A layout, and a shape in it."""
    rank = draw.pick(1, 2, 2, 2, 2, 3)
    name = draw.pick("channels_first", "channels_first", "channels_last")
    name = "spatial" if channels == 1 and draw.chance(0.5) else name
    layout = layouts.data_layout("x", name, (1,) * (rank if name == "spatial" else rank + 2))
    return layout, layout.physical((draw.pick(1, 1, 2, 3, 9), channels, *draw.sizes(rank)))


def _convolution(draw):
    groups, depth, filters = 1, draw.pick(*_CHANNELS), draw.pick(*_CHANNELS)
    style = draw.pick("plain", "plain", "3x3", "3x3", "grouped", "depthwise", "filter")
    if style == "grouped":
        groups, depth, filters = (draw.pick(*_CHANNELS[2:12]) for _ in range(3))
    elif style == "depthwise":
        groups, depth, filters = depth, 1, draw.pick(1, 1, 1, 2, 3)
    elif style == "filter":
        depth = filters = 1
    layout, x_shape = _images(draw, groups * depth)
    rank, is_spatial = layout.rank, layout.name == "spatial"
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

    is_bytes = draw.type in ("qint8", "quint8") and draw.chance(0.8)
    x, w = draw.tensor(x_shape), draw.tensor(w_shape, "qint8" if is_bytes else "float32")
    y_shape = tw.Conv(x, w, **window).outputs["y"].shape
    if math.prod(y_shape) * depth * math.prod(taps) > 200 * MOST_ELEMENTS:
        raise tw.ShapeError("the reference would take too long")
    dy, direction = draw.tensor(y_shape), draw.pick(*"ffffdddwwwt")
    if direction == "f":
        return tw.Conv(x, w, draw.vector(groups * filters, 0.5), **window)
    if direction == "d":
        return tw.ConvBackwardData(dy, w, x_shape, **window)
    if direction == "w":
        return tw.ConvBackwardWeights(dy, x, w_shape, with_bias=draw.chance(0.5), **window)
    if window["padding"] != "same" and "stride" in window:
        window["output_padding"] = draw.rng.integers(window["stride"]).tolist()
    return tw.ConvTranspose(dy, w, draw.vector(groups * depth, 0.5), **window)


def _matmul(draw):
    rows, depth, columns = (draw.pick(*draw.sizes(1), draw.pick(*_CHANNELS)) for _ in range(3))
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
    x, kind = draw.tensor(shape), draw.pick(*KINDS)
    keywords = random_keywords(draw.rng, range(layout.rank)) | {"layout": layout.name}
    with_indices = kind == "max" and draw.chance(0.4)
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


def _reduction(draw):
    x, keepdims = draw.tensor(shape := draw.shape()), draw.chance(0.5)
    axes = [axis for axis in range(len(shape)) if draw.chance(0.5)]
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
    *[_pooling] * 5,
    *[_matmul, _normalization, _reduction] * 3,
    *[_elementwise, _pad] * 2,
)
