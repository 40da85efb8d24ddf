"""What candidates are told, what they answer, and the arithmetic of their estimates."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilewright.cuda.program import Program
from tilewright.language.module import F64, DType
from tilewright.operations.operation import Operation
from tilewright.operations.quantization import WHOLE

# As on an H100.
BYTES_PER_SECOND = 22e9  # for each multiprocessor
LAUNCH_SECONDS = 2e-6


@dataclass(frozen=True)
class Context:
    """What a candidate knows of the GPU."""

    multiprocessors: int
    allows_tf32: bool

    def seconds(self, size: int, launches: int = 1, computing: float = 0.0) -> float:
        """The estimate for launches that move so many bytes, partly while they compute."""
        moving = size / (BYTES_PER_SECOND * self.multiprocessors)
        return launches * LAUNCH_SECONDS + math.hypot(moving, computing)


@dataclass(frozen=True)
class Offer:
    """A candidate's proposal, which is laid out anew for each placement of the arrays."""

    name: str
    cost: float
    lay_out: Callable[[Program], None]  # adds the steps, and takes all strides from the program
    details: Mapping[str, object] = field(default_factory=dict)


def bound_by_memory(
    name: str, operation: Operation, context: Context, lay_out: Callable[[Program], None]
) -> list[Offer]:
    """The answer of a candidate that has one way, which costs about a pass over each array."""
    return [Offer(name, context.seconds(operation._nbytes), lay_out)]


def arithmetic_type(operation: Operation) -> DType:
    """The type to compute in. Float64 sums quantised values exactly, so ties round by the rule."""
    specs = operation._specs.values()
    sizes = [spec.dtype.itemsize for spec in specs if spec.quantization not in (None, WHOLE)]
    needs_float64 = sizes and (not operation._imitates_armnn or max(sizes) > 2)
    is_wide = any(spec.dtype == F64 for spec in specs)  # as batch norm's vectors may be
    return F64 if needs_float64 or is_wide else operation.compute_type
