"""What the three original interfaces cost, beside the native calls that do the same."""

from __future__ import annotations

from benchmarks.harness import Case, Comparison, Side, Trial, Unavailable
from benchmarks.interfaces import kernels, mkldnn_step, native_step, pooling, training
from benchmarks.interfaces.kernels import Kernel
from benchmarks.interfaces.pooling import L2Pooling
from benchmarks.interfaces.training import Step
from benchmarks.peers import versions

# For each kind of case, its trial through the interface and its native one.
_TRIALS = {
    Step: (mkldnn_step.trial, native_step.trial),
    L2Pooling: (pooling.interface, pooling.native),
    Kernel: (kernels.interface, kernels.native),
}


def _cases() -> list[Case]:
    return [*training.cases(), *pooling.cases(), *kernels.cases()]


def _interface(case: Case) -> Trial:
    return _TRIALS[type(case)][0](case)


def _native(case: Case) -> Trial:
    return _TRIALS[type(case)][1](case)


def _arranged(case: Case) -> Trial:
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
