"""How each library filters an image. Every side allocates its result in each call."""

from __future__ import annotations

from functools import partial

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Side, Trial, Unavailable
from benchmarks.imaging.filters import Filter
from benchmarks.peers import versions

NDIMAGE_MODES = {
    "zeros": "constant",
    "edge": "nearest",
    "reflect": "mirror",
    "symmetric": "reflect",
}
OPENCV_BORDERS = {
    "zeros": "BORDER_CONSTANT",
    "edge": "BORDER_REPLICATE",
    "reflect": "BORDER_REFLECT_101",
    "symmetric": "BORDER_REFLECT",
}


def _tilewright(case: Filter) -> Trial:
    image, weights = case.inputs()
    options = {"layout": "spatial", "padding": "same", "padding_mode": case.mode}
    plan = tw.plan(tw.Conv(image, weights, **options))
    return Trial(partial(tw.conv, image, weights, **options), case.error, plan.name)


def _ndimage(case: Filter) -> Trial:
    from scipy import ndimage

    run = partial(ndimage.correlate, *case.inputs(), np.float32, NDIMAGE_MODES[case.mode])
    return Trial(run, case.error)


def _fftconvolve(case: Filter) -> Trial:
    """It knows only zero padding, so other modes are padded first."""
    from scipy import fft, signal

    image, weights = case.inputs()
    flipped = np.flip(weights).copy()

    def run() -> Array:
        with fft.set_workers(versions.threads()):
            floats = image.astype(np.float32, copy=False)  # or it would work in float64
            if case.mode == "zeros":
                return signal.fftconvolve(floats, flipped, "same")
            return signal.fftconvolve(case.padded(floats), flipped, "valid")

    return Trial(run, case.error)


def _opencv(case: Filter) -> Trial:
    import cv2

    if len(case.window) == 3 and 1 not in case.window:
        raise Unavailable("filter2D has no windows of three axes")
    cv2.setNumThreads(versions.threads())
    (image, weights), border = case.inputs(), getattr(cv2, OPENCV_BORDERS[case.mode])
    slices, kernel = image if case.window[0] == 1 else image[None], weights.squeeze()

    def run() -> Array:
        result = np.empty(slices.shape, np.float32)
        for source, target in zip(slices, result, strict=True):
            cv2.filter2D(source, cv2.CV_32F, kernel, target, borderType=border)
        return result.reshape(case.size)

    return Trial(run, case.error)


_SCIPY = partial(versions.of_module, "scipy")
TILEWRIGHT = Side("tilewright", _tilewright, versions.tilewright)
NDIMAGE = Side("ndimage", _ndimage, _SCIPY, obeys_isa_cap=False)
FFTCONVOLVE = Side("fftconvolve", _fftconvolve, _SCIPY, obeys_isa_cap=False)
OPENCV = Side("opencv", _opencv, partial(versions.of_module, "cv2"), obeys_isa_cap=False)
