"""Traces: one run of some code on symbolic sizes, and the guards under which its result holds.

A comparison is answered from the sample values, and leaves a guard. Any other values that pass all
the guards would have taken the code the same way, so its result serves them too.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from contextvars import Token
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from tilewright.symbolic.sizes import Linear, Oracle, Size, Symbols, affine, oracle, product
from tilewright.symbolic.trees import mapped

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
    """

    def __init__(
        self,
        symbols: Symbols,
        values: Sequence[int],
        outer: Trace | None = None,
        most_pinned: float = math.inf,
    ) -> None:
        self.symbols, self._most_pinned = symbols, most_pinned
        self._values: dict[int, Any] = dict(enumerate(values))
        self._nominal: dict[int, Any] = {}
        self._granted = outer._ranges if outer else {}
        self._ranges: dict[int, _Range] = dict(self._granted)
        self._answers: dict[tuple[int, bool], bool] = {}
        self._tokens: list[Token[Oracle]] = []

    def __enter__(self) -> Self:
        self._tokens.append(oracle.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        oracle.reset(self._tokens.pop())

    def value(self, size: Size) -> Any:
        """The sample value of a size. Asking leaves no guard."""
        return _evaluated(size, self._values)

    def pin(self, size: Size) -> Any:
        value = self.value(size)
        if abs(value) > self._most_pinned and not self._is_pinned(size):
            _ = size > self._most_pinned or size < -self._most_pinned  # as the guard of giving up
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
        """A size's value when each symbol is rounded to a power of two. Guards keep it so."""
        if size.number not in self._nominal:
            for symbol in _ancestors([size], self._nominal):
                if not symbol.operands:
                    self._nominal[symbol.number] = self._rounded(symbol)
        return _evaluated(size, self._nominal)

    def formula(self, results: Iterable[Any] = ()) -> Formula:
        """Compile the guards so far, and the arithmetic of some sizes or numbers."""
        results, sizes = list(results), self.symbols.sizes
        guards = {n: own for n, own in self._ranges.items() if own != self._granted.get(n, _ANY)}
        needed = [*(sizes[n] for n in guards), *(r for r in results if type(r) is Size)]
        source = _Source()
        for size in _ancestors(needed):
            source.define(size)
            source.check(size, guards.get(size.number, _ANY), self._granted.get(size.number, _ANY))
        return source.compiled(results)

    def _rounded(self, symbol: Size) -> int:
        if (value := self.value(symbol)) < 3:
            return int(symbol) if symbol >= 0 else -1
        power: int = 1 << (value * 4 // 3).bit_length() - 1
        _ = power * 3 // 4 <= symbol < power * 3 // 2
        return power

    def _is_pinned(self, size: Size) -> bool:
        parts = (self._ranges.get(n, _ANY) for n in Linear.of(size).terms)
        return all(part.low == part.high for part in parts)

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


def nominal(tree: T) -> T:
    """The tree with a nominal value for each size: near enough for estimates and for choices."""
    trace: Any = oracle.get(None)
    return tree if trace is None else mapped(tree, trace.nominal)


def sampled(tree: T) -> T:
    """The tree with each size's value in the open trace. Nothing that lasts may depend on it."""
    trace = oracle.get(None)
    return tree if trace is None else mapped(tree, trace.value)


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

    def compiled(self, results: Sequence[Any]) -> Formula:
        returned = "".join(f"{self._spelled(result)}, " for result in results)
        body = "".join(f"  {line}\n" for line in [*self._lines, f"return ({returned})"])
        failure = " except (ArithmeticError, ValueError):\n  return None"
        exec(f"def formula(values):\n try:\n{body}{failure}", self._objects)
        formula: Formula = self._objects.pop("formula")
        return formula

    def _spelled(self, value: Any) -> str:
        if type(value) is Size:
            return f"s{value.number}"
        if type(value) is int:
            return str(value) if value >= 0 else f"({value})"
        self._objects[name := f"object{len(self._objects)}"] = value
        return name
