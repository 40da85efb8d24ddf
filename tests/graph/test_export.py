"""The form of TOSA text and of drawings. What they compute and show is checked in tests/outside."""

import re

import numpy as np
import pytest

import tilewright as tw
from tilewright.graph import Graph, Model, layers


def chain(shape, *steps, dtype="float32"):
    graph = Graph()
    x = graph.input("x", shape, dtype)
    for layer, *arrays in steps:
        x = graph.add(layer, x, *arrays)
    graph.output(x, "y")
    return Model(graph)


def operators(model):
    names = re.findall(r'"tosa\.(\w+)"\(', model.to_tosa())
    return [name for name in names if not name.startswith("const")]


@pytest.mark.parametrize(
    ("kind", "divisor", "expected"),
    [
        ("max", None, ["max_pool2d"]),
        ("average", "valid", ["avg_pool2d"]),
        ("average", "padded", ["pad", "avg_pool2d"]),
        ("l2", "valid", ["mul", "avg_pool2d", "rsqrt", "reciprocal"]),
    ],
)
def test_pooling_takes_no_more_operators_than_it_needs(kind, divisor, expected):
    pool = layers.Pool(kind, 3, 2, 1, divisor=divisor, l2="mean", layout="nhwc")

    assert operators(chain((1, 7, 7, 2), (pool,))) == expected


def test_channels_first_data_is_transposed_only_at_the_ends():
    conv = (layers.Conv(padding=1), np.ones((2, 2, 3, 3), np.float32))
    shift = (layers.Arithmetic("add"), np.ones((2, 1, 1), np.float32))

    model = chain((1, 2, 6, 6), conv, shift, (layers.Activation("relu"),), conv)

    assert operators(model) == ["transpose", "conv2d", "add", "clamp", "conv2d", "transpose"]


def test_open_sizes_must_be_given():
    model = chain(("batch", 3), (layers.Softmax(),))

    assert "(tensor<5x3xf32>) -> (tensor<5x3xf32>)" in model.to_tosa({"x": (5, 3)})
    with pytest.raises(tw.ArgumentError, match="its shape must be given"):
        model.to_tosa()
    with pytest.raises(tw.UnsupportedError, match="no empty tensors"):
        model.to_tosa({"x": (0, 3)})


def test_open_sizes_default_to_those_of_the_newest_run():
    model = chain(("batch", 3), (layers.Softmax(),))

    for batch in (2, 5):
        model.run(np.ones((batch, 3), np.float32))
        assert model.to_tosa() == model.to_tosa({"x": (batch, 3)})


def test_one_error_lists_all_that_tosa_lacks():
    model = chain(
        (1, 1, 4),
        (layers.Pool("max", 2, return_indices=True),),
        (layers.Arithmetic("rint"),),
        (layers.Cast("int64"),),
        (layers.Arithmetic("add"), np.array(1 << 40)),
        (layers.Cast("float64"),),
    )

    with pytest.raises(tw.UnsupportedError, match=r"indices \('pool'\).*rint.*32-bit.*float64"):
        model.to_tosa()


def test_a_mean_of_integers_that_could_overflow_is_refused():
    assert "intdiv" in operators(chain((50_000,), (layers.Reduce("mean"),), dtype="int8"))
    with pytest.raises(tw.UnsupportedError, match="mean of 50,000 int32 could overflow"):
        chain((50_000,), (layers.Reduce("mean"),), dtype="int32").to_tosa()


def test_a_drawing_has_an_arrow_for_each_tensor_that_is_read():
    graph = Graph()
    x = graph.input("x", ("batch", 4))
    left, right = graph.add_several(layers.Split(1, parts=2), x, results=2)
    graph.output(graph.add(layers.Arithmetic("add"), left, right))
    model = Model(graph)

    arrows = re.findall(r'(\w+) -> (\w+) \[label="(.*)"', model.to_dot({"x": (3, 4)}))

    assert arrows == [
        ("input0", "layer0", "float32[3,4]"),
        *[("layer0", "layer1", "float32[3,2]")] * 2,
        ("layer1", "output0", "float32[3,2]"),
    ]
    assert "float32[batch, 4]" in model.to_dot()
    assert "add: Arithmetic" in model.to_dot()
