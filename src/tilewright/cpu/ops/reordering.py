"""Filters of an image whose pixels lie awkwardly, such as `image[..., ::-1]`, on a dense copy.

A window reads each element several times, so putting it in order once can pay.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.ops.convolution.separable import seconds_in_passes
from tilewright.kernels.axes import by_stride
from tilewright.operations.convolution import Convolution
from tilewright.operations.pooling import Pooling
from tilewright.operations.specs import TensorSpec, dense
from tilewright.runtime.parts import Part, copying
from tilewright.runtime.plan import Proposal
from tilewright.symbolic.traces import is_symbolic

ON_A_COPY = ", on a dense copy"  # the end of such a plan's name
_MOST_BYTES = 256 << 20  # a larger array may be a mapped file that memory cannot hold
_SHORT_ROW = 16  # elements; fewer fill no vector


def propose(operation: Convolution | Pooling, context: Context) -> Answers:
    if is_symbolic(operation) or not (copies := _copies(operation)):
        return
    renamed, tidy = {name: f"dense {name}" for name in copies}, operation._with_specs(copies)
    main = Part(tidy, renamed, takes_views=True)
    parts = [copying(name, operation.inputs[name], renamed[name], copies[name]) for name in copies]
    # A convolution's estimate leaves out the passes that it may take, which gain from a copy too.
    before, after = (
        seconds_in_passes(each, context) if isinstance(each, Convolution) else math.inf
        for each in (operation, tidy)
    )
    for answer in compose(operation, context, [*parts, main], main):
        answer = replace(answer, name=answer.name + ON_A_COPY)
        if isinstance(answer, Proposal):
            gain = min(before, answer.cost) - min(after, answer.cost)
            answer = replace(answer, cost=answer.cost - max(gain, 0) / 2)
        yield answer


def _copies(operation: Convolution | Pooling) -> dict[str, TensorSpec]:
    """The spec of a dense copy, for each array that windows read and that lies awkwardly."""
    result, names = next(iter(operation.outputs.values())), [next(iter(operation.inputs))]
    if isinstance(operation, Convolution):
        if operation.geometry.in_channels > 1:
            return {}
    elif "x" in operation.inputs and operation.geometry.kind != "average":
        names.append("x")
    # A pooling layer of a network has kernels that change the order by themselves.
    may_reorder = isinstance(operation, Convolution) or operation.geometry.layout.name == "spatial"
    copies = {}
    for name in names:
        spec = operation.inputs[name]
        copy = spec._changed(order=result.order) if may_reorder else dense(spec)
        if spec.nbytes <= _MOST_BYTES and _is_awkward(spec, copy):
            copies[name] = copy
    return copies


def _is_awkward(spec: TensorSpec, copy: TensorSpec) -> bool:
    """Whether an array steps otherwise than its copy along the axes that a vector would cover."""
    covered = 1
    for axis in reversed(by_stride(copy.steps, range(copy.ndim))):
        if covered < _SHORT_ROW and spec.steps[axis] != copy.steps[axis]:
            return True
        covered *= copy.shape[axis]
    return False
