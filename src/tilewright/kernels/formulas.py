"""For each kind of reduction and normalization, the function that gives a planner its passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tilewright.kernels import (
    dynamic_quantization,
    group_norm,
    layer_norm,
    norms,
    softmax,
    statistics,
)
from tilewright.kernels.passes import Planner
from tilewright.operations.dynamic_quantization import DynamicQuantize
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.post_ops import operands
from tilewright.operations.reduction import Moments, Reduce, ReduceBackward, Reduction
from tilewright.operations.sample_norms import (
    GroupNorm,
    GroupNormBackward,
    LayerNorm,
    LayerNormBackward,
)
from tilewright.operations.softmax import Softmax, SoftmaxBackward

PASSES: Mapping[type[Reduction], Callable[[Any, Planner], None]] = {
    BatchNorm: norms.batch_norm,
    BatchNormBackward: norms.batch_norm_backward,
    DynamicQuantize: dynamic_quantization.dynamic_quantize,
    GroupNorm: group_norm.group_norm,
    GroupNormBackward: group_norm.group_norm_backward,
    LayerNorm: layer_norm.layer_norm,
    LayerNormBackward: layer_norm.layer_norm_backward,
    Moments: statistics.moments,
    Reduce: statistics.reduce,
    ReduceBackward: statistics.reduce_backward,
    Softmax: softmax.softmax,
    SoftmaxBackward: softmax.softmax_backward,
}


def in_place_inputs(operation: Reduction) -> tuple[str, ...]:
    """The inputs that may be the very same view as the first output."""
    if isinstance(operation, BatchNorm | GroupNorm | LayerNorm | Softmax):
        return "x", *operands(operation.post_ops)
    if isinstance(operation, GroupNormBackward | LayerNormBackward):
        # The sums for the scale and the shift may come after dx.
        return ("dy", "x") if list(operation.outputs) == ["dx"] else ()
    return ("dy", "x", "y") if isinstance(operation, BatchNormBackward | SoftmaxBackward) else ()
