"""The epilogue: post-ops and requantisation, applied to vectors on their way to memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.kernels.views import AnyView
from tilewright.language.activations import apply_post_op, post_op_gradient
from tilewright.language.maths import clamp
from tilewright.language.module import F32, F64, I32, DType
from tilewright.language.values import Int, Number, Value
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import operand_name
from tilewright.operations.specs import Shape

# Kinds of stage that turn int32 sums into floats. Their array is a bias of int32.
_FROM_SUMS = {"sums as float32": F32, "sums as float64": F64}


class Stage(NamedTuple):
    """One post-op, or one step of a requantisation."""

    kind: str
    numbers: tuple[Number, ...]
    operand: AnyView | None  # indexed like the result

    def parameters(self, dtype: DType, read: Callable[[AnyView], Value]) -> list[Number]:
        numbers = [n.cast(dtype) if isinstance(n, Value) else n for n in self.numbers]
        if self.operand is None:
            return numbers
        array, operand = self.operand.base, read(self.operand)
        return [array.decode(operand, dtype) if operand.dtype == array.dtype else operand, *numbers]

    def apply(self, value: Value, read: Callable[[AnyView], Value]) -> Value:
        if self.kind not in _FROM_SUMS:
            return apply_post_op(self.kind, value, *self.parameters(value.dtype, read))
        dtype = _FROM_SUMS[self.kind]
        if self.operand is None:
            return value.cast(dtype)
        # As much of the bias as cannot overflow is added exactly. That is nearly always all of it.
        bias, room = self.parameters(I32, read)
        assert isinstance(bias, Value)
        fitting = clamp(bias, -room, room)
        return (value + fitting).cast(dtype) + (bias - fitting).cast(dtype)


class Epilogue(NamedTuple):
    """The stages that a result passes through, in order."""

    stages: tuple[Stage, ...] = ()

    def apply(self, value: Value, read: Callable[[AnyView], Value]) -> Value:
        """The value after all stages.

        `read` loads the lanes of an operand that lie beside those of `value`, either as they are
        stored or as `Pointer.read` gives them.
        """
        for stage in self.stages:
            value = stage.apply(value, read)
        return value

    @property
    def takes_sums(self) -> bool:
        """Whether the first stage starts from int32 sums rather than from floats."""
        return bool(self.stages) and self.stages[0].kind in _FROM_SUMS

    def gradient(self, dy: Value, x: Value, read: Callable[[AnyView], Value]) -> Value:
        """The gradient for `x`, given the gradient `dy` for `apply(x, read)`."""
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

    def with_operands(self, change: Callable[[AnyView], AnyView]) -> Epilogue:
        return Epilogue(
            tuple(s._replace(operand=change(s.operand)) if s.operand else s for s in self.stages)
        )

    @property
    def operands(self) -> list[AnyView]:
        return [stage.operand for stage in self.stages if stage.operand]


def operand_strides(operation: Operation) -> dict[str, Shape]:
    """The strides of each post-op's array, broadcast to the axes of the first result."""
    rank = next(iter(operation.outputs.values())).ndim
    return {
        operand_name(position): (0,) * (rank - step.operand.ndim) + step.operand.steps
        for position, step in enumerate(operation.post_ops)
        if step.operand is not None
    }


def epilogue_of(operation: Operation, view_of: Callable[[str], AnyView]) -> Epilogue:
    """The operation's post-ops, given the view of each of their arrays by its name."""
    stages = []
    for position, step in enumerate(operation.post_ops):
        view = view_of(operand_name(position)) if step.operand else None
        stages.append(Stage(step.kind, step.numbers, view))
    return Epilogue(tuple(stages))
