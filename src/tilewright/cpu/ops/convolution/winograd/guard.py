"""Finds the targets of a box that Winograd's method would not get right, before it runs.

A transform spreads the rounding error of every source of a tile over all its targets. A target
passes if that error is small beside its own products. Both are estimated from two norms over the
channels of each source pixel, weighted by the `Profile` of the filters:

    error    = rounding * unevenness * sqrt(noise matrix @ (L2 ** 2 + coherence * L1 ** 2))
    products = window's L1 - sqrt(dead weights) * window's L2

The second term is the most data that can lie under a filter's dead weights, by Cauchy-Schwarz. NaN
and infinity fail the comparison. No verdict depends on the box, so none depends on the threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import prod
from operator import mul, or_
from typing import Any, NamedTuple

from tilewright.cpu.blocks.transfer import clear
from tilewright.cpu.gemm.panels import padded_pitch
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import N, X, Z
from tilewright.cpu.ops.convolution.winograd.errors import error_in_tolerances
from tilewright.cpu.ops.convolution.winograd.profile import Profile
from tilewright.cpu.ops.convolution.winograd.reader import Reader
from tilewright.cpu.ops.convolution.winograd.schemes import Scheme
from tilewright.cpu.ops.convolution.winograd.tiles import Tiling, Walk
from tilewright.cpu.ops.convolution.winograd.transforms import strided, temporary, transform
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid, round_up
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import any_lane, lane_totals
from tilewright.language.maths import sqrt
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE, I64
from tilewright.language.values import Int, Number, Value, ceil_div, fma, minimum, select
from tilewright.operations.specs import dense_strides

_DEVIATIONS = 8  # of the estimated error, that must fit in the tolerance
_UNLUCKY = 4  # any few terms may fall on weights that are small by chance, so these count as dead
_NORMS = 2
_AHEAD = 12  # the prefetch distance, in pixels


class Guard(NamedTuple):
    schemes: tuple[Scheme, ...]
    profile: Profile
    inputs: Int
    walk: Walk
    sizes: tuple[Int, ...]  # the extents of the whole target
    pixels_size: Int
    rounding: Number  # the worst error of a point over its size, in units of the tolerance
    pixels: View  # [n, z, y, x, norm] over the box's sources, with zeros beyond them
    norms: View  # [norm, source, tile]
    room: View  # [axis, tile]: how many of a tile's targets lie in the box
    verdicts: View  # [target, tile]: 1 for a failure
    failures: Pointer  # [tile]: their count
    kept: Pointer  # [tile]: nonzero unless most of it fails, and it is not worth transforming
    failed: View  # [n, z, y, x]: nonzero for the box's targets that must be summed directly

    @staticmethod
    def cycles(tiling: Tiling) -> float:
        p, sources = tiling.problem, prod(scheme.span for scheme in tiling.schemes)
        norms = p.source_pixels * (rates.COPY * ceil_div(p.inputs, p.lanes) + rates.HORIZONTAL)
        return p.groups * (norms + _NORMS * rates.PARTIAL_SUM * tiling.tiles * sources)

    @staticmethod
    def failing_share(tiling: Tiling) -> float:
        """The share of targets that fail on rectified normal data, where sums have few terms."""
        p = tiling.problem
        terms = p.inputs * prod(axis.taps for axis in p.axes) / p.phases
        return min(1.0, (15 + 2.5 * tiling.error_growth) / terms) ** 5  # fitted

    @classmethod
    def of(
        cls, program: Program, tiling: Tiling, grid: Grid, profile: Profile, roundings: int
    ) -> Guard:
        p, schemes = tiling.problem, tiling.schemes
        tiles = round_up(tiling.count(grid.steps), p.lanes)
        pitch = padded_pitch(tiles, p.dtype)
        sources, targets = (prod(s.span for s in schemes), prod(s.targets for s in schemes))
        reaches: list[Any] = [a.windows.extent(n) for a, n in zip(p.axes, grid.steps, strict=True)]
        pixels = (reaches[N], *(n + 1 for n in reaches[Z:X]), reaches[X] + p.lanes, _NORMS)
        failed = tuple(map(mul, grid.steps, (axis.up for axis in p.axes)))

        def scratch(shape: Sequence[int]) -> View:
            *strides, _ = dense_strides(shape, range(len(shape)))
            return View(
                program.local(p.dtype, round_up(prod(shape), p.lanes)), (*strides, Fixed(1))
            )

        return cls(
            schemes=schemes,
            profile=profile,
            inputs=Fixed(p.inputs),
            walk=tiling.walk,
            sizes=tuple(axis.targets for axis in p.axes),
            pixels_size=round_up(prod(pixels), p.lanes),
            rounding=_DEVIATIONS * error_in_tolerances(roundings),
            pixels=scratch(pixels),
            norms=scratch((_NORMS, sources, pitch)),
            room=scratch((len(schemes), tiles)),
            verdicts=scratch((targets, pitch)),
            failures=program.local(p.dtype, tiles),
            kept=program.local(BYTE, tiles),
            failed=scratch(failed),
        )

    def check(self, k: Kernel, reader: Reader, box: Box, cells: View, group: Int) -> Value:
        """Fill `kept`, and tell whether any target fails. Only then is `failed` filled."""
        profile, has_failures = self.profile.of_group(group), k.variable(0)
        with k.outlined():
            self._take_norms(k, reader, box, cells, profile)
        with k.outlined():
            tiles = self._gather(k, reader, box)
            with k.loop(0, tiles, k.lanes(self.failures.dtype)) as first:
                has_failures.value |= self._judge(k, profile, first, tiles - first).cast(I64)
            with k.when(has_failures.value > 0):
                self._mark(k, box)
        return has_failures.value > 0

    def _take_norms(
        self, k: Kernel, reader: Reader, box: Box, cells: View, profile: Profile
    ) -> None:
        """Fill `pixels`, for as many neighbours at a time as give one vector of norms."""
        dtype = self.failures.dtype
        lanes, zeros = k.lanes(dtype), k.zeros(dtype)
        neighbours = k.vector([lane // _NORMS for lane in range(lanes)], dtype)
        (front, back), (top, bottom), (left, right) = reader.data_ranges(box)
        clear(k, self.pixels.base, self.pixels_size)
        with (
            k.loop(box.extent[N]) as n,
            k.loop(front, back) as z,
            k.loop(top, bottom) as y,
            k.loop(left, right, lanes // _NORMS) as x,
        ):
            places = [
                reader.pixel(cells, n, (z, y, minimum(x + i, right - 1)))
                for i in range(lanes // _NORMS)
            ]
            sums = [(k.variable(zeros), k.variable(zeros)) for _ in places]
            for c, count in k.whole_strips(self.inputs, lanes):
                gain, noise_gain = ((gains + c).load(lanes) for gains in profile[:2])
                for place, (l1, l2) in zip(places, sums, strict=True):
                    data = (place + c).load(lanes, count)
                    (place + (c + _AHEAD * reader.strides[-1])).prefetch()
                    noise = data * noise_gain
                    l1.value = fma(abs(data), gain, l1.value)
                    l2.value = fma(noise, noise, l2.value)
            norms = lane_totals([norm.value for pair in sums for norm in pair])
            self.pixels.at(n, z, y, x).store(select(neighbours < (right - x).cast(dtype), norms, 0))

    def _gather(self, k: Kernel, reader: Reader, box: Box) -> Value:
        """Lay the tiles' norms side by side, so that a vector spans tiles. Returns their number."""
        spans, tiles, reaches = [s.span for s in self.schemes], k.variable(0), reader.reaches(box)
        with self.walk.tiles(k, box) as (number, cell):

            def position(axis: int, i: Int) -> Int:
                first = cell[Z + axis] * self.schemes[axis].down
                return minimum(first + i * self.walk.spacings[axis], reaches[axis])

            columns = [position(2, i) * _NORMS for i in range(spans[2])]
            with k.loops(*spans[:2]) as (i, j):
                row = self.pixels.at(cell[N], position(0, i), position(1, j))
                norms = self.norms.shifted(0, (i * spans[1] + j) * spans[2], number)
                for (source, column), norm in product(enumerate(columns), range(_NORMS)):
                    norms.at(norm, source).store(row[column + norm])
            for axis, count in enumerate(self._targets_in_box(box, cell)):
                self.room.at(axis, number).store(k.real(count, self.failures.dtype))
            self.kept[number], tiles.value = 1, number + 1
        return tiles.value

    def _judge(self, k: Kernel, profile: Profile, first: Value, count: Value) -> Value:
        """Give the verdicts on a vector of tiles, and tell whether the first `count` have one."""
        dtype, schemes = self.failures.dtype, self.schemes
        lanes, zeros = k.lanes(dtype), k.zeros(dtype)
        spans, targets = [s.span for s in schemes], [s.targets for s in schemes]
        rounding = k.real(self.rounding, dtype)
        l1, l2 = (
            strided(View(self.norms.at(norm, 0, first), self.norms.strides[1:]), spans)
            for norm in range(_NORMS)
        )
        energies, floor = temporary(k, dtype, spans), profile.least[0] / rounding
        with k.loops(*spans) as source:
            total, squares = (norm.at(*source).load(lanes) for norm in (l1, l2))
            squares += select(total > 0, floor * floor, 0)
            energies.at(*source).store(fma(total * profile.coherence[0], total, squares))
        noise = transform(k, dict(enumerate(s.noise for s in schemes)), energies, spans)
        reads = dict(enumerate(s.reads for s in schemes))
        l1, l2 = (transform(k, reads, norm, spans) for norm in (l1, l2))

        scale, dead = rounding * profile.unevenness[0], profile.dead[0] + _UNLUCKY
        verdicts = strided(self.verdicts.shifted(0, first), targets)
        room = [self.room.at(axis, first).load(lanes) for axis in range(len(schemes))]
        failures = k.variable(zeros)
        with k.loops(*targets) as target:
            error = scale * sqrt(noise.at(*target).load(lanes))
            products = l1.at(*target).load(lanes) - sqrt(dead * l2.at(*target).load(lanes))
            is_outside = reduce(
                or_, (n <= i.cast(dtype) for i, n in zip(target, room, strict=True))
            )
            verdict = select((error <= products) | is_outside, zeros, 1)
            verdicts.at(*target).store(verdict)
            failures.value += verdict
        (self.failures + first).store(failures.value)
        return any_lane((failures.value > 0) & k.first_lanes(lanes, count))

    def _mark(self, k: Kernel, box: Box) -> None:
        verdicts = strided(self.verdicts, [s.targets for s in self.schemes])
        clear(k, self.failed.base, box.extent[N] * self.failed.strides[N])
        with self.walk.tiles(k, box) as (number, cell), k.when(self.failures[number] > 0):
            counts = self._targets_in_box(box, cell)
            is_kept = 2 * self.failures[number] <= k.real(prod(counts), self.failures.dtype)
            self.kept[number] = is_kept.cast(BYTE)
            with k.loops(*counts) as target:
                columns = zip(cell[Z:], self.schemes, target, self.walk.spacings, strict=True)
                index = (c * scheme.up + i * apart for c, scheme, i, apart in columns)
                verdict = select(is_kept, verdicts.at(*target)[number], 1)
                self.failed.at(cell[N], *index).store(verdict)

    def _targets_in_box(self, box: Box, cell: Sequence[Value]) -> list[Int]:
        """How many targets the tile that starts at a cell has along z, y and x."""
        ups = [1, *(scheme.up for scheme in self.schemes)]
        extents = box.scaled(ups, self.sizes).extent[Z:]
        columns = zip(extents, cell[Z:], self.schemes, self.walk.spacings, strict=True)
        return [minimum(ceil_div(n - c * s.up, apart), s.targets) for n, c, s, apart in columns]
