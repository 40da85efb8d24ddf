"""From the times of the spellings to the list of those that are too slow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.harness import Measurement, Report, Row
from benchmarks.harness.tables import failures, figure, table
from benchmarks.spellings.ways import TYPES

_OVER_BEST, _OVER_BOUND = 2, 5  # a spelling is flagged above either


@dataclass(frozen=True)
class Finding:
    """One timed spelling, beside the best that it may be held to and beside its bound."""

    problem: str
    spelling: str
    measured: Measurement
    best: str
    over_best: float
    over_bound: float

    @property
    def excess(self) -> float:
        """The larger of the two ratios, each over its limit. Above 1, the spelling is flagged."""
        return max(self.over_best / _OVER_BEST, self.over_bound / _OVER_BOUND)

    def line(self) -> list[str]:
        facts = self.measured.facts
        numbers = (self.measured.seconds or 0) * 1e3, self.over_best, self.over_bound
        cells = [">" * ("stopped" in facts) + figure(number) for number in numbers]
        bound = max(("arithmetic", "memory"), key=facts.__getitem__)
        return [self.problem, self.spelling, *cells, self.best, bound, self.measured.note]


def findings(row: Row) -> Iterator[Finding]:
    """Each spelling is held to the fastest of its own types or of float32, never to a narrower."""
    times = {name: measured.seconds for name, measured in row.sides.items() if measured.seconds}
    for name, seconds in times.items():
        rivals = [other for other in times if _types(other) in (_types(name), "float32")]
        best, measured = min(rivals, key=times.__getitem__), row.sides[name]
        bound = max(measured.facts["arithmetic"], measured.facts["memory"])
        yield Finding(row.label, name, measured, best, seconds / times[best], seconds / bound)


def report(title: str, rows: list[Row]) -> Report:
    if not rows:
        return Report(title, "Nothing ran: no problem was selected.")
    timed = [finding for row in rows for finding in findings(row)]
    flagged = sorted((f for f in timed if f.excess > 1), key=lambda f: -f.excess)
    everything = [measured for row in rows for measured in row.sides.values()]
    failed = sum(measured.failed for measured in everything)
    stopped = sum("stopped" in measured.facts for measured in everything)
    figures: dict[str, float] = {"flagged": len(flagged), "failed": failed}
    remarks = [line for row in rows for line in failures(row.label, row.sides)]
    remarks.append(
        f"{len(everything)} spellings of {len(rows)} problems: {len(flagged)} flagged, in "
        f"{len({f.problem for f in flagged})} problems; {failed} failed, {stopped} stopped, "
        f"{len(everything) - len(timed) - failed} not tried"
    )
    for name, limit, ratios in (
        ("best spelling", _OVER_BEST, [f.over_best for f in timed]),
        ("bound", _OVER_BOUND, [f.over_bound for f in timed]),
    ):
        if ratios:
            figures |= {f"median over {name}": median(ratios), f"worst over {name}": max(ratios)}
            remarks.append(
                f"Time over the {name}: median {median(ratios):.2f}, worst {max(ratios):.2f}, "
                f"{sum(ratio > limit for ratio in ratios)} above {limit}"
            )
    text = "\n\n".join(filter(None, [_table(flagged), "\n".join(remarks)]))
    return Report(title, text, rows, figures=figures)


def _types(spelling: str) -> str:
    return next((word for word in spelling.split("+") if word in TYPES), "float32")


def _table(flagged: Sequence[Finding]) -> str:
    header = ["problem", "spelling", "ms", "over best", "over bound", "best", "bound", "plan"]
    return table(header, [f.line() for f in flagged], left=(0, 1, 5, 6, 7)) if flagged else ""
