"""The matrices of Winograd's method along one axis.

For a tile of cells, targets = results @ ((data @ sources) * (filters @ weights)). A dense window is
one Toom-Cook product. A strided one, or the phases of an adjoint, are several dense pieces whose
matrices stack, and a dilated one is dense on every `spacing`-th element. Transposing `results`
and `filters` gives the gradient of the weights, so one scheme serves all three directions.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from math import gcd, sqrt
from typing import NamedTuple

import numpy as np

from tilewright.kernels.grids import even_step
from tilewright.kernels.windows import Axis
from tilewright.operations.intake import Array
from tilewright.symbolic.traces import pinned

# By their number; infinity is one more. Pairs of opposite sign share half of each transform.
_POINTS = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 2),
    6: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2),
    7: (0, 5 / 8, -5 / 8, 5 / 4, -5 / 4, 3),
    8: (0, 1 / 2, -1 / 2, 1, -1, 2, -2),
}


class Piece(NamedTuple):
    """Taps that read consecutive cells' sources, from `first` on."""

    phase: int
    first: int
    weights: tuple[int, ...]


class Matrices(NamedTuple):
    data: Array  # points x span
    filters: Array  # points x window
    results: Array  # targets x points


@dataclass(frozen=True)
class Scheme:
    cells: int
    down: int
    up: int
    window: int
    pieces: tuple[Piece, ...]

    @property
    def points(self) -> int:
        return sum(self.cells + len(piece.weights) - 1 for piece in self.pieces)

    @property
    def span(self) -> int:
        return 1 + max(p.first + (self.cells + len(p.weights) - 2) * self.down for p in self.pieces)

    @property
    def targets(self) -> int:
        return self.cells * self.up

    @property
    def matrices(self) -> Matrices:
        return _stacked(self)

    @property
    def reads(self) -> Array:
        """[target, source]: 1 where the target's window lies on the source."""
        reads = np.zeros((self.targets, self.span))
        for (phase, first, weights), cell in product(self.pieces, range(self.cells)):
            start = first + cell * self.down
            reads[phase + cell * self.up, start : start + len(weights) * self.down : self.down] = 1
        return reads

    @property
    def noise(self) -> Array:
        """[target, source]: the variance of the target's rounding error that comes from the source.

        In a direct sum it would equal `reads`.
        """
        data, filters, results = (np.square(matrix) for matrix in self.matrices)
        noise: Array = results * filters.sum(axis=1) @ data
        return noise

    @property
    def error_growth(self) -> float:
        """How much larger the rounding error of the products is than in a direct sum."""
        return sqrt(self.noise.sum() / (self.cells * sum(len(p.weights) for p in self.pieces)))

    def __str__(self) -> str:
        is_cut = len(self.pieces) > self.down * self.up
        return f"F({self.targets},{self.window})" + is_cut * f" in {len(self.pieces)} pieces"


def spacing(axis: Axis) -> int:
    """The distance between the cells of a tile, and between its sources."""
    is_dense = axis.down == axis.up == 1
    return (is_dense and gcd(*(offset - axis.offsets[0] for offset in axis.offsets))) or 1


def make_scheme(axis: Axis, cells: int, most_points: int) -> Scheme:
    """Windows are cut into pieces that need at most `most_points` each."""
    pieces, low, apart = [], axis.offsets[0], spacing(axis)
    for phase, taps in enumerate(axis.phases):
        runs: dict[int, tuple[int, list[int]]] = {}  # by the position that would extend them
        for offset, weight in zip(*taps, strict=True):
            position = (offset - low) // apart
            first, weights = runs.pop(position, (position, []))
            runs[position + axis.down] = (first, [*weights, weight])
        for first, weights in sorted(runs.values()):
            length = even_step(len(weights), most_points + 1 - cells)
            for i in range(0, len(weights), length):
                pieces.append(Piece(phase, first + i * axis.down, tuple(weights[i : i + length])))
    # It is a key of a cache, which outlives any trace.
    return pinned(Scheme(cells, axis.down, axis.up, axis.window, tuple(pieces)))


@lru_cache(maxsize=256)
def _stacked(scheme: Scheme) -> Matrices:
    data, filters = np.zeros((scheme.points, scheme.span)), np.zeros((scheme.points, scheme.window))
    results, done = np.zeros((scheme.targets, scheme.points)), 0
    for phase, first, weights in scheme.pieces:
        part = _toom_cook(scheme.cells, len(weights))
        count = len(part.data)
        points = slice(done, done := done + count)
        data[points, first : first + count * scheme.down : scheme.down] = part.data
        filters[points, list(weights)] = part.filters
        results[phase :: scheme.up, points] = part.results
    return Matrices(data, filters, results)


def _toom_cook(cells: int, taps: int) -> Matrices:
    """The transpose of multiplying two polynomials by evaluation and interpolation."""
    count = cells + taps - 1
    if taps == 1:
        return Matrices(np.eye(count), np.ones((count, 1)), np.eye(count))
    if cells == 1:
        return Matrices(np.eye(count), np.eye(count), np.ones((1, count)))
    points = [float(point) for point in _POINTS[count]]

    def evaluation(terms: int) -> Array:
        return np.array([*([p**i for i in range(terms)] for p in points), np.eye(terms)[-1]])

    # Row i is Lagrange's polynomial for point i, whose divisor moves to the filters.
    data, divisors = np.zeros((count, count)), np.ones((count, 1))
    for i in range(count):
        others, polynomial = points[:i] + points[i + 1 :], [1.0]
        for root in others:
            polynomial = [
                a - root * b for a, b in zip([0, *polynomial], [*polynomial, 0], strict=True)
            ]
            divisors[i] *= points[i] - root if i < len(points) else 1
        data[i, : len(polynomial)] = polynomial
    return Matrices(data, evaluation(taps) / divisors, evaluation(cells).T)
