"""Plans: how an operation will be computed, as data that can be printed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilewright.language.llvm import lock
from tilewright.lazy import lazy
from tilewright.operations.operation import Operation
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.primitive import Primitive
from tilewright.runtime.routine import Routine


@dataclass(frozen=True)
class Proposal:
    """A candidate's offer. Its cost follows from shapes alone, never from the number of threads."""

    name: str
    cost: float  # estimated seconds on one core, or on a whole GPU
    build: Callable[[], Routine]
    details: Mapping[str, object] = field(default_factory=dict)
    algorithm: str = "direct"
    primitive: type[Primitive] = Primitive


@dataclass(frozen=True)
class Declined:
    """Why a candidate cannot serve a valid operation."""

    name: str
    reason: str
    algorithm: str = "direct"

    def __str__(self) -> str:
        return f"{self.name} declined: {self.reason}"


class Plan:
    """One way to compute an operation. Print it to see the choice and its reasons.

    Attributes:
        operation: What it computes, with every memory order settled.
        engine: The name of the engine that it runs on.
        name: The name of its kernel, for people to read. It may change between releases.
        algorithm: The value of `algorithm=` that asks for its kind of kernel.
        cost: The estimated seconds on one core, by which plans are ranked.
    """

    def __init__(
        self,
        operation: Operation,
        engine: str,
        constant: frozenset[str],
        proposal: Proposal,
        declined: tuple[Declined, ...],
    ) -> None:
        self.operation, self.engine = operation, engine
        self.name, self.algorithm, self.cost = proposal.name, proposal.algorithm, proposal.cost
        self._constant, self._proposal, self._declined = constant, proposal, declined

    @property
    def specs(self) -> dict[str, TensorSpec]:
        """The inputs, then the outputs, by name. Every order that was "any" is settled."""
        return self.operation._specs

    @property
    def scratch_bytes(self) -> int:
        """The working memory of one call, at the present number of threads."""
        return self._routine.scratch_bytes

    def compile(self) -> Primitive:
        """Generate the machine code, or fetch it from a cache."""
        self._routine.load()
        return self._proposal.primitive(self, self._routine)

    @lazy
    def _routine(self) -> Routine:
        with lock:
            return self._proposal.build()

    def __repr__(self) -> str:
        return f"<plan {self.name!r} for {self.operation.name} on {self.engine}>"

    def __str__(self) -> str:
        facts = {**self._proposal.details, **self.specs, "scratch": f"{self.scratch_bytes:,} bytes"}
        if math.isfinite(self.cost):
            where = "one core" if self.engine == "cpu" else self.engine
            facts["estimate"] = f"{self.cost * 1e3:.3g} ms on {where}"
        lines = [*(f"{name}: {fact}" for name, fact in facts.items()), *map(str, self._declined)]
        return "\n  ".join([f"{self.operation.name} on {self.engine}: {self.name}", *lines])
