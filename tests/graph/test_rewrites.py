"""No rewrite changes a result, and each applies just when it should."""

import math
from collections import Counter

import numpy as np
import pytest

from tests.support.graphs import DEFINITIONS, assert_same, interpret, random_graph
from tilewright.graph import Graph, Model, layers, rewrites
from tilewright.graph.rewrites.fold_constants import fold_constants

IMAGE_PAD = [(0, 0), (0, 0), (1, 1), (1, 1)]


def test_no_rewrite_changes_the_results_of_random_networks():
    every_rewrite = (fold_constants, *rewrites.FOLDS, *rewrites.LOWERINGS)
    applied = Counter()
    for seed in range(60):
        graph, inputs = random_graph(seed)
        graph, expected = graph._pruned(), interpret(graph, inputs)
        for rewrite in every_rewrite:
            before, graph = list(graph.nodes), rewrite(original := graph)

            assert original.nodes == before, "a rewrite must leave its argument alone"
            if graph.nodes != before:
                applied[rewrite] += 1
                assert_same(interpret(graph, inputs), expected, f"seed {seed}, {rewrite.__name__}")

    of_integers = {rewrites.delay_dequantize, rewrites.fuse_quantization}  # see test_quantization
    of_patterns = {rewrites.recognize_norms, rewrites.recognize_attention, rewrites.recognize_views}
    of_encoders = {rewrites.fuse_dynamic_quantization, rewrites.share_repeats}  # tested apart
    of_patterns |= {rewrites.avoid_copies, rewrites.fold_weights}  # see test_fusion too
    common = {*every_rewrite} - of_integers - of_encoders - of_patterns  # see test_recognition
    assert min(applied[rewrite] for rewrite in common) >= 10, applied


def check_whole_model(seed, engine):
    """This adds the memory orders, concatenation in place, and the sharing of memory."""
    graph, inputs = random_graph(seed, motifs=8)
    model, untouched = Model(graph, engine), inputs["x"].copy()

    model.run(np.full_like(inputs["x"], np.nan))
    outputs = model.run(inputs)

    assert_same(outputs, interpret(graph, inputs), f"seed {seed}\n{model}")
    np.testing.assert_array_equal(inputs["x"], untouched)


def test_planning_memory_changes_no_result():
    for seed in range(100, 150):
        check_whole_model(seed, DEFINITIONS)


@pytest.mark.parametrize("seed", range(200, 204))
def test_kernels_run_random_networks(seed):
    check_whole_model(seed, "cpu")


def after_folding(pad, layer, *arrays, exposes_pad=False):
    graph = Graph()
    padded = graph.add(pad, graph.input("x", (1, 2, 6, 6)), name="pad")
    graph.output(graph.add(layer, padded, *arrays, name="next"))
    if exposes_pad:
        graph.output(padded)
    return Model(graph).graph().nodes


@pytest.mark.parametrize(
    ("value", "pool", "padding"),
    [
        (-math.inf, layers.Pool("max", 3), 1),
        (-math.inf, layers.Pool("max", 3, padding=1), 2),
        (math.inf, layers.Pool("min", 3, padding=1), 2),
        (0, layers.Pool("average", 3), 1),
        (0, layers.Pool("average", 3, padding=1, divisor="padded"), 2),
        (0, layers.Pool("l2", 3, convention="armnn"), 1),
    ],
)
def test_a_neutral_pad_folds_into_pooling(value, pool, padding):
    (node,) = after_folding(layers.Pad(IMAGE_PAD, value=value), pool)

    assert node.name == "folded-pad-into-next"
    assert node.layer.padding == ((padding, padding),) * 2
    assert node.layer.divisor == "padded"


@pytest.mark.parametrize(
    ("pad", "pool"),
    [
        (layers.Pad(IMAGE_PAD), layers.Pool("max", 3)),
        (layers.Pad(IMAGE_PAD), layers.Pool("min", 3)),
        (layers.Pad(IMAGE_PAD, value=-math.inf), layers.Pool("min", 3)),
        (layers.Pad(IMAGE_PAD, value=np.finfo("f4").min), layers.Pool("max", 3)),
        (layers.Pad(IMAGE_PAD, value=1), layers.Pool("average", 3)),
        (layers.Pad(IMAGE_PAD), layers.Pool("average", 3, padding=1, divisor="valid")),
        (layers.Pad(IMAGE_PAD), layers.Pool("l2", 3, padding=1, convention="armnn")),
        (layers.Pad(IMAGE_PAD, "reflect"), layers.Pool("average", 3)),
        (layers.Pad(IMAGE_PAD), layers.Pool("average", 3, padding_mode="edge")),
        (layers.Pad(IMAGE_PAD, value=-math.inf), layers.Pool("max", 3, padding_mode="zeros")),
        (layers.Pad([(0, 1), *IMAGE_PAD[1:]]), layers.Pool("average", 3)),
        (layers.Pad([(0, 0), (1, 0), *IMAGE_PAD[2:]]), layers.Pool("average", 3)),
        (layers.Pad([(-1, 1)], axes=[3]), layers.Pool("average", 3)),
        # The last window would start on padding, and be dropped.
        (layers.Pad([(0, 2)], axes=[3]), layers.Pool("average", 2, convention="armnn")),
        # A window on padding alone would give 0 and not -inf.
        (layers.Pad([(2, 0)], value=-math.inf, axes=[3]), layers.Pool("max", 2, convention="mps")),
    ],
)
def test_any_other_pad_stays(pad, pool):
    assert [node.layer for node in after_folding(pad, pool)] == [pad, pool]


