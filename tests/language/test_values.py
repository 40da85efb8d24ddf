import operator

import numpy as np
import pytest

from tests.support.kernels import run_kernel
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import fold, transpose
from tilewright.language.module import F32, F64, I32, I64
from tilewright.language.target import TARGETS
from tilewright.language.values import ceil_div, fma, intrinsic, maximum, minimum, select

SPECIAL = [0.0, -0.0, 1.0, -2.5, 1e-40, np.inf, -np.inf, np.nan]
COMPARISONS = [
    *((compare, compare) for compare in (operator.lt, operator.le, operator.gt, operator.ge)),
    (lambda a, b: a.equals(b), operator.eq),
    (lambda a, b: a.differs(b), operator.ne),
]


def alike(*formulas):
    return [(formula, formula) for formula in formulas]


def assert_formulas_agree(engine, formulas, a, b):
    """Each pair is a formula on values, and the same on NumPy arrays."""
    results = np.zeros((len(formulas), a.size), a.dtype)

    def emit(k, task, first, second, results, size):
        lanes = k.lanes(a.dtype)
        with k.loop(0, size, lanes) as i:
            operands = (first + i).load(lanes), (second + i).load(lanes)
            for row, (formula, _) in enumerate(formulas):
                (results + row * size + i).store(formula(*operands).cast(a.dtype))

    run_kernel(engine, emit, (a, b, results), a.size)
    with np.errstate(all="ignore"):
        for row, (_, formula) in enumerate(formulas):
            np.testing.assert_array_equal(results[row], formula(a, b), err_msg=f"formula {row}")


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_float_arithmetic_follows_ieee(dtype, any_cpu):
    a, b = (grid.ravel().astype(dtype) for grid in np.meshgrid(SPECIAL, SPECIAL))
    formulas = [
        *alike(operator.add, operator.sub, operator.mul, operator.truediv),
        *alike(lambda a, b: 1 / -a, lambda a, b: abs(a), lambda a, b: 2 - a * 0),
        *alike(lambda a, b: 1 / (a + 0), lambda a, b: a * 0.1 + b),
        *COMPARISONS,
        (lambda a, b: fma(a, 2, b), lambda a, b: a * 2 + b),
        (lambda a, b: intrinsic("sqrt", a), lambda a, b: np.sqrt(a)),
        (minimum, lambda a, b: np.where(b < a, b, a)),
        (maximum, lambda a, b: np.where(b > a, b, a)),
        (
            lambda a, b: select(~(a < b) & (b > 0), a, 7),
            lambda a, b: np.where(~(a < b) & (b > 0), a, 7),
        ),
    ]
    assert_formulas_agree(any_cpu, formulas, a, b)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64"])
def test_integer_arithmetic_wraps_and_minds_the_sign(dtype, any_cpu, rng):
    limits = np.iinfo(dtype)
    a, b = rng.integers(limits.min, limits.max, (2, 64), dtype, endpoint=True)
    a[:8] = b[:8]
    formulas = [
        *alike(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor),
        *alike(lambda a, b: ~a, lambda a, b: a >> 3, lambda a, b: a << 2, lambda a, b: abs(a)),
        *alike(lambda a, b: (a & 127) // 5, lambda a, b: (a & 127) % 5),
        *COMPARISONS,
        (minimum, np.minimum),
        (maximum, np.maximum),
        (lambda a, b: ceil_div(a & 63, 4), lambda a, b: np.ceil((a & 63) / 4)),
        (lambda a, b: a.within(100), lambda a, b: (a >= 0) & (a < 100)),
    ]
    assert_formulas_agree(any_cpu, formulas, a, b)


def test_casts_agree_with_numpy(any_cpu):
    types = list(map(np.dtype, ["int8", "uint8", "int16", "int64", "float32", "float64"]))
    numbers = np.array([0, 1, 100.75, -100.75])
    pairs = [(old, new) for old in types for new in types if (old.kind, new.kind) != ("f", "u")]
    results = np.zeros((len(pairs), 4))

    def emit(k, task, numbers, results):
        for row, (old, new) in enumerate(pairs):
            value = numbers.load(4) if old.kind == "f" else numbers.load(4).cast(I64)
            (results + 4 * row).store(value.cast(old).cast(new).cast(F64))

    run_kernel(any_cpu, emit, (numbers, results))
    for result, (old, new) in zip(results, pairs, strict=True):
        source = numbers if old.kind == "f" else numbers.astype(I64)
        np.testing.assert_array_equal(result, source.astype(old).astype(new), f"{old} to {new}")


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_lanes_are_transposed_and_folded(dtype, any_cpu):
    lanes = any_cpu.target.lanes(dtype)
    square = np.arange(lanes * lanes, dtype=dtype).reshape(lanes, lanes)
    columns, sums = np.zeros_like(square), np.zeros(lanes, dtype)

    def emit(k, task, square, columns, sums):
        rows = [(square + row * lanes).load(lanes) for row in range(lanes)]
        for i, column in enumerate(transpose(rows)):
            (columns + i * lanes).store(column)
            sums[i] = fold(rows[i], operator.add)

    run_kernel(any_cpu, emit, (square, columns, sums))
    np.testing.assert_array_equal(columns, square.T)
    np.testing.assert_array_equal(sums, square.sum(axis=1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda k: bool(k.integer(1) > 0), "cannot steer Python"),
        (lambda k: k.zeros(F32) + k.zeros(F64), "differ in type"),
        (lambda k: k.constant(0, F32, 4) + k.constant(0, F32, 8), "4 lanes stands beside one of 8"),
        (lambda k: k.integer(1) / 2, "does not apply to int64"),
        (lambda k: k.integer(1) * 0.5, "not a value of type int64"),
        (lambda k: k.stack(I32, 1).store(k.integer(1)), "cannot store int64 as int32"),
    ],
)
def test_mistakes_are_caught_while_tracing(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake(Kernel(TARGETS["sse2"]))
