"""The usual kind of suite: the sides take turns at each case, and each keeps its best time."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

from benchmarks.harness import summary, worker
from benchmarks.harness.results import Measurement, Report, Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.suite import Case, Side, Unavailable
from benchmarks.harness.tables import milliseconds
from benchmarks.harness.worker import Failure, Worker

AnyCase = TypeVar("AnyCase", bound=Case)


@dataclass(frozen=True)
class Comparison:
    """The first side is Tilewright. Its speed is given over each of the others."""

    title: str
    cases: Callable[[], Sequence[Case]]
    sides: Sequence[Side]
    # The headline is the speed over the fastest of these sides. By default, over the second side.
    rivals: tuple[str, ...] = ()
    # Whether a group is one piece of work, whose cases' times add up.
    summed: bool = False
    # A side, and the yardstick whose time it should stay near. The yardstick is then no peer.
    bound: tuple[str, ...] = ()

    def run(self, settings: Settings) -> Report:
        rows, versions = measure(selected(self.cases(), settings), self.sides, settings)
        ours, *others = (side.name for side in self.sides)
        peers: list[summary.Peer] = [
            (name,) for name in others if name in versions and name not in self.bound
        ]
        if rivals := tuple(name for name in self.rivals if name in versions):
            peers = list(dict.fromkeys([rivals, *peers]))
        if ours not in versions:
            peers = []
        report = summary.report(self.title, rows, ours, peers, self.summed, self.bound)
        return replace(report, versions=versions)


def selected(cases: Sequence[AnyCase], settings: Settings) -> list[AnyCase]:
    return [
        case
        for case in cases
        if re.search(settings.only, case.label)
        and (not settings.directions or case.direction in settings.directions)
    ]


def measure(
    cases: Sequence[Case], sides: Sequence[Side], settings: Settings
) -> tuple[list[Row], dict[str, str]]:
    """A row for each case that there is time for, and the version of each side that took part."""
    workers, versions, rows = {}, {}, []
    wanted = [side for side in sides if not settings.sides or side.name in settings.sides]
    if not wanted:
        print(f"--sides names none of these: {', '.join(side.name for side in sides)}")
    with ExitStack() as stack:
        for side in wanted:
            process = stack.enter_context(closing(Worker(settings, side.environment)))
            try:
                if settings.isa and not side.obeys_isa_cap:
                    raise Unavailable(f"it cannot be held to {settings.isa}")
                versions[side.name], workers[side] = process.call(side.version), process
            except Unavailable as reason:
                print(f"{side.name} is skipped: {reason}", flush=True)
        for number, case in enumerate(cases if workers else [], start=1):
            if time.monotonic() > settings.deadline:
                print(f"Time is up after {len(rows)} of {len(cases)} cases.", flush=True)
                break
            earlier = settings.earlier.get(case.label, {})
            reused = {
                side.name: replace(earlier[side.name], reused=True)
                for side in workers
                if side is not sides[0] and side.name in earlier and earlier[side.name].seconds
            }
            running = {side: workers[side] for side in workers if side.name not in reused}
            found = reused | _take_turns(case, running, settings)
            found = {name: found[name] for name in versions}
            rows.append(Row(case.label, case.group, case.direction, case.count, case.flops, found))
            times = ", ".join(f"{n} {milliseconds(m)}" for n, m in found.items() if m.seconds)
            print(f"[{number}/{len(cases)}] {case.label}, ms: {times}", file=sys.stderr, flush=True)
    return rows, versions


def _take_turns(
    case: Case, workers: Mapping[Side, Worker], settings: Settings
) -> dict[str, Measurement]:
    found: dict[str, Measurement] = {}

    @contextmanager
    def attempt(side: Side) -> Iterator[None]:
        try:
            yield
        except (Unavailable, Failure) as reason:
            found[side.name] = Measurement(note=str(reason), failed=isinstance(reason, Failure))

    for side, process in workers.items():
        with attempt(side):
            found[side.name] = process.call(worker.begin, side, case)
    for _ in range(settings.rounds):
        for side, process in workers.items():
            if (best := found[side.name].seconds) is not None:
                with attempt(side):
                    seconds = process.call(worker.take_turn, settings.budget)
                    found[side.name].seconds = min(best, seconds)
    return found