def test_a_pad_folds_into_a_convolution_unless_it_has_another_reader():
    pad, conv, w = layers.Pad(IMAGE_PAD), layers.Conv(padding=(0, 2)), np.ones((1, 2, 3, 3), "f4")

    (node,) = after_folding(pad, conv, w)

    assert node.layer.padding == ((1, 1), (3, 3))
    assert len(after_folding(pad, conv, w, exposes_pad=True)) == 2


def test_a_batch_norm_that_would_overflow_the_weights_is_not_folded():
    graph, huge = Graph(), np.float32([1e30])
    y = graph.add(layers.Conv(), graph.input("x", (1, 1, 1)), huge.reshape(1, 1, 1))
    graph.output(graph.add(layers.BatchNorm(0), y, huge, *np.float32([[0], [0], [1]])), "y")

    assert Model(graph).run([[[1e-30]]])["y"] == pytest.approx(1e30)


@pytest.mark.parametrize("kind", [layers.Conv, layers.ConvTranspose])
@pytest.mark.parametrize(("layout", "axis"), [("nchw", 1), ("nhwc", -1)])
def test_a_batch_norm_folds_into_float16_weights_without_underflow(kind, layout, axis, rng):
    """Each weight times its factor is under half of the smallest float16."""
    graph, x = Graph(), rng.uniform(1e4, 3e4, (2, 2, 2, 2)).astype("f2")
    w, bias = rng.uniform(1e-4, 2e-4, (2, 2, 1, 1)).astype("f2"), np.float16([1, 2])
    conv = kind(layout=layout, weights_layout="oihw")
    y = graph.add(conv, graph.input("x", x.shape, x.dtype), w, bias)
    statistics = np.float16([[0.01, 0.02], [0, 1e-4], [-1, 0.5], [4e4, 6e4]])
    graph.output(graph.add(layers.BatchNorm(axis=axis), y, *statistics), "y")
    model = Model(graph)

    np.testing.assert_allclose(
        model.run(x)["y"], interpret(graph, {"x": x})["y"], 2e-3, strict=True
    )
    assert len(model.graph().nodes) == 1


def dense_block(layers_count):
    """As in DenseNet: each layer reads all the earlier results, and adds its own to them."""
    graph = Graph()
    x = graph.add(layers.Conv(), graph.input("x", (2, 3, 5, 5)), np.ones((4, 3, 1, 1)))
    for count in range(1, 1 + layers_count):
        new = graph.add(layers.Conv(), x, np.ones((4, 4 * count, 1, 1)))
        x = graph.add(layers.Concat(1), x, new, name=f"join{count}")
    graph.output(x)
    return Model(graph, DEFINITIONS)


def test_concatenations_of_kernels_results_cost_nothing():
    profile = dense_block(3).profile(np.ones((2, 3, 5, 5), "f4"), repeats=1)

    joins = [layer for layer in profile.layers if layer.name.startswith("join")]
    assert [layer.runs_on for layer in joins] == ["view"] * 3


def test_a_long_chain_needs_no_more_memory_than_a_short_one():
    def tensor_bytes(blocks):
        graph, w = Graph(), np.ones((4, 4, 1), "f4")
        x = graph.add(layers.Conv(), graph.input("x", (1, 4, 16)), w)
        for _ in range(blocks):
            y = graph.add(layers.Conv(), graph.add(layers.Conv(), x, w), w)
            x = graph.add(layers.Arithmetic("add"), x, y)
        graph.output(graph.add(layers.Pool(), x))
        return Model(graph).prepare()._newest.visits[0].sized.layout.arena_bytes

    assert tensor_bytes(1) == tensor_bytes(10) == 2 * 4 * 16 * 4  # each sum replaces its x
