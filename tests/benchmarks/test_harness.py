import json
from dataclasses import asdict, replace
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import suites
from benchmarks.__main__ import main
from benchmarks.convolution.check import error
from benchmarks.convolution.layers import TENSORS, Layer, in_all_directions
from benchmarks.convolution.sides import TILEWRIGHT, plans
from benchmarks.harness import Comparison, Measurement, Row, Settings, summary
from benchmarks.peers import versions
from tests.benchmarks.sides import CRASHING, WRONG

TINY = Layer(
    group="tiny",
    name="layer",
    batch=2,
    channels=4,
    size=(7, 6),
    filters=6,
    window=(3, 2),
    stride=(2, 1),
    padding=(1, 0),
    dilation=(1, 2),
    groups=2,
)
QUICK = Settings(threads=1, rounds=2, budget=0)


def row(name, count, **seconds):
    sides = {side: Measurement(time) for side, time in seconds.items()}
    return Row(name, "net", "forward", count, 0, sides)


def test_sides_are_timed_and_a_missing_one_is_named(capsys):
    missing = replace(TILEWRIGHT, name="absent", version=partial(versions.of_module, "no_such"))
    sides = TILEWRIGHT, replace(TILEWRIGHT, name="twin"), missing

    report = Comparison("tiny", lambda: in_all_directions([TINY]), sides).run(QUICK)

    assert not report.failed
    assert [speed.direction for speed in report.speeds["twin"]] == list(TENSORS)
    assert report.rows[0].sides["tilewright"].note == plans(TINY)[0].name
    assert "absent is skipped" in capsys.readouterr().out


def test_no_case_is_begun_after_the_deadline(capsys):
    report = Comparison("tiny", lambda: [TINY], [TILEWRIGHT]).run(replace(QUICK, deadline=0))

    assert not report.rows and "Time is up after 0 of 1 cases" in capsys.readouterr().out


def test_a_wrong_result_or_a_crash_gets_no_time_and_the_run_goes_on():
    report = Comparison("tiny", lambda: in_all_directions([TINY]), (WRONG, CRASHING)).run(QUICK)

    assert report.failed and not report.speeds
    assert [row.seconds("wrong") for row in report.rows] == [None] * 3
    assert [bool(row.seconds("crashing")) for row in report.rows] == [False, True, True]
    assert "status 7" in report.text


def test_only_a_peers_time_is_reused_and_it_is_marked():
    earlier = {TINY.label: {"tilewright": Measurement(9.0), "wrong": Measurement(9.0)}}
    suite = Comparison("tiny", lambda: [TINY], (TILEWRIGHT, WRONG))

    report = suite.run(replace(QUICK, earlier=earlier))

    assert [measured.reused for measured in report.rows[0].sides.values()] == [False, True]
    assert "9000*" in report.text


@pytest.mark.parametrize("prepared", [True, False])
@pytest.mark.parametrize("direction", TENSORS)
def test_the_sampled_check_passes_only_the_right_result(direction, prepared):
    layer = replace(TINY, direction=direction, prepared=prepared)
    trial = TILEWRIGHT.prepare(layer)

    assert trial.check(trial.run()) < 1e-6
    assert error(layer, layer.inputs(), layer.output()) == np.inf
    assert error(layer, layer.inputs(), np.ones(layer.shapes[layer.result])) > 0.5


@pytest.mark.parametrize(
    ("summed", "mean", "middle", "least"), [(True, 2.75, 2.75, 2.75), (False, 1, 2.125, 0.25)]
)
def test_speed_is_over_the_fastest_rival_and_sums_use_the_counts(summed, mean, middle, least):
    rows = [row("a", 2, ours=1, p=4, q=5), row("b", 1, ours=1, p=9, q=0.25)]

    report = summary.report("", rows, "ours", [("p", "q")], summed)

    assert list(report.figures.values()) == pytest.approx([mean, middle, least])


def test_a_side_is_held_to_its_yardstick():
    rows = [row("a", 1, ours=9, out=4, least=1), row("b", 1, ours=9, out=1, least=1)]

    report = summary.report("", rows, "ours", [], False, bound=("out", "least"))

    assert "Time of out over least: geometric mean 2.00, maximum 4.00" in report.text


def test_the_chart_shows_a_loss(tmp_path):
    report = summary.report("", [row("a", 1, ours=2, peer=1)], "ours", [("peer",)], summed=False)
    results, picture = tmp_path / "results.json", tmp_path / "chart.svg"
    results.write_text(json.dumps({"machine": {"isa": "avx2"}, "suites": {"<a>": asdict(report)}}))

    assert main(["chart", str(results), "-o", str(picture)]) == 0
    assert "0.50" in ElementTree.parse(picture).getroot().itertext()


def test_the_command_runs_a_case_and_writes_json(tmp_path):
    options = ["--sides=tilewright", "--only=odd_channels/1x1", "--direction=forward", "--rounds=1"]

    assert main(["layers", *options, "--threads=1", f"--json={tmp_path / 'results.json'}"]) == 0

    results = json.loads((tmp_path / "results.json").read_text())
    assert results["machine"]["peak_gflops"] > 0
    assert len(results["suites"]["layers"]["rows"]) == 1


@pytest.mark.parametrize("name", suites.names())
def test_each_suite_loads_without_its_peers(name):
    assert suites.load(name).title
