"""Each reducer on its own: adding items and merging states must agree with NumPy."""

from functools import reduce

import numpy as np
import pytest

import tilewright as tw
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Grid
from tilewright.kernels.reducers import ArgExtreme, Dot, Extreme, Sum, SumAndDot, initial_state
from tilewright.language.module import F32, F64, I32

NAN, INF = np.nan, np.inf
# A case in each column.
X = np.float32(
    [
        [1, NAN, 2, -INF, 5, NAN, 0, -3],
        [3, 4, 7, -INF, 5, NAN, INF, -1],
        [3, 9, NAN, -INF, 2, NAN, -INF, -1],
        [0, NAN, 7, -INF, 5, NAN, INF, -8],
    ]
)
NO_INDEX = 2**31 - 1


def fields(reducer, groups):
    """The state, after adding each group of X's rows and merging the groups."""

    def emit(k, box, x, y):
        def item(row):
            value = (x + row * 8).load(8)
            return [value, k.constant(row, I32)] if isinstance(reducer, ArgExtreme) else [value]

        empty = initial_state(k, reducer, 8)
        states = [reduce(reducer.add, map(item, group), empty) for group in groups]
        for number, field in enumerate(reduce(reducer.merge, states)):
            (y + number * 8).store(field.cast(F64))

    y, program = np.zeros((2, 8)), Program(tw.Elementwise(X), CpuEngine().target)
    # The name is the kernel's key, and must tell the closures apart.
    emit.__qualname__ = f"reduce {reducer!r} {groups}"
    program.step(emit, Grid.each(1), program.argument(0, F32), program.argument(1, F64))
    program.load()
    program.run(X, y)
    return y[: len(reducer.identity)]


with np.errstate(invalid="ignore"):
    NUMBERS = np.where(np.isnan(X), -INF, X)
    CASES = [
        (Sum(F32), [X.sum(0)]),
        (Dot(F32), [(X * X).sum(0)]),
        (SumAndDot(F32), [X.sum(0), (X * X).sum(0)]),
        (Extreme(F32, is_max=False), [X.min(0)]),
        (Extreme(F32, propagates_nan=False), [NUMBERS.max(0)]),
        (ArgExtreme(F32, I32, is_max=False), [X.min(0), X.argmin(0)]),
        (ArgExtreme(F32, I32), [X.max(0), [1, 0, 2, NO_INDEX, 0, 0, 1, 1]]),
        (ArgExtreme(F32, I32, in_order=False), [X.max(0), X.argmax(0)]),
        (
            ArgExtreme(F32, I32, propagates_nan=False, in_order=False),
            [NUMBERS.max(0), [1, 2, 1, 0, 0, NO_INDEX, 1, 1]],
        ),
    ]


@pytest.mark.parametrize(("reducer", "expected"), CASES, ids=[repr(case[0]) for case in CASES])
def test_groups_merge_in_any_order(reducer, expected):
    groups = [[1, 3], [], [0, 2]] if getattr(reducer, "in_order", True) else [[3, 1], [], [2, 0]]
    np.testing.assert_array_equal(fields(reducer, groups), expected)
