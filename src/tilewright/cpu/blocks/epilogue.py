"""Post-ops and requantisation, as kernels apply them to vectors on their way to memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.cpu.threading.program import Program
from tilewright.kernels.views import View
from tilewright.language.activations import apply_post_op, post_op_gradient
from tilewright.language.maths import clamp
from tilewright.language.memory import Pointer
from tilewright.language.module import F32, F64, I32, DType
from tilewright.language.quantizer import Quantizer
from tilewright.language.values import Int, Number, Value
from tilewright.operations.convolution import Convolution
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import operand_name
from tilewright.operations.specs import Shape
from tilewright.operations.sums import LARGEST_SUM

# Kinds of stage that turn int32 sums into floats. Their array is a bias of int32.
_FROM_SUMS = {"sums as float32": F32, "sums as float64": F64}


class Stage(NamedTuple):
    kind: str
    numbers: tuple[Number, ...]
    operand: View | None  # indexed like the result

    def parameters(self, dtype: DType, read: Callable[[View], Value]) -> list[Number]:
        numbers = [n.cast(dtype) if isinstance(n, Value) else n for n in self.numbers]
        if self.operand is None:
            return numbers
        array, operand = self.operand.base, read(self.operand)
        return [array.decode(operand, dtype) if operand.dtype == array.dtype else operand, *numbers]

    def apply(self, value: Value, read: Callable[[View], Value]) -> Value:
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
    stages: tuple[Stage, ...] = ()

    def apply(self, value: Value, read: Callable[[View], Value]) -> Value:
        """`read` loads the lanes of an operand that lie beside those of `value`.

        It may give them as they are stored, or as `Pointer.read` does.
        """
        for stage in self.stages:
            value = stage.apply(value, read)
        return value

    @property
    def takes_sums(self) -> bool:
        """Whether it starts from int32 sums rather than from floats."""
        return bool(self.stages) and self.stages[0].kind in _FROM_SUMS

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


def plan_requantization(
    program: Program,
    operation: Convolution,
    strides_of: Callable[[str], Sequence[int]],
    channel_strides: Sequence[int],
) -> tuple[Pointer, Epilogue]:
    """All that follows an integer convolution's sums: `result.write(epilogue.apply(sums, read))`.

    `channel_strides` are those, along the kernel's axes, of a row with a number for each channel.
    """
    sums, ((name, spec),) = operation.sums, operation.outputs.items()
    assert sums is not None
    dtype = F64 if spec.dtype == I32 else F32
    stages = list(plan_epilogue(program, operation, strides_of).stages)
    bias = None
    if "bias" in operation.inputs:
        bias = View(program.array("bias").quantized(None), tuple(strides_of("bias")))
        if not sums.takes(operation.inputs["bias"]):
            stages.insert(0, Stage("add", (1.0,), bias))
            bias = None

    result, scales = program.array(name), np.array(sums.scales)
    if spec.quantization is not None:  # a division would take longer than the sums of a thin layer
        (step,), (zero_point,) = spec.quantization.scales, spec.quantization.zero_points
        result = result.quantized(Quantizer(None, zero_point, operation.rounding))
        if all(stage.kind == "relu" for stage in stages):
            scales /= step
        else:
            stages.append(Stage("linear", (1 / step, 0.0), None))
    table = View(
        program.constants(scales.clip(max=np.finfo(dtype).max), dtype), tuple(channel_strides)
    )
    first = Stage(f"sums as {dtype}", (LARGEST_SUM - sums.largest,), bias)
    return result, Epilogue((first, Stage("multiply", (), table), *stages))
