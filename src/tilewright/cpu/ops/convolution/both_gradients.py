"""The gradients for x and w: one after the other, or in one pass over dy.

In one pass, a task of the weights' gradient also writes dx for each of its boxes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Context
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.depthwise import planner as depthwise
from tilewright.cpu.ops.convolution.depthwise.schedule import Scheduler as DepthwiseScheduler
from tilewright.cpu.ops.convolution.direct.forward import DirectScheduler
from tilewright.cpu.ops.convolution.direct.gradient import DirectGradientScheduler
from tilewright.cpu.ops.convolution.direct.kernel import DirectTask
from tilewright.cpu.ops.convolution.problem import Problem, as_problem
from tilewright.cpu.threading.program import Program
from tilewright.errors import UnsupportedError
from tilewright.kernels.grids import Box
from tilewright.language.kernel import Kernel
from tilewright.operations.convolution import ConvBackward
from tilewright.operations.layouts import MOST_WINDOWS
from tilewright.runtime.parts import of_both_gradients
from tilewright.runtime.plan import Declined, Proposal

_MOST_TAPS = 64  # and phases; with more, arithmetic is the limit


def propose(operation: ConvBackward, context: Context) -> Iterator[Proposal | Declined]:
    parts = []
    try:
        parts = of_both_gradients(operation)
        yield from compose(operation, context, parts, parts[-1])
    except UnsupportedError as error:  # a part lacks the algorithm, or its int32 sums overflow
        yield Declined("two convolutions", str(error), operation.algorithm)
    if parts and _may_share(operation):
        both: list[Any] = [part.operation for part in reversed(parts)]
        problems = [as_problem(each, context.machine, context.constant) for each in both]
        if problems[0].cells == problems[1].cells:
            yield from _in_one_pass(operation, *problems)


def _may_share(operation: ConvBackward) -> bool:
    slides = operation.geometry.slides
    return (
        operation.geometry.padding_mode == "zeros"
        and len(slides) <= MOST_WINDOWS
        and max(prod(s.taps for s in slides), prod(s.stride for s in slides)) <= _MOST_TAPS
        and not any(spec.quantization for spec in operation._specs.values())
    )


class _Pass(NamedTuple):
    name: str
    cycles: float  # of the two kernels apart
    assemble: Callable[[Program], Program]


def _in_one_pass(operation: ConvBackward, data: Problem, weights: Problem) -> Iterator[Proposal]:
    machine, size = data.machine, operation.inputs["dy"].nbytes
    spared = rates.traffic(machine, size, data.array_bytes) - size / rates.L2_BYTES
    for name, cycles, assemble in (*_direct(data, weights), *_depthwise(data, weights)):

        def build(assemble: Callable[[Program], Program] = assemble) -> Program:
            return assemble(Program(operation, machine.target))

        yield Proposal(f"{name}, in one pass", rates.seconds(cycles - spared), build)


def _direct(data: Problem, weights: Problem) -> Iterator[_Pass]:
    of_dx, of_dw = DirectScheduler.of(data), DirectGradientScheduler.of(weights)
    panels = of_dw.panels
    blocks = of_dw.blocks(panels, sharers=1)

    def assemble(program: Program) -> Program:
        schedule = replace(of_dw.schedule, panels=panels, blocks=blocks)
        return of_dw.assemble(program, schedule, _WholeGroup(of_dx.task(program, schedule.boxes)))

    if blocks.boxes == weights.groups and not of_dx.is_staged:  # staging twice would gain nothing
        yield _Pass("direct", of_dx.cycles + of_dw.cycles, assemble)


class _WholeGroup(NamedTuple):
    """The direct kernel, for a block that holds all the weights of a group."""

    task: DirectTask

    def compute(self, k: Kernel, box: Box, block: Box) -> None:
        self.task.compute(k, box, Box((block.start[0], 0), (1, self.task.kernel.outputs)))


def _depthwise(data: Problem, weights: Problem) -> Iterator[_Pass]:
    of_dx, of_dw = DepthwiseScheduler(data), DepthwiseScheduler(weights)

    def assemble(program: Program) -> Program:
        schedule = of_dw.schedule(weights)
        shared = replace(of_dx.schedule(data), boxes=schedule.boxes, blocks=schedule.blocks)
        beside = depthwise.forward_kernel(program, data, shared)
        return depthwise.assemble_gradient(program, weights, schedule, beside)

    is_served = not any(map(depthwise.reason_to_decline, (of_dx, of_dw)))
    if is_served and not (of_dx.is_source_staged or of_dx.is_target_staged):
        yield _Pass("depthwise", of_dx.cycles + of_dw.cycles, assemble)
