"""Cases that sweep one large tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass

from benchmarks.harness import Array, Case, random_array


@dataclass(frozen=True, kw_only=True)
class Sweep(Case):
    dims: tuple[int, ...]  # (N, C, ...)
    channels_last: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def shape(self) -> str:
        return "x".join(map(str, self.dims)) + " channels-last" * self.channels_last

    def tensor(self, seed: int) -> Array:
        if not self.channels_last:
            return random_array(self.dims, seed)
        batch, channels, *space = self.dims
        last = len(self.dims) - 1
        return random_array((batch, *space, channels), seed).transpose(0, last, *range(1, last))
