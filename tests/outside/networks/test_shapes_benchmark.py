"""The benchmark suite of streams, on a network that takes no time."""

from contextlib import closing
from functools import partial

import numpy as np

from benchmarks.harness import Settings
from benchmarks.harness.worker import Worker
from benchmarks.models import streams
from benchmarks.suites import shapes
from tests.support.onnx_files import parsed
from tests.support.outside import require_module

require_module("onnxruntime")


def test_no_shape_comes_twice_in_a_stream(tmp_path):
    for case in shapes._cases(tmp_path):
        assert len(set(case.shapes)) == len(case.shapes)
        assert case.direction == "start" or len(case.shapes) >= 70


def test_a_stream_is_timed_after_its_warm_up_and_every_run_is_checked(tmp_path):
    (path := tmp_path / "relu.onnx").write_bytes(
        parsed("y = Relu (image)", "float[n] image").SerializeToString()
    )
    case = streams.Stream(
        group="relu",
        name="",
        path=path,
        shapes=streams.shuffled(range(50, 75)),
        feed=streams.images,
    )
    settings = Settings(threads=1, rounds=1)

    with closing(Worker(settings)) as judge:
        row = shapes.measure(case, judge, settings)

    assert [side.facts["runs"] for side in row.sides.values()] == [15] * 3
    assert all(side.facts["peak MB"] > 10 for side in row.sides.values())
    assert "Speed of streams from an empty kernel cache" in shapes._report("", [row]).text

    measured = partial(shapes._measurement, case, answers=[np.ones(2)] * 3, kernels=0)
    warm_up = streams.Turn(100, [np.ones(2)], 0)
    assert measured([warm_up, streams.Turn(6, [np.ones(2)] * 2, 0)]).seconds == 3
    assert measured([warm_up, streams.Turn(6, [np.ones(2), np.full(2, np.nan)], 0)]).failed
