import numpy as np
import pytest

import tilewright as tw
from tests.functions.test_inputs import W, X, expected
from tests.support.checks import relative_error
from tilewright import TensorSpec
from tilewright.runtime.arrays import CACHE_LINE, allocator, lies_as


def test_plans_come_cheapest_first_and_the_reference_last():
    plans = tw.plans(tw.Conv(X, W))

    assert [plan.cost for plan in plans] == sorted(plan.cost for plan in plans)
    assert tw.plan(tw.Conv(X, W)).name == plans[0].name
    assert plans[-1].name == "reference"


def test_a_plan_prints_its_choice():
    plan = tw.plan(tw.Conv(X, W))
    text = str(plan)

    assert text.startswith(f"conv on cpu: {plan.name}\n")
    assert "y: TensorSpec((2, 2, 3, 4), 'float32')" in text
    assert f"scratch: {plan.scratch_bytes:,} bytes" in text


def test_an_order_that_is_left_open_is_settled_by_the_plan():
    plan = tw.plan(tw.Conv(TensorSpec(X.shape, order="any"), TensorSpec(W.shape, order="any")))

    assert [spec.order for spec in plan.specs.values()] == [
        (0, 2, 3, 1),
        (2, 3, 1, 0),
        (0, 2, 3, 1),
    ]
    np.testing.assert_array_equal(plan.compile()(X, W), expected(X, W))


def test_an_algorithm_that_cannot_serve_says_so():
    with pytest.raises(tw.UnsupportedError, match="algorithm='winograd' cannot run on cpu: "):
        tw.conv(X, W[..., :1, :1], algorithm="winograd")


def test_a_prepared_array_is_a_snapshot():
    primitive, w = tw.plan(tw.Conv(X, W), constant=("w",)).compile(), W.copy()
    packed = primitive.prepare("w", w)
    w[...] = 0

    np.testing.assert_array_equal(primitive(X, packed), expected(X, W))


def test_a_prepared_array_serves_other_plans_and_types(cpu):
    packed = tw.plan(tw.Conv(X, W)).compile().prepare("w", W)
    for x, w in [(X[:1], W), (X, np.asfortranarray(W)), (X.astype(float), W)]:
        for plan in tw.plans(tw.Conv(x, w), cpu, constant=("w",))[:2]:
            assert relative_error(plan.compile()(x, packed), expected(x, W)) < 5e-6


def test_any_input_can_be_prepared():
    primitive = tw.plan(tw.Conv(X, W)).compile()
    np.testing.assert_array_equal(primitive(primitive.prepare("x", X), W), expected(X, W))


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda p: p(X), tw.ArgumentError, r"takes 2 arrays \(x, w\), got 1"),
        (lambda p: p(X[:1], W), tw.ShapeError, r"x has shape \(1, 3, 4, 5\), but was planned"),
        (lambda p: p(X.astype(float), W), tw.DTypeError, "x has type float64, but was planned"),
        (lambda p: p(X, None), tw.DTypeError, "w must be an array of numbers"),
        (lambda p: p(X, p.prepare("x", X)), tw.ShapeError, "w has shape"),
        (lambda p: p.prepare("w", W[:1]), tw.ShapeError, "w has shape"),
        (lambda p: p.prepare("weights", W), tw.ArgumentError, "one of 'x', 'w'; got 'weights'"),
        (lambda p: tw.plan(p.operation, constant=["v"]), tw.ArgumentError, "got 'v'"),
        (lambda p: tw.plan(tw.conv), tw.ArgumentError, "only an operation"),
    ],
)
def test_misuse_is_explained(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(tw.plan(tw.Conv(X, W)).compile())


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("length", [3, 1000])
def test_results_lie_as_planned_and_large_ones_start_on_a_cache_line(length, order):
    spec = TensorSpec((length, 5, 7), "float32", order)
    for array in [allocator(spec)() for _ in range(8)]:
        assert lies_as(array, spec)
        assert array.flags.writeable
        assert length == 3 or array.ctypes.data % CACHE_LINE == 0
