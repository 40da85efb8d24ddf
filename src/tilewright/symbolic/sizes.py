"""Symbolic sizes: numbers that record the arithmetic that is done on them.

A `Size` passes for an `int`, so rewrites and planners need no second version. Sums, products and
quotients are kept in a normal form, in which equal formulas are nearly always one object. Whatever
needs a real number, such as a comparison, asks the `Trace` that is open.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar, cast

import numpy as np

T = TypeVar("T")
N = TypeVar("N", bound=float)


class Oracle(Protocol):
    """What a size asks of the open trace."""

    def value(self, size: Size) -> Any: ...

    def pin(self, size: Size) -> Any: ...

    def holds(self, difference: Size, *, is_equality: bool) -> bool: ...


oracle: ContextVar[Oracle] = ContextVar("oracle")


class Symbols:
    """Some independent sizes, and all that have been computed from them."""

    def __init__(self, count: int) -> None:
        self.sizes: list[Size] = []  # each after its operands
        self.results: dict[Hashable, Any] = {}  # by the function and its operands
        self.free = [self._new(operator.index, (), int) for _ in range(count)]

    def node(self, function: Callable[..., Any], *operands: Any, kind: type = int) -> Size:
        key = (function, *map(identity, operands))
        size: Size | None = self.results.get(key)
        if size is None:
            size = self.results[key] = self._new(function, operands, kind)
        return size

    def _new(self, function: Callable[..., Any], operands: tuple[Any, ...], kind: type) -> Size:
        self.sizes.append(size := Size(self, len(self.sizes), function, operands, kind))
        return size


def identity(value: Any) -> Hashable:
    """A key that tells a size from every other size and number, without asking for its value."""
    if type(value) is Size:
        return (value.number,)
    return (float, value.hex()) if isinstance(value, float) else value


def call(function: Callable[..., T], *operands: Any, kind: type = int) -> T:
    """`function(*operands)`, which each run computes if any operand is a size."""
    for operand in operands:
        if type(operand) is Size:
            return cast(T, operand.symbols.node(function, *operands, kind=kind))
    return function(*operands)


def _arithmetic(name: str, rule: Callable[[Any, Any], Any] | None = None, kind: type = int) -> Any:
    """A method and its reflection. `rule` gives the normal form, for integers."""
    function = getattr(operator, name)

    def apply(symbols: Symbols, a: Any, b: Any) -> Any:
        key = (name, identity(a), identity(b))
        if (result := symbols.results.get(key)) is None:
            if isinstance(a, float) or isinstance(b, float):
                result = call(function, a, b, kind=float)
            else:
                result = rule(a, b) if rule else call(function, a, b, kind=kind)
            symbols.results[key] = result
        return result

    def forward(self: Size, other: Any) -> Any:
        if (number := _as_number(other)) is None:
            return function(self.pinned(), other)
        return apply(self.symbols, self, number)

    def reflected(self: Size, other: Any) -> Any:
        if (number := _as_number(other)) is None:
            return function(other, self.pinned())
        return apply(self.symbols, number, self)

    return forward, reflected


def _as_number(value: Any) -> Any:
    """A size or a plain Python number, or None for anything else, such as an array."""
    if type(value) is int or type(value) is Size:
        return value
    if isinstance(value, float):
        return float(value)
    return operator.index(value) if isinstance(value, int | np.integer) else None


def _comparison(name: str, sign: int = 1, margin: int = 0) -> Any:
    """A method that tests `sign * (self - other) >= margin`, or else equality."""
    function, is_equality = getattr(operator, name), name == "eq"

    def compare(self: Size, other: Any) -> Any:
        if (number := _as_number(other)) is None:
            return function(self.pinned(), other) if hasattr(other, "dtype") else NotImplemented
        key = (name, self.number, identity(number))
        if (difference := self.symbols.results.get(key)) is None:
            if self.kind is int and isinstance(number, int):
                difference = (self - number) * sign - margin
            else:
                difference = call(function, self, number) - 1
            self.symbols.results[key] = difference
        if type(difference) is Size:
            return oracle.get().holds(difference, is_equality=is_equality)
        return difference == 0 if is_equality else difference >= 0

    return compare


class Linear(NamedTuple):
    """constant + the sum of coefficient * size, with each size given by its number."""

    terms: dict[int, int]
    constant: int

    @classmethod
    def of(cls, value: Any) -> Linear:
        if type(value) is not Size:
            return cls({}, value)
        if value.function is not affine:
            return cls({value.number: 1}, 0)
        constant, *rest = value.operands
        return cls({s.number: c for c, s in zip(rest[::2], rest[1::2], strict=True)}, constant)

    def built(self, symbols: Symbols) -> Any:
        terms = [(c, symbols.sizes[number]) for number, c in sorted(self.terms.items()) if c]
        if not terms:
            return self.constant
        if len(terms) == 1 and terms[0][0] == 1 and not self.constant:
            return terms[0][1]
        return symbols.node(affine, self.constant, *(part for term in terms for part in term))

    def divided(self, divisor: int) -> Linear:
        return Linear({n: c // divisor for n, c in self.terms.items()}, self.constant // divisor)

    def common_factor(self, *others: int) -> int:
        """The greatest factor of its coefficients and other numbers, with the first one's sign."""
        common = math.gcd(*self.terms.values(), *others)
        return common if self.terms[min(self.terms)] > 0 else -common


