"""Attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.graph.layers.base import Kernel
from tilewright.operations import attention


@dataclass(frozen=True)
class Attention(Kernel):
    """`tw.attention` of q, k, v and perhaps a mask. Its other result is `log_sum`."""

    causal: bool = False
    scale: float | None = None

    def operation(self, *inputs: Any, out: Any = None) -> attention.Attention:
        if len(inputs) not in (3, 4):
            raise ArgumentError(f"it takes q, k, v and perhaps a mask, got {len(inputs)} inputs")
        q, k, v, mask = (*inputs, None)[:4]
        options: dict[str, Any] = {"causal": self.causal, "scale": self.scale}
        return attention.Attention(q, k, v, mask=mask, out=out, **options)
