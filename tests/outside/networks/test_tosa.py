"""Exported models give the same results in Arm's TOSA reference model.

Starting its programs takes longer than these layers do, so each test exports many side by side.
"""

import itertools
import math

import numpy as np
import pytest

import tilewright as tw
from tests.support.networks import imagenet_input, pretrained_onnx
from tests.support.tosa import run_tosa
from tilewright.cpu.engine import CpuEngine
from tilewright.graph import Graph, Model, layers
from tilewright.graph.layers.matmul import Gemm
from tilewright.operations.pooling.geometry import MODES
from tilewright.operations.post_ops import KINDS, WITH_OPERAND


class Cases:
    """One graph with an output for each case."""

    def __init__(self, rng):
        self.rng, self.graph, self.inputs = rng, Graph(), {}

    def normal(self, *shape):
        return self.rng.standard_normal(shape, "float32")

    def input(self, array):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = array
        return self.graph.input(name, array.shape, array.dtype)

    def add(self, layer, *inputs, results=1):
        for tensor in self.graph.add_several(layer, *inputs, results=results):
            self.graph.output(tensor, f"{len(self.graph.outputs)} {layer}")
        return tensor

    def check(self, tolerance=1e-5, engine=None):
        assert_same_in_tosa(Model(self.graph, engine), self.inputs, tolerance)


class Definitions(CpuEngine):
    """Runs the NumPy reference, where compiling a kernel for each case would take too long."""

    target = None


def assert_same_in_tosa(model, inputs, tolerance):
    text, expected = model.to_tosa({n: x.shape for n, x in inputs.items()}), model.run(inputs)
    arrays = [x.astype(np.int32) if x.dtype == np.int64 else x for x in inputs.values()]
    results = run_tosa(text, arrays, len(expected))
    for (name, wanted), actual in zip(expected.items(), results, strict=True):
        assert actual.shape == (wanted.shape or actual.shape), name
        np.testing.assert_allclose(actual, wanted, tolerance, tolerance, err_msg=name)


@pytest.fixture
def cases(rng):
    return Cases(rng)


@pytest.mark.parametrize("kind", ["max", "average", "l2"])
def test_arm_nn_pooling_with_both_padding_methods_and_roundings(kind, cases):
    windows = [
        ((3, 3), (2, 2), ((1, 1), (1, 1))),
        ((3, 2), (2, 3), ((0, 1), (1, 0))),
        ((2, 2), (3, 3), 0),
        ((2, 3), (1, 2), ((2, 0), (3, 4))),  # some windows lie on padding alone
    ]
    for layout in ("nchw", "nhwc"):
        x = cases.input(cases.normal(2, 8, 7, 8))
        for window, divisor, ceil in itertools.product(windows, ("valid", "padded"), (False, True)):
            rules = {"divisor": divisor, "ceil": ceil, "layout": layout, "convention": "armnn"}
            cases.add(layers.Pool(kind, *window, **rules), x)
    cases.check()


def test_random_pooling_of_signals_images_and_volumes(cases, rng):
    inputs = [cases.input(cases.normal(2, 3, *size)) for size in [(11,), (7, 9), (5, 6, 7)]]
    while len(cases.graph.outputs) < 300:
        rank = rng.integers(1, 4)
        layer = layers.Pool(
            str(rng.choice(["max", "min", "average", "l2"])),
            *rng.integers(1, 4, (2, rank)),
            padding=rng.integers(-1, 4, (rank, 2)),
            dilation=rng.choice([1, 1, 2], rank),
            ceil=bool(rng.integers(2)),
            convention=str(rng.choice(["armnn", "mps", "onednn", "onnx", "pytorch"])),
            padding_mode=str(rng.choice([*["ignore"] * 4, *MODES])),
        )
        try:
            cases.add(layer, inputs[rank - 1])
        except tw.ShapeError:  # the window does not fit
            continue
    for kind in ("max", "min", "average", "l2"):
        cases.add(layers.Pool(kind), inputs[1])
        cases.add(layers.Pool(kind, output_size=(3, 4), convention="pytorch"), inputs[1])
    cases.check(engine=Definitions())


