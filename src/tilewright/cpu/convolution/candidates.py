"""Offers a convolution to each algorithm."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.cpu.context import Context
from tilewright.cpu.convolution import direct, direct_gradient, narrow, planar, planar_gradient
from tilewright.cpu.convolution.problem import as_problem
from tilewright.cpu.convolution.winograd import candidates as winograd
from tilewright.operations.convolution import Conv, ConvBackwardWeights, Convolution
from tilewright.runtime.plan import Declined, Proposal

_FOR_DATA = (direct, narrow, planar)
_FOR_WEIGHTS = (direct_gradient, narrow, planar_gradient)
_MOST_PHASES = 1 << 16  # along one axis; a table describes each


def propose_convolution(operation: Convolution, context: Context) -> Iterator[Proposal | Declined]:
    if operation.geometry.padding_mode != "zeros" or "dbias" in operation.outputs:
        return  # other candidates build these from the plain forms
    is_adjoint = not isinstance(operation, Conv | ConvBackwardWeights)
    if is_adjoint and any(min(s.stride, s.size) > _MOST_PHASES for s in operation.geometry.slides):
        yield Declined("direct", f"a stride is over {_MOST_PHASES}")
        return
    problem = as_problem(operation, context.machine, context.constant)
    algorithms = _FOR_WEIGHTS if problem.is_gradient else _FOR_DATA
    answers = [answer for algorithm in algorithms for answer in algorithm.propose(problem)]
    yield from answers
    if operation.algorithm != "direct":
        best = min((a for a in answers if isinstance(a, Proposal)), key=lambda a: a.cost)
        yield from winograd.propose(problem, best.build)
