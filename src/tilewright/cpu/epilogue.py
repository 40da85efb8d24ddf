"""Post-ops, as kernels apply them to vectors on their way to memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.activations import apply_post_op, post_op_gradient
from tilewright.language.module import DType
from tilewright.language.values import Int, Number, Value
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import operand_name
from tilewright.operations.specs import Shape


class Stage(NamedTuple):
    kind: str
    numbers: tuple[Number, ...]
    operand: View | None  # indexed like the result

    def parameters(self, dtype: DType, read: Callable[[View], Value]) -> list[Number]:
        operands = [] if self.operand is None else [read(self.operand)]
        return [*operands, *(n.cast(dtype) if isinstance(n, Value) else n for n in self.numbers)]


class Epilogue(NamedTuple):
    stages: tuple[Stage, ...] = ()

    def apply(self, value: Value, read: Callable[[View], Value]) -> Value:
        """`read` loads the lanes of an operand that lie beside those of `value`."""
        for stage in self.stages:
            value = apply_post_op(stage.kind, value, *stage.parameters(value.dtype, read))
        return value

    def gradient(self, dy: Value, x: Value, read: Callable[[View], Value]) -> Value:
        """The gradient for `x`, given `dy`, that for `apply(x, read)`."""
        visited = []
        for stage in self.stages:
            parameters = stage.parameters(x.dtype, read)
            visited.append((stage.kind, x, parameters))
            x = apply_post_op(stage.kind, x, *parameters)  # LLVM drops whatever goes unused
        for kind, x, parameters in reversed(visited):
            dy = post_op_gradient(kind, dy, x, *parameters)
        return dy

    def shifted(self, *index: Int) -> Epilogue:
        return self.with_operands(lambda view: view.shifted(*index))

    def with_operands(self, change: Callable[[View], View]) -> Epilogue:
        return Epilogue(
            tuple(s._replace(operand=change(s.operand)) if s.operand else s for s in self.stages)
        )

    @property
    def operands(self) -> list[View]:
        return [stage.operand for stage in self.stages if stage.operand]


def operand_strides(operation: Operation) -> dict[str, Shape]:
    """The strides of each post-op's array, broadcast to the axes of the first result."""
    rank = next(iter(operation.outputs.values())).ndim
    return {
        operand_name(position): (0,) * (rank - step.operand.ndim) + step.operand.steps
        for position, step in enumerate(operation.post_ops)
        if step.operand is not None
    }


def plan_epilogue(
    program: Program, operation: Operation, strides_of: Callable[[str], Sequence[int]]
) -> Epilogue:
    """The operation's post-ops. `strides_of` gives an input's strides along the kernel's axes."""
    return epilogue_of(operation, lambda name: View(program.array(name), tuple(strides_of(name))))


def epilogue_of(operation: Operation, view_of: Callable[[str], View]) -> Epilogue:
    """The operation's post-ops, given the view of each of their arrays by its name."""
    stages = []
    for position, step in enumerate(operation.post_ops):
        view = view_of(operand_name(position)) if step.operand else None
        stages.append(Stage(step.kind, step.numbers, view))
    return Epilogue(tuple(stages))
