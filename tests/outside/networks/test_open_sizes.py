"""ONNX models whose sizes are open: one loaded model is right at each, and is compiled once."""

import numpy as np
import pytest

import tilewright as tw
from tests.outside.networks.test_backend_cases import REFUSED, arrays, cases, matches  # noqa: F401
from tests.support.graphs import DEFINITIONS, calls_of
from tests.support.networks import onnxruntime_outputs
from tests.support.onnx_files import onnx, parsed
from tilewright.cpu.ops.convolution.winograd import schemes
from tilewright.graph import rewrites

LEFT_OUT = [*REFUSED, "causal_conv"]  # whose function body needs the shape of the weights


def redeclared(case, shapes):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for value, shape in zip(model.graph.input, shapes, strict=True):
        element = value.type.tensor_type.elem_type
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, element, shape))
    return tw.load_model(model, engine=DEFINITIONS)


def is_parameter(x):
    return x.dtype.kind in "iu" and x.ndim <= 1 and x.size <= 8


def resized(inputs, rng):
    """Inputs in which one size is another, both in the shapes and in the parameters."""
    old, new = rng.choice([*inputs[0].shape, 1]), rng.choice([0, 1, 2, 5, 6, 7])
    for x in inputs:
        if is_parameter(x):
            yield np.where(x == old, new, x).astype(x.dtype)
        else:
            yield np.resize(x, [new if n == old else n for n in x.shape])


def outcome(case, inputs, model=None):
    """The outputs of a model, by default one of just these shapes. A refusal gives none."""
    try:
        model = model or redeclared(case, [x.shape for x in inputs])
        return model.run(dict(zip(model.inputs, inputs, strict=True)), seed=0)
    except tw.Error:
        return {}


@pytest.mark.parametrize("step", [13, pytest.param(2, marks=pytest.mark.slow)])
def test_a_backend_case_with_open_sizes_acts_as_with_fixed_ones(step, cases, rng):  # noqa: F811
    served = 0
    for case in [case for case in cases if not matches(LEFT_OUT, case)][::step]:
        first = [np.asarray(x) for x in arrays(case.data_sets[0][0])]
        if not 0 < sum(x.size for x in first) < 5000:
            continue
        names = [x.shape if is_parameter(x) else [f"n{n}" for n in x.shape] for x in first]
        model = redeclared(case, names)
        for inputs in (first, *(list(resized(first, rng)) for _ in range(4))):
            actual, expected = outcome(case, inputs, model), outcome(case, inputs)

            served += bool(expected)
            context = f"{case.name} on {[x.shape for x in inputs]}"
            assert actual.keys() == expected.keys(), context
            for name, y in actual.items():
                pair = y.astype(float), expected[name].astype(float)
                np.testing.assert_allclose(*pair, case.rtol, 1e-6, err_msg=context, strict=True)
    assert served > 4000 / step


