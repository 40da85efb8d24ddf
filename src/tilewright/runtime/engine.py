"""Engines, and how one chooses among its candidates."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.language.llvm import lock
from tilewright.operations.device_arrays import DeviceView
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.runtime.plan import Declined, Plan, Proposal


class Engine(ABC):
    """Somewhere that operations run."""

    name: str
    allows_tf32 = False  # one setting for all engines, which those without tensor cores ignore

    @abstractmethod
    def propose(
        self, operation: Operation, constant: frozenset[str]
    ) -> Iterable[Proposal | Declined]:
        """Ask each candidate. `constant` names the inputs that will be prepared."""

    def plans(self, operation: Operation, constant: frozenset[str] = frozenset()) -> list[Plan]:
        """Every way to compute the operation with its algorithm, cheapest first."""
        operation, wanted = operation._settled(), operation.algorithm
        with lock:
            offers = list(self.propose(operation, constant))
        answers = [offer for offer in offers if wanted in ("auto", offer.algorithm)]
        declined = tuple(answer for answer in answers if isinstance(answer, Declined))
        proposals = [answer for answer in answers if isinstance(answer, Proposal)]
        if not proposals:
            reasons = "; ".join(map(str, declined)) or "it has no such candidate for this operation"
            raise UnsupportedError(
                f"{operation.name}: algorithm={wanted!r} cannot run on {self.name}: {reasons}"
            )
        proposals.sort(key=lambda proposal: proposal.cost)
        return [Plan(operation, self.name, constant, proposal, declined) for proposal in proposals]


class DeviceEngine(Engine):
    """An engine that computes in memory of its own."""

    @abstractmethod
    def upload(self, array: Array) -> DeviceView:
        """A dense copy of one of the host's arrays."""

    @abstractmethod
    def download(self, copy: Any, target: Array) -> None:
        """Fill one of the host's arrays from what `upload` returned."""