def affine(constant: int, *rest: int) -> int:
    return constant + sum(map(operator.mul, rest[::2], rest[1::2]))


def product(*factors: int) -> int:
    return math.prod(factors)


def _symbols_of(a: Any, b: Any) -> Symbols:
    size: Size = a if type(a) is Size else b
    return size.symbols


def _add(a: Any, b: Any) -> Any:
    (terms, constant), other = Linear.of(a), Linear.of(b)
    for number, coefficient in other.terms.items():
        terms[number] = terms.get(number, 0) + coefficient
    return Linear(terms, constant + other.constant).built(_symbols_of(a, b))


def _factors(value: Any) -> tuple[int, list[Size]]:
    """A number as a constant times some sizes. A sum stays one factor, so nothing can blow up."""
    if type(value) is not Size:
        return value, []
    linear = Linear.of(value)
    common = linear.common_factor(linear.constant)
    core = linear.divided(common).built(value.symbols)
    return common, list(core.operands) if core.function is product else [core]


def _multiplied(constant: int, factors: list[Size]) -> Any:
    if not factors:
        return constant
    symbols, factors = factors[0].symbols, sorted(factors, key=lambda factor: factor.number)
    terms, rest = Linear.of(symbols.node(product, *factors) if factors[1:] else factors[0])
    return Linear({n: c * constant for n, c in terms.items()}, rest * constant).built(symbols)


def _multiply(a: Any, b: Any) -> Any:
    (first, own), (second, others) = _factors(a), _factors(b)
    return _multiplied(first * second, own + others)


def _floor_divide(a: Any, b: Any) -> Any:
    if type(b) is not Size:
        return _divide_by_constant(a, b) if b > 0 else -a // -b if b else 1 // b
    (above, own), (below, others), left = _factors(a), _factors(b), []
    for factor in others:
        if (place := next((i for i, mine in enumerate(own) if mine is factor), None)) is None:
            left.append(factor)
        else:
            del own[place]
    dividend, divisor = _multiplied(above, own), _multiplied(below, left)
    return call(operator.floordiv, dividend, divisor) if left else dividend // divisor


def _divide_by_constant(a: Size, divisor: int) -> Any:
    (terms, constant), symbols = Linear.of(a), a.symbols
    whole = Linear({n: c for n, c in terms.items() if not c % divisor}, constant).divided(divisor)
    rest = Linear({n: c for n, c in terms.items() if c % divisor}, constant % divisor)
    if not rest.terms:
        return whole.built(symbols)
    if (common := rest.common_factor(divisor)) < 0:
        return whole.built(symbols) - (divisor - 1 - rest.built(symbols)) // divisor
    (terms, constant), divisor = (rest := rest.divided(common)), divisor // common
    inner = symbols.sizes[min(terms)]
    is_nested = inner.function is operator.floordiv and type(inner.operands[1]) is int
    if is_nested and terms == {inner.number: 1}:  # as after several strided layers
        dividend, first = inner.operands
        return whole.built(symbols) + (dividend + constant * first) // (first * divisor)
    return whole.built(symbols) + call(operator.floordiv, rest.built(symbols), divisor)


