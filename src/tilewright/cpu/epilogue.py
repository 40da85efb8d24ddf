"""Post-ops, as kernels apply them to vectors on their way to memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.activations import apply_post_op
from tilewright.language.values import Int, Number, Value
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import operand_name
from tilewright.operations.specs import Shape


class Stage(NamedTuple):
    kind: str
    numbers: tuple[Number, ...]
    operand: View | None  # indexed like the result


class Epilogue(NamedTuple):
    stages: tuple[Stage, ...] = ()

    def apply(self, value: Value, read: Callable[[View], Value]) -> Value:
        """`read` loads the lanes of an operand that lie beside those of `value`."""
        for kind, numbers, operand in self.stages:
            operands = [] if operand is None else [read(operand)]
            typed = [n.cast(value.dtype) if isinstance(n, Value) else n for n in numbers]
            value = apply_post_op(kind, value, *operands, *typed)
        return value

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
    stages = []
    for position, step in enumerate(operation.post_ops):
        name = operand_name(position)
        view = View(program.array(name), tuple(strides_of(name))) if step.operand else None
        stages.append(Stage(step.kind, step.numbers, view))
    return Epilogue(tuple(stages))
