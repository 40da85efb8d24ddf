"""The gradients of a transposed convolution, which are the plain one and its weights' gradient."""

from __future__ import annotations

from tilewright.cpu.composite import Part, compose
from tilewright.cpu.context import Answers, Context
from tilewright.errors import UnsupportedError
from tilewright.operations.convolution import (
    Conv,
    ConvBackwardWeights,
    ConvTranspose,
    ConvTransposeBackward,
)
from tilewright.operations.elements import is_half
from tilewright.operations.elementwise import ElementwiseBackward
from tilewright.operations.specs import dense
from tilewright.runtime.plan import Declined


def propose(operation: ConvTransposeBackward, context: Context) -> Answers:
    dy, x, w = (operation.inputs[name] for name in ("dy", "x", "w"))
    is_plain_half = is_half(dy.dtype) and dy.dtype == x.dtype == w.dtype and not operation.post_ops
    if operation._converted and not is_plain_half:
        return [Declined("two convolutions", "they would round between their steps")]
    window, parts, gradient = operation._plain_window, [], "dy"
    if operation.post_ops:
        y, bias, gradient = dense(dy), operation.inputs.get("bias"), "dy before the post-ops"
        parts.append(Part(ConvTranspose(x, w, bias, out=y, **operation._forward_window), {}))
        undoing = ElementwiseBackward(dy, y, operation.post_ops, out=y)
        parts.append(Part(undoing, {"x": "y", "dx": gradient}))
        dy = y
    if dx := operation.outputs.get("dx"):
        parts.append(Part(Conv(dy, w, out=dx, **window), {"x": gradient, "y": "dx"}))
    if dw := operation.outputs.get("dw"):
        weights = ConvBackwardWeights(x, dy, w.shape, out=dw, **window)
        parts.append(Part(weights, {"dy": "x", "x": gradient}))
    try:
        return list(compose(operation, context, parts, parts[-1]))
    except UnsupportedError as error:  # a step lacks the algorithm that was asked for
        return [Declined("two convolutions", str(error), operation.algorithm)]
