"""Offers a convolution to each algorithm."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType

from tilewright.cpu.context import Context
from tilewright.cpu.ops.convolution.depthwise import planner as depthwise
from tilewright.cpu.ops.convolution.direct import forward as direct
from tilewright.cpu.ops.convolution.direct import gradient as direct_gradient
from tilewright.cpu.ops.convolution.planar import forward as planar
from tilewright.cpu.ops.convolution.planar import gradient as planar_gradient
from tilewright.cpu.ops.convolution.problem import as_problem
from tilewright.cpu.ops.convolution.winograd import candidates as winograd
from tilewright.operations.convolution import Convolution
from tilewright.runtime.plan import Declined, Proposal

_FOR_DATA = (direct, depthwise, planar)
_FOR_WEIGHTS = (direct_gradient, depthwise, planar_gradient)
_REPEATING = (planar, planar_gradient)  # the others pad only with zeros
_MOST_PHASES = 1 << 16  # along one axis; a table describes each
_MOST_TAPS = 1 << 18  # likewise


def propose_convolution(operation: Convolution, context: Context) -> Iterator[Proposal | Declined]:
    repeats = operation.geometry.padding_mode != "zeros"
    is_adjoint = operation._is_adjoint
    if (repeats and is_adjoint) or "dbias" in operation.outputs:
        return  # other candidates build these from the plain forms
    if is_adjoint and any(min(s.stride, s.size) > _MOST_PHASES for s in operation.geometry.slides):
        yield Declined("direct", f"a stride is over {_MOST_PHASES}")
        return
    if (taps := max(slide.taps for slide in operation.geometry.slides)) > _MOST_TAPS:
        yield Declined("direct", f"the window has {taps} taps along one axis, over {_MOST_TAPS}")
        return
    problem = as_problem(operation, context.machine, context.constant)
    algorithms: list[ModuleType] = [
        algorithm
        for algorithm in (_FOR_WEIGHTS if problem.is_gradient else _FOR_DATA)
        if algorithm in _REPEATING or not repeats
    ]
    if operation.algorithm != "direct" and not repeats:
        algorithms.append(winograd)
    for algorithm in algorithms:
        yield from algorithm.propose(problem)
