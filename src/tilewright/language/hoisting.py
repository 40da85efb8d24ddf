"""Moves arithmetic out of the loops that it does not depend on, while it is being written.

LLVM's code generator does this too, but gives up once the registers are full. In a deep nest of
short loops, reading a spilled value is still far cheaper than working it out again.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

# These cannot trap and touch no memory, so they may run where the trace did not ask for them.
_PURE = re.compile(
    r"(f?add|f?sub|f?mul|and|or|xor|icmp|select|getelementptr|trunc|[sz]ext|fptrunc|sitofp"
    r"|insertelement|shufflevector) "
)
_OPERAND = re.compile(r"%\w+")


class Hoister:
    def __init__(self) -> None:
        self._preludes: list[dict[str, str]] = []  # for each open loop, results by instruction
        self._depths: dict[str, int] = {}  # how many loops enclose each result

    @contextmanager
    def loop(self) -> Iterator[dict[str, str]]:
        """Yields what must be computed before the loop. That is complete once the block ends."""
        prelude: dict[str, str] = {}
        self._preludes.append(prelude)
        yield prelude
        self._preludes.pop()

    def take(self, result: str, instruction: str) -> str | None:
        """The name that the result has before some loop, or None if it must stay here."""
        depth = len(self._preludes)
        if _PURE.match(instruction):
            operands = _OPERAND.findall(instruction)
            depth = min(depth, max((self._depths.get(name, 0) for name in operands), default=0))
        self._depths[result] = depth
        if depth == len(self._preludes):
            return None
        return self._preludes[depth].setdefault(instruction, result)
