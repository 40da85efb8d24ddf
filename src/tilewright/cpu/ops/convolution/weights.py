"""A convolution's weights, as the right side of a product."""

from __future__ import annotations

from math import prod

from tilewright.cpu.gemm.packing import INPUT, OUTPUT, Filters, PanelPacker
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.cpu.threading.program import Program
from tilewright.language.memory import Pointer


def filters_of(problem: Problem, base: Pointer) -> Filters:
    channels = problem.inputs, problem.outputs
    return Filters.of(base, problem.window, channels, problem.weight_strides)


def packer_of(program: Program, problem: Problem, width: int) -> PanelPacker:
    p, filters = problem, filters_of(problem, program.array(problem.weights))
    return PanelPacker.of(filters, (p.groups, p.outputs, p.inputs), width, p.lanes, p.dtype)


def packing_cycles(problem: Problem) -> float:
    """The cycles that one call spends on moving weights that are not prepared."""
    is_by_outputs = abs(problem.weight_strides[OUTPUT]) <= 1
    taps, lanes = prod(problem.window), problem.lanes
    fill = 1 if taps == 1 or abs(problem.weight_strides[INPUT]) == 1 else lanes / min(taps, lanes)
    each = rates.COPY if is_by_outputs else rates.TRANSPOSE * fill
    size = problem.weight_count * problem.dtype.itemsize
    return problem.weight_count / lanes * each + rates.traffic(problem.machine, 2 * size)
