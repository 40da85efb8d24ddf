"""Results that threads write through an epilogue."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.cuda.program import Program
from tilewright.cuda.views import Cursor, View
from tilewright.kernels.epilogue import Epilogue, epilogue_of
from tilewright.language.values import Value
from tilewright.operations.operation import Operation


class Destination(NamedTuple):
    """An array to write, and the post-ops that come first. Their arrays have the same axes."""

    view: View
    epilogue: Epilogue = Epilogue()

    @classmethod
    def of(cls, program: Program, operation: Operation) -> Destination:
        """The operation's first result, with its post-ops."""
        result = program.view(next(iter(operation.outputs)))
        rank = len(result.strides)
        return cls(result, epilogue_of(operation, lambda name: broadcast_view(program, name, rank)))

    def changed(self, change: Callable[[View], View]) -> Destination:
        return Destination(change(self.view), self.epilogue.with_operands(change))

    def write(self, cursor: Cursor, value: Value) -> None:
        cursor.write(self.view, self.epilogue.apply(value, cursor.read))


def broadcast_view(program: Program, name: str, rank: int) -> View:
    """One of the program's arrays, along the last of so many axes."""
    own = program.specs[name].ndim
    return program.view(name).along([*[None] * (rank - own), *range(own)])
