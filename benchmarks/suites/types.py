"""Narrow types, beside oneDNN in the same type and beside Tilewright's own float32."""

from __future__ import annotations

import os

from benchmarks.harness import Case, Comparison, Side, Trial, Unavailable
from benchmarks.narrow import layers, sweeps
from benchmarks.peers import onednn, versions

_BELOW_AMX = "AVX512_CORE_FP16"


def _cases() -> list[Case]:
    return [*layers.cases(), *sweeps.cases()]


def _narrow(case: layers.NarrowLayer | sweeps.HalfSweep) -> Trial:
    if isinstance(case, sweeps.HalfSweep):
        return sweeps.tilewright(case, "float16")
    return layers.tilewright(case)


def _float32(case: layers.NarrowLayer | sweeps.HalfSweep) -> Trial:
    if isinstance(case, sweeps.HalfSweep):
        return sweeps.tilewright(case, "float32")
    return layers.float32_direct(case)


def _onednn(case: layers.NarrowLayer | sweeps.HalfSweep) -> Trial:
    if isinstance(case, sweeps.HalfSweep):
        raise Unavailable("it is compared at convolutions only")
    os.environ.setdefault("ONEDNN_MAX_CPU_ISA", _BELOW_AMX)  # --isa may have set a lower cap
    return layers.onednn_in_type(case)


SUITE = Comparison(
    title="int8 and bfloat16 convolutions, and float16 pooling and batch normalization",
    cases=_cases,
    sides=(
        Side("tilewright", _narrow, versions.tilewright),
        Side("onednn", _onednn, onednn.version, onednn.environment()),
        Side("float32", _float32, versions.tilewright),
    ),
    summed=True,
)
