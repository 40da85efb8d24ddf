"""Quantised networks: what fuses, and that fusing changes no integer.

Scales are powers of two, so the arithmetic is exact and halves are met often.
"""

import numpy as np
import pytest

import tilewright as tw
from tests.support.graphs import DEFINITIONS, interpret
from tilewright.graph import Graph, Model, layers

SHAPE = (2, 4, 6, 6)


class Network:
    """Each method gives a real tensor of `SHAPE`."""

    def __init__(self, seed, *, is_usual=False):
        self.rng, self.graph, self.is_usual = np.random.default_rng(seed), Graph(), is_usual
        self.add = self.graph.add
        self.inputs = {"x": self.rng.integers(-99, 99, SHAPE).astype("f4") / 16}
        self.start = self.rounded(self.graph.input("x", ("batch", *SHAPE[1:])))

    def pick(self, usual, *others):
        """The first is the likeliest."""
        choices = (usual,) if self.is_usual else (usual, usual, usual, *others)
        return choices[self.rng.integers(len(choices))]

    def rounded(self, x):
        """Now and then the two conversions disagree, or the real tensor has a second reader."""
        zero = self.pick(np.uint8(127), np.int8(-3), np.int8(0), np.int16(5))
        scale = np.float32(self.pick(1 / 8, 1 / 4, 2.0 ** -self.rng.integers(1, 4, (4, 1, 1))))
        if self.pick(False, False, False, True) and x not in self.graph.outputs:
            self.graph.output(x)
        q = self.add(layers.Quantize(), x, scale, zero)
        q = self.add(layers.Clip(-99, 99), q) if zero.itemsize > 1 else q  # so sums stay exact
        return self.add(layers.Dequantize(), q, self.pick(scale, scale, scale * 2), zero)

    def weights(self, *shape, axis):
        """And the scale of each channel."""
        axis, q = self.pick(axis, None, 1 - axis), self.rng.integers(-9, 9, shape).astype("i1")
        sizes = [size if i == axis else 1 for i, size in enumerate(shape)]
        scale = (2.0 ** -self.rng.integers(4, 6, sizes)).astype("f4")
        return self.add(layers.Dequantize(), q, scale, np.int8(self.pick(0, 2))), scale.ravel()

    def conv(self, x):
        kind, axis = self.pick((layers.Conv, 0), (layers.ConvTranspose, 1))
        w, scale = self.weights(4, 4, 3, 3, axis=axis)
        steps = self.rng.integers(-99, 99, 4).astype("i4")
        bias = self.add(layers.Dequantize(), steps, scale / self.pick(8, 2), np.int32(0))
        y = self.add(kind(padding=1), x, w, *self.pick([bias], [], [steps.astype("f4") / 8]))
        y = self.add(layers.Arithmetic("add"), y, x) if self.pick(False, True) else y
        return self.add(layers.Activation("relu"), y) if self.pick(True, False) else y

    def pool(self, x):
        kind, convention = self.pick("max", "average", "average"), self.pick(None, "armnn")
        window = layers.Pool(kind, 2, 1, "same", divisor="kernel", convention=convention)
        return self.add(window, x)

    def residual(self, x):
        return self.add(layers.Arithmetic(self.pick("add", "multiply")), x, self.start)

    def product(self, x):
        w = self.add(layers.Transpose(), self.weights(6, 6, axis=0)[0])
        rows = self.add(layers.Reshape(self.pick((-1, 6), (-1, 4, 6, 6), (-1, 2, 2, 6, 6))), x)
        y = self.add(layers.MatMul(), rows, self.pick(w, w, self.rng.integers(0, 2, (6, 6), "i1")))
        return self.add(layers.Reshape((-1, *SHAPE[1:])), y)

    def views(self, x):
        halves = self.graph.add_several(layers.Split(1, parts=2), x, results=2)
        return self.add(layers.Transpose((0, 1, 3, 2)), self.add(layers.Concat(1), *halves[::-1]))

    def pad(self, x):
        return self.add(layers.Pad([(1, -1)], value=self.pick(0, 0.3125, 99), axes=[3]), x)

    def padded_conv(self, x):
        w, _ = self.weights(4, 4, 3, 3, axis=0)
        x = self.add(layers.Pad([(1, 1), (0, 2)], value=self.pick(0, 0.25), axes=[2, 3]), x)
        return self.add(layers.Conv(), self.rounded(x), w)

    def gate(self, x):
        share = self.add(layers.Activation("hard_sigmoid", (0.25, 0.5)), x)
        return self.add(layers.Arithmetic("multiply"), x, self.rounded(share))

    def resize(self, x):
        larger = self.add(layers.Resize(self.pick("linear", "nearest"), scales=(1, 1, 2, 1)), x)
        return self.add(layers.Slice((3,), (9,), (2,)), self.rounded(larger))

    def turn(self, x):
        return self.add(layers.Transpose((0, 1, 3, 2)), x)

    def reduction(self, x):
        extreme = self.add(layers.Reduce(self.pick("max", "sum"), 2, keepdims=True), x)
        return self.add(layers.Arithmetic("subtract"), x, self.rounded(extreme))

    def chain(self, *names):
        x = self.start
        for name in names:
            x = self.rounded(getattr(self, name)(x))
        self.graph.output(x, "y")
        return self


