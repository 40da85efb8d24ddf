"""The `cuda` suite on tiny cases: Tilewright on the imitated GPU, and PyTorch on the CPU."""

from dataclasses import replace
from unittest import mock

import pytest

from benchmarks.gpu import problems, sides
from benchmarks.harness import Measurement, Row, Settings, Unavailable, worker
from benchmarks.suites import cuda
from tests.support.gpu.machines import imitated_gpus


def one_of_each_kind():
    sweeps = {(type(c), c.group.split("-")[0], c.direction): c for c in problems.sweeps()[::-1]}
    for case in sweeps.values():
        yield replace(case, dims=(8, 3, 9, 9)[: len(case.dims)])
    for layer in problems.layers()[:3]:
        yield replace(layer, batch=1, size=(9, 9), filters=4)


@pytest.mark.parametrize("case", [*one_of_each_kind()], ids=lambda case: case.label)
def test_both_sides_pass_the_check(torch, case):
    with imitated_gpus(), mock.patch.object(sides, "BURST", 1):
        assert worker.begin(sides.TILEWRIGHT, case).error < 1e-5
    try:
        with torch.backends.cudnn.flags():  # which the side changes
            trial = sides.pytorch(case, "cpu")
    except Unavailable:
        return
    assert trial.check(trial.run()) < 1e-5
    if hasattr(case, "traffic"):
        assert sides.moving(case, "cpu").run().numel() == sum(case.traffic) // 2


def test_the_report_has_both_parts_in_the_time_of_one_call():
    def measure(cases, sides, settings):
        times = {side.name: Measurement(10.0 * (1 + i)) for i, side in enumerate(sides)}
        return [Row("a case", cases[0].group, "forward", 1, 0, times)], dict.fromkeys(times, "1")

    with mock.patch.object(cuda, "measure", measure):
        report = cuda.SUITE.run(Settings(threads=1))
    assert [row.seconds("tilewright") for row in report.rows] == [10 / sides.BURST] * 2
    assert report.figures["sweeps: geometric mean over moving"] == pytest.approx(3)
    assert report.figures["convolutions: minimum over pytorch"] == pytest.approx(2)
