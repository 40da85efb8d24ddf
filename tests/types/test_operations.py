"""Every operation in every type, through the plan that serves it, against the reference."""

import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference
from tests.support.manual import table_in
from tests.support.problems import forward_results
from tests.support.types import dtype_named, spec_named

# Each takes a way to make the spec of a shape in the type under test, and any further options.
OPERATIONS = {
    "conv": lambda s, **more: tw.Conv(
        s(2, 5, 6, 7), floats(4, 5, 3, 3), floats(4), padding=1, algorithm="direct", **more
    ),
    "conv_backward": lambda s, **more: tw.ConvBackward(
        s(2, 4, 6, 7), s(2, 5, 6, 7), floats(4, 5, 1, 1), **more
    ),
    "conv_backward_data": lambda s, **more: tw.ConvBackwardData(
        s(2, 5, 3, 3), floats(5, 4, 2, 2), (2, 4, 6, 7), stride=2, algorithm="direct", **more
    ),
    "conv_backward_weights": lambda s, **more: tw.ConvBackwardWeights(
        s(2, 4, 6, 7), s(2, 5, 6, 7), (4, 5, 1, 1), with_bias=True, **more
    ),
    "conv_transpose": lambda s, **more: tw.ConvTranspose(
        s(2, 5, 3, 3), floats(5, 4, 2, 2), floats(4), stride=2, algorithm="direct", **more
    ),
    "conv_transpose_backward": lambda s, **more: tw.ConvTransposeBackward(
        s(2, 4, 6, 6), s(2, 5, 3, 3), floats(5, 4, 2, 2), stride=2, algorithm="direct", **more
    ),
    "matmul": lambda s, **more: tw.Matmul(s(2, 9, 19), floats(19, 5), floats(5), **more),
    "matmul_backward": lambda s, **more: tw.MatmulBackward(
        s(9, 5), s(9, 19), floats(19, 5), **more
    ),
    "pool, max and min": lambda s, **more: tw.Pool(s(2, 5, 6, 7), "max", 2, **more),
    "pool, average and l2": lambda s, **more: tw.Pool(s(2, 5, 6, 7), "average", 2, **more),
    "pool_backward": lambda s, **more: tw.PoolBackward(
        s(2, 5, 3, 3), s(2, 5, 6, 7), "max", 2, **more
    ),
    "batch_norm": lambda s, **more: tw.BatchNorm(s(9, 19), scale=floats(19), **more),
    "batch_norm_backward": lambda s, **more: tw.BatchNormBackward(
        s(9, 19), s(9, 19), mean=floats(19), variance=floats(19), training=True, epsilon=9, **more
    ),
    "layer_norm": lambda s, **more: tw.LayerNorm(s(9, 19), scale=floats(19), **more),
    "layer_norm_backward": lambda s, **more: tw.LayerNormBackward(
        s(9, 19), s(9, 19), mean=floats(9), variance=floats(9), epsilon=9, **more
    ),
    "group_norm": lambda s, **more: tw.GroupNorm(s(2, 6, 19), 3, scale=floats(6), **more),
    "group_norm_backward": lambda s, **more: tw.GroupNormBackward(
        s(2, 6, 19), s(2, 6, 19), 3, mean=floats(2, 3), variance=floats(2, 3), epsilon=9, **more
    ),
    "softmax": lambda s, **more: tw.Softmax(s(9, 19), **more),
    "softmax_backward": lambda s, **more: tw.SoftmaxBackward(s(9, 19), floats(9, 19), **more),
    "attention": lambda s, **more: tw.Attention(*attended(s), **tamed(s), **more),
    "attention_backward": lambda s, **more: tw.AttentionBackward(
        s(2, 9, 7), *attended(s), y=floats(2, 9, 7), log_sum=floats(2, 9), **tamed(s), **more
    ),
    "resize": lambda s, **more: tw.Resize(s(2, 5, 6, 7), (12, 14), **more),
    "resize, nearest": lambda s, **more: tw.Resize(s(2, 5, 6, 7), 9, mode="nearest", **more),
    "resize_backward": lambda s, **more: tw.ResizeBackward(s(2, 5, 9, 4), (2, 5, 6, 7), **more),
    "moments": lambda s, **more: tw.Moments(s(9, 19), 0, **more),
    "reduce, sum": lambda s, **more: tw.Reduce(s(9, 19), "sum", 1, **more),
    "reduce, mean": lambda s, **more: tw.Reduce(s(9, 19), "mean", 1, **more),
    "reduce, min and max": lambda s, **more: tw.Reduce(s(9, 19), "min", 1, **more),
    "reduce, argmin and argmax": lambda s, **more: tw.Reduce(s(9, 19), "argmax", 1, **more),
    "reduce_backward": lambda s, **more: tw.ReduceBackward(s(9), s(9, 19), "max", 1, **more),
    "elementwise": lambda s, **more: tw.Elementwise(s(9, 19), tw.post.add(s(19)), **more),
    "elementwise_backward": lambda s, **more: tw.ElementwiseBackward(
        s(9, 19), s(9, 19), "relu", **more
    ),
    "pad": lambda s, **more: tw.Pad(s(9, 19), 2, value=1, **more),
    "pad_backward": lambda s, **more: tw.PadBackward(s(9, 19), 2, mode="reflect", **more),
}
# The columns of the manual's table, and the types that each stands for.
COLUMNS = {
    "float32, float64": ["float32", "float64"],
    "float16, bfloat16": ["float16", "bfloat16"],
    "bool, 8 and 16 bits": ["bool", "uint8", "int8", "uint16", "int16"],
    "32 and 64 bits": ["int32", "uint32", "int64", "uint64"],
    "`Quantized`": ["quint8", "qint8", "qint16"],
}
QUANTIZE = (0.11, -3, "int8")