PREAMBLE = """
    shape = Shape (x)
    sides = Shape <start = 2> (x)
    step = Constant <value_float = 0.125> ()
    zero = Constant <value = uint8 {128}> ()
    three = Constant <value_int = 3> ()
    spare = Mod (sides, three)
    none = Constant <value_ints = [0, 0, 0, 0, 0, 0]> ()
    pads = Concat <axis = 0> (none, spare)
    padded = Pad (x, pads)
    w = Constant <value = float[1, 2, 2, 2] {1, -2, 3, 0.5, 1, -1, 2, 1}> ()
    levels = QuantizeLinear (x, step, zero)
    real = DequantizeLinear (levels, step, zero)
    turned = Transpose <perm = [0, 1, 3, 2]> (real)
"""
SAME = 'strides = [2, 2], auto_pad = "SAME_UPPER"'
BODIES = {
    "a view of quantised data": "y = Relu (turned)",
    "a product of quantised data": "y = MatMul (real, turned)",
    "a pad that may be empty": "y = Relu (padded)",
    "a pad before a convolution": "y = Conv (padded, w)",
    "a pool that keeps the size": f"y = MaxPool <kernel_shape = [3, 3], {SAME}> (x)",
    "a convolution that keeps the size": f"y = Conv <{SAME}> (x, w)",
    "a resizing that does nothing": 'y = Resize <mode = "linear"> (x, , , shape)',
    "the last maximum": "at = ArgMax <axis = 3, select_last_index = 1> (x) y = Cast <to = 1> (at)",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_one_compilation_serves_all_sizes(body, rng):
    source = parsed(PREAMBLE + body, "float[1, 2, height, width] x")
    model = tw.load_model(source)

    with calls_of(rewrites, "optimize") as rewritten:
        for sides in (13, 10), (12, 12), (9, 14), (14, 11):
            x = rng.standard_normal((1, 2, *sides), np.float32)
            expected = onnxruntime_outputs(source, {"x": x})["y"]
            np.testing.assert_allclose(model.run(x)["y"], expected, 1e-5, 1e-5, strict=True)

    assert rewritten.call_count == 1
    assert "planned per run" not in str(model)


@pytest.mark.parametrize("term", ["x", "real"])
def test_a_size_may_be_fixed_by_a_later_layer(term, rng):
    """The pool needs the width as a number, and only the sum after it says which that is."""
    body = f"""
        norm = GlobalLpPool <p = 3> (x)
        row = Constant <value_floats = [1.0, 2.0, 3.0]> ()
        shifted = Add ({term}, row)
        y = Add (norm, shifted)
    """
    source = parsed(PREAMBLE + body, "float[1, 2, 4, width] x")
    x = rng.standard_normal((1, 2, 4, 3), np.float32)

    expected = onnxruntime_outputs(source, {"x": x})["y"]
    np.testing.assert_allclose(tw.load_model(source).run(x)["y"], expected, atol=1e-5)


def test_an_empty_product_needs_no_stage_of_its_own():
    model = tw.load_model(parsed("y = MatMul (a, b)", "float[n, rows, 3] a, float[3, 2] b"))

    y = model.run({"a": np.ones((5, 0, 3), "f4"), "b": np.ones((3, 2), "f4")})["y"]

    assert (y.shape, y.dtype) == ((5, 0, 2), np.float32)
    assert "planned per run" not in str(model)


def test_a_window_of_open_size_spoils_no_other_model(rng):
    inputs = {"x": rng.standard_normal((1, 1, 7, 5), "f4"), "w": np.ones((1, 1, 3, 3), "f4")}
    schemes._stacked.cache_clear()  # since it keeps the first of equal keys

    for window in "rows, columns", "3, 3":
        source = parsed("y = Conv (x, w)", f"float[1, 1, h, w] x, float[1, 1, {window}] w")
        expected = onnxruntime_outputs(source, inputs)["y"]
        np.testing.assert_allclose(tw.load_model(source).run(inputs)["y"], expected, atol=1e-5)


def test_a_truth_about_sizes_serves_as_a_size():
    body = """
        shape = Shape (x)
        two = Constant <value_int = 2> ()
        spare = Mod (shape, two)
        real = Cast <to = 1> (spare)
        is_odd = Cast <to = 9> (real)
        rows = Cast <to = 7> (is_odd)
        sizes = Concat <axis = 0> (rows, shape)
        y = Expand (x, sizes)
    """
    model = tw.load_model(parsed(body, "float[n] x"))

    for n in 5, 6, 7, 8:
        y = model.run(np.ones(n, "f4"))["y"]
        np.testing.assert_array_equal(y, np.ones((n % 2, n), "f4"), strict=True)


def test_a_constant_of_open_rank_that_is_too_large_is_refused():
    model = tw.load_model(parsed("y = ConstantOfShape (x)", "int64[rank] x"))

    with pytest.raises(tw.ShapeError, match="GiB"):
        model.run(np.full(4, 1000))
