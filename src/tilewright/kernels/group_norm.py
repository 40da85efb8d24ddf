"""The passes of group normalization and its gradient, for both engines.

Each channel of each sample takes batch norm's passes, in whichever memory order. Between those,
short sweeps over the channels' sums merge each group's, and hand the result back to its channels.
Where a group's elements lie together, its moments are summed directly.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.kernels.axes import merge_axes
from tilewright.kernels.layer_norm import (
    PARTIAL_SUMS,
    add_channel_totals,
    layer_norm,
    layer_norm_backward,
    scale_and_shift,
)
from tilewright.kernels.norms import Affine, GradientSums, Normalize
from tilewright.kernels.passes import Cursor, Parameters, Planner
from tilewright.kernels.reducers import Item, State, SumAndDot, TwoSums
from tilewright.kernels.statistics import add_moments, as_pivot
from tilewright.kernels.views import AnyView
from tilewright.language.module import F64
from tilewright.language.values import Number, fma, maximum
from tilewright.operations.sample_norms import STATISTICS, SampleNorm
from tilewright.operations.specs import Shape
from tilewright.symbolic.sizes import real

_LEAST_PIXELS = 4  # in a channel, to pay for its own sums
_LONG_RUN = 64  # adjacent elements of a group, whose moments can then be summed directly
_GROUP_MOMENTS = ("group mean", "group variance")
# Temporaries with a number for each channel of each sample.
_MOMENTS = ("channel mean", "channel variance")
_SUMS = tuple(PARTIAL_SUMS.values())
_SHARES = ("group dscale", "group dshift")


class MergedMoments(NamedTuple):
    """A group's mean and variance, from those of its channels."""

    means: AnyView
    variances: AnyView
    pivot: AnyView  # one of the means
    results: tuple[tuple[AnyView, AnyView], ...]  # each pair gets the mean and the variance
    channels: Number
    reducer: TwoSums = TwoSums(F64)

    def parameters(self, results: Cursor) -> Parameters:
        return [as_pivot(results.read(self.pivot))]

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        distance = elements.read(self.means) - parameters[0]
        return [distance, fma(distance, distance, elements.read(self.variances))]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        offset, square = (total / self.channels for total in state)
        for mean, variance in self.results:
            results.write(mean, parameters[0] + offset)
            results.write(variance, maximum(square - offset * offset, 0))


class MergedSums(NamedTuple):
    """The sums of a group's two channel sums, each times its channel's scale."""

    sums: tuple[AnyView, ...]
    scale: AnyView | None
    totals: tuple[AnyView, ...]
    reducer: TwoSums = TwoSums(F64)

    def parameters(self, results: Cursor) -> Parameters:
        return []

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        scale = elements.read(self.scale, F64) if self.scale else 1.0
        return [elements.read(view) * scale for view in self.sums]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        for view, total in zip(self.totals, state, strict=True):
            results.write(view, total)


class HandBack(NamedTuple):
    """Copies numbers of each group to all its channels."""

    groups: tuple[AnyView, ...]
    channels: tuple[AnyView, ...]

    def parameters(self, results: Cursor) -> Parameters:
        return [results.read(view, F64) for view in self.groups]

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        for view, value in zip(self.channels, parameters, strict=True):
            elements.write(view, value)


class GroupGradient(NamedTuple):
    """dx, which is dy * scale less its group's mean and its trend along x, over the deviation."""

    affine: Affine
    dy: AnyView
    dx: AnyView
    totals: tuple[AnyView, ...]  # those of `MergedSums`
    elements: Number  # in each group

    def parameters(self, results: Cursor) -> Parameters:
        inverse, dtype = self.affine.inverse_deviation(results), self.affine.dtype
        trend, level = (results.read(view) * (inverse / -self.elements) for view in self.totals)
        shares = level.cast(dtype), (trend * inverse).cast(dtype)
        return [*self.affine.coefficients(results), *shares]

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        dy, distance = self.affine.gradient(self.dy, elements, parameters[:3])
        _, slope, _, level, trend = parameters
        elements.write(self.dx, fma(dy, slope, fma(distance, trend, level)))


