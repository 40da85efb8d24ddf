"""Pooling and batch normalization of tensors that no cache holds, in float16 or in float32."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Trial, in_type, relative_error
from benchmarks.sweeps.tensors import Sweep
from tilewright import reference

_DIMS = (32, 256, 56, 56)
# By group and name: the operation and its keywords.
_WORK: dict[tuple[str, str], tuple[type[tw.Pool | tw.BatchNorm], dict[str, Any]]] = {
    ("pool", "max-3x3"): (tw.Pool, {"kind": "max", "size": 3, "stride": 2, "padding": 1}),
    ("pool", "average-2x2"): (tw.Pool, {"kind": "average", "size": 2}),
    ("pool", "average-global"): (tw.Pool, {"kind": "average"}),
    ("batch_norm", "training"): (tw.BatchNorm, {}),
    ("batch_norm", "inference"): (tw.BatchNorm, {}),
}


@dataclass(frozen=True, kw_only=True)
class HalfSweep(Sweep):
    function: str


def cases() -> list[HalfSweep]:
    return [
        HalfSweep(
            group=f"{function}-float16",
            function=function,
            name=name,
            dims=_DIMS,
            channels_last=last,
            tolerance=1e-3,
        )
        for function, name in _WORK
        for last in (False, True)
    ]


def tilewright(case: HalfSweep, dtype: str) -> Trial:
    def operation_on(x: Array) -> tuple[tw.Operation, list[Array]]:
        kind, keywords = _WORK[case.function, case.name]
        vectors = {}
        if case.name == "inference":
            vectors = dict.fromkeys(("mean", "variance"), np.full(x.shape[1], 0.5, np.float32))
        return kind(x, **keywords, **vectors), [x, *vectors.values()]

    def check(results: Any) -> float:
        """In the first and the last channel."""
        y, ends = results[0] if isinstance(results, tuple) else results, (slice(None), [0, -1])
        sample, arrays = operation_on(x[ends])
        return relative_error(y[ends], reference.evaluate(sample, *arrays)[0])

    operation, arrays = operation_on(x := in_type(case.tensor(seed=1), dtype))
    primitive = tw.plan(operation).compile()
    return Trial(partial(primitive, *arrays, out=primitive(*arrays)), check, primitive.plan.name)
