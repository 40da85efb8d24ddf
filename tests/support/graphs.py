"""Random networks, rich in what rewrites look for and in near misses, and a way to run one."""

import math
from functools import partial
from unittest import mock

import numpy as np

import tilewright as tw
from tilewright.cpu.engine import ReferenceRoutine
from tilewright.graph import Graph, Model, layers
from tilewright.runtime.engine import Engine
from tilewright.runtime.plan import Proposal


class DefinitionEngine(Engine):
    """Only the float64 reference. It reads all before it writes, so it can work in place."""

    name = "cpu"

    def propose(self, operation, constant):
        yield Proposal("reference", 0, partial(self._build, operation))

    @staticmethod
    def _build(operation):
        routine = ReferenceRoutine(operation)
        routine.in_place = tuple(operation.inputs)
        return routine


DEFINITIONS = DefinitionEngine()


def interpret(graph, inputs):
    """One layer at a time, each with memory of its own."""
    arrays = graph.constants | inputs
    with np.errstate(all="ignore"):
        for node in graph.nodes:
            layer = node.settled(arrays).layer
            results = layer.evaluate(DEFINITIONS, *(arrays[name] for name in node.inputs))
            arrays.update(zip(node.outputs, results, strict=False))
    return {name: arrays[tensor] for name, tensor in graph.outputs.items()}


def working_nodes(model):
    """The nodes of a model's newest run that are no views."""
    (visit,) = model._newest.visits
    return [
        node for node in visit.sized.executable.graph.nodes if visit.sized.where(node) != "view"
    ]


def run_layer(layer, x, *constants, results=1):
    """What a model of one layer gives: its result, or a list of several."""
    graph = Graph()
    tensors = graph.add_several(
        layer, graph.input("x", x.shape, x.dtype), *constants, results=results
    )
    for tensor in tensors:
        graph.output(tensor)
    outputs = list(Model(graph).run(x).values())
    return outputs if results > 1 else outputs[0]


def assert_same(outputs, expected, context):
    assert outputs.keys() == expected.keys()
    for name, wanted in expected.items():
        floor = 1e-10 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(outputs[name], wanted, 1e-9, floor, err_msg=context, strict=True)


def random_graph(seed, motifs=6):
    """A float64 graph with fixed shapes, and its inputs."""
    builder = _Builder(np.random.default_rng(seed))
    x = builder.start()
    for _ in range(motifs):
        try:
            x = builder.pick(*_MOTIFS)(builder, x)
        except tw.ShapeError:  # the window outgrew the image
            continue
        builder.images.append(x)
    builder.graph.output(x, "result")
    for number, tensor in enumerate(builder.exposed):
        builder.graph.output(tensor, f"exposed {number}")
    return builder.graph, {"x": builder.input}


