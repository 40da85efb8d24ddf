"""How large a network may be."""

from __future__ import annotations

from tilewright.cpu.machine.memory import installed_bytes
from tilewright.errors import FormatError, ShapeError

MOST_LAYERS = 100_000  # with those of subgraphs, and of each use of a function
DEEPEST_NESTING = 24  # of subgraphs and functions within each other
LONGEST_PARAMETER = 1 << 16  # in elements, of a tensor that holds sizes, axes or the like


def require_memory(what: str, size: int) -> None:
    """Refuse what could never fit, before the system starts to swap or kills the process."""
    if size > installed_bytes():
        raise ShapeError(
            f"{what} needs {size / 2**30:,.1f} GiB, "
            f"but this machine has {installed_bytes() / 2**30:,.1f} GiB of memory"
        )


def require_shallow(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise FormatError(f"its subgraphs and functions nest over {DEEPEST_NESTING} deep")
