"""How evenly a group's filters spread their weight, which tells the guard how far to trust them.

The magnitudes are modelled as a size for each filter, times a gain for each input, times numbers of
about 1. Whatever departs from that, such as a dead tap or an input that one filter ignores, makes
the guard stricter. Here a window is the taps of one filter on one input.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf, prod
from operator import add
from typing import NamedTuple

import numpy as np

from tilewright.cpu.blocks.transfer import clear
from tilewright.cpu.gemm.accuracy import least_magnitude
from tilewright.cpu.gemm.packing import PanelPacker
from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, round_up
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import fold
from tilewright.language.maths import is_whole, sqrt
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.values import Int, Value, ceil_div, fma, maximum, minimum, select

# Weights are dead below these shares: a tap of its window's mean, and a window of the model's.
_DEAD_TAP, _DEAD_WINDOW = 0.01, 0.2
_RMS_OVER_MEAN = 1.25  # of the magnitudes of normal numbers
# Products of one sign pile up, and each partial sum rounds. A share of the squared L1 norm stands
# for this: all of it under a filter of one sign, and at least what data matching a filter needs.
_LEAST_COHERENCE = 1 / 16
_SCALARS = 4


class _Totals(NamedTuple):
    """What is measured of each filter of a piece. Here a tap is summed over the inputs."""

    weakest_tap: Value
    rms_tap: Value
    dead_taps: Value  # counted input by input
    signed: Value  # the sum of the magnitudes of the taps, when they are summed with their signs


_TOTALS = len(_Totals._fields)


class Profile(NamedTuple):
    """What the guard knows of the weights. The gains are padded with zeros to whole vectors."""

    gains: Pointer  # [input]: the weight that most filters give it, over their size
    noise_gains: Pointer  # [input]: the root mean square of the same over all filters
    unevenness: Pointer  # the worst filter's noise over its usual weight; infinity rules out all
    dead: Pointer  # the most dead weights that one filter has
    coherence: Pointer  # how far the rounding error follows the data's L1 norm
    least: Pointer  # the size of data below which products or squares may underflow
    pitch: Int  # from one group's numbers to the next's

    @staticmethod
    def size(problem: Problem) -> int:
        return problem.groups * (2 * round_up(problem.inputs, problem.lanes) + _SCALARS)

    @classmethod
    def at(cls, base: Pointer, problem: Problem) -> Profile:
        pitch = cls.size(problem) // problem.groups
        gains = (pitch - _SCALARS) // 2
        unevenness, dead, coherence, least = (base + 2 * gains + n for n in range(_SCALARS))
        return cls(base, base + gains, unevenness, dead, coherence, least, pitch)

    def of_group(self, group: Int) -> Profile:
        moved = {name: getattr(self, name) + group * self.pitch for name in self._fields[:-1]}
        return self._replace(**moved)


class Profiler(NamedTuple):
    """Measures each piece of the weights while it is packed, and then each group as a whole."""

    windows: View  # [panel, input, output]: the sum of the magnitudes of the taps
    totals: View  # [panel, piece, total, output]
    inverses: Pointer  # of a piece's windows, and later of a group's filters
    inputs: Int
    outputs: Int
    piece_inputs: Int
    width: int
    taps: int

    @classmethod
    def of(cls, program: Program, problem: Problem, packer: PanelPacker) -> Profiler:
        p, (_, width, piece_inputs) = problem, packer.pieces.steps
        panels, pieces = p.groups * ceil_div(p.outputs, width), ceil_div(p.inputs, piece_inputs)
        windows, totals = p.inputs * width, _TOTALS * width
        return cls(
            windows=View(program.shared(p.dtype, panels * windows), (windows, width, Fixed(1))),
            totals=View(
                program.shared(p.dtype, panels * pieces * totals),
                (pieces * totals, totals, width, Fixed(1)),
            ),
            inverses=program.local(p.dtype, max(piece_inputs * width, round_up(p.outputs, width))),
            inputs=p.inputs,
            outputs=p.outputs,
            piece_inputs=piece_inputs,
            width=Fixed(width),
            taps=Fixed(prod(p.window)),
        )

    def measure(self, k: Kernel, piece: View, panel: Int, first: Int, inputs: Int) -> None:
        """Take piece[tap], a block [input, output] whose inputs start at `first`."""
        dtype, length = piece.base.dtype, inputs * self.width
        lanes, zeros, tiny = k.lanes(dtype), k.zeros(dtype), float(np.finfo(dtype).tiny)
        with k.loop(0, length, lanes) as i:
            window = k.variable(zeros)
            with k.loop(self.taps) as tap:
                window.value += abs((piece.at(tap) + i).load(lanes))
            (self.windows.at(panel, first) + i).store(window.value)
            (self.inverses + i).store(1 / fma(window.value, _DEAD_TAP / self.taps, tiny))

        with k.loop(0, self.width, lanes) as output:
            weakest, largest, dead, signed = map(k.variable, (zeros + inf, zeros, zeros, zeros))
            sizes, squares = k.stack(dtype, self.taps * lanes), k.variable(zeros)
            with k.loop(self.taps) as tap:
                size, balance = k.variable(zeros), k.variable(zeros)
                with k.loop(output, length, self.width) as i:
                    weight = (piece.at(tap) + i).load(lanes)
                    size.value += abs(weight)
                    balance.value += weight
                    # A window of zeros has no dead taps: it is judged as a whole, later.
                    dead.value += _deadness((abs(weight) + tiny) * (self.inverses + i).load(lanes))
                (sizes + tap * lanes).store(size.value)
                signed.value += abs(balance.value)
                weakest.value = minimum(weakest.value, size.value)
                largest.value = maximum(largest.value, size.value)
            inverse = 1 / (largest.value + tiny)
            with k.loop(self.taps) as tap:
                share = (sizes + tap * lanes).load(lanes) * inverse
                squares.value = fma(share, share, squares.value)
            rms = sqrt(squares.value * (1 / self.taps)) * largest.value
            for n, total in enumerate(_Totals(weakest.value, rms, dead.value, signed.value)):
                self.totals.at(panel, first // self.piece_inputs, n, output).store(total)

    @contextmanager
    def _each_vector(self, k: Kernel, group: Int) -> Iterator[tuple[Value, Int, Value]]:
        """Yields the first output of each vector of filters, its panel and its place there."""
        with k.loop(0, self.outputs, k.lanes(self.inverses.dtype)) as output:
            first_panel = group * ceil_div(self.outputs, self.width)
            yield output, first_panel + output // self.width, output % self.width

    def find_sizes(self, k: Kernel, group: Int) -> tuple[Value, Value, Value, Value]:
        """Fill `inverses`, with 0 for a filter of zeros.

        Returns the other filters' count, the sum of their sizes and the least size, and whether
        each is of a kind that a transform can serve.
        """
        dtype = self.inverses.dtype
        lanes, zeros, limits = k.lanes(dtype), k.zeros(dtype), np.finfo(dtype)
        count, total, least, unfit = map(k.variable, (zeros, zeros, zeros + inf, zeros))
        with self._each_vector(k, group) as (output, panel, place):
            windows, fractions = k.variable(zeros), k.variable(zeros)
            with k.loop(self.inputs) as i:
                window = self.windows.at(panel, i, place).load(lanes)
                windows.value += window
                fractions.value += select(is_whole(window), zeros, 1)
            is_live = windows.value.differs(0)
            size = windows.value / k.real(self.inputs, dtype)
            (self.inverses + output).store(select(is_live, 1 / size, 0))
            count.value += select(is_live, zeros + 1, 0)
            total.value += size
            least.value = minimum(least.value, select(is_live, size, inf))
            # Whole numbers must give exact sums, and products with data must not overflow.
            is_in_range = (size > least_magnitude(dtype)) & (size < float(limits.max) ** 0.25)
            unfit.value += select(is_live & ~(is_in_range & (fractions.value > 0)), zeros + 1, 0)
        are_fit = fold(unfit.value, add).equals(0)
        return fold(count.value, add), fold(total.value, add), fold(least.value, minimum), are_fit

    def find_gains(
        self, k: Kernel, group: Int, profile: Profile, count: Value, total: Value
    ) -> None:
        dtype = self.inverses.dtype
        lanes, zeros = k.lanes(dtype), k.zeros(dtype)
        clear(k, profile.gains, self.inputs)
        clear(k, profile.noise_gains, self.inputs)
        count, total = maximum(count, 1), total + float(np.finfo(dtype).tiny)
        with k.loop(self.inputs) as i:
            windows, shares, squares = map(k.variable, [zeros] * 3)
            with self._each_vector(k, group) as (output, panel, place):
                window = self.windows.at(panel, i, place).load(lanes)
                share = window * (self.inverses + output).load(lanes)
                windows.value += window
                shares.value += share
                squares.value = fma(share, share, squares.value)
            # A trained network's dead filters hold noise on the inputs that all others ignore.
            by_size, by_filter = fold(windows.value, add) / total, fold(shares.value, add) / count
            profile.gains[i] = minimum(by_size, by_filter)
            profile.noise_gains[i] = sqrt(fold(squares.value, add) / count) + _least_gain(dtype)

    def find_worst(self, k: Kernel, group: Int, profile: Profile) -> list[Value]:
        """The greatest unevenness, count of dead weights and coherence that a filter has."""
        dtype = self.inverses.dtype
        lanes, zeros, tiny = k.lanes(dtype), k.zeros(dtype), float(np.finfo(dtype).tiny)
        inputs, worst = k.real(self.inputs, dtype), [k.variable(zeros) for _ in range(3)]
        with self._each_vector(k, group) as (output, panel, place):
            inverse = (self.inverses + output).load(lanes)
            usual, squares, dead = map(k.variable, [zeros] * 3)
            with k.loop(self.inputs) as i:
                # An input that every filter ignores comes out as 1, like any that fits the model.
                share = fma(self.windows.at(panel, i, place).load(lanes), inverse, tiny)
                fit = share * (1 / (profile.gains[i] + tiny))
                noise = (share + _least_gain(dtype)) * (1 / profile.noise_gains[i])
                usual.value += minimum(fit, 1)
                squares.value = fma(noise, noise, squares.value)
                dead.value += _deadness(fit * (1 / _DEAD_WINDOW))
            totals = self._sum_totals(k, panel, place)
            by_input = sqrt(squares.value * inputs) / usual.value
            balance = totals.signed * inverse / inputs
            own = (
                _RMS_OVER_MEAN * by_input * totals.rms_tap / totals.weakest_tap,
                fma(dead.value, self.taps, totals.dead_taps),
                maximum(balance * balance * balance, _LEAST_COHERENCE),
            )
            for most, value in zip(worst, own, strict=True):
                most.value = maximum(most.value, select(inverse > 0, value, 0))
        return [fold(most.value, maximum) for most in worst]

    def _sum_totals(self, k: Kernel, panel: Int, place: Value) -> _Totals:
        zeros = k.zeros(self.inverses.dtype)
        totals = [k.variable(zeros) for _ in range(_TOTALS)]
        with k.loop(ceil_div(self.inputs, self.piece_inputs)) as piece:
            for n, total in enumerate(totals):
                total.value += self.totals.at(panel, piece, n, place).load(zeros.lanes)
        return _Totals(*(total.value for total in totals))


def emit_profile(k: Kernel, box: Box, profiler: Profiler, profile: Profile) -> None:
    (group,) = box.start
    profile = profile.of_group(group)
    count, total, least_size, are_fit = profiler.find_sizes(k, group)
    profiler.find_gains(k, group, profile, count, total)
    unevenness, profile.dead[0], profile.coherence[0] = profiler.find_worst(k, group, profile)
    profile.unevenness[0] = select(are_fit, unevenness, inf)
    least = least_magnitude(least_size.dtype)
    profile.least[0] = maximum(least / least_size, least**0.5)


def _least_gain(dtype: DType) -> float:
    """Data that would overflow in a transform must show, even on an input that has no weight."""
    return float(least_magnitude(dtype) ** 0.5)


def _deadness(share: Value) -> Value:
    """1 for a weight of zero, falling to 0 at the limit, which is a share of 1."""
    lack = maximum(1 - share, 0)
    return lack * lack
