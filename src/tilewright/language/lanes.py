"""Operations across the lanes of vectors. Widths are powers of two."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.language.module import BYTE, I32
from tilewright.language.target import Target
from tilewright.language.values import Value, select

_BLOCK_BYTES = 16


def fold(value: Value, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
    """Reduce a vector to so many lanes, by combining its two halves repeatedly."""
    while value.lanes > lanes:
        half = value.lanes // 2
        value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
    return value


def lane_totals(vectors: Sequence[Value]) -> Value:
    """A vector whose lane i holds the sum of all lanes of vector i."""
    lanes = vectors[0].lanes
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], None], strict=False)
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return vectors[0]


def select_lanes(vectors: Sequence[Value], picks: Sequence[tuple[int, int]]) -> Value:
    """A vector of the given (vector, lane) pairs, shuffled in one vector after another."""
    first, *others = sorted({home for home, _ in picks})
    result, kept = vectors[first], [lane for _, lane in picks]
    for other in others:  # a lane keeps its pick until its own vector has come
        taken = [i + len(picks) * (home == other) for i, (home, _) in zip(kept, picks, strict=True)]
        result = result.shuffle(taken, vectors[other])
        kept = [i if home <= other else lane for i, (home, lane) in enumerate(picks)]
    return result if others else result.shuffle(kept)


def permuted_vectors(target: Target) -> int:
    """The most vectors that `permute` picks from in one instruction, or 1 if there is none."""
    return 2 if target.isa in ("avx512", "neon") else 1


def permute(vectors: Sequence[Value], picks: Value) -> Value:
    """Lanes of the concatenated vectors, by int32 picks that are known only at run time.

    The vectors are whole registers of 4 or 8 bytes a lane, `permuted_vectors` at most. There is a
    pick for every 4 bytes, so a wide lane takes two. A pick of -1 gives 0.
    """
    dtype, words = vectors[0].dtype, [each.bitcast(I32) for each in vectors]
    isa = picks.module.target.isa
    if isa == "neon":
        places = picks * 0x04040404 + 0x03020100
        tables = [each.bitcast(BYTE) for each in (*words, places)]
        return target_intrinsic(f"aarch64.neon.tbl{len(words)}.v16i8", *tables).bitcast(dtype)
    if isa == "avx512":
        name = "permvar.si" if len(words) == 1 else "vpermi2var.d"
        picked = target_intrinsic(f"x86.avx512.{name}.512", words[0], picks, *words[1:])
    elif isa == "avx2":
        picked = target_intrinsic("x86.avx2.permd", *words, picks)
    else:
        picked, places = words[0], picks & (picks.lanes - 1)
        for lane in range(picks.lanes):
            word = picked._result(
                f"extractelement {words[0].typed}, {places.lane(lane).typed}", lanes=1
            )
            picked = picked._result(f"insertelement {picked.typed}, {word.typed}, i32 {lane}")
    return select(picks >= 0, picked, 0).bitcast(dtype)


def target_intrinsic(name: str, first: Value, *others: Value) -> Value:
    """An intrinsic of one instruction set, whose result has the type of its first operand."""
    operands = [(each.type, each.ir) for each in (first, *others)]
    result = first.module.call(first.type, f"llvm.{name}", operands)
    return Value(first.module, result, first.dtype, first.lanes)


def any_lane(mask: Value) -> Value:
    """Whether a condition holds in at least one lane."""
    name = f"llvm.vector.reduce.or.v{mask.lanes}i1"
    return Value(mask.module, mask.module.call("i1", name, [(mask.type, mask.ir)]), mask.dtype)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square matrix, in log2(lanes) rounds of two-vector shuffles.

    The first rounds interleave lanes within blocks of 16 bytes, and the rest deal out whole blocks.
    Each such shuffle is one instruction that needs no table.
    """
    result, lanes = list(rows), len(rows)
    block = min(lanes, _BLOCK_BYTES // rows[0].dtype.itemsize)
    places = [divmod(lane, block) for lane in range(lanes)]
    lower_halves = [number * block + i // 2 + i % 2 * lanes for number, i in places]
    even_blocks = [2 * number * block + i for number, i in places]
    bits = [1 << n for n in range(lanes.bit_length() - 1)]
    rounds = [(bit, lower_halves, block // 2) for bit in reversed(bits) if bit < block]
    rounds += [(bit, even_blocks, block) for bit in bits if bit >= block]
    for bit, low, distance in rounds:
        high = [pick + distance for pick in low]
        for row in range(lanes):
            if not row & bit:
                a, b = result[row], result[row + bit]
                result[row], result[row + bit] = (_opaque(a.shuffle(p, b)) for p in (low, high))
    return result


def _opaque(value: Value) -> Value:
    """The same vector, hidden from LLVM's x86 back end and its slow merging of shuffles."""
    target = value.module.target
    if not target.is_x86 or value.lanes != target.lanes(value.dtype):
        return value
    return value._result(f'call {value.type} asm "", "=v,0"({value.typed})')
