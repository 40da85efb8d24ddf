"""Runs the passes a slab at a time, so that what lies between them stays in the cache."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple, cast

from tilewright.cpu.context import Context
from tilewright.cpu.machine import rates
from tilewright.kernels.grids import cut
from tilewright.kernels.windows import Windows
from tilewright.language.memory import LONGEST_SHUFFLED_STRIDE
from tilewright.lazy import lazy
from tilewright.operations.convolution import Conv, ConvBackwardData, Convolution
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec, spec_of
from tilewright.operations.windows import Slide
from tilewright.runtime import sequence
from tilewright.runtime.steps import Step, Temporary, Tensor

_LEAST_DEPTH = 32  # of a slab along the first pass, which reads a halo around it


class _Cut(NamedTuple):
    """One axis of a slab."""

    sources: slice
    targets: slice
    padding: tuple[int, int]


class Passes:
    """The passes of a convolution with one channel in each group, and no bias or post-ops.

    The first pass reads the source where it lies. Slabs are cut along its axis, and along those
    that have no window.
    """

    def __init__(self, operation: Convolution, context: Context) -> None:
        self._operation, self._context, geometry = operation, context, operation.geometry
        self._source = next(iter(operation.inputs.values()))
        (self._target,) = operation.outputs.values()
        batch = Slide(geometry.batch, 1, 1, 1, 0, 0, geometry.batch)
        self._slides = {0: batch, **dict(enumerate(geometry.slides, start=2))}
        steps = geometry.layout.logical(self._source.steps, 0)
        slowest_first = sorted(self._slides, key=lambda axis: -abs(steps[axis]))
        self.axes = [axis for axis in slowest_first if self._slides[axis].taps > 1]
        self._cut_axes = [axis for axis in slowest_first if axis not in self.axes[1:]]
        self._sizes = geometry.layout.logical(self._target.shape, 1)
        self._sequences: dict[Hashable, sequence.Sequence] = {}

    def __str__(self) -> str:
        slab = (self._slab.get(axis, size) for axis, size in enumerate(self._sizes))
        return f"{len(self.axes)} direct passes over slabs of {tuple(slab)}"

    @property
    def seconds(self) -> float:
        """The estimated time on one core."""
        operation, machine = self._operation, self._context.machine
        shape, cycles = list(operation.geometry.layout.logical(self._source.shape, 1)), 0.0
        for axis in self.axes:
            slide, shape[axis] = self._slides[axis], self._sizes[axis]
            taps = slide.taps / slide.stride if operation._is_adjoint else slide.taps
            # A window of one row uses each load once. A result is also stored, and staged again.
            cycles += prod(shape) * (1.5 * rates.FMA * taps + 4 * rates.STORE)
        cycles /= machine.target.lanes(operation.compute_type)
        traffic = rates.traffic(machine, self._source.nbytes + self._target.nbytes)
        return rates.seconds(cycles + traffic)

    @property
    def scratch_bytes(self) -> int:
        """The scratch for what lies between the passes over one slab."""
        layout, dtype = self._operation.geometry.layout, self._operation.compute_type
        shape = [*map(max, layout.logical(self._source.shape, 1), self._sizes)]
        for axis, step in self._slab.items():
            shape[axis] = step
        return (len(self.axes) - 1) * prod(shape) * dtype.itemsize

    def run(self, source: Array, factors: Sequence[Array], target: Array) -> None:
        layout = self._operation.geometry.layout
        for cuts in product(*self._cuts):
            sources, targets = ([slice(None)] * len(layout.axes) for _ in range(2))
            for axis, along in zip(self._cut_axes, cuts, strict=True):
                sources[axis], targets[axis], _ = along
            data, result = source[layout.physical(sources)], target[layout.physical(targets)]
            key = (data.shape, result.shape, *(along.padding for along in cuts))
            if key not in self._sequences:
                self._sequences[key] = self._plan(data.shape, factors, result.shape, cuts)
            self._sequences[key].run(data, result, *factors)

    @lazy
    def _slab(self) -> dict[int, int]:
        """The number of targets of a slab along each axis that may be cut. It fits well in L3."""
        room = self._context.machine.caches.l3 / 8 / self._operation.compute_type.itemsize
        sizes = tuple(self._sizes[axis] for axis in self._cut_axes)
        volume = prod(sizes) * room / max(self._source.size, self._target.size)
        least = tuple(_LEAST_DEPTH if axis == self.axes[0] else 1 for axis in self._cut_axes)
        return dict(zip(self._cut_axes, cut(sizes, volume, least=least).steps, strict=True))

    @lazy
    def _cuts(self) -> list[list[_Cut]]:
        return [
            [self._cut(axis, i, min(i + step, size)) for i in range(0, size, step)]
            for axis, step in self._slab.items()
            for size in [self._sizes[axis]]
        ]

    def _cut(self, axis: int, start: int, stop: int) -> _Cut:
        """The cut for a range of targets. Inner ranges come out alike, and share a plan."""
        s, is_adjoint = self._slides[axis], self._operation._is_adjoint
        windows = Windows.of(s)
        read = windows.outputs_of(start, stop) if is_adjoint else windows.inputs_of(start, stop)
        (first, end), size = cast(tuple[int, int], read), s.outputs if is_adjoint else s.size
        repeats = self._operation.geometry.padding_mode != "zeros" and max(s.before, s.after) > 0
        if repeats and not 0 < first < end < size:
            first, end = 0, size  # the padding may repeat any of it
        first = min(first, size - 1)
        sources, targets = slice(first, max(end, first + 1)), slice(start, stop)
        x, y = (targets, sources) if is_adjoint else (sources, targets)
        before = s.before + x.start - y.start * s.stride
        reach = (y.stop - y.start - 1) * s.stride + s.span
        return _Cut(sources, targets, (before, reach - before - (x.stop - x.start)))

    def _plan(
        self,
        source_shape: Sequence[int],
        factors: Sequence[Array],
        target_shape: Sequence[int],
        cuts: Sequence[_Cut],
    ) -> sequence.Sequence:
        """The passes over one slab. They take its source, its target and the factors."""
        operation, layout = self._operation, self._operation.geometry.layout
        data = self._source._changed(shape=source_shape, strides=self._source.steps)
        shape, ends = (list(layout.logical(each, 1)) for each in (source_shape, target_shape))
        own = {axis: along.padding for axis, along in zip(self._cut_axes, cuts, strict=True)}
        # A short axis with no window, such as colours, would put gaps in the rows of later passes.
        short = {layout.axes[i] for i, n in enumerate(ends) if n <= LONGEST_SHUFFLED_STRIDE}
        short -= {layout.axes[axis] for axis in self.axes}
        order, steps = sorted(self._source.order, key=lambda axis: axis not in short), list[Step]()
        source, target, *weights = arguments = [Tensor() for _ in range(2 + len(factors))]
        for axis, factor, w in zip(self.axes, factors, weights, strict=True):
            slide = self._slides[axis]
            own = own if axis == self.axes[0] else {axis: (slide.before, slide.after)}
            for each in own:
                shape[each] = ends[each]
            result = TensorSpec(layout.physical(shape), operation.compute_type, order)
            if axis == self.axes[-1]:
                result = self._target._changed(shape=target_shape, strides=self._target.steps)
            plan = self._context.plan(self._describe(data, spec_of("w", factor), result, own))
            plan._routine.load()
            written = target if axis == self.axes[-1] else Temporary(result)
            steps += plan._routine.as_steps([source, w], [written])
            source, data = written, result
        return sequence.Sequence(steps, arguments)

    def _describe(
        self, data: TensorSpec, w: TensorSpec, result: TensorSpec, own: dict[int, tuple[int, int]]
    ) -> Convolution:
        """The operation of one pass. `own` has the padding of each axis that it slides along."""
        operation, space = self._operation, [axis for axis in self._slides if axis]
        keywords: dict[str, Any] = {
            "stride": [self._slides[axis].stride if axis in own else 1 for axis in space],
            "padding": [own.get(axis, (0, 0)) for axis in space],
            "algorithm": "direct",
            "out": result,
            "rounding": operation.rounding,
        }
        kept = ("dilation", "groups", "padding_mode", "layout", "weights_layout")
        keywords |= {key: operation._arguments[key] for key in kept}
        if operation._is_adjoint:
            return ConvBackwardData(data, w, result.shape, **keywords)
        return Conv(data, w, **keywords)
