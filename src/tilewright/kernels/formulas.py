"""For each kind of reduction and normalization, the function that gives a planner its passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tilewright.kernels import norms, statistics
from tilewright.kernels.passes import Planner
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.reduction import Moments, Reduce, ReduceBackward, Reduction

PASSES: Mapping[type[Reduction], Callable[[Any, Planner], None]] = {
    BatchNorm: norms.batch_norm,
    BatchNormBackward: norms.batch_norm_backward,
    Moments: statistics.moments,
    Reduce: statistics.reduce,
    ReduceBackward: statistics.reduce_backward,
}
