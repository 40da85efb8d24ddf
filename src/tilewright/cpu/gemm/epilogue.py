"""All that follows the sums of a product: the bias, the post-ops and any requantisation."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import Epilogue, Stage, biased_epilogue, epilogue_of
from tilewright.kernels.views import View
from tilewright.language.activations import CHEAP
from tilewright.language.memory import Pointer
from tilewright.language.module import F32, F64, I32
from tilewright.language.quantizer import Quantizer
from tilewright.operations.products import SumOfProducts
from tilewright.operations.specs import Shape
from tilewright.operations.sums import LARGEST_SUM

_MOST_UNROLLED_POST_OPS = 3


def fits_in_tile(operation: SumOfProducts) -> bool:
    """Whether the post-ops are short enough to be written out for each sum of a tile."""
    steps = operation.post_ops
    return len(steps) <= _MOST_UNROLLED_POST_OPS and all(step.kind in CHEAP for step in steps)


def plan_result(
    program: Program,
    operation: SumOfProducts,
    name: str,
    strides: Mapping[str, Shape],
    by_channel: Shape,
) -> tuple[Pointer, Epilogue]:
    """The pair with which a kernel ends: `result.write(epilogue.apply(sums, read))`.

    `strides` run along the kernel's axes, and so do those of a row with a number for each channel.
    """
    if operation.sums:
        return _requantization(program, operation, strides, by_channel)
    epilogue = biased_epilogue(operation, lambda name: View(program.array(name), strides[name]))
    return program.array(name), epilogue


def _requantization(
    program: Program, operation: SumOfProducts, strides: Mapping[str, Shape], by_channel: Shape
) -> tuple[Pointer, Epilogue]:
    sums, ((name, spec),) = operation.sums, operation.outputs.items()
    assert sums is not None
    dtype = F64 if spec.dtype == I32 else F32
    stages = list(epilogue_of(operation, lambda n: View(program.array(n), strides[n])).stages)
    bias = None
    if "bias" in operation.inputs:
        bias = View(program.array("bias").quantized(None), strides["bias"])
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
    table = View(program.constants(scales.clip(max=np.finfo(dtype).max), dtype), by_channel)
    first = Stage(f"sums as {dtype}", (LARGEST_SUM - sums.largest,), bias)
    return result, Epilogue((first, Stage("multiply", (), table), *stages))
