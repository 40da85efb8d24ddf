"""Time Tilewright beside its peers. `python -m benchmarks chart --help` tells of charts."""

from __future__ import annotations

import argparse
import json
import math
import re
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import tilewright as tw
from benchmarks import chart, suites
from benchmarks.harness import Measurement, Settings, machine
from benchmarks.harness.settings import ISA_CAPS
from benchmarks.harness.worker import Worker


def main(arguments: Sequence[str]) -> int:
    if arguments and arguments[0] == "chart":
        return chart.main(arguments[1:])
    parser = _parser()
    options = parser.parse_args(arguments)
    settings = Settings(
        threads=options.threads,
        isa=options.isa,
        rounds=options.rounds,
        budget=options.budget / 1e3,
        deadline=time.monotonic() + 60 * options.minutes,
        only=options.only,
        sides=options.sides,
        directions=options.direction,
    )
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    with closing(Worker(settings)) as worker:
        host = worker.call(machine.describe)
    for key in ("processor", "isa", "threads"):
        if options.reuse and (other := options.reuse["machine"][key]) != host[key]:
            parser.error(f"--reuse: that run had {key} {other}, and this one has {host[key]}")
    print(
        "{processor}, {isa}, threads: {threads}, FMA peak: {peak_gflops:.0f} GFLOP/s".format(**host)
    )

    results = {"machine": host, "rounds": settings.rounds, "budget": settings.budget, "suites": {}}
    failed = False
    for name in options.suites:
        suite = suites.load(name)
        print(f"\n== {name}: {suite.title}", flush=True)
        report = suite.run(replace(settings, earlier=_earlier(options.reuse, name)))
        print(", ".join(f"{side} {version}" for side, version in report.versions.items()))
        print(f"\n{report.text}", flush=True)
        results["suites"][name] = asdict(report)
        failed |= report.failed
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")
    return int(failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, names = parser.add_argument, suites.names()
    add("suites", nargs="+", choices=names, metavar="SUITE", help=", ".join(names))
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--threads", type=_positive, default=tw.get_threads(), help="for every side")
    add("--isa", choices=ISA_CAPS, help="hold every side to this instruction set")
    add("--rounds", type=_positive, default=Settings.rounds, help="turns of each side at a case")
    add("--budget", type=float, default=Settings.budget * 1e3, metavar="MS", help="of one turn")
    add("--minutes", type=float, default=math.inf, help="begin no comparison's case after so long")
    add("--only", type=_pattern, default="", metavar="PATTERN", help="regex for the cases' labels")
    add("--sides", type=_names, default=(), metavar="A,B", help="such as tilewright,onednn")
    add("--direction", type=_names, default=(), metavar="A,B", help="such as forward")
    add("--reuse", type=chart.results, metavar="FILE", help="take peers' times from this --json")
    return parser


def _earlier(results: dict[str, Any] | None, suite: str) -> dict[str, dict[str, Measurement]]:
    rows = results["suites"].get(suite, {}).get("rows", []) if results else []
    return {
        row["label"]: {side: Measurement(**fields) for side, fields in row["sides"].items()}
        for row in rows
    }


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split(","))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
