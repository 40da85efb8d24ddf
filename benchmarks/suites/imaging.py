"""One filter over an image or a stack, with windows from 3x3 to 63x63 and 15x15x15."""

from benchmarks.harness import Comparison
from benchmarks.imaging.filters import cases
from benchmarks.imaging.sides import FFTCONVOLVE, NDIMAGE, OPENCV, TILEWRIGHT

SUITE = Comparison(
    title="filters over single-channel images and stacks, as plain function calls",
    cases=cases,
    sides=(TILEWRIGHT, OPENCV, FFTCONVOLVE, NDIMAGE),
    rivals=(OPENCV.name, FFTCONVOLVE.name),
)
