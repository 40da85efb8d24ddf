"""Traces: one run of some code on symbolic sizes, and the guards under which its result holds.

A comparison is answered from the sample values, and leaves a guard. Any other values that pass all
the guards would have taken the code the same way, so its result serves them too.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import Token
from functools import partial, wraps
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from tilewright.symbolic.sizes import Linear, Oracle, Size, Symbols, affine, oracle, product
from tilewright.symbolic.trees import mapped, sizes_in, structure

T = TypeVar("T")
# Takes the symbols' values. It gives the numbers that it was made for, or None if a guard fails.
Formula: TypeAlias = Callable[[Sequence[int]], tuple[Any, ...] | None]

_INFIX = {operator.floordiv: " // ", operator.truediv: " / ", operator.or_: " | ", product: " * "}


class TooSpecific(Exception):
    """Raised where a trace would have to pin a size that is over its limit."""


class _Range(NamedTuple):
    """The values that the guards allow a size."""

    low: float = -math.inf
    high: float = math.inf
    holes: frozenset[int] = frozenset()


_ANY = _Range()


class Trace:
    """A context in which sizes have sample values. It may take for granted what `outer` guards.

    Code that needs a size as a real number pins it, with a guard for that one value. Past
    `most_pinned`, such values are too many to trace one by one, and `TooSpecific` is raised.
    With a limit of 0, nothing is pinned.
    """

    def __init__(
        self,
        symbols: Symbols,
        values: Sequence[int],
        outer: Trace | None = None,
        most_pinned: float = math.inf,
    ) -> None:
        self.symbols, self.most_pinned = symbols, most_pinned
        self._sample, self._values = values, dict[int, Any](enumerate(values))
        self._granted = outer._ranges if outer else {}
        self._nominal = {n: own.low for n, own in self._granted.items() if own.low == own.high}
        self._ranges: dict[int, _Range] = dict(self._granted)
        self._answers: dict[tuple[int, bool], bool] = {}
        self.remembered: dict[Hashable, Any] = {}
        self._tokens: list[Token[Oracle]] = []

    def __enter__(self) -> Self:
        self._tokens.append(oracle.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        oracle.reset(self._tokens.pop())
        self.remembered.clear()

    def value(self, size: Size) -> Any:
        """The sample value of a size. Asking leaves no guard."""
        return _evaluated(size, self._values)

    def pin(self, size: Size) -> Any:
        value = self.value(size)
        if not self._may_pin(size):
            raise TooSpecific
        _ = size == value
        return value

    def holds(self, difference: Size, *, is_equality: bool) -> bool:
        """Whether the difference is zero or, if it is no equality, at least zero."""
        key = difference.number, is_equality
        if (answer := self._answers.get(key)) is None:
            value = self.value(difference)
            answer = self._answers[key] = value == 0 if is_equality else value >= 0
            self._guard(difference, is_equality, answer)
        return answer

    def nominal(self, size: Size) -> Any:
        """A size's value with each symbol rounded, by a factor of 2 at most, as guards ensure."""
        if size.number not in self._nominal:
            for symbol in _ancestors([size], self._nominal):
                if not symbol.operands:
                    self._nominal[symbol.number] = self._rounded(symbol)
        try:
            return _evaluated(size, self._nominal)
        except (ArithmeticError, ValueError):
            raise TooSpecific from None

    def formula(self, results: Iterable[Any] = ()) -> Formula:
        """The guards so far, with the arithmetic of some sizes, which may lie in tuples."""
        results, sizes, sample = tuple(results), self.symbols.sizes, self._sample
        guards = {n: own for n, own in self._ranges.items() if own is not self._granted.get(n)}
        granted, compiled = self._granted, None

        def formula(values: Sequence[int]) -> tuple[Any, ...] | None:
            nonlocal compiled
            if compiled is None:
                if values == sample:  # many models never meet other sizes
                    return mapped(results, partial(_evaluated, values=dict(enumerate(sample))))
                source = _Source()
                for size in _ancestors([*(sizes[n] for n in guards), *sizes_in(results)]):
                    source.define(size)
                    source.check(
                        size, guards.get(size.number, _ANY), granted.get(size.number, _ANY)
                    )
                compiled = source.compiled(results)
            return compiled(values)

        return formula

    def _rounded(self, symbol: Size) -> int:
        """The nearest power of four, except that 0, 1 and 2 stay as they are."""
        if symbol < 3:
            return int(symbol)
        power = 4
        while symbol >= 2 * power:
            power *= 4
        return power

    def _may_pin(self, size: Size) -> bool:
        limit, parts = self.most_pinned, (self._ranges.get(n, _ANY) for n in Linear.of(size).terms)
        if limit == math.inf or all(part.low == part.high for part in parts):
            return True
        return size.kind is int and limit > 0 and -limit <= size <= limit

    def _guard(self, difference: Size, is_equality: bool, answer: bool) -> None:
        """Narrow the range of `core`, where the difference is `factor * core + constant`."""
        terms, constant = linear = Linear.of(difference)
        factor = linear.common_factor()
        core = Linear(terms, 0).divided(factor).built(self.symbols)
        low, high, holes = self._ranges.get(core.number, _ANY)
        if is_equality and answer:
            low = high = -constant // factor
        elif is_equality:
            holes |= set() if constant % factor else {-constant // factor}
        else:
            if not answer:
                factor, constant = -factor, -constant - 1
            if factor > 0:
                low = max(low, -(constant // factor))
            else:
                high = min(high, constant // -factor)
        self._ranges[core.number] = _Range(low, high, holes)


def remembering(function: Callable[..., T]) -> Callable[..., T]:
    """The function, called once in each trace for arguments of one structure.

    Its guards are then there already. Networks repeat their blocks, so most calls are repeats.
    """

    @wraps(function)
    def remembered(*arguments: Any) -> T:
        trace: Any = oracle.get(None)
        if trace is None:
            return function(*arguments)
        if (key := (function, *map(structure, arguments))) not in trace.remembered:
            trace.remembered[key] = function(*arguments)
        result: T = trace.remembered[key]
        return result

    return remembered


def is_symbolic(tree: object) -> bool:
    """Whether a tree holds a size of the open trace."""
    return oracle.get(None) is not None and bool(sizes_in(tree))


def nominal(tree: T) -> T:
    """The tree with a nominal value for each size: near enough for estimates and for choices."""
    trace: Any = oracle.get(None)
    return tree if trace is None else mapped(tree, trace.nominal)


def sampler() -> Callable[[T], T]:
    """A function that gives a tree the sample values of the trace that is open now."""
    trace = oracle.get(None)
    return (lambda tree: tree) if trace is None else partial(mapped, change=trace.value)


def pinned(tree: T) -> T:
    """The tree with each size's value, and with guards for just those values."""
    return tree if oracle.get(None) is None else mapped(tree, Size.pinned)


def _ancestors(sizes: Iterable[Size], known: Any = ()) -> list[Size]:
    """The sizes and all that they are computed from, operands first, less those that are known."""
    found, waiting = dict[int, Size](), list(sizes)
    while waiting:
        size = waiting.pop()
        if size.number not in found and size.number not in known:
            found[size.number] = size
            waiting += [operand for operand in size.operands if type(operand) is Size]
    return [found[number] for number in sorted(found)]


def _evaluated(size: Size, values: dict[int, Any]) -> Any:
    if size.number not in values:
        for each in _ancestors([size], values):
            operands = [values[o.number] if type(o) is Size else o for o in each.operands]
            values[each.number] = each.function(*operands)
    return values[size.number]


class _Source:
    """The Python text of a formula. It spells only integers; other objects are passed by name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._objects: dict[str, Any] = {}

    def define(self, size: Size) -> None:
        operands = [self._spelled(operand) for operand in size.operands]
        if not operands:
            text = f"values[{size.number}]"
        elif size.function is affine:
            terms = zip(operands[1::2], operands[2::2], strict=True)
            parts = [term if factor == "1" else f"{factor} * {term}" for factor, term in terms]
            text = " + ".join(parts + operands[:1] * (operands[0] != "0"))
        elif size.function in (min, max):
            text = "{0} if {0} {2} {1} else {1}".format(*operands, "<>"[size.function is max])
        elif size.function in _INFIX:
            text = _INFIX[size.function].join(operands)
        else:
            text = f"{self._spelled(size.function)}({', '.join(operands)})"
        self._lines.append(f"s{size.number} = {text}")

    def check(self, size: Size, own: _Range, granted: _Range) -> None:
        name, holes = f"s{size.number}", own.holes - granted.holes
        failures = [f"{name} == {hole}" for hole in holes if own.low <= hole <= own.high]
        failures += [f"{name} < {own.low}"] * (own.low > granted.low)
        failures += [f"{name} > {own.high}"] * (own.high < granted.high)
        if failures:
            self._lines.append(f"if {' or '.join(failures)}: return None")

    def compiled(self, results: tuple[Any, ...]) -> Formula:
        body = "".join(f"  {line}\n" for line in [*self._lines, f"return {self._spelled(results)}"])
        failure = " except (ArithmeticError, ValueError):\n  return None"
        exec(f"def formula(values):\n try:\n{body}{failure}", self._objects)
        formula: Formula = self._objects.pop("formula")
        return formula

    def _spelled(self, value: Any) -> str:
        if type(value) is Size:
            return f"s{value.number}"
        if type(value) is int:
            return str(value) if value >= 0 else f"({value})"
        if type(value) is tuple:
            return f"({''.join(f'{self._spelled(item)}, ' for item in value)})"
        self._objects[name := f"object{len(self._objects)}"] = value
        return name
