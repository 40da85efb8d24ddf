"""The cycles that a convolution spends on moving its arrays."""

from __future__ import annotations

from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import CHANNELS_FIRST, Problem, X
from tilewright.language.values import ceil_div


def array_traffic(problem: Problem) -> float:
    """The cycles to read or write the source and the target once."""
    return rates.traffic(problem.machine, problem.array_bytes)


def moving(problem: Problem, name: str, channels: int) -> float:
    """The cycles to move one pixel between an array and scratch that lies by channels."""
    lanes, axis = problem.lanes, problem.axes[X]
    if problem.order(name) != CHANNELS_FIRST:
        return rates.COPY * ceil_div(channels, lanes)
    row = axis.sources if name == problem.source else axis.targets
    return rates.TRANSPOSE * ceil_div(channels, lanes) * lanes * ceil_div(row, lanes) / row


def staging(problem: Problem, pixels: float) -> float:
    """The cycles to copy so many of the source's pixels into patches that lie by channels."""
    return problem.groups * pixels * moving(problem, problem.source, problem.inputs)


def unstaging(problem: Problem) -> float:
    """The cycles to write the whole target from scratch that lies by channels."""
    each = moving(problem, problem.target, problem.outputs)
    return problem.groups * problem.target_pixels * each
