"""Function bodies: a model's own, and the standard's."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.networks import onnxruntime_outputs
from tests.support.onnx_files import X, parsed, parser
from tilewright.graph.limits import DEEPEST_NESTING


def with_functions(body, *functions, opset=18):
    model = parsed(body, opset=opset)
    header = f'<domain: "acme", opset_import: ["" : {opset}, "acme" : 1]>'
    model.functions.extend(parser.parse_function(f"{header} {each}") for each in functions)
    return model


def chain(depth, calls):
    """Functions of which each calls the next several times."""
    steps = "".join(f"a{i + 1} = acme.F{{next}} (a{i}) " for i in range(calls))
    outer = [f"F{n} (a0) => (a{calls}) {{ {steps.format(next=n + 1)} }}" for n in range(1, depth)]
    return with_functions("y = acme.F1 (x)", *outer, f"F{depth} (a) => (b) {{ b = Neg (a) }}")


def test_a_models_functions_take_attributes_defaults_and_optional_inputs():
    source = with_functions(
        """
        top = Constant <value_float = 0.5> ()
        a, unused = acme.Outer <slope = 0.3> (x, top)
        b, y0 = acme.Outer (x)
        y = Sum (a, b, y0)
        """,
        """Outer <slope: float = 0.7> (x, high) => (y, z) {
            a = acme.Leak <rate: float = @slope> (x)  y = Clip (a, , high)  z = acme.Leak (x)
        }""",
        "Leak <rate> (x) => (y) { y = LeakyRelu <alpha: float = @rate> (x) }",
    )

    y = tw.load_model(source).run(X)["y"]

    steep, plain, flat = (np.maximum(X, slope * X) for slope in (0.3, 0.7, 0.01))
    np.testing.assert_allclose(y, steep.clip(max=0.5) + plain + flat, rtol=1e-6)


def test_a_standard_body_gets_the_types_of_tensors_whose_sizes_vary():
    source = parsed(
        """
        wide = Cast <to = 11> (x)  active = Relu (wide)
        target = Constant <value = int64[1, 6, 6] {%s}> ()
        loss = NegativeLogLikelihoodLoss <reduction = "none", ignore_index = 1> (active, target)
        y = Cast <to = 1> (loss)
        """.replace("%s", ", ".join("01" * 18))
    )

    y = tw.load_model(source).run(X)["y"]

    np.testing.assert_array_equal(y, -X[:, 0].clip(0) * [1, 0, 1, 0, 1, 0])


def test_a_standard_body_may_be_written_for_a_later_opset():
    source = parsed("y = Shrink <bias = 0.25> (x)", opset=11)

    y = tw.load_model(source).run(X)["y"]

    np.testing.assert_array_equal(y, onnxruntime_outputs(source, {"x": X})["y"])


def test_functions_nest_up_to_the_limit():
    np.testing.assert_array_equal(tw.load_model(chain(DEEPEST_NESTING, 1)).run(X)["y"], -X)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (chain(DEEPEST_NESTING + 1, 1), "nest over 24 deep"),
        (with_functions("y = acme.F (x)", "F (a) => (b) { b = acme.F (a) }"), "nest over"),
        (chain(20, 10), "nodes or more, over 100,000"),
        (with_functions("y = acme.F (x, x)", "F (a) => (b) { b = Neg (a) }"), "more inputs"),
        (with_functions("y = acme.F (x)", "F (a) => (b) { b = Neg (x) }"), "nothing defines"),
        (parsed("y = NegativeLogLikelihoodLoss (x)"), "input size 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_use_of_a_function_is_refused(source, message):
    with pytest.raises(tw.FormatError, match=message):
        tw.load_model(source)


def test_what_a_body_lacks_is_listed_with_its_function():
    source = with_functions(
        "a = acme.F (x)  y = Shrink <novelty = 1> (a)", "F (a) => (b) { b = acme.Magic (a) }"
    )

    with pytest.raises(tw.UnsupportedError, match=r"attribute novelty, acme\.Magic in acme\.F$"):
        tw.load_model(source)
