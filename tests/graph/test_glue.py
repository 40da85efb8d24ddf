"""Which layers may compute in NumPy, and that ordinary networks do no arithmetic there."""

import inspect
import tracemalloc

import numpy as np
import pytest

from tests.support.graphs import run_layer
from tilewright.graph import Graph, Model, layers, rewrites
from tilewright.graph.layers.base import Composite, Kernel, Layer, View
from tilewright.graph.layers.matmul import Gemm
from tilewright.graph.layers.normalization import LocalResponseNorm, LpNorm
from tilewright.graph.layers.selection import DataDependent

# A new layer that runs in NumPy must meet the rule in `Glue`'s docstring, and be listed here.
MOVES_OR_SELECTS = {
    *("Concat", "Copy", "Joined", "_NumPyPad", "MaxUnpool", "Triangle"),
    *("Gather", "PaddingMask", "GatherElements", "GatherND", "TopK"),
    *("OneHot", "ReverseSequences", "Unique", "UpdateCache", "_VisibleKeys"),
}
CONVERTS = {"BitCast", "Cast", "SaturatingCast", "Quantize", "Dequantize"}
COMPUTES_INTEGERS = {"ShapeOf", "Numbers", "FlatIndices", "NonZero", "_IntegerProduct"}
HAS_NO_OPERATION = {
    "Arithmetic": "integers, comparisons, and what becomes no post-op, such as a sine",
    "_NumPyReduce": "products, and exact sums of integers",
    "RunningSum": "a scan",
    "ColumnsToImage": "blocks that overlap",
    "GridSample": "interpolation at places that an input gives",
    "RoiAlign": "interpolation at places that an input gives",
    "Fourier": "a Fourier transform",
    "Frames": "overlapping pieces of a signal, times a window",
    "MelFilters": "a table, which is nearly always folded",
    "Determinant": "a factorisation",
    "Range": "an arithmetic progression",
    **dict.fromkeys(("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial"), "random draws"),
    **dict.fromkeys(("If", "Loop", "Scan"), "control flow, whose subgraphs are compiled"),
    "Scatter": "updates that meet in one place",
    **dict.fromkeys(("NonMaxSuppression", "_Detections"), "a search among the overlaps of boxes"),
    "_Recurrence": "the gates of a recurrent cell, between its products",
}


def concrete_classes(base):
    for kind in base.__subclasses__():
        if kind.__module__.startswith("tilewright.") and not inspect.isabstract(kind):
            yield kind
        yield from concrete_classes(kind)


def test_every_layer_that_is_no_kernel_has_its_reason():
    kinds = set(concrete_classes(Layer)) - {DataDependent}
    others = (kind for kind in kinds if not issubclass(kind, Kernel | View | Composite))

    assert {kind.__name__ for kind in others} == (
        MOVES_OR_SELECTS | CONVERTS | COMPUTES_INTEGERS | HAS_NO_OPERATION.keys()
    )


def classifier(graph, ones):
    add, vector = graph.add, ones(8)
    x = add(layers.Arithmetic("subtract"), graph.input("x", (2, 8, 8, 8), vector.dtype), ones())
    x = add(layers.Pad([(1, 1)] * 2, "reflect", axes=(2, 3)), x)
    x = add(layers.BatchNorm(), add(layers.Conv(), x, ones(8, 8, 3, 3)), *[vector] * 4)
    gate = add(layers.Activation("sigmoid"), add(layers.Pool("average"), x))
    x = add(layers.Arithmetic("add"), x, add(layers.Arithmetic("multiply"), gate, x))
    x = add(layers.GroupNorm(2), add(layers.Clip(0, 6), x), vector, vector)
    small = add(LocalResponseNorm(3), add(layers.Pool("max", 2), x))
    x = add(layers.Concat(1), x, add(layers.Resize("linear", sizes=(8, 8), axes=(2, 3)), small))
    x = add(LpNorm(), add(layers.Reduce("mean", (2, 3)), x))
    return add(layers.Softmax(log=True), add(Gemm(), x, ones(16, 10), ones(10)))


def transformer(graph, ones):
    add = graph.add
    x = add(layers.Gather(), ones(50, 8), graph.input("x", (2, 5), "int64"))
    y = add(layers.LayerNorm(), x, ones(8), ones(8))
    q, k, v = (add(layers.MatMul(), y, ones(8, 8)) for _ in range(3))
    scores = add(layers.MatMul(), q, add(layers.Transpose((0, 2, 1)), k))
    scores = add(layers.Arithmetic("divide"), scores, 3 * ones())
    shares = add(layers.Softmax(), add(layers.Arithmetic("add"), scores, ones(5, 5)))
    x = add(layers.Arithmetic("add"), x, add(layers.MatMul(), shares, v))
    squares = add(layers.Arithmetic("power"), x, 2 * ones())
    root = add(layers.Activation("sqrt"), add(layers.Reduce("mean", -1, True), squares))
    return add(layers.Activation("gelu"), add(layers.Arithmetic("divide"), x, root))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("network", [classifier, transformer])
def test_ordinary_networks_do_all_their_arithmetic_in_kernels(network, dtype):
    graph = Graph()
    graph.output(network(graph, lambda *shape: np.ones(shape, dtype)))

    optimized = [node.layer for node in rewrites.optimize(graph, {"x": graph.specs["x"]}).nodes]

    glue = [layer for layer in optimized if not isinstance(layer, Kernel | View)]
    others = {layer for layer in glue if type(layer).__name__ not in MOVES_OR_SELECTS | {"Cast"}}
    assert others <= {layers.Arithmetic("where")}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_log_softmax_keeps_its_precision_where_one_class_dominates(dtype):
    """The second class lies from a tie, through one last place of the first, to far below it."""
    eps = np.finfo(dtype).eps
    gaps = np.array([0, eps / 4, eps / 2, eps, 1, 10, 17, 37, 80], dtype)

    y = run_layer(layers.Softmax(log=True), np.stack([0 * gaps, -gaps], -1))

    np.testing.assert_allclose(y[:, 0], -np.log1p(np.exp(-np.float64(gaps))), rtol=4 * eps)


@pytest.mark.parametrize("indices", [[7], [[7, -1]]])
@pytest.mark.parametrize("lies", [np.asarray, np.asfortranarray, lambda table: table[:, ::2]])
def test_a_gather_does_not_copy_its_table(lies, indices, rng):
    table = lies(rng.standard_normal((1000, 100)))
    out = np.empty((*np.shape(indices), table.shape[1]), order="F")

    tracemalloc.start()
    layers.Gather().compute(table, np.array(indices), out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    np.testing.assert_array_equal(out, table[np.array(indices)])
    assert peak < table.nbytes / 10


@pytest.mark.parametrize("exponent", [2, 3])
def test_a_square_or_a_cube_is_left_to_a_kernel(exponent):
    graph, x = Graph(), np.float32([-2.5, -0.0, 3, np.inf, -1e30])
    graph.output(graph.add(layers.Arithmetic("power"), graph.input("x", (5,)), exponent), "y")
    model = Model(graph)

    with np.errstate(over="ignore"):
        assert model.run(x)["y"].tobytes() == (x**exponent).tobytes()
    assert "NumPy" not in str(model)