def group_norm(operation: SampleNorm, planner: Planner) -> None:
    if _has_few_pixels(operation):
        layer_norm(operation, planner)
        return
    _add_temporaries(operation, planner, _MOMENTS)
    for name in _GROUP_MOMENTS:
        planner.temporary(name, F64, operation.kept)
    with planner.in_blocks(operation.kept):
        if _has_long_runs(operation, planner):
            planner.follow(["x"], F64, beside=[*STATISTICS, *_GROUP_MOMENTS])
            add_moments(planner, 0, *_pairs(planner, STATISTICS, _GROUP_MOMENTS))
        else:
            planner.follow(["x"], F64, axes=_pixel_axes(operation), beside=_MOMENTS)
            add_moments(planner, 0, *_pairs(planner, _MOMENTS))
            _follow_groups(operation, planner, _MOMENTS, beside=[*STATISTICS, *_GROUP_MOMENTS])
            means, variances = map(planner.elements, _MOMENTS)
            pivot, count = planner.sample(_MOMENTS[0], 0), real(planner.count)
            results = _pairs(planner, STATISTICS, _GROUP_MOMENTS)
            planner.reduce(MergedMoments(means, variances, pivot, results, count))
        _hand_back(operation, planner, _GROUP_MOMENTS)
        affine = _follow_channels(operation, planner, ["x", "y"], beside=[])
        planner.broadcast(Normalize(affine, planner.elements("y")), [affine.dtype] * 3)


def group_norm_backward(operation: SampleNorm, planner: Planner) -> None:
    if _has_few_pixels(operation):
        layer_norm_backward(operation, planner)
        return
    _add_temporaries(operation, planner, [*_MOMENTS, *_SUMS, *_SHARES])
    with planner.in_blocks(operation.kept):
        _hand_back(operation, planner, STATISTICS)
        affine = _follow_channels(operation, planner, ["dy", "x"], beside=_SUMS)
        dscale, dshift = map(planner.results, _SUMS)
        sums = GradientSums(affine, planner.elements("dy"), dscale, dshift)
        planner.reduce(sums, SumAndDot(affine.dtype), [affine.dtype] * 3)
        if "dx" in operation.outputs:
            _add_data_gradient(operation, planner)
    add_channel_totals(operation, planner)


def _add_data_gradient(operation: SampleNorm, planner: Planner) -> None:
    scales = ["scale"] * ("scale" in operation.inputs)
    _follow_groups(operation, planner, [*_SUMS, *_SHARES, *scales], beside=[])
    sums = tuple(map(planner.elements, _SUMS))
    totals = planner.scratch(F64), planner.scratch(F64)
    planner.reduce(MergedSums(sums, planner.elements("scale") if scales else None, totals))
    planner.broadcast(HandBack(totals, tuple(map(planner.elements, _SHARES))))

    affine = _follow_channels(operation, planner, ["dy", "x", "dx"], beside=_SHARES)
    dy, dx = planner.elements("dy"), planner.elements("dx")
    shares, count = tuple(map(planner.results, _SHARES)), real(operation.count)
    planner.broadcast(GroupGradient(affine, dy, dx, shares, count), [affine.dtype] * 5)


def _hand_back(operation: SampleNorm, planner: Planner, moments: Sequence[str]) -> None:
    """Add the sweep that gives each channel its group's mean and variance."""
    _follow_groups(operation, planner, _MOMENTS, beside=moments)
    groups, channels = map(planner.results, moments), map(planner.elements, _MOMENTS)
    planner.broadcast(HandBack(tuple(groups), tuple(channels)))


def _pairs(planner: Planner, *names: Sequence[str]) -> tuple[tuple[AnyView, AnyView], ...]:
    return tuple((planner.results(mean), planner.results(variance)) for mean, variance in names)


def _follow_channels(
    operation: SampleNorm, planner: Planner, swept: Sequence[str], beside: Sequence[str]
) -> Affine:
    """Start a sweep over the pixels of each channel, and return the channels' formula."""
    beside = [*beside, *_MOMENTS, *scale_and_shift(operation)]
    swept, dtype = [*swept, *planner.operands], operation.compute_type
    planner.follow(swept, dtype, axes=_pixel_axes(operation), beside=beside)
    return Affine.plan(operation, planner, *map(planner.results, _MOMENTS))


def _follow_groups(
    operation: SampleNorm, planner: Planner, swept: Sequence[str], beside: Sequence[str]
) -> None:
    """Start a sweep over the channels of each group."""
    planner.follow(swept, F64, axes=operation.channel_axes[1:], beside=beside)


def _add_temporaries(operation: SampleNorm, planner: Planner, names: Sequence[str]) -> None:
    for name in names:
        planner.temporary(name, F64, {*operation.kept, *operation.channel_axes})


def _pixel_axes(operation: SampleNorm) -> Shape:
    return tuple(axis for axis in operation.axes if axis not in operation.channel_axes)


def _has_few_pixels(operation: SampleNorm) -> bool:
    return math.prod(operation.x_shape[axis] for axis in _pixel_axes(operation)) < _LEAST_PIXELS


def _has_long_runs(operation: SampleNorm, planner: Planner) -> bool:
    fastest = merge_axes(operation.x_shape, [planner.strides["x"], planner.strides["mean"]])[-1]
    return fastest.origin in operation.axes and fastest.size >= _LONG_RUN
