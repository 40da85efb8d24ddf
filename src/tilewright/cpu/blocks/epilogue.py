"""Builds the epilogue of an operation from the arrays of a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import Epilogue, Stage, epilogue_of
from tilewright.kernels.views import View
from tilewright.language.memory import Pointer
from tilewright.language.module import F32, F64, I32
from tilewright.language.quantizer import Quantizer
from tilewright.operations.convolution import Convolution
from tilewright.operations.operation import Operation
from tilewright.operations.sums import LARGEST_SUM


def plan_epilogue(
    program: Program, operation: Operation, strides_of: Callable[[str], Sequence[int]]
) -> Epilogue:
    """The operation's post-ops. `strides_of` gives an input's strides along the kernel's axes."""
    return epilogue_of(operation, lambda name: View(program.array(name), tuple(strides_of(name))))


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
