"""A pooling's windows, and its rules for padding and divisors, as both engines plan them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.kernels.finalizers import Divisor, Override, Result, TapCount
from tilewright.kernels.padding import period
from tilewright.kernels.views import AnyView
from tilewright.kernels.windows import Windows
from tilewright.language.arguments import Fixed, known
from tilewright.language.module import F32, DType
from tilewright.operations.elements import is_bfloat16
from tilewright.operations.pooling import Pooling
from tilewright.operations.pooling.geometry import Axis, PoolGeometry

LONGEST_FIXED_STRIDE = 4  # a compiled-in stride saves the backward pass its divisions


class Rules(NamedTuple):
    """Makes the finalizers of a pooling, for its spatial axes as a kernel has them."""

    geometry: PoolGeometry
    axes: Sequence[Axis]
    windows: Sequence[Windows]

    def result(self, dtype: DType, y: AnyView | None, indices: AnyView | None = None) -> Result:
        """The finalizer of the forward direction, without post-ops."""
        geometry, mode = self.geometry, self.geometry.padding_mode
        padded = [(self._count(i), w.taps) for i, w in enumerate(self.windows) if _leaves_data(w)]
        missed = [(self._count(i), 1) for i, w in enumerate(self.windows) if _may_miss_data(w)]
        has_zeros = geometry.is_extreme and mode == "zeros"
        return Result(
            dtype,
            y,
            indices,
            self.divisor(),
            takes_root=geometry.kind == "l2",
            initial=geometry.initial if geometry.has_initial else None,
            padding=Override(0.0, tuple(padded)) if padded and has_zeros else None,
            empty=Override(geometry.empty, tuple(missed)) if missed and mode == "ignore" else None,
            is_max=geometry.kind != "min",
        )

    def divisor(self) -> Divisor | None:
        geometry = self.geometry
        if geometry.is_extreme or (geometry.kind == "l2" and geometry.l2 == "sum"):
            return None
        constant, counts, is_rescaled = 1.0, [], geometry.l2 == "rescaled"
        for i, axis in enumerate(self.axes):
            windows, start, stop = self.windows[i], -axis.counted[0], axis.stop + axis.counted[1]
            ends = (windows.count_taps(output, start, stop) for output in (0, axis.outputs - 1))
            if axis.is_adaptive:
                counts += [] if is_rescaled else [self._count(i)]
            elif geometry.divisor != "kernel" and min(ends) < axis.taps:
                counts.append(TapCount(Fixed(i), windows, start, stop))
                constant /= axis.taps if is_rescaled else 1
            else:
                constant *= 1 if is_rescaled else axis.taps
        return Divisor(constant, tuple(counts))

    def _count(self, axis: int) -> TapCount:
        """The number of a window's taps that lie on data, along one axis."""
        return TapCount(Fixed(axis), self.windows[axis], Fixed(0), self.windows[axis].size)


def may_overflow(operation: Pooling, sums: DType) -> bool:
    """Whether the sums of an average or its gradient could leave the range of their terms."""
    terms = next(iter(operation.inputs.values()))
    is_wide = terms.dtype == sums or (is_bfloat16(terms.dtype) and sums == F32)
    is_average = operation.geometry.kind == "average" and not operation._imitates_armnn
    return is_average and is_wide and not terms.quantization


def obstacle_to_indices(x: DType) -> str | None:
    """Why no kernel can find the positions of the extremes among elements of a type."""
    if x.kind in "iu" and x.itemsize == 8:
        return f"indices are sought among floats, and none holds every {x}"
    return None


def windows_of(axis: Axis, padding_mode: str, is_extreme: bool = False) -> Windows:
    """The windows of an axis. Those of a max or a min leave out copies that change nothing."""
    windows = _on_data(axis).repeating(padding_mode)
    if is_extreme and _holds_what_it_copies(windows):
        return _on_data(axis)
    if not windows.is_periodic:
        return windows
    # Whole periods change no tap, and the gradient would step through each of them.
    length = period(axis.stop, padding_mode)
    stride, dilation = ((step - 1) % length + 1 for step in (axis.stride, axis.dilation))
    before = axis.before % length if abs(axis.before) > length else axis.before
    near = axis._replace(stride=stride, dilation=dilation, before=before)
    return _on_data(near).repeating(padding_mode)


def _on_data(axis: Axis) -> Windows:
    stride = axis.stride if axis.outputs > 1 else axis.span
    return Windows(
        axis.stop,
        axis.outputs,
        axis.taps,
        Fixed(stride) if stride <= LONGEST_FIXED_STRIDE else stride,
        Fixed(1) if axis.dilation == 1 or axis.taps == 1 else axis.dilation,
        axis.before,
        axis.is_adaptive,
    )


def _holds_what_it_copies(windows: Windows) -> bool:
    """Whether there are copies, and each window covers the originals of those under it."""
    if windows.margins is None or windows.wraps or known(windows.dilation) > 1:
        return False
    (front, back), (first, last) = map(known, windows.overhangs), windows.margins.uncopied
    return max(front + known(first), back + known(windows.size - last)) <= known(windows.span)


def _leaves_data(windows: Windows) -> bool:
    """Whether any tap lies outside the data."""
    if windows.is_adaptive:
        return False
    return known(windows.before) > 0 or bool(windows.bounds(windows.outputs - 1)[1] > windows.size)


def _may_miss_data(windows: Windows) -> bool:
    """Whether there may be a window with no tap on the data."""
    ends = (windows.count_taps(output, 0, windows.size) for output in (0, windows.outputs - 1))
    return _leaves_data(windows) and (0 in ends or known(windows.dilation) > known(windows.size))
