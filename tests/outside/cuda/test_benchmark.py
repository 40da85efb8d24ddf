"""The `cuda` suite's problems, made tiny: Tilewright on the imitated GPU, PyTorch on the CPU."""

from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pytest

from benchmarks.gpu import problems, sides
from benchmarks.harness import Measurement, Row, Settings, Unavailable
from benchmarks.suites import cuda
from tests.support.gpu.lending import Lent
from tests.support.gpu.machines import imitated_gpus


def one_of_each_kind():
    sweeps = {(type(c), c.group.split("-")[0], c.direction): c for c in problems.sweeps()[::-1]}
    for case in sweeps.values():
        yield replace(case, dims=(8, 3, 9, 9)[: len(case.dims)])
    for layer in *problems.layers()[:3], problems.half_layers()[0]:
        yield replace(layer, batch=1, size=(9, 9), filters=4)
    for case in {case.group: case for case in problems.functions()}.values():
        yield replace(case, dims=(1, 32, 4, 4))


@pytest.mark.parametrize("case", [*one_of_each_kind()], ids=lambda case: case.label)
def test_both_sides_pass_the_check(torch, case):
    problem = problems.problem_of(case, "cpu")
    lent = [Lent(tensor) for tensor in problem.tensors]
    for array in lent:
        array.shape = tuple(array.array.shape)
    with imitated_gpus():
        results = [torch.tensor(problem.tilewright(*lent)().to_numpy())]
    with suppress(Unavailable):
        results.append(problem.pytorch(*problem.tensors)())
    for result in results:
        check = sides.checker(problem)
        assert check(result) < case.tolerance < check(result * 2 + 1)


def test_the_report_gives_each_part_its_own_rows():
    def measure(cases, sides, settings):
        def row(case):
            times = {"tilewright": 1.0, "pytorch": 2.0 + ("float16" in case.label)}
            return Row(
                case.label, case.group, "", 1, 0, {n: Measurement(t) for n, t in times.items()}
            )

        return list(map(row, cases)), {"tilewright": "1", "pytorch": "2"}

    with mock.patch.object(cuda, "measure", measure):
        figures = cuda.SUITE.run(Settings(threads=1)).figures
    assert figures["float32 convolutions: geometric mean over pytorch"] == pytest.approx(2)
    assert figures["float16 convolutions: minimum over pytorch"] == pytest.approx(3)


def test_a_run_that_is_cut_short_reports_a_sample_of_every_part():
    def measure(cases, sides, settings):
        times = {"tilewright": Measurement(1.0), "pytorch": Measurement(2.0)}
        return [Row(c.label, c.group, "", 1, 0, times) for c in cases[:6]], dict.fromkeys(times, "")

    with mock.patch.object(cuda, "measure", measure):
        figures = cuda.SUITE.run(Settings(threads=1)).figures
    assert {name.partition(":")[0] for name in figures} == set(cuda._PARTS)
