"""How each library runs a named filter. Every side allocates its result in each call."""

from __future__ import annotations

import importlib
import importlib.util
import math
from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np

from benchmarks.filters.cases import MODE, NamedFilter
from benchmarks.harness import Array, Side, Trial, Unavailable
from benchmarks.imaging.definitions import sigma
from benchmarks.imaging.sides import NDIMAGE_MODES, OPENCV_BORDERS
from benchmarks.peers import versions

_FUNCTIONS = {"box": "uniform_filter", "minimum": "minimum_filter", "maximum": "maximum_filter"}
# How far a sum of bytes may be off, in steps. OpenCV's Gaussian has weights of 8 bits.
_ROUNDING, _OPENCV_GAUSSIAN, _OPENCV_BOX = 0.5, 2, 1
_LARGE_PHOTOGRAPH = 2_000_000  # bytes
_WIDE_WINDOW = 25


def _ndimage_call(ndimage: ModuleType, case: NamedFilter) -> Callable[[], Array]:
    image, mode = case.image(), NDIMAGE_MODES[MODE]
    if case.name == "gaussian":
        sigmas = [sigma(taps) for taps in case.window]
        return partial(ndimage.gaussian_filter, image, sigmas, mode=mode, truncate=3)
    return partial(getattr(ndimage, _FUNCTIONS[case.name]), image, case.window, mode=mode)


def _tilewright(case: NamedFilter) -> Trial:
    from tilewright.compat import ndimage

    return Trial(_ndimage_call(ndimage, case), case.error, tolerance=case.allowed_error(_ROUNDING))


def _tilewright_version() -> str:
    """An interface that cannot be imported is named here, and not skipped case by case."""
    importlib.import_module("tilewright.compat.ndimage")
    return versions.tilewright()


def _scipy(case: NamedFilter) -> Trial:
    """Each pass truncates to the result's type, and so may lose a step."""
    from scipy import ndimage

    is_large = case.dtype == "uint8" and math.prod(case.size) > _LARGE_PHOTOGRAPH
    # The time of OpenCV's extrema grows with the window, and that of SciPy's does not.
    may_win = case.is_extremum and case.taps > _WIDE_WINDOW
    if is_large and not may_win and importlib.util.find_spec("cv2"):
        raise Unavailable("OpenCV is far faster on large photographs")
    return Trial(_ndimage_call(ndimage, case), case.error, tolerance=case.allowed_error(case.axes))


def _opencv_filter(kind: str, height: int, width: int) -> Callable[..., Array]:
    """OpenCV's call for a plane. It takes the plane, and perhaps `dst=`."""
    import cv2

    border = getattr(cv2, OPENCV_BORDERS[MODE])
    if kind == "gaussian":
        sigmas = {"sigmaX": sigma(width), "sigmaY": sigma(height)}
        return partial(cv2.GaussianBlur, ksize=(width, height), **sigmas, borderType=border)
    if kind == "box":
        return partial(cv2.blur, ksize=(width, height), borderType=border)
    function = cv2.erode if kind == "minimum" else cv2.dilate
    return partial(function, kernel=np.ones((height, width), np.uint8), borderType=border)


def _opencv(case: NamedFilter) -> Trial:
    """A signal is one row. A volume is filtered slice by slice, and then across the slices."""
    import cv2

    if case.axes == 1 and case.is_extremum:
        raise Unavailable("its extrema visit every tap, so SciPy is far faster on this window")
    cv2.setNumThreads(versions.threads())
    image, taps = case.image(), case.taps
    within = _opencv_filter(case.name, taps if case.axes > 1 else 1, taps)
    across = _opencv_filter(case.name, taps, 1)

    def on_signal() -> Array:
        return within(image[None])[0]

    def on_volume() -> Array:
        slices = np.empty_like(image)
        for source, target in zip(image, slices, strict=True):
            within(source, dst=target)
        return across(slices.reshape(len(image), -1)).reshape(image.shape)

    run = {1: on_signal, 2: partial(within, image), 3: on_volume}[case.axes]
    steps = _OPENCV_GAUSSIAN if case.name == "gaussian" else _OPENCV_BOX
    return Trial(run, case.error, tolerance=case.allowed_error(steps))


TILEWRIGHT = Side("tilewright", _tilewright, _tilewright_version)
OPENCV = Side("opencv", _opencv, partial(versions.of_module, "cv2"), obeys_isa_cap=False)
SCIPY = Side("scipy", _scipy, partial(versions.of_module, "scipy"), obeys_isa_cap=False)
