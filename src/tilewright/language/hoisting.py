"""Loop-invariant code motion, done while a kernel is traced.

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
        self._preheaders: list[dict[str, str]] = []  # for each open loop, results by instruction
        self._depths: dict[str, int] = {}  # how many loops enclose each result

    @contextmanager
    def loop(self) -> Iterator[dict[str, str]]:
        """Enclose a loop. It yields the loop's preheader, which is complete once the block ends."""
        preheader: dict[str, str] = {}
        self._preheaders.append(preheader)
        yield preheader
        self._preheaders.pop()

    def take(self, result: str, instruction: str) -> str | None:
        """Hoist an instruction and return its result's name, or None if it must stay in place."""
        depth = len(self._preheaders)
        if _PURE.match(instruction):
            operands = _OPERAND.findall(instruction)
            depth = min(depth, max((self._depths.get(name, 0) for name in operands), default=0))
        self._depths[result] = depth
        if depth == len(self._preheaders):
            return None
        return self._preheaders[depth].setdefault(instruction, result)
