"""All that follows the sums of a product: the bias, the post-ops and any requantisation."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.requantization import result_of
from tilewright.kernels.views import View
from tilewright.language.activations import CHEAP
from tilewright.language.memory import Pointer
from tilewright.operations.products import SumOfProducts
from tilewright.operations.specs import Shape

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
    return result_of(
        operation,
        program.array(name),
        lambda array: View(program.array(array), strides[array]),
        lambda table: View(program.constants(table, table.dtype), by_channel),
    )
