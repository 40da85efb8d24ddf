"""The launch in which each thread makes one vector of a result, and neighbours lie side by side."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Protocol

from tilewright.cuda.nest import in_vectors, merge_axes, strides_of
from tilewright.cuda.program import Program
from tilewright.cuda.views import Cursor, Space, View
from tilewright.kernels.axes import by_stride
from tilewright.language.arguments import Fixed
from tilewright.language.gpu import GpuKernel
from tilewright.language.values import ceil_div

THREADS = 256


class Body(Protocol):
    """What a sweep computes at each cursor, as a named tuple of views and numbers."""

    def compute(self, cursor: Cursor) -> None: ...


def add_sweep(program: Program, body: Body, shape: Sequence[int], lead: View) -> None:
    """Compute the body at each index of the shape, in the memory order of `lead`."""
    order = by_stride(strides_of(lead), range(len(shape)))
    (body, lead), (sizes,) = merge_axes((body, lead), shape, [order])
    body, sizes, lanes = in_vectors(body, lead, sizes)
    blocks = ceil_div(prod(sizes), THREADS * lanes)
    program.step(sweep, blocks, THREADS, body, Space.of(sizes), Fixed(lanes))


def sweep(k: GpuKernel, body: Body, space: Space, lanes: int) -> None:
    first = (k.block * THREADS + k.thread) * lanes
    with k.when(first < space.size):
        body.compute(Cursor(k, space.locate(first), lanes))
