"""ONNX's own backend tests, for every operator that is claimed."""

import re
import warnings
from itertools import filterfalse

import pytest

import tilewright as tw
from tests.support.outside import CHECKOUT, require_module

onnx = require_module("onnx")
backend = require_module("tilewright.interop.onnx_backend")
CONVERTED = require_module("tilewright.graph.onnx.importer").OPERATORS
Runner = require_module("onnx.backend.test.runner").Runner

# These have no converter, and run as their function bodies.
EXPANDED = {
    *("AffineGrid", "RMSNormalization", "RotaryEmbedding"),
    *("BlackmanWindow", "HammingWindow", "HannWindow"),
    *("CausalConvWithState", "CenterCropPad", "GeGLU", "GroupedMatMul", "LinearAttention"),
    *("LogCumSumExp", "MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "Pack"),
    *("Shrink", "SoftmaxCrossEntropyLoss", "SwiGLU", "Unpack"),
}
OPERATORS = {*CONVERTED, *EXPANDED}

# Cases that must be refused as unsupported, by a pattern of their names.
REFUSED = {
    r"(?i)float[468]e|int[24]|e4m3|e5m2": "8-bit real numbers and narrower types are not supported",
    r"_string|_sequence$|identity_opt": "only tensors of numbers are supported",
    r"if_seq|if_opt|loop.*_seq": "sequences and optionals are not supported",
    r"scatter.*_mean": "the mean is not among the supported reductions",
}
# Cases that are not run.
LEFT_OUT = {
    r"_expanded": "it repeats another case in simpler operators, which have their own",
    r"bernoulli|training_dropout(?!_zero)": "it expects NumPy's own draws; see test_random.py",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts cells beyond the padding; ONNX Runtime does not, and is compared with instead"
    ),
}
# These draw random numbers, and have no case that is run.
WITHOUT_CASES = re.compile(r"Random.*|Bernoulli|Multinomial")


def matches(patterns, case):
    return any(re.search(pattern, case.name) for pattern in patterns)


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        found = require_module("onnx.backend.test.loader").load_model_tests(kind="node")
    return [
        case
        for case in found
        if all(node.op_type in OPERATORS for node in case.model.graph.node)
        and not matches(LEFT_OUT, case)
    ]


def arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def with_constant_parameters(model, inputs):
    """As exporters write it: all but the first input are weights, so that it is planned ahead."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for value, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        copy.graph.initializer.append(onnx.numpy_helper.from_array(array, value.name))
    return copy


def check(case):
    for given, wanted in case.data_sets:
        inputs, expected = arrays(given), arrays(wanted)
        for outputs in (
            backend.run_model(case.model, inputs),
            backend.run_model(with_constant_parameters(case.model, inputs), inputs[:1]),
        ):
            Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol)


# Making the cases takes seconds, so it is not done while tests are collected.
@pytest.mark.parametrize("operator", sorted(filterfalse(WITHOUT_CASES.fullmatch, OPERATORS)))
def test_an_operator_passes_its_cases(operator, cases):
    own = [case for case in cases if case.model.graph.node[-1].op_type == operator]
    assert own

    for case in own:
        try:
            if matches(REFUSED, case):
                with pytest.raises(tw.UnsupportedError):
                    backend.prepare(case.model)
            else:
                check(case)
        except BaseException as error:
            error.add_note(f"in {case.name}")
            raise


def test_enough_cases_cover_the_primitives(cases):
    primitives = re.compile(r"Conv|Pool|BatchNorm|Reduce|Arg")

    assert sum(bool(primitives.search(c.model.graph.node[0].op_type)) for c in cases) >= 150


def test_the_manual_lists_every_operator():
    words = set(re.findall(r"\w+", (CHECKOUT / "docs/onnx.md").read_text(encoding="utf-8")))

    assert words >= OPERATORS
