from contextlib import closing
from dataclasses import replace

import pytest

from benchmarks.harness import Measurement, Row, Settings
from benchmarks.harness.worker import Stopped, Worker
from benchmarks.spellings import check, findings, timing
from benchmarks.spellings.calls import build
from benchmarks.spellings.problems import Problem, problems
from benchmarks.spellings.ways import named, spellings
from tests.benchmarks.sides import oversleep

TINY = Problem(group="dense", name="tiny", size=(13, 17), window=(3, 5), stack=2, channels=3)
QUICK = Settings(threads=1, rounds=2, budget=0)


def test_each_spelling_is_found_again_by_its_name():
    for problem in problems():
        assert all(named(problem, spelling.name) == spelling for spelling in spellings(problem))


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("kind", "name"), [("dense", "stored_first+wrap"), ("max", "fortran+axis_between")]
)
def test_the_check_passes_only_the_right_result(kind, name, direction):
    problem = replace(TINY, group=kind, direction=direction, stride=2)
    call = build(problem, named(problem, name))
    shifted = replace(call, options=call.options | {"padding_mode": "edge"})
    if kind == "max":
        shifted = build(replace(problem, window=(3, 3)), named(problem, name))
    wrong = replace(shifted, function=lambda *_, **__: shifted.run(), options=call.options)

    assert check.checked_run(problem, call)[1] < check.tolerance(call)
    assert check.checked_run(problem, wrong)[1] > check.tolerance(call)


def test_a_spelling_that_raises_fails_and_the_others_get_a_bound():
    base = named(TINY, "base")
    with closing(Worker(QUICK)) as worker:
        with pytest.raises(Stopped):
            worker.call(oversleep)
        row = timing.measure(worker, TINY, [base, replace(base, mode="none")], 1e9, QUICK)

    assert row.sides["none"].failed
    assert [finding.over_best for finding in findings.findings(row)] == [1]
    assert row.sides["base"].facts["memory"] > 0


def test_a_type_is_held_to_itself_and_to_float32_and_the_worst_comes_first():
    times = {"base": 4, "uint8": 1, "edge+uint8": 3, "float16": 40}
    facts = {"arithmetic": 1, "memory": 2}
    sides = {name: Measurement(seconds, facts=facts) for name, seconds in times.items()}

    report = findings.report("", [Row("p0", "max", "forward", 1, 0, sides)])

    lines = [line.split() for line in report.text.splitlines() if line.startswith("p0")]
    assert [(line[1], *line[3:6]) for line in lines] == [
        ("float16", "10.0", "20.0", "base"),
        ("edge+uint8", "3.00", "1.50", "uint8"),
    ]
