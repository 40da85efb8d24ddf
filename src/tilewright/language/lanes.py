"""Operations across the lanes of vectors. Widths are powers of two."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.language.values import Value


def fold(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes into one scalar, half against half."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
    return value


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square matrix, in log2(lanes) rounds of two-vector shuffles.

    Each round exchanges one bit of the row number with the same bit of the lane number.
    """
    result, lanes = list(rows), len(rows)
    bit = 1
    while bit < lanes:
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
        for row in range(lanes):
            if not row & bit:
                a, b = result[row], result[row + bit]
                result[row], result[row + bit] = a.shuffle(low, b), a.shuffle(high, b)
        bit *= 2
    return result
