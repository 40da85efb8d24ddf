"""The gradients of a transposed convolution, which are the plain one and its weights' gradient."""

from __future__ import annotations

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Answers, Context
from tilewright.errors import UnsupportedError
from tilewright.operations.convolution import (
    ConvTransposeBackward,
)
from tilewright.runtime.parts import of_transpose_gradient, rounds_between_parts
from tilewright.runtime.plan import Declined


def propose(operation: ConvTransposeBackward, context: Context) -> Answers:
    if rounds_between_parts(operation):
        return [Declined("two convolutions", "they would round between their steps")]
    parts = of_transpose_gradient(operation)
    try:
        return list(compose(operation, context, parts, parts[-1]))
    except UnsupportedError as error:  # a step lacks the algorithm that was asked for
        return [Declined("two convolutions", str(error), operation.algorithm)]
