"""Attention."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.graph.layers.base import Bound, Kernel, Specs
from tilewright.operations import attention
from tilewright.operations.intake import Array
from tilewright.planning.lookup import CPU
from tilewright.runtime.engine import Engine


class Attention(Kernel):
    """`tw.attention` of q, k, v and perhaps a mask. Its other result is `log_sum`."""

    causal: bool = False
    scale: float | None = None
    _kind: ClassVar[type[attention.Attention]] = attention.Attention

    def operation(self, *inputs: Any, out: Any = None) -> attention.Attention:
        if len(inputs) not in (3, 4):
            raise ArgumentError(f"it takes q, k, v and perhaps a mask, got {len(inputs)} inputs")
        q, k, v, mask = (*inputs, None)[:4]
        return self._kind(q, k, v, mask=mask, causal=self.causal, scale=self.scale, out=out)


class _Guarded(attention.Attention):
    _zeroes_nan_rows = True


class GuardedAttention(Attention, is_saved=False):
    """An attention that gives zeros for each query whose weights are NaN."""

    _kind = _Guarded

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        bound = super().bind(engine, inputs, outputs, constant)
        if engine.name != CPU.name:  # whose kernel sees to that
            return bound

        def run(*arrays: Any) -> None:
            bound.run(*arrays)
            _zero_nan_rows(*arrays[-2:])

        return bound._replace(run=run, mend=_zero_nan_rows)


def _zero_nan_rows(y: Array, log_sum: Array) -> None:
    if math.isnan(log_sum.max()):
        y[np.isnan(log_sum)] = 0
