"""Code that ran once on symbolic sizes gives, for any values that pass its guards, their result."""

import math
import operator
import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

from tilewright.symbolic.sizes import Symbols, greater, is_same, lesser
from tilewright.symbolic.traces import TooSpecific, Trace, nominal, pinned, remembering
from tilewright.symbolic.trees import mapped, sizes_in, structure

ARITHMETIC = [
    *[operator.add, operator.sub, operator.mul, operator.floordiv] * 3,
    *(operator.mod, operator.and_, operator.or_, lesser, greater),
    lambda a, b: -(-a // b) * b,
    lambda a, b: math.floor(a * 0.75) + math.ceil(b / 3),
]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def program(seed, numbers, branches):
    """Random arithmetic on some numbers, and perhaps random choices between its results."""
    draw, known = random.Random(seed), list(numbers)
    for _ in range(12):
        a, b = draw.choice(known), draw.choice([*known, *draw.choices(range(-4, 9), k=len(known))])
        a, b = draw.choice([(a, b), (a, b), (b, a)])
        result, compare = draw.choice(ARITHMETIC)(a, b), draw.choice(COMPARISONS)
        is_branch, limit = draw.random() < branches, draw.choice([a, b, 0, 7])
        known.append(a + 1 if is_branch and compare(result, limit) else result)
    return tuple(known)


def plain(seed, numbers, branches):
    try:
        return program(seed, numbers, branches)
    except ZeroDivisionError:
        return None


@pytest.mark.parametrize(("branches", "least_served"), [(0, 1), (0.25, 0.3)])
def test_a_formula_gives_what_the_code_would(branches, least_served, rng):
    served = []
    for seed in range(600):
        samples = rng.integers(-3, 40, (20, 3)).tolist()
        if not (samples := [values for values in samples if plain(seed, values, branches)]):
            continue
        with Trace(symbols := Symbols(3), samples[0]) as trace:
            formula = trace.formula(program(seed, symbols.free, branches))

        for values in (*samples, samples[0]):  # the first call is not compiled
            served.append((found := formula(values)) is not None)
            assert found in (None, program(seed, values, branches)), (seed, samples[0], values)
        assert served[-1]

    assert np.mean(served) >= least_served


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda a, b: a + b - a, lambda a, b: b),
        (lambda a, b: 2 * (a + 3) * b, lambda a, b: b * (6 + a + a)),
        (lambda a, b: 64 * a * b // (8 * b), lambda a, b: 8 * a),
        (lambda a, b: ((a + 1) // 2 + 1) // 2, lambda a, b: -(-a // 4)),
        (lambda a, b: (12 * a + 5) % 4, lambda a, b: 1),
        (lambda a, b: lesser(a + 2, a), lambda a, b: a),
    ],
)
def test_equal_formulas_are_one_size(one, other):
    sizes = Symbols(2).free

    assert is_same(one(*sizes), other(*sizes))
    assert not is_same(one(*sizes), other(*sizes) + sizes[0])


@pytest.mark.parametrize(
    "use", [range, hash, float, np.zeros, lambda n: "ab" * n, lambda n: pinned([(n,)])]
)
def test_what_needs_the_number_serves_only_that_number(use):
    with Trace(symbols := Symbols(2), [5, 9]) as trace:
        use(symbols.free[0])
        formula = trace.formula()

    assert [formula(values) for values in ([5, 1], [4, 9], [6, 9])] == [(), None, None]


def test_a_size_over_the_limit_is_not_pinned():
    with Trace(symbols := Symbols(1), [17], most_pinned=16) as trace:
        with pytest.raises(TooSpecific):
            range(symbols.free[0])
        formula = trace.formula()

    assert [formula([n]) for n in (16, 18, 1000)] == [None, (), ()]


def test_all_the_sizes_that_a_trace_serves_have_one_nominal_value():
    def traced(size):
        with Trace(symbols := Symbols(1), [size]) as trace:
            return nominal(symbols.free[0]), trace.formula()

    traces = [traced(size) for size in range(140)]

    for size, (near, formula) in enumerate(traces):
        assert size / 2 <= near <= size * 2
        assert [formula([n]) is not None for n in range(140)] == [n == near for n, _ in traces]


def test_an_inner_trace_checks_only_its_own_guards():
    (size,) = (symbols := Symbols(1)).free
    with Trace(symbols, [10]) as outer:
        assert size >= 2
    with Trace(symbols, [10], outer) as inner:
        assert 1 < size < 20
        formula = inner.formula([size * 2])

    assert [formula([n]) for n in (0, 19, 20)] == [(0,), (38,), None]


def test_a_remembered_call_leaves_its_guards_in_each_trace():
    calls, (size,) = [], (symbols := Symbols(1)).free
    is_large = remembering(lambda n: calls.append(n) or n > 8)
    for sample in (3, 30):
        with Trace(symbols, [sample]) as trace:
            assert is_large(size) == is_large(size + 0) == (sample > 8)
            assert trace.formula()([33 - sample]) is None

    assert len(calls) == 2


def test_sizes_are_found_and_replaced_within_other_data():
    class Pair(NamedTuple):
        first: object
        second: object

    @dataclass(frozen=True)
    class Holder:
        held: object

    def tree(a, b):
        return {"pair": Pair(a, untouched), "list": [Holder((b, a * 2)), "text"]}

    untouched, (a, b) = Holder([1.5]), (symbols := Symbols(2)).free
    filled = mapped(tree(a, b), Trace(symbols, [3, 4]).value)

    assert filled == tree(3, 4)
    assert filled["pair"].second is untouched
    assert len(sizes_in(tree(a, b))) == 3
    assert structure(tree(a, b)) == structure(tree(a + 0, b)) != structure(tree(b, a))
