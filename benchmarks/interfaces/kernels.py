"""MPS kernels that take about a millisecond, each in a command buffer of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Case, Trial, random_array, relative_error, unwritten
from tilewright.compat import mps

_WINDOW = {"padding": 1, "layout": "nhwc"}
_SHAPES = {  # of the two inputs and the result
    "max-pooling": [(8, 112, 112, 64), (0,), (8, 56, 56, 64)],
    "convolution": [(4, 56, 56, 64), (64, 3, 3, 64), (4, 56, 56, 64)],
    "add": [(8, 56, 56, 256)] * 3,
    "matrix-product": [(512, 512)] * 3,
}


@dataclass(frozen=True, kw_only=True)
class Kernel(Case):
    @property
    def shape(self) -> str:
        return "x".join(map(str, _SHAPES[self.name][0]))

    def arrays(self) -> tuple[Array, Array, Array]:
        first, second, result = _SHAPES[self.name]
        return random_array(first, 1), random_array(second, 2), unwritten(result)


def cases() -> list[Kernel]:
    return [Kernel(group="mps", name=name) for name in _SHAPES]


def native(case: Kernel) -> Trial:
    x, other, y = case.arrays()
    run: Callable[[], Any]
    if case.name == "convolution":  # whose weights are packed once, as a kernel's are
        operation = tw.Conv(x, other, weights_layout="ohwi", **_WINDOW)
        primitive = tw.plan(operation, constant=["w"]).compile()
        run = partial(primitive, x, primitive.prepare("w", other), out=y)
    elif case.name == "max-pooling":
        run = partial(tw.pool, x, "max", 3, stride=2, convention="mps", out=y, **_WINDOW)
    elif case.name == "add":
        run = partial(tw.elementwise, x, tw.post.add(other), out=y)
    else:
        run = partial(tw.matmul, x, other, out=y)
    return Trial(run, partial(_error, case, x, other))


def interface(case: Kernel) -> Trial:
    x, other, y = case.arrays()
    device, arrays, wrap = mps.default_device(), [x, y], mps.MPSImage
    if case.name == "convolution":
        kernel = mps.MPSCNNConvolution(device, mps.MPSCNNConvolutionDescriptor(3, 3, 64, 64), other)
    elif case.name == "max-pooling":
        kernel = mps.MPSCNNPoolingMax(device, 3, 3, 2, 2)
        kernel.edge_mode = mps.MPSImageEdgeMode.clamp
    elif case.name == "add":
        kernel, arrays = mps.MPSCNNAdd(device), [x, other, y]
    else:
        kernel = mps.MPSMatrixMultiplication(device, *y.shape, len(other))
        arrays, wrap = [x, other, y], mps.MPSMatrix
    queue, resources = device.make_command_queue(), list(map(wrap, arrays))

    def run() -> Array:
        commands = queue.make_command_buffer()
        kernel.encode(commands, *resources)
        commands.commit()
        return y

    return Trial(run, partial(_error, case, x, other))


def _error(case: Kernel, x: Array, other: Array, y: Array) -> float:
    """It is checked in float64 at the second row of a matrix, or at one pixel of each image."""
    if case.name == "matrix-product":
        return relative_error(y[1], x[1].astype(np.float64) @ other)
    if case.name == "convolution":
        wanted = np.einsum("nhwi,ohwi->no", x[:, :3, :3].astype(np.float64), other)
    elif case.name == "max-pooling":
        wanted = x[:, 1:4, 1:4].max((1, 2))
    else:
        wanted = x[:, 1, 1].astype(np.float64) + other[:, 1, 1]
    return relative_error(y[:, 1, 1], wanted)