@pytest.mark.parametrize("kind", ["max", "min"])
def test_extremes_of_nan_infinity_and_integers(kind, cases, rng):
    row = [math.nan, math.nan, 1, math.nan, -math.inf, -math.inf, math.inf, 2]
    x = cases.input(np.array([[row]], np.float32))
    for convention in (None, "armnn", "onnx"):
        cases.add(layers.Pool(kind, 2, convention=convention), x)
    for dtype in (np.int8, np.int16):
        x = cases.input(rng.integers(-128, 128, (1, 2, 5, 5)).astype(dtype))
        cases.add(layers.Pool(kind, 2, padding=((2, 0), (1, 1)), convention="armnn"), x)
    cases.check(tolerance=0)


def test_convolutions(cases):
    signal, image = cases.input(cases.normal(2, 4, 11)), cases.input(cases.normal(2, 4, 8, 9))
    bias = cases.normal(8)
    for options, w_shape in [
        ({"padding": 1}, (6, 4, 3, 3)),
        ({"stride": (2, 3), "padding": ((0, 1), (2, 0))}, (6, 4, 3, 2)),
        ({"stride": 2, "padding": "same_lower", "dilation": (2, 1)}, (6, 4, 2, 3)),
        ({"padding": ((-1, 2), (1, -2))}, (6, 4, 3, 3)),
        ({"padding": (2, 0), "stride": (20, 1)}, (6, 4, 1, 1)),
        ({"groups": 2}, (6, 2, 3, 3)),
        ({"groups": 4, "stride": 2, "padding": 1}, (8, 1, 3, 3)),
        ({"padding": 2, "padding_mode": "reflect"}, (6, 4, 3, 3)),
        ({"layout": "nhwc"}, (2, 3, 9, 6)),
        ({"layout": "nhwc", "weights_layout": "ohwi"}, (6, 2, 3, 9)),
    ]:
        cases.add(
            layers.Conv(**options),
            image,
            cases.normal(*w_shape),
            bias[: 8 if 8 in w_shape else 6],
        )
    cases.add(layers.Conv(stride=2, groups=4), signal, cases.normal(4, 1, 4))
    cases.add(layers.Conv(layout="spatial"), signal, cases.input(cases.normal(2, 2, 3)))
    cases.add(
        layers.Conv(padding=1, stride=2),
        cases.input(cases.normal(1, 2, 4, 5, 6)),
        cases.normal(3, 2, 3, 2, 3),
    )
    cases.check(tolerance=1e-4)


def test_transposed_convolutions(cases):
    image, bias = cases.input(cases.normal(2, 4, 5, 6)), cases.normal(6)
    for options, w_shape in [
        ({"stride": 2, "padding": 1, "output_padding": 1}, (4, 6, 3, 3)),
        ({"stride": (3, 2), "padding": "same", "groups": 2}, (4, 3, 2, 3)),
        ({"stride": 2, "dilation": (2, 3), "padding": ((3, 0), (1, 9))}, (4, 6, 2, 3)),
    ]:
        cases.add(layers.ConvTranspose(**options), image, cases.normal(*w_shape), bias)
    signal = cases.input(cases.normal(1, 2, 7))
    cases.add(layers.ConvTranspose(stride=2), signal, cases.normal(2, 3, 4))
    cases.check(tolerance=1e-4)


def test_reductions(cases, rng):
    x = cases.input(cases.normal(3, 4, 5))
    whole = cases.input(rng.integers(-3, 4, (3, 4, 5), np.int32))  # with ties
    for kind in ("sum", "mean", "min", "max", "argmin", "argmax"):
        for axis, keepdims in [(1, False), ((0, -1), True), (None, False)]:
            cases.add(layers.Reduce(kind, axis, keepdims), x)
    for kind in ("product", "l1", "l2", "sum_square", "log_sum_exp", "last_argmax"):
        cases.add(layers.Reduce(kind, 2), x)
    for kind in ("sum", "max", "argmin", "argmax", "last_argmin"):
        cases.add(layers.Reduce(kind, 1), whole)
    cases.check()


def test_integers_stay_exact_and_saturate(cases, rng):
    large = cases.input(rng.integers(-(1 << 31), 1 << 31, (40, 7), np.int32))
    small = cases.input(rng.integers(-9, 9, (40, 7), np.int32))
    for x in (large, small):
        cases.add(layers.Reduce("mean", 1), x)
    cases.add(layers.Activation("prelu"), large, np.int32([1]))
    edge = cases.input(np.int8([-128, -128, 127, 127, -128, -128]))
    cases.add(layers.Resize("cubic", scales=(2,)), edge)
    cases.check(tolerance=0)


