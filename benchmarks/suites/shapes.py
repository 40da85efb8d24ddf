"""Whole networks on shapes that the process has never seen, and their first results."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import Array, Measurement, Report, Row, Settings, Unavailable, summary
from benchmarks.harness.comparison import selected
from benchmarks.harness.data import relative_error
from benchmarks.harness.tables import failures, figure, milliseconds, table
from benchmarks.harness.worker import Failure, Worker
from benchmarks.models import files, streams
from benchmarks.models.streams import Stream, images, next_tokens, sentences, shuffled
from benchmarks.peers import versions

# In the order of their turns. The first starts with an empty kernel cache. The second shares that
# cache, so it finds every kernel there.
_COMPILING, _OURS, _PEER = "compiling", "tilewright", "onnxruntime"
_LOADERS = {
    _COMPILING: streams.open_tilewright,
    _OURS: streams.open_tilewright,
    _PEER: streams.open_onnxruntime,
}
_WARM_UP, _RUNS_IN_A_TURN = 10, 20
_FIRST = "first result"


def _cases(folder: Path) -> list[Stream]:
    lengths, sides, widths = range(10, 91), range(160, 321), range(64, 801)
    listed = [
        ("minilm", "10 to 90 tokens", sentences, shuffled([1], lengths)),
        ("minilm", "batches of 1 to 8", sentences, shuffled(range(1, 9), lengths)),
        ("minilm_quantized", "10 to 90 tokens", sentences, shuffled([1], lengths)),
        ("resnet50", "sides of 160 to 320", images, shuffled([1], [3], sides, sides)),
        ("mobilenet_v2", "sides of 160 to 320", images, shuffled([1], [3], sides, sides)),
        ("recognizer", "48 by 64 to 800", images, shuffled([1], [3], [48], widths)),
        ("decoder", "one more token", next_tokens, [(1, total) for total in range(32, 1024)]),
        ("minilm", _FIRST, sentences, [(1, 32)]),
        ("resnet50", _FIRST, images, [(1, 3, 224, 224)]),
    ]
    return [
        Stream(
            group=model,
            name=name,
            direction="start" if name == _FIRST else "stream",
            path=folder / f"{model}.onnx",
            feed=feed,
            shapes=shapes,
            # One value that rounds the other way moves all that follow it: on these random tokens,
            # ONNX Runtime with and without its optimiser differ by 0.15. Nonsense gives over 1.
            tolerance=0.4 if model.endswith("quantized") else 1e-4,
        )
        for model, name, feed, shapes in listed
    ]


class Shapes:
    title = "ONNX models on a new shape in every run, and the time to their first result"

    def run(self, settings: Settings) -> Report:
        rows, notes = [], []
        with TemporaryDirectory() as folder, closing(Worker(settings)) as judge:
            try:
                found = {name: judge.call(versions.of_module, name) for name in (_OURS, _PEER)}
            except Unavailable as reason:
                return Report(self.title, f"Skipped: it needs onnxruntime ({reason}).")
            for case in selected(_cases(Path(folder)), settings):
                try:
                    notes.append(judge.call(partial(files.write, any_size=True), case.path))
                except Unavailable as reason:
                    notes.append(f"{case.label} is skipped: {reason}")
                    continue
                rows.append(row := measure(case, judge, settings))
                times = ", ".join(f"{n} {milliseconds(m)}" for n, m in row.sides.items())
                print(f"{case.label}, ms: {times}", file=sys.stderr, flush=True)
        report = _report(self.title, rows)
        report.text, report.versions = "\n\n".join([report.text, *filter(None, notes)]), found
        return report


def measure(case: Stream, judge: Worker, settings: Settings) -> Row:
    """A stream's mean time for a run, or the best of some times to a first result."""
    is_start = case.direction == "start"
    turns = [1] if is_start else [_WARM_UP, *[_RUNS_IN_A_TURN] * settings.rounds]
    unoptimized = partial(streams.open_onnxruntime, is_optimized=False)
    answers = judge.call(streams.begin, unoptimized, case, sum(turns)).samples
    if is_start:
        rounds = [_in_turns(case, turns, answers, settings) for _ in range(settings.rounds)]
        sides = {
            name: min((each[name] for each in rounds), key=lambda measured: measured.seconds or 0)
            for name in rounds[0]
        }
    else:
        sides = _in_turns(case, turns, answers, settings)
    return Row(case.label, case.group, case.direction, 1, 0, sides)


