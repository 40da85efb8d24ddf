"""Gaussian, box, minimum and maximum filters, beside the faster of OpenCV and SciPy."""

from benchmarks.filters.cases import cases
from benchmarks.filters.sides import OPENCV, SCIPY, TILEWRIGHT
from benchmarks.harness import Comparison

SUITE = Comparison(
    title="Gaussian, box, minimum and maximum filters, through the interface of scipy.ndimage",
    cases=cases,
    sides=(TILEWRIGHT, OPENCV, SCIPY),
    rivals=(OPENCV.name, SCIPY.name),
)
