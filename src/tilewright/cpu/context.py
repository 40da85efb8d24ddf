"""What a candidate is given besides its operation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilewright.cpu.machine.processor import Machine
from tilewright.operations.operation import Operation
from tilewright.runtime.engine import Engine
from tilewright.runtime.plan import Declined, Plan, Proposal


@dataclass(frozen=True)
class Context:
    machine: Machine
    constant: frozenset[str]  # the inputs that will be prepared
    engine: Engine

    def plan(self, part: Operation) -> Plan:
        """The best plan for an operation that serves as a part of another."""
        return self.engine.plans(part, self.constant)[0]


Answers: TypeAlias = Iterable[Proposal | Declined]
Candidate: TypeAlias = Callable[[Any, Context], Answers]