def _in_turns(
    case: Stream, turns: Sequence[int], answers: Sequence[Array], settings: Settings
) -> dict[str, Measurement]:
    """Each side takes turns of so many runs, in a new process."""
    names = [name for name in _LOADERS if not settings.sides or name in settings.sides]
    names = names if settings.isa is None else [name for name in names if name != _PEER]
    taken: dict[str, list[streams.Turn]] = {name: [] for name in names}
    failed: dict[str, Measurement] = {}
    with TemporaryDirectory() as cache, ExitStack() as stack:
        environment = {"TILEWRIGHT_CACHE": cache, "PYTHONDONTWRITEBYTECODE": None}
        workers = {n: stack.enter_context(closing(Worker(settings, environment))) for n in names}
        kernels = []
        for runs in turns:
            for name in [name for name in names if name not in failed]:
                begin = partial(streams.begin, _LOADERS[name], case)
                try:
                    turn = workers[name].call(streams.take_turn if taken[name] else begin, runs)
                    taken[name].append(turn)
                except (Failure, Unavailable) as reason:
                    failed[name] = Measurement(note=str(reason), failed=True)
            kernels.append(len(list(Path(cache).iterdir())))
    compiled = kernels[-1] - (kernels[0] if kernels[1:] else 0)
    return {n: failed.get(n) or _measurement(case, taken[n], answers, compiled) for n in names}


def _measurement(
    case: Stream, turns: Sequence[streams.Turn], answers: Sequence[Array], kernels: int
) -> Measurement:
    """Every run is checked. The first turn of several is the warm-up, and is not timed."""
    samples = [sample for turn in turns for sample in turn.samples]
    pairs = zip(samples, answers, strict=True)
    errors = [relative_error(s, a) if s.shape == a.shape else np.inf for s, a in pairs]
    if not (error := float(np.max(errors))) <= case.tolerance:
        return Measurement(note=f"an error of {error:.1e}, over {case.tolerance:.0e}", failed=True)
    timed = turns[1:] or turns
    runs = sum(len(turn.samples) for turn in timed)
    facts = {"runs": runs, "kernels": kernels, "peak MB": turns[-1].peak_bytes / 1e6}
    return Measurement(sum(turn.seconds for turn in timed) / runs, error, facts=facts)


def _report(title: str, rows: list[Row]) -> Report:
    report = Report(title, _table(rows) if rows else "Nothing ran.", rows)
    remarks = [line for row in rows for line in failures(row.label, row.sides)]
    if in_streams := [row for row in rows if row.direction != "start"]:
        for side, cache in (_OURS, "a full"), (_COMPILING, "an empty"):
            found = summary.report(title, in_streams, side, [(_PEER,)], summed=False)
            report.speeds = report.speeds or found.speeds
            report.figures |= {
                f"streams from {cache} kernel cache, {name}": value
                for name, value in found.figures.items()
            }
    remarks += [f"Speed of {name}: {value:.2f}" for name, value in report.figures.items()]
    report.text = "\n\n".join(filter(None, [report.text, "\n".join(remarks)]))
    return report


def _table(rows: Sequence[Row]) -> str:
    header = ["case", *(f"{side} ms" for side in _LOADERS), "speed", "if compiling", "kernels"]
    header += [*(f"{side} MB" for side in _LOADERS), "error"]
    lines = []
    for row in rows:
        sides = [row.sides.get(name, Measurement()) for name in _LOADERS]
        compiling, ours, peer = sides
        line = [row.label, *map(milliseconds, sides)]
        for seconds in ours.seconds, compiling.seconds:
            line.append(f"{peer.seconds / seconds:.2f}" if peer.seconds and seconds else "-")
        line.append(str(compiling.facts.get("kernels", "-")))
        line += [figure(side.facts.get("peak MB")) for side in sides]
        lines.append([*line, "-" if ours.error is None else f"{ours.error:.0e}"])
    return table(header, lines)


SUITE = Shapes()
