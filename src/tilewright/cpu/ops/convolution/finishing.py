"""A convolution's bias and post-ops as passes of their own, for sums that are not whole sooner."""

from __future__ import annotations

from typing import Any

from tilewright.operations.convolution import Convolution
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.post_ops import PostOp, operand_name
from tilewright.runtime.parts import Part


def bare(operation: Convolution, **changes: Any) -> Convolution:
    """The same convolution, with no bias and no post-ops."""
    no_bias = {"bias": None} if "bias" in operation.inputs else {}
    return operation._replace(post_ops=(), **no_bias, **changes)


def finishing_parts(operation: Convolution) -> list[Part]:
    """The parts that apply the bias and the post-ops to the result, in place."""
    ((name, result),) = operation.outputs.items()
    in_place, parts = {"x": name, "y": name}, []
    if bias := operation.inputs.get("bias"):
        layout = operation.geometry.layout
        strides = layout.physical([0, *(bias.steps or [0]), *[0] * layout.rank])
        broadcast = PostOp("add", (1,), bias._changed(shape=result.shape, strides=strides))
        add = Elementwise(result, broadcast, out=result)
        parts.append(Part(add, {**in_place, operand_name(0): "bias"}))
    if operation.post_ops:
        parts.append(Part(Elementwise(result, operation.post_ops, out=result), in_place))
    return parts