class _Builder:
    def __init__(self, rng):
        self.rng, self.graph, self.images, self.exposed = rng, Graph(), [], []

    def start(self):
        shape = (self.pick(1, 2), self.pick(2, 4, 8), self.pick(5, 6, 8), self.pick(5, 6, 8))
        self.input = self.pick(np.asarray, np.asfortranarray)(self.array(*shape))
        self.images.append(self.graph.input("x", shape, "float64"))
        return "x"

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def array(self, *shape):
        return self.rng.standard_normal(shape)

    def shape(self, tensor):
        return self.graph.specs[tensor].shape

    def add(self, layer, *inputs):
        """Now and then a tensor gets a second reader, so that no rewrite may absorb it."""
        result = self.graph.add(layer, *inputs)
        if self.rng.random() < 0.08:
            self.exposed.append(result)
        return result

    def pairs(self, *amounts):
        return [(self.pick(*amounts), self.pick(*amounts)) for _ in range(2)]

    def pad(self, x, value=0.0):
        mode = self.pick(*["zeros"] * 8, "edge", "reflect")
        value = self.pick(*[value] * 6, 0.0, 1.5, -50.0) if mode == "zeros" else 0
        batch = self.pick(*[(0, 0)] * 12, (0, 1))
        widths = [batch, (0, 0), *self.pairs(*[0, 1, 1, 2, 3] * 4, -1)]
        return self.add(layers.Pad(widths, mode, value), x)

    def conv(self, x, filters=None, **window):
        channels, size = self.shape(x)[1], self.pick(1, 3)
        filters = filters or self.pick(2, 4, 8)
        groups = self.pick(1, math.gcd(channels, filters))
        w = self.array(filters, channels // groups, size, size) / (size * channels)
        bias = self.pick([], [self.array(filters)])
        return self.add(layers.Conv(groups=groups, **{"padding": "same"} | window), x, w, *bias)

    def batch_norm(self, x):
        axis = self.pick(1, 1, 1, -3, 2)
        scale, shift, mean, root = self.array(4, self.shape(x)[axis])
        statistics = self.pick([mean, root**2], [mean, root**2], [])
        return self.add(layers.BatchNorm(0.1, axis), x, scale, shift, *statistics)

    def arithmetic(self, kind, *inputs):
        return self.add(layers.Arithmetic(kind), *inputs)

    def activation(self, x, kind=None, *numbers):
        kind = kind or self.pick("relu", "tanh", "leaky_relu", "abs")
        return self.add(layers.Activation(kind, numbers), x)


def _padded_conv(b, x):
    padding = b.pick(0, "same", "same_lower", b.pairs(0, 1), b.pairs(-1, 1))
    mode = b.pick("zeros", "zeros", "zeros", "edge")
    x = b.pad(b.pad(x) if b.pick(0, 0, 1) else x)
    return b.conv(x, padding=padding, stride=b.pick(1, 2), padding_mode=mode)


def _padded_pool(b, x):
    kind = b.pick("max", "average", "l2")
    pool = layers.Pool(
        kind,
        size=b.pick(2, 3),
        stride=b.pick(1, 2, 3),
        padding=b.pick(0, 0, "same", b.pairs(0, 1)),
        dilation=b.pick(1, 1, 2),
        ceil=b.pick(False, True),
        convention=b.pick(None, "armnn", "mps", "onednn", "onnx", "pytorch"),
    )
    y = b.add(pool, b.pad(x, -math.inf if kind == "max" else 0.0))
    return b.add(layers.Clip(-9, 9), y)


def _normalised_conv(b, x):
    y = b.conv(x)
    return b.activation(b.batch_norm(b.activation(y) if b.pick(0, 0, 0, 1) else y))


def _normalised_transpose(b, x):
    channels = b.shape(x)[1]
    groups = b.pick(1, math.gcd(channels, 2))
    layer = layers.ConvTranspose(stride=b.pick(1, 2), groups=groups)
    return b.batch_norm(b.add(layer, x, b.array(channels, 2, 2, 2)))


def _residual(b, x):
    y = b.conv(b.activation(b.conv(x)), b.shape(x)[1])
    kind = b.pick("add", "add", "subtract", "multiply", "maximum")
    return b.activation(b.arithmetic(kind, *b.pick((x, y), (y, x), (y, y))))


def _broadcast(b, x):
    other = 2 + abs(b.array(*(b.pick(size, 1) for size in b.shape(x))))
    other = b.activation(other, "square") if b.pick(0, 1) else other
    kind = b.pick("add", "subtract", "multiply", "minimum", "divide")
    return b.arithmetic(kind, *b.pick((x, other), (x, other) if kind == "divide" else (other, x)))


def _spelled_activation(b, x):
    three, root = b.pick((3.0, math.sqrt(2)), (3.0, math.sqrt(2)), (3.001, 1.414))
    other = b.pick(x, x, b.activation(x))
    match b.pick("silu", "mish", "hard_swish", "gelu"):
        case "silu":
            return b.arithmetic("multiply", other, b.activation(x, "sigmoid"))
        case "mish":
            return b.arithmetic("multiply", b.activation(b.activation(x, "softplus"), "tanh"), x)
        case "hard_swish":
            gate = b.add(layers.Clip(0, 6), b.arithmetic("add", x, three))
            return b.arithmetic("divide", b.arithmetic("multiply", other, gate), 6.0)
    gate = b.arithmetic("add", b.activation(b.arithmetic("divide", x, root), "erf"), 1.0)
    return b.arithmetic("multiply", b.arithmetic("multiply", other, gate), 0.5)


def _concat(b, x):
    axis = b.pick(1, 1, -3, 0, 3)

    def off_axis(tensor):
        return np.delete(b.shape(tensor), axis).tolist()

    channels = b.shape(x)[1]
    fitting = [tensor for tensor in b.images if off_axis(tensor) == off_axis(x)]
    made = [b.conv(x, channels), b.activation(x), b.array(*b.shape(x))]
    return b.add(layers.Concat(axis), *(b.pick(x, *fitting, *made) for _ in range(b.pick(2, 3))))


def _views(b, x):
    batch, channels, height, width = shape = b.shape(x)
    match b.pick("shuffle", "turn", "mirror", "halves"):
        case "shuffle":
            split = b.add(layers.Reshape((batch, math.gcd(channels, 2), -1, height, width)), x)
            return b.add(layers.Reshape(shape), b.add(layers.Transpose((0, 2, 1, 3, 4)), split))
        case "turn":
            return b.add(layers.Transpose((0, 1, 3, 2)), x)
        case "mirror":
            y = b.activation(x)
            return b.arithmetic("add", y, b.add(layers.Slice([-1], [-width - 1], [3], [-1]), y))
    halves = b.graph.add_several(layers.Split(1, parts=2), x, results=2)
    return b.add(layers.Concat(1), halves[1], b.activation(halves[0]))


def _composite(b, x):
    width = b.shape(x)[-1]
    match b.pick("softmax", "product", "stacked product", "layer norm", "resize"):
        case "softmax":
            return b.add(layers.Softmax(b.pick(1, -1), log=b.pick(False, True)), x)
        case "product":
            return b.arithmetic("add", b.add(layers.MatMul(), x, b.array(width, 5)), b.array(5))
        case "stacked product":
            return b.add(layers.MatMul(), x, b.add(layers.Transpose((0, 1, 3, 2)), x))
        case "layer norm":
            return b.add(layers.LayerNorm(epsilon=0.1), x, b.array(width), b.array(width))
    return b.add(layers.Resize(b.pick("nearest", "linear"), sizes=(6, 8), axes=(2, 3)), x)


_MOTIFS = (
    *(_padded_conv, _padded_pool, _padded_pool, _normalised_conv, _normalised_transpose),
    *(_residual, _broadcast, _spelled_activation, _concat, _concat, _views, _composite),
)


def calls_of(owner, name):
    """A context that counts the calls of a function or a method, which goes on working."""
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
