"""Text tables."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from benchmarks.harness.results import Measurement


def table(
    header: Sequence[str], lines: Iterable[Sequence[str]], left: Collection[int] = (0,)
) -> str:
    """Aligned columns: those in `left` to the left, the others to the right."""
    cells = [header, *lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    formats = [f"{'<' if i in left else '>'}{width}" for i, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in cells)


def figure(number: float | None) -> str:
    """At least three digits, and no exponent."""
    if number is None:
        return "-"
    magnitude = math.floor(math.log10(abs(number))) if number else 2
    return f"{number:.{max(0, 2 - magnitude)}f}"


def milliseconds(measured: Measurement) -> str:
    """A star marks a time from an earlier run."""
    if measured.seconds is None:
        return "FAILED" if measured.failed else "-"
    return figure(measured.seconds * 1e3) + "*" * measured.reused


def failures(label: str, sides: dict[str, Measurement]) -> list[str]:
    return [f"FAILED: {name} on {label}: {m.note}" for name, m in sides.items() if m.failed]
