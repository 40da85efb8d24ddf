"""What the three original interfaces cost, beside the native calls that do the same."""

from __future__ import annotations

from benchmarks.harness import Case, Comparison, Side, Trial, Unavailable
from benchmarks.interfaces import mkldnn_step, native_step, pooling, training
from benchmarks.interfaces.pooling import L2Pooling
from benchmarks.interfaces.training import Step
from benchmarks.peers import versions


def _cases() -> list[Case]:
    return [*training.cases(), *pooling.cases()]


def _interface(case: Step | L2Pooling) -> Trial:
    return mkldnn_step.trial(case) if isinstance(case, Step) else pooling.interface(case)


def _native(case: Step | L2Pooling) -> Trial:
    return native_step.trial(case) if isinstance(case, Step) else pooling.native(case)


def _arranged(case: Step | L2Pooling) -> Trial:
    if not isinstance(case, Step):
        raise Unavailable("its arrays lie channels last already")
    return native_step.trial(case, is_arranged=True)


SUITE = Comparison(
    title="The MKL-DNN, MPS and Arm NN interfaces",
    cases=_cases,
    sides=(
        Side("interface", _interface, versions.tilewright),
        Side("native", _native, versions.tilewright),
        Side("arranged", _arranged, versions.tilewright),
    ),
)
