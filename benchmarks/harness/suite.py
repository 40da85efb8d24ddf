"""The parts that a suite is made of. Cases and sides are pickled, so they hold no arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from benchmarks.harness.results import Report
from benchmarks.harness.settings import Settings


class Unavailable(Exception):
    """A side is not installed, or does not offer a case. It is named and skipped."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """One problem. A subclass adds whatever its sides need to know."""

    group: str
    name: str
    direction: str = "forward"
    count: int = 1  # how often it occurs in its group, where times are summed
    tolerance: float = 2e-5  # the largest error that `Trial.check` may return

    @property
    def shape(self) -> str:
        """The problem in a few characters."""
        return ""

    @property
    def flops(self) -> int:
        """The arithmetic of the definition, or 0 where that is beside the point."""
        return 0

    @property
    def label(self) -> str:
        return " ".join(filter(None, [f"{self.group}/{self.name}", self.shape, self.direction]))


@dataclass(frozen=True)
class Trial:
    """One side, ready to run one case."""

    run: Callable[[], Any]
    # From what the first `run` returned to its relative error. None only for a yardstick.
    check: Callable[[Any], float] | None
    note: str = ""  # the plan or the implementation that runs
    facts: Mapping[str, float] = field(default_factory=dict)
    timer: Callable[[Callable[[], Any]], float] | None = None  # of `run`, if not the host's clock
    tolerance: float | None = None  # in place of the case's, where the sides round differently


@dataclass(frozen=True, eq=False)
class Side:
    """A library, used in one way. Its functions run in its own process, and import it there."""

    name: str
    prepare: Callable[[Any], Trial]
    version: Callable[[], str]  # raises ImportError or Unavailable if the library is missing
    # On top of the run's. A variable that is None is unset.
    environment: Mapping[str, str | None] = field(default_factory=dict)
    obeys_isa_cap: bool = True


class Suite(Protocol):
    @property
    def title(self) -> str: ...

    def run(self, settings: Settings) -> Report: ...
