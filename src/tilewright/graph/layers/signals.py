"""Fourier transforms and mel filters. A last axis of 2 holds the parts of complex numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.errors import ArgumentError, ShapeError
from tilewright.graph.layers.base import Glue, as_axis, as_scalar, resized
from tilewright.graph.layers.checks import as_count, require_reals, widened
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec

_MOST_WEIGHTS = 1 << 26


class Fourier(Glue):
    """The discrete Fourier transform along an axis, which is cut or padded to `length`.

    With `onesided`, the signal is real and the spectrum lacks its redundant half.
    """

    axis: int = -2
    length: int | None = None
    inverse: bool = False
    onesided: bool = False

    def result(self, x: TensorSpec) -> TensorSpec:
        require_reals("the signal", x)
        axis = as_axis(as_scalar("axis", self.axis), x.ndim)
        if axis == x.ndim - 1 or x.shape[-1] not in (1, 2):
            raise ShapeError(f"shape {x.shape} must end in 1 or 2 parts, after axis {axis}")
        if self.onesided and not self.inverse and x.shape[-1] == 2:
            raise ShapeError(f"a one-sided spectrum needs a real signal, got shape {x.shape}")
        length = self._length(x.shape[axis])
        count = length // 2 + 1 if self.onesided and not self.inverse else length
        parts = 1 if self.onesided and self.inverse else 2
        return TensorSpec((*resized(x.shape[:-1], axis, count), parts), x.dtype)

    def compute(self, x: Array, out: Array) -> None:
        axis, x = as_scalar("axis", self.axis) % x.ndim, widened(x)
        signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
        transform = getattr(np.fft, "i" * self.inverse + "r" * self.onesided + "fft")
        y = transform(signal, self._length(x.shape[axis]), axis)
        out[..., 0] = y.real
        if out.shape[-1] == 2:
            out[..., 1] = y.imag

    def _length(self, size: int) -> int:
        usual = 2 * (size - 1) if self.onesided and self.inverse else size
        return as_count("the length", usual if self.length is None else self.length)


class Frames(Glue):
    """Signals (batch, time, parts) as frames (batch, frame, time, parts), perhaps times a window.

    A frame starts each `step` samples. Its `length` is by default the window's, or else all.
    """

    step: int = 1
    length: int | None = None

    def result(self, x: TensorSpec, window: TensorSpec | None = None) -> TensorSpec:
        if x.ndim != 3:
            raise ShapeError(f"signals must be (batch, time, 1 or 2), got shape {x.shape}")
        batch, time, parts = x.shape
        usual = time if window is None else window.size
        length = as_count("a frame's length", usual if self.length is None else self.length)
        if window is not None and window.shape != (length,):
            raise ShapeError(f"a window of shape {window.shape} does not fit frames of {length}")
        if length > time:
            raise ShapeError(f"a frame of {length} samples is longer than the signal, of {time}")
        frames = (time - length) // as_count("the step", self.step) + 1
        return TensorSpec((batch, frames, length, parts), x.dtype)

    def compute(self, x: Array, window: Any = 1, *, out: Array) -> None:
        frames = sliding_window_view(x, out.shape[2], 1)[:, :: as_scalar("step", self.step)]
        np.multiply(frames, window, out=out.mT, casting="unsafe")


class MelFilters(Glue):
    """The matrix that takes a one-sided spectrum to triangular `bands`, evenly spaced in mels.

    Its inputs are the sample rate, then the lowest and the highest frequency, in hertz.
    """

    bands: int = 1
    length: int = 1
    dtype: str = "float32"

    def result(self, rate: TensorSpec, low: TensorSpec, high: TensorSpec) -> TensorSpec:
        if any(spec.size != 1 for spec in (rate, low, high)):
            raise ShapeError("the sample rate and the edges must be single numbers")
        bins = as_count("the length", self.length) // 2 + 1
        if bins * (bands := as_count("bands", self.bands)) > _MOST_WEIGHTS:
            raise ShapeError(f"{bins} bins by {bands} bands are over {_MOST_WEIGHTS:,} weights")
        return TensorSpec((bins, bands), self.dtype)

    def compute(self, *inputs: Array, out: Array) -> None:
        (rate, low, high), (bins, bands) = (float(x.item()) for x in inputs), out.shape
        lowest, highest = np.log1p([low / 700, high / 700])
        mels = np.linspace(lowest, highest, bands + 2, endpoint=False)
        edges = (as_scalar("length", self.length) + 1) * 700 * np.expm1(mels) // rate
        if not 0 <= edges[0] <= edges[-1] <= bins:
            raise ArgumentError(f"{low} to {high} Hz is no range below half of {rate} Hz")
        peaks, places = edges[1:-1], np.arange(bins)[:, None]
        widths = np.where(places < peaks, peaks - edges[:-2], edges[2:] - peaks)
        out[...] = np.maximum(1 - abs(places - peaks) / np.maximum(widths, 1), 0)
