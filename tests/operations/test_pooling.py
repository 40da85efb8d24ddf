import pickle
import re

import numpy as np
import pytest

import tilewright as tw
from tests.support.outside import CHECKOUT
from tilewright.operations.pooling.conventions import CHOICES, CONVENTIONS, Convention

X = tw.TensorSpec((2, 3, 8, 9))


@pytest.mark.parametrize(
    ("keywords", "sizes"),
    [
        ({}, (1, 1)),
        ({"size": 2}, (4, 4)),
        ({"size": 2, "ceil": True}, (4, 5)),
        ({"size": (3, 2), "stride": 1}, (6, 8)),
        ({"size": 3, "stride": 2, "padding": "same"}, (4, 5)),
        ({"size": 3, "stride": 1, "padding": ((2, 0), (0, 1))}, (8, 8)),
        ({"size": 2, "stride": 1, "padding": (-1, -2)}, (5, 4)),
        ({"size": 3, "stride": 1, "dilation": (3, 2)}, (2, 5)),
        ({"output_size": (3, None)}, (3, 9)),
        ({"output_size": 20}, (20, 20)),
        ({"size": 3, "windows": (7, 1)}, (7, 1)),
    ],
)
def test_the_shape_of_the_result(keywords, sizes):
    assert tw.Pool(X, "max", **keywords).outputs["y"].shape == (2, 3, *sizes)


@pytest.mark.parametrize(
    ("convention", "under_floor", "under_ceil"),
    [(None, 4, 3), ("armnn", 3, 3), ("mps", 4, 4), ("onednn", 4, 4), ("onnx", 4, 3)],
)
def test_a_last_window_past_the_data_is_dropped_by_convention(convention, under_floor, under_ceil):
    def outputs(after, ceil):
        keywords = {"padding": [(0, after)], "ceil": ceil, "convention": convention}
        return tw.Pool(tw.TensorSpec((1, 1, 6)), "max", 2, **keywords).outputs["y"].shape[-1]

    assert (outputs(after=2, ceil=False), outputs(after=1, ceil=True)) == (under_floor, under_ceil)


def test_the_manual_has_each_convention_right():
    page = (CHECKOUT / "docs" / "pooling.md").read_text(encoding="utf-8")
    systems = " | ".join(f'`"{name}"`' for name in CONVENTIONS)
    assert f"| no convention | {systems} |" in page
    words = {None: "-inf", float(np.finfo(np.float32).min): "float32's lowest"}
    for keyword in (*CHOICES, "empty", "initial"):
        values = [getattr(rules, keyword) for rules in (Convention(), *CONVENTIONS.values())]
        cells = " | ".join(words.get(value, str(value)) for value in values)
        assert re.search(rf"^\| `{keyword}`[^|]* \| {re.escape(cells)} \|$", page, re.MULTILINE)


def test_a_convention_only_fills_in_keywords():
    named = tw.Pool(X, "l2", 3, padding=1, convention="pytorch")

    assert named == tw.Pool(X, "l2", (3, 3), stride=3, padding=1, divisor="padded", l2="rescaled")
    assert named != tw.Pool(X, "l2", 3, padding=1)


def test_a_keyword_overrules_the_convention():
    assert tw.Pool(X, "l2", 2, convention="armnn", l2="sum") == tw.Pool(X, "l2", 2)


def test_rules_that_do_not_bear_on_the_kind_make_no_other_operation():
    assert tw.Pool(X, "max", 2, divisor="kernel", l2="mean") == tw.Pool(X, "max", 2)
    assert tw.Pool(X, "average", 2, nan="skip", l2="mean") == tw.Pool(X, "average", 2)