def test_whole_quotients_are_exact(cases):
    divisors = np.arange(1, 200, dtype="f4")
    x = cases.input(np.arange(-9, 10, dtype="f4")[:, None] * divisors)
    cases.add(layers.Arithmetic("divide"), x, cases.input(divisors))
    cases.add(layers.Activation("divide"), x, divisors)
    cases.check(tolerance=0)


def test_powers_of_negative_numbers_and_of_zero(cases):
    x, exponents = cases.input(np.float32([[-2], [0], [3]])), np.float32([-3, -2, 0, 0.5, 2, 3])
    cases.add(layers.Arithmetic("power"), x, exponents)
    cases.add(layers.Arithmetic("power"), x, cases.input(exponents))
    cases.check()


def test_float16_does_not_overflow_on_the_way_to_a_result(cases):
    x, tiny = cases.input(np.float16([0, 1e-3])), cases.input(np.float16([1e-5]))
    cases.add(layers.Arithmetic("divide"), x, tiny)
    cases.add(layers.Activation("divide"), x, tiny)
    cases.add(layers.Activation("power", (0.5, 1e8)), x)
    cases.check(tolerance=1e-3)


def test_every_activation(cases):
    x, other = cases.input(3 * cases.normal(4, 16)), cases.input(cases.normal(16))
    positive = cases.input(np.exp(cases.normal(4, 16)))
    for kind, parameters in KINDS.items():
        needs_positive = kind in ("sqrt", "log", "power", "logarithm")
        inputs = [positive if needs_positive else x, *([other] if kind in WITH_OPERAND else [])]
        cases.add(layers.Activation(kind, (0.5, 1.5, 0.25)[: len(parameters)]), *inputs)
    for exponent in (3, -2, 0):
        cases.add(layers.Activation("power", (exponent,)), x)
    cases.check(engine=Definitions())


def test_quantised_tensors_with_halves_and_values_out_of_range(cases):
    x = cases.input(np.arange(-300, 300, dtype="f4").reshape(2, 3, 10, 10) / 2)
    for scale, zero_point in ((1, np.int8(3)), ([[[0.5]], [[1]], [[2]]], np.int16(-7))):
        q = cases.add(layers.Quantize(), x, np.float32(scale), zero_point)
        real = cases.add(layers.Dequantize(), q, np.float32(scale), zero_point)
    w = cases.graph.add(layers.Dequantize(), np.ones((2, 3, 1, 1), "i1"), np.float32(2), np.int8(5))
    cases.add(layers.Conv(), real, w)

    cases.check(tolerance=0)


def test_arithmetic_and_casts(cases, rng):
    a, b = cases.input(3 * cases.normal(3, 1, 5)), cases.input(cases.normal(4, 1))
    m = cases.input(rng.integers(-9, 9, (3, 5)))
    n = rng.choice([-3, 2, 4], 5)
    comparisons = ("equal", "less", "less_equal", "greater", "greater_equal")
    for kind in ("add", "subtract", "multiply", "divide", "minimum", "maximum", *comparisons):
        mask = cases.add(layers.Arithmetic(kind), a, b)
        cases.add(layers.Arithmetic(kind), m, n)
    for kind in ("negative", "absolute", "sign", "floor", "ceil", "sin", "cos", "isnan"):
        cases.add(layers.Arithmetic(kind), a)
    cases.add(layers.Arithmetic("where"), mask, a, b)
    cases.add(layers.Arithmetic("logical_xor"), mask, rng.random(5) < 0.5)
    cases.add(layers.Clip(-2, 3), m)
    for x, dtype in [(a, "int32"), (a, "bool"), (mask, "float32"), (m, "float32"), (m, "int8")]:
        cases.add(layers.Cast(dtype), x)
    cases.check()


