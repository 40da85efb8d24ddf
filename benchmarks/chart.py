"""Draw the speed over the peer, from files that --json wrote, as an SVG bar chart."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.results import Speed

_WIDTH, _MARGIN, _LABELS, _AXIS = 720, 12, 170, 490
_BAR, _GAP, _HEADING = 11, 6, 34
_COLOURS = ("#56b4e9", "#e69f00", "#4fc3a1", "#cc79a7", "#b0b0b0")
_INK, _LOSS = "#222", "#c00"
_LONGEST = 6  # a faster bar is cut short, so that the losses stay visible


class Panel(NamedTuple):
    heading: str
    speeds: list[Speed]


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks chart", description=__doc__)
    parser.add_argument("runs", nargs="+", type=results, metavar="RESULTS.json")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.svg")
    options = parser.parse_args(arguments)
    if not (panels := [panel for run in options.runs for panel in _panels(run)]):
        parser.error("these results hold no speed over a peer")
    options.output.write_text(draw(panels), encoding="utf-8")
    return 0


def results(path: str) -> dict[str, Any]:
    """What --json wrote."""
    try:
        found = json.loads(Path(path).read_text())
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None
    if not isinstance(found, dict) or not {"machine", "suites"} <= found.keys():
        raise argparse.ArgumentTypeError(f"{path} was not written by --json")
    return found


def draw(panels: Sequence[Panel]) -> str:
    speeds = [speed for panel in panels for speed in panel.speeds]
    directions = dict.fromkeys(speed.direction for speed in speeds)
    colours = {name: _COLOURS[i % len(_COLOURS)] for i, name in enumerate(directions)}
    longest = min(_LONGEST, max(2, math.ceil(max(speed.speed for speed in speeds))))
    parts, y = list(_legend(colours)), 40
    for panel in panels:
        parts.append(_text(_MARGIN, y + 22, panel.heading, 'font-weight="bold"'))
        top = y = y + _HEADING
        bars = []
        for group in dict.fromkeys(speed.group for speed in panel.speeds):
            members = [speed for speed in panel.speeds if speed.group == group]
            middle = y + len(members) * _BAR / 2
            bars.append(_text(_LABELS - 8, middle + 4, group, 'text-anchor="end"'))
            for speed in members:
                bars += _bar(speed, y, longest, colours[speed.direction])
                y += _BAR
            y += _GAP
        parts += *_grid(top - 3, y, longest), *bars
        y += 12
    size = f'width="{_WIDTH}" height="{y + _MARGIN}" viewBox="0 0 {_WIDTH} {y + _MARGIN}"'
    style = f'font-family="sans-serif" font-size="12" fill="{_INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"]
    )


def _panels(run: Mapping[str, Any]) -> Iterator[Panel]:
    for name, report in run["suites"].items():
        if report["speeds"]:
            peer, speeds = next(iter(report["speeds"].items()))
            mean = report["figures"][f"geometric mean over {peer}"]
            heading = f"{name}, {run['machine']['isa']}: {mean:.2f} times the speed of {peer}"
            if any(side["reused"] for row in report["rows"] for side in row["sides"].values()):
                heading += " (its times are from an earlier run)"
            yield Panel(heading, [Speed(**fields) for fields in speeds])


def _legend(colours: Mapping[str, str]) -> Iterator[str]:
    x = _MARGIN
    for direction, colour in colours.items():
        yield f'<rect x="{x}" y="10" width="10" height="10" fill="{colour}"/>'
        yield _text(x + 14, 19, direction.replace("_", " "))
        x += 28 + 7 * len(direction)
    yield _text(
        _MARGIN, 37, "A dot marks the worst case of a bar. Red figures and dots are losses."
    )


def _grid(top: int, bottom: int, longest: int) -> Iterator[str]:
    for speed in range(longest + 1):
        x, colour = _x(speed, longest), _INK if speed == 1 else "#ddd"
        yield f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}"/>'
        yield _text(x, bottom + 11, str(speed), 'text-anchor="middle" font-size="10"')


def _bar(speed: Speed, y: int, longest: int, colour: str) -> Iterator[str]:
    end, worst = _x(speed.speed, longest), _x(speed.lowest, longest)
    label = f"{speed.speed:.2f}" + (" ▸" if speed.speed > longest else "")
    yield f'<path d="M{_LABELS} {y}H{end:.1f}v{_BAR - 1}H{_LABELS}z" fill="{colour}"/>'
    yield f'<circle cx="{worst:.1f}" cy="{y + 5}" r="2.5" fill="{_ink(speed.lowest)}"/>'
    clear = max(end, _x(1, longest)) + 5
    yield _text(clear, y + 9, label, f'font-size="10" fill="{_ink(speed.speed)}"')


def _x(speed: float, longest: int) -> float:
    return _LABELS + _AXIS * min(speed / longest, 1)


def _ink(speed: float) -> str:
    return _LOSS if speed < 1 else _INK


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'