class Size:
    """A number that each run works out from its symbols: `function(*operands)`."""

    __slots__ = ("function", "kind", "number", "operands", "symbols")
    __array_priority__ = 1  # so that NumPy leaves arithmetic to the reflected methods

    def __init__(
        self,
        symbols: Symbols,
        number: int,
        function: Callable[..., Any],
        operands: tuple[Any, ...],
        kind: type,
    ) -> None:
        self.symbols, self.number = symbols, number
        self.function, self.operands, self.kind = function, operands, kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` take it for the int or the float that it stands for."""
        return self.kind

    __add__, __radd__ = _arithmetic("add", _add)
    __sub__, __rsub__ = _arithmetic("sub", lambda a, b: a + b * -1)
    __mul__, __rmul__ = _arithmetic("mul", _multiply)
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv", _floor_divide)
    __mod__, __rmod__ = _arithmetic("mod", lambda a, b: a - a // b * b)
    __truediv__, __rtruediv__ = _arithmetic("truediv", kind=float)
    __and__, __rand__ = _arithmetic("and_")
    __or__, __ror__ = _arithmetic("or_")
    __xor__, __rxor__ = _arithmetic("xor")
    __lshift__, __rlshift__ = _arithmetic("lshift")
    __rshift__, __rrshift__ = _arithmetic("rshift")

    __eq__ = _comparison("eq")
    __ge__, __gt__ = _comparison("ge"), _comparison("gt", margin=1)
    __le__, __lt__ = _comparison("le", sign=-1), _comparison("lt", sign=-1, margin=1)

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __floor__(self) -> Any:
        return self if self.kind is int else call(math.floor, self)

    def __ceil__(self) -> Any:
        return self if self.kind is int else call(math.ceil, self)

    # The rest needs the number itself, so what follows is only good for that number.

    def pinned(self) -> Any:
        return oracle.get().pin(self)

    def __index__(self) -> int:
        return operator.index(self.pinned())

    def __int__(self) -> int:
        return int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __pow__(self, exponent: Any) -> Any:
        return self.pinned() ** exponent

    def __rpow__(self, base: Any) -> Any:
        return base ** self.pinned()

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.pinned(), digits)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.pinned(), dtype)

    def bit_length(self) -> int:
        return int(self).bit_length()

    def __format__(self, style: str) -> str:
        """The number in the open trace, for the message of an error."""
        return format(self._shown(), style)

    def __repr__(self) -> str:
        return str(self._shown())

    def _shown(self) -> Any:
        trace = oracle.get(None)
        return f"size{self.number}" if trace is None else trace.value(self)


def is_size(value: object) -> TypeGuard[int]:
    """Whether a value is a symbolic integer."""
    return type(value) is Size and value.kind is int


def is_same(a: Any, b: Any) -> bool:
    """Whether two numbers are equal in every run. Unlike `==`, it leaves no guard."""
    return a is b if _has_size(a, b) else bool(a == b)


def is_same_shape(a: Iterable[Any], b: Iterable[Any]) -> bool:
    return [*map(identity, a)] == [*map(identity, b)]


def real(number: float) -> float:
    """`float` that leaves no guard."""
    return call(float, number, kind=float)


def lesser(a: N, b: N) -> N:
    """`min` that leaves no guard."""
    return _extreme(min, a, b) if _has_size(a, b) else min(a, b)


def greater(a: N, b: N) -> N:
    """`max` that leaves no guard."""
    return _extreme(max, a, b) if _has_size(a, b) else max(a, b)


def _has_size(a: object, b: object) -> bool:
    return type(a) is Size or type(b) is Size


def _extreme(choose: Callable[[Any, Any], Any], a: N, b: N) -> N:
    difference: Any = a - b
    if type(difference) is Size:
        return cast(N, call(choose, a, b, kind=difference.kind))
    return a if choose(difference, 0) == difference else b
