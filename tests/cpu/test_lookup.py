"""Functions of bytes from a table, on every instruction set."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference, kernel_plans
from tilewright.operations.lookup import Lookup


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (tw.TensorSpec((5000,), "int8"), "uint8"),
        (tw.TensorSpec((7, 127), "uint8", strides=(130, 1)), "int8"),
        (tw.TensorSpec((3, 70), "int8", strides=(1, -7)), "int8"),
    ],
    ids=["dense", "rows", "strided"],
)
def test_each_byte_takes_its_entry(x, dtype, any_cpu, rng):
    table = rng.permutation(256).astype(dtype)
    operation = Lookup(x, table, out=tw.TensorSpec(x.shape, dtype))

    for plan in kernel_plans(operation, any_cpu):
        assert_matches_reference(plan, any_values(rng, x), table)


def test_only_bytes_and_whole_tables_are_taken():
    with pytest.raises(tw.DTypeError, match="plain bytes"):
        Lookup(np.zeros(3, "i2"), np.zeros(256, "i1"))
    with pytest.raises(tw.ShapeError, match="256 entries"):
        Lookup(np.zeros(3, "i1"), np.zeros(255, "i1"))