@pytest.mark.parametrize(
    "operation",
    [
        tw.Pool(X, "max", 3, padding=4, convention="onednn", return_indices=True),
        tw.Pool(X, "min", 3, padding=4, convention="onednn", padding_mode="wrap"),
        tw.Pool(X, "average", output_size=(3, 4), post_ops="relu", empty=np.nan),
        tw.PoolBackward(tw.TensorSpec((2, 3, 4, 4)), X.shape, "average", 2),
        tw.PoolBackward(tw.TensorSpec((2, 3, 4, 5)), X, "l2", 2, ceil=True, convention="armnn"),
    ],
)
def test_an_operation_survives_saving_and_pickling(operation):
    text = tw.dumps(operation)

    assert tw.dumps(tw.loads(text)) == text
    assert tw.dumps(pickle.loads(pickle.dumps(operation))) == text
    assert tw.loads(text).outputs == operation.outputs


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"kind": "mean"}, tw.ArgumentError, "kind.*'average'"),
        ({"size": 0}, tw.ArgumentError, "size"),
        ({"size": 2.5}, tw.Error, "size"),
        ({"size": (2, 2, 2)}, tw.Error, "size"),
        ({"size": (2, 10)}, tw.ShapeError, "axis 1.*10.*9|axis 1.*9.*10"),
        ({"size": 2, "stride": 0}, tw.ArgumentError, "stride"),
        ({"size": 2, "dilation": 2**32}, tw.ShapeError, "axis 0"),
        ({"size": 2, "padding": -4}, tw.ShapeError, "axis 0"),
        ({"size": 10**6, "padding": 10**6}, tw.ShapeError, "limit"),
        ({"size": 2, "stride": 2**40, "windows": 2**20}, tw.ShapeError, r"2\*\*48"),
        ({"size": 2, "output_size": 2}, tw.ArgumentError, "output_size"),
        ({"stride": 2}, tw.ArgumentError, "needs a window size"),
        ({"padding": 1, "output_size": 2}, tw.ArgumentError, "needs a window size"),
        ({"output_size": -1}, tw.ArgumentError, "output_size"),
        ({"convention": "caffe"}, tw.ArgumentError, "convention.*'armnn'"),
        ({"divisor": "all"}, tw.ArgumentError, "divisor"),
        ({"nan": "ignore"}, tw.ArgumentError, "nan"),
        ({"empty": "largest"}, tw.ArgumentError, "empty"),
        ({"initial": np.nan}, tw.ArgumentError, "initial"),
        ({"kind": "l2", "initial": 0}, tw.ArgumentError, "max and min pooling only"),
        ({"kind": "l2", "return_indices": True}, tw.ArgumentError, "only max"),
        ({"size": 2, "padding_mode": "mirror"}, tw.ArgumentError, "padding_mode"),
        ({"size": 2, "divisor_padding": -1}, tw.ArgumentError, "divisor_padding"),
        ({"x": tw.TensorSpec((8, 9))}, tw.ShapeError, r"\(8, 9\)"),
        ({"x": np.ones((1, 1, 4), complex)}, tw.DTypeError, "complex"),
        ({"kernel": 2}, TypeError, "kernel"),
    ],
)
def test_a_bad_pooling_is_refused_with_its_cause(keywords, error, words):
    with pytest.raises(error, match=words):
        tw.Pool(**{"x": X, "kind": "max"} | keywords)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"size": 3}, tw.ShapeError, r"dy has shape \(2, 3, 4, 4\).*\(2, 3, 2, 3\)"),
        ({"x": X.shape}, tw.ArgumentError, "values of x, or else indices"),
        ({"x": X.shape, "kind": "l2"}, tw.ArgumentError, "values of x;"),
        ({"indices": np.zeros((2, 3, 4, 4))}, tw.DTypeError, "integers"),
        ({"indices": np.zeros((2, 3, 4), int)}, tw.ShapeError, "indices has shape"),
        ({"indices": np.zeros((2, 3, 4, 4), int), "kind": "l2"}, tw.ArgumentError, "only max"),
    ],
)
def test_a_bad_gradient_is_refused_with_its_cause(keywords, error, words):
    usual = {"dy": tw.TensorSpec((2, 3, 4, 4)), "x": X, "kind": "max", "size": 2}
    with pytest.raises(error, match=words):
        tw.PoolBackward(**usual | keywords)