def floats(*shape):
    return tw.TensorSpec(shape)


def attended(s):
    return s(2, 9, 5), s(1, 19, 5), s(1, 19, 7)


def tamed(s):
    """A scale that keeps the scores of integers near 1, where float32 resolves their powers."""
    spec = s(1)
    is_plain_integer = spec.dtype.kind in "iu" and not isinstance(spec, tw.Quantized)
    return {"scale": 0.2 / (np.iinfo(spec.dtype).max ** 2 if is_plain_integer else 2)}


def operation_in(name, type_name, **more):
    return OPERATIONS[name](lambda *shape: spec_named(type_name, shape), **more)


def takes_quantize(name):
    try:
        result, *_ = operation_in(name, "float32", quantize=QUANTIZE).outputs.values()
    except TypeError:
        return False
    return result.dtype == np.int8 and result.quantization is not None


def result_type(operation):
    first, result = (next(iter(specs.values())) for specs in (operation.inputs, operation.outputs))
    is_same = (result.dtype, result.quantization) == (first.dtype, first.quantization)
    return "same" if is_same else str(result.dtype)


def row_of(name, table):
    function, _, kinds = name.partition(", ")
    label = f"`{function}`" + (f", {kinds}" if function in ("pool", "reduce") else "")
    rows = [row for first, row in table.items() if label in first]
    assert len(rows) == 1 or (not rows and "backward" in name), name
    return rows[0] if rows else table["`attention`, and every other gradient"]


def test_the_manuals_table_is_true():
    dtype_named("bfloat16")
    table = table_in("docs/types.md", "Operation")
    for name in OPERATIONS:
        row = row_of(name, table)
        assert list(row) == [*COLUMNS, "`quantize=`"]
        assert row["`quantize=`"] == ("yes" if takes_quantize(name) else "no"), name
        for column, type_names in COLUMNS.items():
            for type_name in type_names:
                is_kept = name == "pad" and type_name.endswith("int64")  # as the text below it says
                expected = "same" if is_kept or row[column] == type_name else row[column]
                expected = "float32" if (name, type_name) == ("resize", "bool") else expected
                assert result_type(operation_in(name, type_name)) == expected, (name, type_name)


def check(operation, rng):
    plan = tw.plan(operation)
    assert plan.name != "reference"
    arrays = [any_values(rng, spec) for spec in operation.inputs.values()]
    if isinstance(operation, tw.AttentionBackward):
        arrays[-2:] = forward_results(
            operation, dict(zip(operation.inputs, arrays, strict=True))
        ).values()
    first = next(iter(operation.outputs.values()))
    is_rounded = "rounding" in operation._arguments and not first.quantization
    assert_matches_reference(plan, *arrays, error=0 if is_rounded else 2e-6)
    assert tw.loads(tw.dumps(operation)) == operation == pickle.loads(pickle.dumps(operation))


@pytest.mark.parametrize("type_name", ["float16", "bfloat16", "uint8", "int32", "quint8"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_matches_the_reference(name, type_name, rng):
    check(operation_in(name, type_name), rng)


@pytest.mark.parametrize("type_name", ["bool", "int16", "qint16"])
@pytest.mark.parametrize(
    "name", ["conv", "pool, average and l2", "reduce, sum", "reduce, mean", "pad"]
)
def test_further_types_match_the_reference(name, type_name, rng):
    check(operation_in(name, type_name), rng)


@pytest.mark.parametrize("name", [name for name in OPERATIONS if takes_quantize(name)])
def test_a_quantised_result_matches_the_reference(name, rng):
    check(operation_in(name, "quint8", quantize=QUANTIZE), rng)


@pytest.mark.parametrize(
    "name",
    [
        "conv",
        "pool, max and min",
        "reduce, min and max",
        "elementwise",
        "pad",
        "softmax",
        "layer_norm",
        "group_norm",
        "attention",
        "resize",
    ],
)
def test_scales_along_an_axis_match_the_reference(name, rng):
    def spec(*shape):
        scales, zero_points = rng.uniform(0.01, 0.1, shape[-1]), rng.integers(-9, 9, shape[-1])
        return tw.Quantized(tw.TensorSpec(shape, "int8"), scales, zero_points, axis=-1)

    check(OPERATIONS[name](spec), rng)


@pytest.mark.parametrize("type_name", ["float16", "bool", "int16", "quint8"])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_padding_modes_take_every_type(name, type_name, rng):
    more = {"padding": 1} if name == "conv_transpose" else {}
    check(operation_in(name, type_name, padding_mode="reflect", **more), rng)