def test_normalization_and_matrix_products(cases):
    x, vectors = cases.input(cases.normal(2, 6, 4, 5)), np.exp(cases.normal(4, 6))
    cases.add(layers.BatchNorm(), x, *vectors)
    cases.add(layers.BatchNorm(), x, *vectors[:2], results=3)
    cases.add(layers.GroupNorm(3), x, *vectors[:2])
    cases.add(layers.LayerNorm(), x, cases.normal(5))
    cases.add(layers.LayerNorm(2), x, cases.normal(5), cases.normal(6, 1, 1), results=3)
    cases.add(layers.GroupNorm(3), x, *vectors[:2, :3])
    cases.add(layers.Softmax(1), x)
    cases.add(layers.Softmax(2, trailing=True), x)
    cases.add(layers.Softmax(log=True), x)
    for shape in [(5, 3), (5,), (6, 5, 2)]:
        cases.add(layers.MatMul(), x, cases.normal(*shape))
    cases.add(layers.MatMul(), cases.normal(4), x)
    cases.check()


def test_attention_with_shared_heads_and_rows_that_are_masked_whole(cases, rng):
    q, k, v = (cases.input(cases.normal(*s)) for s in [(2, 4, 3, 5), (2, 2, 6, 5), (2, 6, 7)])
    kept = rng.random((2, 1, 3, 6)) < 0.6
    kept[0, 0, 1] = False
    added = np.where(kept, cases.normal(6), -math.inf)
    for causal, mask in itertools.product((False, True), ([], [cases.input(kept)], [added])):
        cases.add(layers.Attention(causal), q, k, v, *mask, results=2)
    cases.add(
        layers.Attention(scale=0.7),
        cases.normal(3, 5),
        cases.normal(6, 5),
        cases.input(cases.normal(2, 1, 6, 2)),
        results=2,
    )
    cases.check(engine=Definitions())


def test_float16_norms_and_attention_round_only_their_results(cases):
    x, vectors = (
        cases.input(np.float16(300 + cases.normal(2, 4, 4))),
        np.float16(cases.normal(2, 4)),
    )
    cases.add(layers.LayerNorm(), x, *vectors)
    cases.add(layers.GroupNorm(2), x, *vectors)
    cases.add(layers.Softmax(log=True), x)
    cases.add(layers.Attention(scale=1e-3), x, x, x)
    cases.check(1e-3)


def test_a_float16_gemm_rounds_only_its_result(cases):
    a = cases.input(np.float16([[300, 300], [2048, 1]]))
    cases.add(Gemm(0.01), a, np.float16([[300], [300]]))
    cases.add(Gemm(beta=-2.0), a, np.float16([[1], [1]]), np.float16([1024]))
    cases.check(0)


def test_movement_of_data_that_lies_channels_last(cases):
    x = cases.add(layers.Pool("max", 1), cases.input(cases.normal(2, 4, 5, 6)))
    for layer in [
        layers.Reshape((8, -1)),
        layers.Flatten(),
        layers.Transpose(),
        layers.Transpose((1, 3, 0, 2)),
        layers.Slice((1, -1), (4, 0), (1, 3), (2, -1)),
        layers.Pad([(0, 0), (1, 0), (-1, 2), (2, -3)], value=1.5),
        layers.Pad([(2, 7), (1, -1)], "symmetric", axes=(2, 3)),
        layers.Resize(scales=(1, 1, 2, 1.5)),
        layers.Resize("linear", sizes=(2, 4, 3, 9)),
    ]:
        cases.add(layer, x)
    cases.add(layers.Split(2, (2, 3)), x, results=2)
    cases.add(layers.Concat(1), x, cases.normal(2, 1, 5, 6), cases.normal(2, 0, 5, 6), x)
    cases.add(layers.Gather(2), x, np.array([[4, -1], [0, 2]]))
    cases.add(layers.Gather(-1), x, cases.input(np.array([5, -2, 0])))
    cases.check()


def test_names_stay_text_and_any_tensor_can_be_an_output(rng):
    name = 'a"}]> \\ \n // é\0 %0'
    graph = Graph()
    x = graph.input(name, (3,))
    y = graph.add(layers.Activation("relu"), x, name=name)
    for number, tensor in enumerate([x, y, y, graph.constant(np.float32([1, 2]))]):
        graph.output(tensor, f"{name}{number}")

    assert_same_in_tosa(Model(graph), {name: rng.standard_normal(3, "float32")}, 0)


def test_a_pretrained_resnet(tmp_path):
    model = tw.load_model(pretrained_onnx("resnet18", tmp_path))

    assert_same_in_tosa(model, {"image": imagenet_input("coffee")}, 1e-3)
