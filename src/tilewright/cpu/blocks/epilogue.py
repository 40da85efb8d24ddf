"""Builds the epilogue of an operation from the arrays of a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.cpu.threading.program import Program
from tilewright.kernels.epilogue import Epilogue, epilogue_of
from tilewright.kernels.views import View
from tilewright.operations.operation import Operation


def plan_epilogue(
    program: Program, operation: Operation, strides_of: Callable[[str], Sequence[int]]
) -> Epilogue:
    """The operation's post-ops. `strides_of` gives an input's strides along the kernel's axes."""
    return epilogue_of(operation, lambda name: View(program.array(name), tuple(strides_of(name))))
