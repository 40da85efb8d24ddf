"""A filter as data: the calls of `conv` and `pool` that compute it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tilewright.lazy import lazy
from tilewright.operations.elements import FLOAT32
from tilewright.operations.intake import Array
from tilewright.operations.layouts import MOST_WINDOWS
from tilewright.operations.promotion import fits_float32
from tilewright.operations.specs import Shape
from tilewright.operations.windows import Pads

# A larger window takes longer to build and to factor than a further pass does.
MOST_WEIGHTS = 40_000


class Line(NamedTuple):
    """A window along one axis: one of SciPy's one-dimensional passes."""

    axis: int
    padding: tuple[int, int]
    mode: str
    weights: Array | None = None  # None in a pooling

    @property
    def taps(self) -> int:
        return sum(self.padding) + 1


@dataclass(frozen=True, eq=False)
class Pass:
    """One call of `conv` or `pool`, whose result has the shape of its input."""

    kind: str  # "conv", or a kind of pooling
    widths: Pads
    mode: str
    weights: Array | None = None  # in float64

    @lazy
    def size(self) -> Shape:
        return tuple(sum(pair) + 1 for pair in self.widths)

    @lazy
    def padding(self) -> Any:
        """The widths, without pairs if possible, since a repeated call then takes the shortcut."""
        is_even = all(before == after for before, after in self.widths)
        return tuple(before for before, _ in self.widths) if is_even else self.widths

    @lazy
    def float32_weights(self) -> Array:
        with np.errstate(under="ignore"):
            return np.asarray(self.weights, FLOAT32)


@dataclass(frozen=True, eq=False)
class Recipe:
    """A filter: the sum of some terms, each a chain of passes. With no term, it copies."""

    terms: Sequence[Sequence[Pass]]

    @lazy
    def selects(self) -> bool:
        """Whether each result is one of the input's elements or the constant."""
        return all(step.kind in ("min", "max") for term in self.terms for step in term)

    @lazy
    def reads_cval(self) -> bool:
        return any(step.mode == "zeros" for term in self.terms for step in term)

    @lazy
    def gain(self) -> float:
        """A bound on the magnitudes of the sums, for data of magnitude 1."""
        with np.errstate(over="ignore"):
            return sum(math.prod(float(abs(w).sum()) for w in _windows(t)) for t in self.terms)

    @lazy
    def is_whole(self) -> bool:
        """Whether whole numbers give whole results."""
        windows = (step.weights for term in self.terms for step in term)
        return all(w is not None and np.array_equal(w, np.rint(w)) for w in windows)

    @lazy
    def fits_float32(self) -> bool:
        """Whether every window is within the range of float32."""
        windows = (w for term in self.terms for w in _windows(term))
        return all(fits_float32(np.max(abs(w), initial=0, where=np.isfinite(w))) for w in windows)


def chain(kind: str, lines: Iterable[Line], rank: int, has_cval: bool) -> list[Pass]:
    """The fewest passes that equal the lines, applied in their order."""
    groups: list[list[Line]] = []
    for line in lines:
        if groups and _may_join(groups[-1], line, has_cval):
            groups[-1].append(line)
        else:
            groups.append([line])
    return [joined(kind, group, rank) for group in groups]


def joined(kind: str, lines: Sequence[Line], rank: int) -> Pass:
    """The pass whose window is the outer product of some lines of one mode."""
    widths = [(0, 0)] * rank
    factors = []
    for line in lines:
        widths[line.axis] = line.padding
        if line.weights is not None:
            factors.append(line.weights.reshape([-1 if i == line.axis else 1 for i in range(rank)]))
    weights = reduce(np.multiply, factors) if factors else None
    return Pass(kind, tuple(widths), lines[0].mode, weights)


def _may_join(group: list[Line], line: Line, has_cval: bool) -> bool:
    if len(group) == MOST_WINDOWS or line.mode != group[0].mode:
        return False
    if line.weights is None:
        return True
    earlier = _windows(group)
    # SciPy pads each pass anew. Padding once is the same only if the earlier ones keep a constant.
    if has_cval and line.mode == "zeros" and any(abs(w.sum() - 1) > 1e-15 for w in earlier):
        return False
    factors = [*earlier, line.weights]
    smallest = math.prod(np.min(abs(w), initial=1, where=w != 0) for w in factors)
    is_normal = smallest >= np.finfo(FLOAT32).smallest_normal  # or it would be no outer product
    return bool(is_normal) and math.prod(map(len, factors)) <= MOST_WEIGHTS


def _windows(steps: Iterable[Line | Pass]) -> list[Array]:
    return [step.weights for step in steps if step.weights is not None]