MOTIFS = ("conv", "conv", "pool", "pad", "residual", "product", "views", "turn", "reduction")
MOTIFS += ("padded_conv", "gate", "resize")


def working_layers(model, inputs):
    return [layer for layer in model.profile(inputs, 1).layers if layer.runs_on != "view"]


@pytest.mark.slow
def test_fusing_changes_no_integer_of_random_networks():
    fused = set()
    for seed in range(60):
        network = Network(seed)
        network.chain(*network.rng.choice(MOTIFS, 5))
        model = Model(network.graph, DEFINITIONS)

        outputs = model.run(network.inputs)

        np.testing.assert_equal(outputs, interpret(network.graph, network.inputs), f"seed {seed}")
        lines = (line for line in str(model).splitlines() if line.endswith("from and to quantised"))
        fused.update(line.split("reference")[1].split("(")[0].strip() for line in lines)

    assert {"Conv", "ConvTranspose", "Dense"} <= fused
    assert {"Elementwise", "PadKernel", "Pool", "ReduceKernel", "ResizeKernel"} <= fused


@pytest.fixture
def usual():
    return Network(0, is_usual=True).chain("conv", "pool", "turn", "conv", "residual")


def test_only_integers_pass_between_the_kernels(usual):
    model = Model(usual.graph)

    np.testing.assert_equal(model.run(usual.inputs), interpret(usual.graph, usual.inputs))
    steps = working_layers(model, usual.inputs)
    assert [step.result.partition("[")[0] for step in steps] == ["uint8"] * 5 + ["float32"]
    assert not {"NumPy", "reference"} & {step.runs_on for step in steps}


def test_a_pad_is_folded_and_a_function_of_bytes_is_one_table():
    network = Network(0, is_usual=True).chain("padded_conv", "gate", "gate", "resize")
    model = Model(network.graph)

    np.testing.assert_equal(model.run(network.inputs), interpret(network.graph, network.inputs))
    kinds = [step.layer.partition("(")[0] for step in working_layers(model, network.inputs)]
    assert kinds == ["Elementwise", "Conv", "Lookup", "ResizeKernel", "Elementwise"]


@pytest.mark.parametrize(
    ("low", "high", "stays"), [(0, 0, False), (0.125, -1, False), (0.75, 0, True), (0, 0.75, True)]
)
def test_a_clip_goes_only_if_saturation_does_its_work(low, high, stays):
    """Its bounds lie so many steps inside the result's range."""
    graph, x = Graph(), np.arange(-200, 200, dtype="f4") / 4
    y = graph.add(layers.Clip((low - 135) / 4, (120 - high) / 4), graph.input("x", x.shape))
    graph.output(graph.add(layers.Quantize(), y, np.float32(0.25), np.int8(7)))
    model = Model(graph)

    np.testing.assert_equal(model.run(x), interpret(graph, {"x": x}))
    assert ("post_ops=clip" in str(model)) == stays


@pytest.mark.parametrize("dtype", ["int8", "uint16"])
def test_narrow_integers_are_copied_exactly_by_a_kernel(dtype):
    graph, limits = Graph(), np.iinfo(dtype)
    x = np.linspace(limits.min, limits.max, 20 * 30).astype(dtype).reshape(20, 30)
    turned = graph.add(layers.Transpose(), graph.input("x", x.shape, dtype))
    graph.output(graph.add(layers.Reshape((-1,)), turned), "y")
    model = Model(graph)

    np.testing.assert_array_equal(model.run(x)["y"], x.T.ravel(), strict=True)
    assert [step.runs_on for step in working_layers(model, x)] == ["map"]


def test_an_empty_batch_gives_an_empty_result(usual):
    assert Model(usual.graph).run(usual.inputs["x"][:0])["y"].shape == (0, *SHAPE[1:])


def test_a_saved_copy_keeps_its_weights_as_integers(usual, tmp_path):
    Model(usual.graph).save(tmp_path / "model.twm")

    copy = tw.load_model(tmp_path / "model.twm")

    np.testing.assert_equal(copy.run(usual.inputs), interpret(usual.graph, usual.inputs))
    constants = copy.graph({"x": SHAPE}).constants.values()
    assert [array.dtype for array in constants if array.size > 4] == [np.int8] * 2


