"""Filters of an image whose pixels lie awkwardly, such as `image[..., ::-1]`, on a dense copy.

A window reads each element several times, so putting it in order once can pay.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Answers, Context
from tilewright.kernels.axes import by_stride
from tilewright.operations.convolution import Convolution
from tilewright.operations.pooling import Pooling
from tilewright.operations.specs import TensorSpec, dense
from tilewright.runtime.parts import Part, copying
from tilewright.symbolic.traces import is_symbolic

_MOST_BYTES = 256 << 20  # a larger array may be a mapped file that memory cannot hold
_SHORT_ROW = 16  # elements; fewer fill no vector


def propose(operation: Convolution | Pooling, context: Context) -> Answers:
    geometry, result = operation.geometry, next(iter(operation.outputs.values()))
    is_dense = isinstance(operation, Convolution) and operation.geometry.in_channels > 1
    if is_dense or is_symbolic(operation):
        return ()
    names = (
        {"dy"}
        if operation._arguments.get("kind") == "average" and "dy" in operation.inputs
        else {"x", "dy"}
    )
    copies = {}
    for name in names & operation.inputs.keys():
        spec = operation.inputs[name]
        copy = (
            spec._changed(order=result.order) if geometry.layout.name == "spatial" else dense(spec)
        )
        if spec.nbytes <= _MOST_BYTES and _is_awkward(spec, copy):
            copies[name] = copy
    if not copies:
        return ()
    renamed = {name: f"dense {name}" for name in copies}
    main = Part(operation._with_specs(copies), renamed, takes_views=True)
    parts = [copying(n, operation.inputs[n], renamed[n], copies[n]) for n in sorted(copies)]
    answers = compose(operation, context, [*parts, main], main)
    return [replace(answer, name=f"{answer.name}, on a dense copy") for answer in answers]


def _is_awkward(spec: TensorSpec, copy: TensorSpec) -> bool:
    """Whether an array steps otherwise than its copy along the axes that a vector would cover."""
    covered = 1
    for axis in reversed(by_stride(copy.steps, range(copy.ndim))):
        if covered < _SHORT_ROW and spec.steps[axis] != copy.steps[axis]:
            return True
        covered *= copy.shape[axis]
    return False
