"""All that follows the sums of a product: the bias, the post-ops and any requantisation."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.kernels.epilogue import Epilogue, Stage, epilogue_of
from tilewright.kernels.views import AnyView
from tilewright.language.memory import Pointer
from tilewright.language.module import F32, F64
from tilewright.language.quantizer import Quantizer
from tilewright.operations.intake import Array
from tilewright.operations.products import SumOfProducts
from tilewright.operations.sums import LARGEST_SUM


def result_of(
    operation: SumOfProducts,
    result: Pointer,
    view_of: Callable[[str], AnyView],
    table_of: Callable[[Array], AnyView],
) -> tuple[Pointer, Epilogue]:
    """The pair with which a kernel ends: `result.write(epilogue.apply(sums, read))`.

    `table_of` gives a view of some constants, of which there is one for each channel.
    """
    sums, spec = operation.sums, next(iter(operation.outputs.values()))
    stages = list(epilogue_of(operation, view_of).stages)
    bias = view_of("bias") if "bias" in operation.inputs else None
    if bias and not (sums and sums.takes(operation.inputs["bias"])):
        stages.insert(0, Stage("add", (1.0,), bias))
        bias = None
    if sums is None:
        return result, Epilogue(tuple(stages))

    dtype = F64 if spec.quantization and spec.dtype.itemsize > 2 else F32
    scales = np.array(sums.scales)
    if spec.quantization is not None:  # a division would take longer than the sums of a thin layer
        (step,), (zero_point,) = spec.quantization.scales, spec.quantization.zero_points
        result = result.quantized(Quantizer(None, zero_point, operation.rounding))
        if all(stage.kind == "relu" for stage in stages):
            scales /= step
        else:
            stages.append(Stage("linear", (1 / step, 0.0), None))
    table = table_of(scales.clip(max=np.finfo(dtype).max).astype(dtype))
    steps = bias and bias._replace(base=bias.base.quantized(None))
    first = Stage(f"sums as {dtype}", (LARGEST_SUM - sums.largest,), steps)
    return result, Epilogue((first, Stage("multiply", (), table), *stages))
