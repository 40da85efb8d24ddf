"""Post-ops, as threads apply them on the way to memory. The formulas are the CPU's too."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.cuda.program import Program
from tilewright.cuda.views import Cursor, View
from tilewright.language.activations import apply_post_op, post_op_gradient
from tilewright.language.module import DType
from tilewright.language.values import Number, Value
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import operand_name


class Stage(NamedTuple):
    kind: str
    numbers: tuple[Number, ...]
    operand: View | None

    def parameters(self, cursor: Cursor, dtype: DType) -> list[Number]:
        numbers = [n.cast(dtype) if isinstance(n, Value) else n for n in self.numbers]
        return numbers if self.operand is None else [self.operand.read(cursor, dtype), *numbers]


class Destination(NamedTuple):
    """An array to write, and the post-ops that come first. Their arrays have the same axes."""

    view: View
    stages: tuple[Stage, ...] = ()

    @classmethod
    def of(cls, program: Program, operation: Operation) -> Destination:
        """The operation's first result."""
        result = program.view(next(iter(operation.outputs)))
        stages = []
        for position, step in enumerate(operation.post_ops):
            operand = None
            if step.operand is not None:
                missing = [None] * (len(result.strides) - step.operand.ndim)
                axes = [*missing, *range(step.operand.ndim)]
                operand = program.view(operand_name(position)).along(axes)
            stages.append(Stage(step.kind, step.numbers, operand))
        return cls(result, tuple(stages))

    def changed(self, change: Callable[[View], View]) -> Destination:
        stages = (s._replace(operand=s.operand and change(s.operand)) for s in self.stages)
        return Destination(change(self.view), tuple(stages))

    def write(self, cursor: Cursor, value: Value) -> None:
        for stage in self.stages:
            value = apply_post_op(stage.kind, value, *stage.parameters(cursor, value.dtype))
        self.view.write(cursor, value)

    def gradient(self, cursor: Cursor, dy: Value, x: Value) -> Value:
        """The gradient for `x`, the input of the post-ops, given `dy`, that for their result."""
        inputs = []
        for stage in self.stages:
            parameters = stage.parameters(cursor, x.dtype)
            inputs.append((stage.kind, x, parameters))
            x = apply_post_op(stage.kind, x, *parameters)
        for kind, x, parameters in reversed(inputs):
            dy = post_op_gradient(kind, dy, x, *parameters)
        return dy
