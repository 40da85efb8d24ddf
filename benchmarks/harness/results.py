"""What a run finds. `dataclasses.asdict` makes JSON of all of it."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Measurement:
    """One side on one case. It has no time if the side skipped the case or failed it."""

    seconds: float | None = None
    error: float | None = None
    note: str = ""
    facts: dict[str, float] = field(default_factory=dict)
    failed: bool = False
    reused: bool = False


@dataclass
class Row:
    label: str
    group: str
    direction: str
    count: int
    flops: int
    sides: dict[str, Measurement]

    def seconds(self, side: str) -> float | None:
        return self.sides[side].seconds if side in self.sides else None


@dataclass
class Speed:
    """A peer's time over Tilewright's, for one group in one direction."""

    group: str
    direction: str
    speed: float
    lowest: float  # of any one case
    cases: int


@dataclass
class Report:
    title: str
    text: str  # the tables, as printed
    rows: list[Row] = field(default_factory=list)
    speeds: dict[str, list[Speed]] = field(default_factory=dict)  # by peer, the headline first
    figures: dict[str, float] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        return any(measured.failed for row in self.rows for measured in row.sides.values())
