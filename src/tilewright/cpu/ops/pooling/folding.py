"""An average's gradient for the padded input, folded back onto the elements that it copies.

This opens every way to a plain gradient to the padding modes that repeat the data.
"""

from __future__ import annotations

import math

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.ops import widening
from tilewright.kernels.windows import Windows
from tilewright.language.arguments import known
from tilewright.operations.pad import PadBackward
from tilewright.operations.pooling import PoolBackward, Pooling
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.parts import Part

# A huge stride or dilation can skip nearly all of a huge padding, which is then not worth making.
_MOST_GROWTH = 16


def propose(operation: Pooling, context: Context) -> Answers:
    geometry, layout = operation.geometry, operation.geometry.layout
    is_linear = isinstance(operation, PoolBackward) and geometry.kind == "average"
    if not (is_linear and geometry.repeats_data):
        return ()
    if operation._converted:  # the padded gradient must not be rounded
        return widening.propose(operation, context)
    if any(axis.stop < axis.size for axis in geometry.axes):  # a pad would repeat the cropped end
        return ()
    pads = [(known(a), known(b)) for a, b in (Windows.of(axis).overhangs for axis in geometry.axes)]
    widths, dx = layout.physical([(0, 0), (0, 0), *pads]), operation.outputs["dx"]
    shape = tuple(size + sum(pair) for size, pair in zip(dx.shape, widths, strict=True))
    if math.prod(shape) > _MOST_GROWTH * dx.size:
        return ()

    if shape == dx.shape:  # nothing is repeated
        alone = Part(operation._replace(padding_mode="zeros"), {})
        return compose(operation, context, [alone], alone)
    padded = TensorSpec(shape, dx.dtype, dx.order)
    rest = [(min(0, axis.before), 0) for axis in geometry.axes]
    plain = operation._replace(x=shape, padding=rest, padding_mode="zeros", out=padded)
    fold = PadBackward(padded, widths, mode=geometry.padding_mode, out=dx)
    main = Part(plain, {"dx": "padded"})
    return compose(operation, context, [main, Part(fold, {"dy": "padded"})], main)
