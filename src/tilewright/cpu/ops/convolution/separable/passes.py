"""A convolution with one channel in each group, given its window's factors, as a filter."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tilewright.cpu.gemm.epilogue import plan_result
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.filtering.problem import Problem
from tilewright.cpu.ops.filtering.program import Formula, add_filter, view_of
from tilewright.cpu.ops.filtering.schedule import Schedule, for_long_sums
from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import operand_strides
from tilewright.kernels.finalizers import Result
from tilewright.kernels.lines import Line
from tilewright.kernels.reducers import Sum
from tilewright.kernels.views import View
from tilewright.lazy import lazy
from tilewright.operations.convolution import Convolution
from tilewright.operations.intake import Array


@dataclass(frozen=True)
class Passes:
    """Its program takes a table in place of w, with a row for each filter.

    A row holds the factors, in the order of `axes`, or else the one weight of a box.
    """

    operation: Convolution
    machine: Machine
    is_box: bool = False  # whether all the weights of a filter are equal
    is_shared: bool = True  # whether all the groups have one filter

    @lazy
    def axes(self) -> list[int]:
        """The logical axes of the weights that have several taps, in the order of their passes."""
        p = self.schedule.problem
        return [axis for axis, line in zip(p.origins, p.lines, strict=True) if line.taps > 1]

    def table(self, factors: list[Array]) -> Array:
        rows = [factor.reshape(len(factor), -1) for factor in factors]
        step = -1 if self.operation._is_adjoint else 1
        table = np.concatenate([row[:, ::step] for row in rows], axis=1)
        return np.ascontiguousarray(table, self.schedule.problem.dtype)

    @lazy
    def schedule(self) -> Schedule:
        operation, geometry = self.operation, self.operation.geometry
        specs, (source, *_), (target,) = operation._specs, operation.inputs, operation.outputs
        lines = [Line(count, count) for count in (geometry.batch, geometry.groups)]
        for slide in geometry.slides:
            lines.append(
                Line.adjoint(slide)
                if operation._is_adjoint
                else Line.forward(slide, geometry.padding_mode)
            )
        steps = {name: specs[name].steps for name in (source, target)} | operand_strides(operation)
        strides = {name: geometry.layout.logical(each, 0) for name, each in steps.items()}
        row = 1 if self.is_box else sum(line.taps for line in lines if line.taps > 1)
        by_group = {"w": 0 if self.is_shared else row}
        by_group |= {"bias": sum(specs["bias"].steps)} if "bias" in specs else {}
        strides |= {name: (0, step, *[0] * len(geometry.slides)) for name, step in by_group.items()}
        dtype, planes = operation.compute_type, () if self.is_shared else (1,)
        problem = Problem.of(lines, strides, dtype, self.machine.target, planes)
        problem, kind = (for_long_sums(problem), "sum") if self.is_box else (problem, "weighted")
        return Schedule(problem, kind, specs[source], specs[target], self.machine)

    def program(self) -> Program:
        operation, p = self.operation, self.schedule.problem
        (source, *_), (target,) = operation.inputs, operation.outputs
        program, row = Program(operation, self.machine.target), len(p.strides[source]) - 1
        base, epilogue = plan_result(program, operation, target, p.strides, ())
        result = Result(
            operation.compute_type,
            view_of(program, p, target, base),
            epilogue=epilogue.with_operands(lambda view: view.fixing(row)),
        )
        formula = Formula(
            source=view_of(program, p, source),
            reducer=Sum(p.dtype),
            finalizer=result,
            item="product" if self.is_box else "itself",
            fill=self.schedule.stored_zero,
            weights=View(program.array("w").cast(p.dtype), p.strides["w"]),
            offsets=[0, *accumulate(line.taps * (line.taps > 1) for line in p.columns)],
        )
        add_filter(program, self.schedule, formula)
        return program
