"""Random networks whose batch and image sizes are open, and which suit most such sizes."""

import math

import numpy as np
import pytest

import tilewright as tw
from tests.support.graphs import interpret
from tilewright.graph import Graph, layers
from tilewright.graph.layers.indexing import Range, ShapeOf
from tilewright.graph.layers.selection import NonZero
from tilewright.graph.layers.views import Expand, Squeeze, Unsqueeze
from tilewright.graph.structure import Node


class OpenNetwork:
    """A graph on an image (batch, channels, height, width). Only the channels are fixed."""

    def __init__(self, seed, motifs=3):
        self.rng, self.graph = np.random.default_rng(seed), Graph()
        self.dtype = self.pick("float32", "float32", "float32", "float64")
        self.channels = self._first_channels = self.pick(1, 3, 8, 16, 20, 32, 64)
        self._order = self.pick((0, 1, 2, 3), (0, 2, 3, 1), (0, 2, 3, 1), (3, 2, 1, 0))
        x = self.graph.input("x", ("batch", self.channels, "height", None), self.dtype)
        for _ in range(motifs):
            x = self.pick(*_MOTIFS)(self, x)
        self.graph.output(self.pick(*_ENDINGS)(self, x), "y")

    def image(self, batch, height, width):
        shape = np.take((batch, self._first_channels, height, width), self._order)
        return self.array(*shape).transpose(np.argsort(self._order))

    def sizes(self, count):
        """Sizes in a few clusters, so that many share their plans."""
        for i in range(count):
            if i % 4 == 0:
                batch, *centres = self.pick(1, 1, 2, 4), *self.rng.choice([2, 5, 8, 16, 32, 64], 2)
            near = (max(1, round(n * self.rng.uniform(0.7, 1.5))) for n in centres)
            yield self.pick(batch, batch, batch + 1), *near

    def check(self, model, sizes):
        """Run a model of the graph against the definitions. Returns its inputs and its result."""
        inputs = {"x": self.image(*sizes)}
        try:
            expected = interpret(self.graph._pruned(), inputs)["y"]
        except tw.ShapeError:
            with pytest.raises(tw.ShapeError):
                model.run(inputs)
            return None
        y = model.run(inputs)["y"]
        tolerance = 1e-9 if self.dtype == "float64" else 3e-4
        floor = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(y, expected, 0, floor, err_msg=f"sizes {sizes}", strict=True)
        assert y.flags.c_contiguous
        return inputs, y

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def array(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def add(self, layer, *inputs, **late):
        """Add a layer, whose `late` fields are read from tensors."""
        names = [x if isinstance(x, str) else self.graph.constant(x) for x in inputs]
        name = self.graph._fresh(type(layer).__name__)
        self.graph._append(Node(name, layer, tuple(names), (name,), late))
        return name

    def arithmetic(self, kind, *inputs):
        return self.add(layers.Arithmetic(kind), *inputs)

    def size(self, x, axis):
        return self.add(layers.Gather(), self.add(ShapeOf(), x), [axis])

    def conv(self, x, filters, groups=1, size=None, **window):
        size = size or self.pick((1, 1), (3, 3), (3, 3), (5, 5), (1, 3), (2, 2), (7, 1))
        depth, self.channels = self.channels // groups, filters
        w = self.array(filters, depth, *size) / math.sqrt(depth * math.prod(size))
        layer = layers.Conv(groups=groups, **{"padding": "same"} | window)
        return self.add(layer, x, w, *self.pick([], [self.array(filters)]))

    def tokens(self, x):
        """The image as (batch, pixels, channels)."""
        rows = self.add(layers.Reshape((0, self.channels, -1), zero_copies=True), x)
        return self.add(layers.Transpose((0, 2, 1)), rows)

    def untokens(self, tokens, x):
        turned = self.add(layers.Transpose((0, 2, 1)), tokens)
        sizes = self.size(x, 0), [self.channels], self.add(ShapeOf(2), x)
        return self.add(layers.Reshape(), turned, shape=self.add(layers.Concat(), *sizes))


def _conv(b, x):
    stride, dilation = b.pick((1, 1), (1, 1), (2, 1), (3, 1), ((1, 2), 1), (1, 2))
    window = {"stride": stride, "dilation": dilation, "padding": b.pick("same", "same_lower", 3, 1)}
    window["padding_mode"] = b.pick(*["zeros"] * 7, "edge")
    groups = b.pick(1, 1, b.channels, math.gcd(b.channels, 4))
    filters = b.pick(4, 16, 24, 64) if groups <= 4 and groups != 3 else groups * b.pick(1, 1, 2)
    y = b.conv(x, filters, groups, **window)
    return b.add(layers.Activation(b.pick("relu", "tanh", "hard_swish")), y)


def _residual(b, x):
    algorithm, size = b.pick(("auto", None), ("auto", (3, 3)), ("direct", (3, 3)))
    return b.arithmetic("add", b.conv(x, b.channels, size=size, algorithm=algorithm), x)


def _transposed(b, x):
    (size, stride, padding), filters = b.pick((2, 2, 0), (4, 2, 1), (3, 1, 1), (3, 2, 0)), 16
    w, b.channels = b.array(b.channels, filters, size, size) / math.sqrt(b.channels), filters
    return b.add(layers.ConvTranspose(stride=stride, padding=padding), x, w)


def _pool(b, x):
    size, stride, padding = b.pick((3, 2, 1), (2, 2, "same"), (3, 1, 1), (5, 3, 2), (2, 1, 1))
    kind, ceil = b.pick("max", "average"), padding == 1 and b.pick(False, True)
    return b.add(layers.Pool(kind, size, stride, padding, ceil=ceil), x)


def _gate(b, x):
    summary = b.pick(
        layers.Pool("average"),
        layers.Pool("max"),
        *(layers.Reduce(b.pick("mean", "max"), axes, True) for axes in ((2, 3), 1, 3, (0, 2))),
    )
    return b.arithmetic("multiply", x, b.add(layers.Activation("sigmoid"), b.add(summary, x)))


def _norm(b, x):
    scale, shift = b.array(2, b.channels)
    match b.pick("group", "batch", "softmax", "layer"):
        case "group":
            return b.add(layers.GroupNorm(math.gcd(b.channels, b.pick(1, 4)), 0.1), x, scale, shift)
        case "batch":
            return b.add(layers.BatchNorm(0.1), x, scale, shift, *b.pick([], [shift, scale**2]))
        case "softmax":
            return b.add(layers.Softmax(b.pick(1, 2, 3)), x)
    return b.add(layers.LayerNorm(b.pick(1, 3), 0.1), x, b.array())


def _dense(b, x):
    tokens, columns = b.tokens(x), b.pick(5, 32, 96)
    w, b.channels = b.array(b.channels, columns) / math.sqrt(b.channels), columns
    y = b.add(layers.LayerNorm(epsilon=0.1), b.add(layers.MatMul(), tokens, w), b.array(columns))
    return b.untokens(y, x)


def _attention(b, x):
    """Each row attends to those before it, with the channels as heads and the width as features."""
    scores = b.add(layers.MatMul(), x, b.add(layers.Transpose((0, 1, 3, 2)), x))
    scores = b.arithmetic("multiply", scores, np.array(0.05, b.dtype))
    if b.pick(0, 1):
        places = b.add(Range(), np.int64(0), limit=b.size(x, 2))
        is_seen = b.arithmetic("less_equal", places, b.add(Unsqueeze((1,)), places))
        scores = b.arithmetic("where", is_seen, scores, np.array(-np.inf, b.dtype))
    return b.add(layers.MatMul(), b.add(layers.Softmax(log=b.pick(0, 0, 1) == 1), scores), x)


def _join(b, x):
    other, axis = b.add(layers.Activation("tanh"), x), b.pick(0, 1, 1, 2, 3)
    b.channels *= 1 + (axis == 1)
    return b.add(layers.Concat(axis), *b.pick((x, other), (other, x)))


def _dense_block(b, x):
    """Each concatenation repeats the last, and adds a piece."""
    pieces, channels = [x], b.channels
    for _ in range(2):
        pieces.append(b.conv(x, 4))
        b.channels = channels = channels + 4
        x = b.add(layers.Concat(1), *pieces)
    scale, shift = b.array(2, channels)
    return b.add(layers.BatchNorm(0.1), x, scale, shift, shift, scale**2)


def _feed_forward(b, x):
    """A product of the pixels, whose activation, scale and residual follow views."""
    w = b.array(b.channels, b.channels) / math.sqrt(b.channels)
    y = b.untokens(b.add(layers.MatMul(), b.tokens(x), w), x)
    gate = b.add(layers.Activation("sigmoid"), b.arithmetic("multiply", y, np.array(1.7, b.dtype)))
    y = b.arithmetic("multiply", b.arithmetic("multiply", gate, y), b.array(b.channels, 1, 1))
    return b.arithmetic(b.pick("add", "subtract"), x, y)


def _grouped_attention(b, x):
    """The pixels attend to each other, in four heads of which two share their keys and values."""
    x = b.add(layers.Slice((0, 0), (9, 9), (2, 3)), x)  # which keeps the scores few
    tokens, channels = b.tokens(x), b.channels

    def heads(count):
        y = b.add(layers.MatMul(), tokens, b.array(channels, 4 * count) / channels)
        y = b.add(
            layers.Reshape((0, 0, count, 4), True), b.arithmetic("add", y, b.array(4 * count))
        )
        y = b.add(Unsqueeze((2,)), b.add(layers.Transpose((0, 2, 1, 3)), y))
        return b.add(layers.Reshape((0, 4, -1, 4), True), b.add(Expand((4 // count, 1, 1)), y))

    q, k, v = heads(4), heads(2), heads(2)
    scores = b.add(layers.MatMul(), q, b.add(layers.Transpose((0, 1, 3, 2)), k))
    shape = b.add(ShapeOf(), scores)
    pairs = b.add(
        layers.Reshape(),
        scores,
        shape=b.add(layers.Concat(), [-1, 2, 2], b.add(ShapeOf(2), scores)),
    )
    scores = b.add(layers.Reshape(), b.arithmetic("add", pairs, b.array(2, 1, 1)), shape=shape)
    y = b.add(layers.MatMul(), b.add(layers.Softmax(), scores), v)
    y, b.channels = b.add(layers.Transpose((0, 2, 1, 3)), y), 16
    return b.untokens(b.add(layers.Reshape((0, 0, 16), True), y), x)


def _patches(b, x):
    """A norm of the pixels, which are then read column by column."""
    y = b.add(layers.LayerNorm(epsilon=0.1), b.tokens(x), b.array(b.channels))
    sizes = b.size(x, 0), b.add(ShapeOf(2), x), [b.channels]
    y = b.add(layers.Reshape(), y, shape=b.add(layers.Concat(), *sizes))
    y = b.add(layers.Reshape((0, -1, b.channels), True), b.add(layers.Transpose((0, 2, 1, 3)), y))
    return b.untokens(b.pick(y, b.add(layers.Softmax(), y)), x)


def _rolled(b, x):
    for axis in b.pick((2,), (3,), (2, 3)):
        ends = layers.Slice((1,), (1 << 62,), (axis,)), layers.Slice((0,), (1,), (axis,))
        x, before = b.add(layers.Concat(axis), *(b.add(end, x) for end in ends)), x
    return b.pick(x, b.arithmetic("add", before, x))


def _views(b, x):
    half = b.arithmetic("divide", b.arithmetic("add", b.size(x, 3), 1), 2)
    match b.pick("half", "mirror", "skip", "turn"):
        case "half":
            return b.add(layers.Slice((0,), axes=(3,)), x, ends=half)
        case "mirror":
            return b.add(layers.Slice((-1,), (-(1 << 62),), (b.pick(2, 3),), (-1,)), x)
        case "skip":
            return b.add(layers.Slice((0, 0), (1 << 62, 40), (2, 3), (2, 1)), x)
    return b.add(layers.Transpose((0, 1, 3, 2)), x)


def _pad(b, x):
    if b.pick(0, 1):
        return b.add(layers.Pad([(1, 2), (0, 3)], b.pick("zeros", "edge"), axes=(2, 3)), x)
    missing = b.arithmetic("remainder", b.arithmetic("negative", b.size(x, 3)), 4)
    widths = b.add(layers.Reshape((1, 2)), b.add(layers.Concat(), [0], missing))
    return b.add(layers.Pad(axes=(3,)), x, widths=widths)


def _resize(b, x):
    mode = b.pick("nearest", "linear")
    if b.pick(0, 1):
        return b.add(layers.Resize(mode, scales=b.pick((2, 2), (1.5, 1.25)), axes=(2, 3)), x)
    real = b.add(layers.Cast("float32"), b.add(ShapeOf(2), x))
    sizes = b.add(layers.Cast("int64"), b.arithmetic("multiply", real, np.float32(1.3)))
    return b.add(layers.Resize(mode, axes=(2, 3)), x, sizes=sizes)


def _table(b, x):
    """Adds the first rows of a table of positions."""
    rows = b.add(layers.Slice((0,), axes=(0,)), b.array(2048, 1), ends=b.size(x, 2))
    return b.arithmetic("add", x, b.add(Expand(), rows, shape=b.add(ShapeOf(2), x)))


def _chosen_columns(b, x):
    """Keeps the columns that the input's first row chooses, and the first."""
    row = b.add(layers.Slice((0, 0, 0), (1, 1, 1)), "x")
    chosen = b.arithmetic("greater", b.add(Squeeze((0, 1, 2)), row), np.array(-0.5, b.dtype))
    if b.pick(0, 1):
        count = b.add(layers.Reduce("sum", 0, True), b.add(layers.Cast("int64"), chosen))
        return b.add(layers.Slice((0,), axes=(3,)), x, ends=b.arithmetic("add", count, 1))
    places = b.add(layers.Concat(), [0], b.add(Squeeze((0,)), b.add(NonZero(), chosen)))
    return b.add(layers.Gather(3), x, b.arithmetic("remainder", places, b.size(x, 3)))


def _quantised(b, x):
    """Whole numbers, so that no rounding can differ."""
    one, zero = np.float32(1), np.uint8(3)
    steps = b.add(layers.Cast("uint8"), b.arithmetic("greater", "x", np.array(0, b.dtype)))
    channels, b.channels = b._first_channels, 16
    w = b.rng.integers(-5, 5, (16, channels, *b.pick((1, 1), (3, 3))), np.int8)
    factors = (b.add(layers.Dequantize(), q, one, z) for q, z in ((steps, zero), (w, np.int8(0))))
    y = b.add(layers.Conv(padding=1, stride=b.pick(1, 2)), *factors)
    return b.arithmetic("divide", b.add(layers.Cast(b.dtype), y), np.array(50, b.dtype))


_MOTIFS = (
    *(_conv, _conv, _conv, _residual, _transposed, _pool, _gate, _norm, _norm, _dense, _attention),
    *(_join, _views, _pad, _resize, _table, _chosen_columns, _quantised),
    *(_dense_block, _feed_forward, _grouped_attention, _patches, _rolled),
)
_ENDINGS = (
    lambda b, x: x,
    lambda b, x: x,
    lambda b, x: b.tokens(x),
    lambda b, x: b.add(layers.Flatten(), x),
    lambda b, x: b.add(layers.Reduce("mean", b.pick((2, 3), 0, None)), x),
)
