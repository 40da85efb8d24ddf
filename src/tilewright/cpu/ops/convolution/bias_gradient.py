"""The weights' gradient with the bias's: the same without it, and then a sum over dy."""

from __future__ import annotations

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Answers, Context
from tilewright.operations.convolution import ConvBackwardWeights
from tilewright.operations.reduction import Reduce
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.parts import Part


def propose(operation: ConvBackwardWeights, context: Context) -> Answers:
    if "dbias" not in operation.outputs:
        return ()
    dy, channels = operation.inputs["dy"], operation.geometry.layout.axes[1]
    axes = tuple(axis for axis in range(dy.ndim) if axis != channels)
    # Without a channel axis the sum is a scalar, which lies just as dbias's one element does.
    dbias = operation.outputs["dbias"]
    total = Reduce(dy, "sum", axes, out=TensorSpec((), dbias.dtype) if channels is None else dbias)
    main = Part(operation._replace(with_bias=False, out=operation.outputs["dw"]), {})
    return compose(operation, context, [main, Part(total, {"x": "dy", "y": "dbias"})], main)