def test_layers_may_share_weights_and_differ_in_their_scales_and_zero_points(rng):
    graph, inputs = Graph(), {"x": rng.integers(0, 256, SHAPE, np.uint8)}
    x, w = graph.input("x", SHAPE, "uint8"), graph.constant(rng.integers(-9, 9, (4, 4, 3, 3), "i1"))
    for x_zero, w_zero in ((0, 0), (7, 0), (7, [1, 2, 3, 4]), (7, [4, 3, 2, 1])):
        zeros = np.reshape(w_zero, (-1, 1, 1, 1))
        data = graph.add(layers.Dequantize(), x, np.float32(1), np.uint8(x_zero))
        weights = graph.add(layers.Dequantize(), w, np.float32(2.0**zeros), np.int8(zeros))
        graph.output(graph.add(layers.Conv(padding=1), data, weights))

    np.testing.assert_equal(Model(graph).run(inputs), interpret(graph, inputs))


def converted(layer, x, scale, zero_point):
    graph = Graph()
    graph.output(graph.add(layer, graph.input("x", x.shape, x.dtype), scale, zero_point), "y")
    return Model(graph).run(x)["y"]


@pytest.mark.parametrize("scale", [np.float32(2), np.float16(2), np.full((2, 4), 2, "f4")])
def test_kernels_and_numpy_round_and_saturate_alike(scale):
    x = np.array([[1, 3, -5, 600], [-600, np.inf, -np.inf, np.nan]], scale.dtype)

    q = converted(layers.Quantize(), x, scale, np.int8(1))

    np.testing.assert_array_equal(
        q, np.int8([[1, 3, -1, 127], [-128, 127, -128, -128]]), strict=True
    )


@pytest.mark.parametrize("scale", [np.float32(2), np.float16(2), np.full((2, 4), 2, "f4")])
def test_kernels_and_numpy_round_as_arm_nn_alike(scale):
    x = np.array([[1, 3, -5, 600], [-1, np.inf, -np.inf, np.nan]], scale.dtype)

    q = converted(layers.Quantize("armnn"), x, scale, np.int8(1))

    assert q.tolist() == [[2, 3, -2, 127], [0, 127, -128, -128]]


def test_a_matrix_product_of_bytes_rounds_as_its_quantize_says():
    graph, one, zero = Graph(), np.float32(1), np.int8(0)
    x = graph.add(layers.Dequantize(), graph.input("x", (3, 1), "int8"), one, zero)
    y = graph.add(layers.MatMul(), x, graph.add(layers.Dequantize(), np.int8([[1]]), one, zero))
    graph.output(graph.add(layers.Quantize("armnn"), y, np.float32(2), zero), "y")

    assert Model(graph).run(np.int8([[1], [5], [-1]]))["y"].tolist() == [[1], [3], [-1]]


@pytest.mark.parametrize("scale", [0, -1, np.inf, np.nan])
def test_nothing_is_quantised_by_a_bad_scale(scale):
    with pytest.raises(tw.ArgumentError, match=r"Quantize.*positive and finite"):
        converted(layers.Quantize(), np.ones(3, "f4"), np.float32(scale), np.uint8(0))


@pytest.mark.parametrize(
    ("scale", "zero_point", "message"),
    [
        (np.float32(1), np.uint8(0), "got int8 and uint8"),
        (np.int32(1), np.int8(0), "floating-point"),
        (np.ones(2, "f4"), np.int8(0), r"scale of shape \(2,\)"),
        (np.float32(1), np.zeros((1, 3), "i1"), r"zero point of shape \(1, 3\)"),
    ],
)
def test_numbers_that_do_not_fit_their_tensor_are_refused(scale, zero_point, message):
    with pytest.raises(tw.Error, match=message):
        converted(layers.Dequantize(), np.ones(3, "i1"), scale, zero_point)


def test_sums_that_could_overflow_int32_are_taken_as_real_numbers():
    graph, one, depth = Graph(), np.float32(1), 1 << 17
    x = graph.add(layers.Dequantize(), graph.input("x", (1, depth), "uint8"), one, np.uint8(0))
    w = graph.add(layers.Dequantize(), np.full((depth, 1), -128, "i1"), one, np.int8(0))
    graph.output(graph.add(layers.MatMul(), x, w), "y")

    y = Model(graph, DEFINITIONS).run(np.full((1, depth), 255, "u1"))["y"]

    assert y.item() == depth * 255 * -128


def test_a_pad_has_no_rounding_of_its_own_to_match_that_of_a_quantize():
    graph, one, zero = Graph(), np.float32(1), np.int8(0)
    x = graph.add(layers.Dequantize(), graph.input("x", (4,), "int8"), one, zero)
    padded = graph.add(layers.Pad([(1, 0)]), x)
    graph.output(graph.add(layers.Quantize(rounding="armnn"), padded, 2 * one, zero), "y")
    assert Model(graph).run(np.int8([1, -1, 5, 3]))["y"].tolist() == [0, 1, -1, 3, 2]
