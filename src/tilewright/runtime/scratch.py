"""Working memory. A block serves one call at a time, and is kept so that its pages stay mapped."""

from __future__ import annotations

from tilewright.operations.intake import Array
from tilewright.runtime.arrays import aligned_bytes

_MOST_KEPT = 8
_LARGEST_KEPT_BYTES = 256 << 20
_spare: list[Array] = []


def borrow(size: int) -> Array:
    """A block of at least `size` bytes, aligned to a cache line."""
    try:
        block = _spare.pop()
    except IndexError:
        return aligned_bytes(size)
    return block if len(block) >= size else aligned_bytes(size)


def give_back(block: Array) -> None:
    if len(_spare) < _MOST_KEPT and len(block) <= _LARGEST_KEPT_BYTES:
        _spare.append(block)
