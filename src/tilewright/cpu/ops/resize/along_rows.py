"""The pass along the fastest axis: each vector of its result picks its taps' lanes by a table.

A vector is the sum of some steps. A step loads a window of the row, one or two registers wide, and
permutes it once for each of a few terms. Where taps lie too far apart for that, a step is a gather.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.cpu.machine import rates
from tilewright.cpu.ops.resize.elements import write
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box
from tilewright.kernels.resize import Taps
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel, Variable, nested
from tilewright.language.lanes import gather, permute, permuted_vectors
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, DType
from tilewright.language.target import Target
from tilewright.language.values import Int, Value, ceil_div, fma, maximum, minimum, select
from tilewright.operations.intake import Array

_ROWS = 4  # that share each load of the tables
_TERMS = (1, 2, 4)
_SAMPLED_TAPS = 1 << 13  # enough to tell which shape of step suits a row


class Step(NamedTuple):
    """The shape of every step of a pass."""

    registers: int  # in a window; 0 for a gather
    terms: int

    def cycles(self, lanes: int) -> float:
        picking = 2 * rates.FMA if self.registers else lanes * rates.SPLIT_LOAD
        return 1 + self.registers * rates.SPLIT_LOAD + self.terms * picking


class _Windows(NamedTuple):
    """The place of each tap among windows that tile the sources of each vector."""

    vectors: Array
    lanes: Array
    sources: Array
    weights: Array
    bases: Array  # the first source in its window
    ranks: Array  # among the taps of its lane in that window
    numbers: Array  # of its window

    @classmethod
    def of(cls, taps: Taps, lanes: int, width: int) -> _Windows:
        """Vectors follow each other, but the last overlaps the one before. Width 0 has no end."""
        count, size = ceil_div(taps.shape[0], lanes), taps.shape[0]
        whole, tail = np.searchsorted(taps.targets, [(count - 1) * lanes, size - lanes])
        chosen = np.r_[:whole, tail : len(taps.targets)]
        places, sources = taps.targets[chosen], taps.sources[chosen]
        places[whole:] += count * lanes - size
        vectors = places // lanes
        firsts = np.full(count, taps.shape[1])
        np.minimum.at(firsts, vectors, sources)
        width = width or taps.shape[1]
        bases = sources - (sources - firsts[vectors]) % width
        order = np.arange(len(chosen))
        is_first = (np.diff(places, prepend=-1) != 0) | (np.diff(bases, prepend=-1) != 0)
        ranks = order - np.maximum.accumulate(order * is_first)
        _, numbers = np.unique(vectors * taps.shape[1] + bases, return_inverse=True)
        return cls(vectors, places % lanes, sources, taps.weights[chosen], bases, ranks, numbers)

    def steps(self, terms: int) -> Array:
        """The number of steps in each window."""
        counts = np.zeros(self.numbers.max(initial=-1) + 1, np.int64)
        np.maximum.at(counts, self.numbers, self.ranks // terms + 1)
        return counts


def best_step(taps: Taps, lanes: int, target: Target, dtype: DType) -> tuple[Step, float]:
    """The quickest shape of step, and its cycles for each vector of the result."""
    if len(taps.targets) > _SAMPLED_TAPS:
        size = min(taps.shape[0], max(4 * lanes, int(taps.targets[_SAMPLED_TAPS])))
        stop = np.searchsorted(taps.targets, size)
        taps = Taps(
            taps.targets[:stop], taps.sources[:stop], taps.weights[:stop], (size, taps.shape[1])
        )
    cycles, vectors = {}, ceil_div(taps.shape[0], lanes)
    for registers in range(permuted_vectors(target) + 1):
        windows = _Windows.of(taps, lanes, registers * target.lanes(dtype))
        for terms in _TERMS if registers else (1,):
            step = Step(registers, terms)
            cycles[step] = float(windows.steps(terms).sum()) * step.cycles(lanes) / vectors
    return min(cycles.items(), key=lambda item: item[1])


class Tables(NamedTuple):
    starts: Pointer  # the first step of each vector
    bases: Pointer  # where each step's window starts in the row
    picks: Pointer  # [step, term, word of a register], negative for a lane with no tap
    weights: Pointer | None  # [step, term, lane]; None where elements are only copied
    step: Step

    @classmethod
    def of(cls, program: Program, taps: Taps, step: Step, lanes: int, dtype: DType) -> Tables:
        register, words = program.target.lanes(dtype), dtype.itemsize // I32.itemsize
        windows = _Windows.of(taps, lanes, step.registers * register)
        counts = windows.steps(step.terms)
        steps = (counts.cumsum() - counts)[windows.numbers] + windows.ranks // step.terms
        place, total = (steps, windows.ranks % step.terms, windows.lanes), counts.sum()
        vectors, bases = np.zeros((2, total), np.int64)
        vectors[steps], bases[steps] = windows.vectors, windows.bases
        picks = np.full((total, step.terms, register, words), -1, np.int32)
        picks[place] = (windows.sources - windows.bases)[:, None] * words + np.arange(words)
        weights = np.zeros((total, step.terms, register), dtype)
        weights[place] = windows.weights
        return cls(
            program.table(np.searchsorted(vectors, np.arange(ceil_div(taps.shape[0], lanes) + 1))),
            program.table(bases),
            program.constants(picks, I32),
            program.constants(weights, dtype) if dtype.kind == "f" else None,
            Step(*map(Fixed, step)),
        )


class AlongRows(NamedTuple):
    """The source is scratch, since a window may hang over the end of its row."""

    source: View
    target: View
    tables: Tables
    lanes: int  # of a vector of the result; no row is shorter

    def emit(self, k: Kernel, box: Box) -> None:
        *outer, (top, bottom), columns = ((s, s + e) for s, e in zip(*box, strict=True))
        grouped = top + (box.extent[-2] & -_ROWS)
        with nested(k.loop(*bounds) for bounds in outer) as index:
            for rows, begin, end in ((_ROWS, top, grouped), (1, grouped, bottom)):
                with k.loop(begin, end, rows) as row:
                    self._fill_rows(k, [(*index, row + i) for i in range(rows)], *columns)

    def _fill_rows(self, k: Kernel, rows: Sequence[Sequence[Int]], left: Int, right: Int) -> None:
        sources, targets = ([view.at(*row) for row in rows] for view in (self.source, self.target))
        starts, last = self.tables.starts, right - self.lanes
        with k.loop(left, right, self.lanes) as start:
            sums = [Variable(k.zeros(self.source.base.dtype)) for _ in rows]
            vector = start // self.lanes
            with k.loop(starts[vector], starts[vector + 1]) as step:
                self._add_step(k, step, sources, sums)
            offset = minimum(start, last) * self.target.strides[-1]
            for target, total in zip(targets, sums, strict=True):
                write(self.target, target + offset, total.value.shuffle(range(self.lanes)))

    def _add_step(
        self, k: Kernel, step: Value, sources: Sequence[Pointer], sums: Sequence[Variable]
    ) -> None:
        tables, dtype = self.tables, self.source.base.dtype
        (registers, terms), lanes, words = tables.step, k.lanes(dtype), k.lanes(I32)
        base = tables.bases[step]
        windows = [
            [(source + base + i * lanes).load(lanes) for i in range(registers)]
            for source in sources
        ]
        for term in (step * terms + number for number in range(terms)):
            picks = (tables.picks + term * words).load(words)
            offsets = picks.shuffle(range(0, words, words // lanes)) >> (words // lanes - 1)
            has_tap = picks.bitcast(np.dtype(f"i{dtype.itemsize}")) >= 0
            weights = (tables.weights + term * lanes).load(lanes) if tables.weights else None
            for source, window, total in zip(sources, windows, sums, strict=True):
                picked = (
                    permute(window, picks) if window else gather(source + base, maximum(offsets, 0))
                )
                if weights is None:
                    total.value = select(has_tap, picked, total.value)
                else:
                    total.value = fma(select(has_tap, picked, 0), weights, total.value)
