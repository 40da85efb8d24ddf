"""The first `count` lanes of a vector, moved in pieces of powers of two.

Where a target has no masked instruction, LLVM takes a branch for each lane. This takes one for each
bit of the count, and touches no more memory.
"""

from __future__ import annotations

from tilewright.language.kernel import Kernel, Variable
from tilewright.language.memory import Pointer
from tilewright.language.module import BOOL, BYTE, F32
from tilewright.language.values import Int, Value, is_known


def as_mask(k: Kernel, count: Int) -> Int:
    """A count of lanes, made a run-time value where one masked access beats several pieces."""
    is_ragged = isinstance(count, int) and count.bit_count() > 1
    return k.integer(count) if is_ragged and k.target.free_masks else count


def load_first(k: Kernel, place: Pointer, lanes: int, count: Int, stride: Int = 1) -> Value:
    """Load the first `count` lanes. The last piece comes first, and each other one shifts it up."""
    has_masks = k.target.has("avx2") and place.dtype.itemsize >= F32.itemsize
    if isinstance(count, int) or k.target.free_masks or has_masks or not is_known(stride, 1):
        return place.load(lanes, count, stride)
    if place.dtype == BOOL:
        return load_first(k, place.cast(BYTE), lanes, count).cast(BOOL)
    loaded = Variable(k.constant(0, place.dtype, lanes))
    for size in _sizes(lanes):
        with k.when((count & size) > 0):
            piece = (place + (count & -2 * size)).load(lanes, size)
            picks = [*range(size), *range(lanes, 2 * lanes - size)]
            loaded.value = piece.shuffle(picks, loaded.value)
    return loaded.value


def store_first(k: Kernel, place: Pointer, value: Value, count: Int, stride: Int = 1) -> None:
    """Store the first `count` lanes. AVX2's masked stores are avoided too: AMD's are slow."""
    if isinstance(count, int) or k.target.free_masks or not is_known(stride, 1):
        place.store(value, count, stride)
        return
    if place.dtype == BOOL:
        place, value = place.cast(BYTE), value.cast(BYTE)
    rest = Variable(value)
    for size in reversed(_sizes(value.lanes)):
        with k.when((count & size) > 0):
            (place + (count & -2 * size)).store(rest.value, size)
            rest.value = rest.value.shuffle(range(size, size + value.lanes))


def _sizes(lanes: int) -> list[int]:
    return [1 << bit for bit in range(lanes.bit_length())]
