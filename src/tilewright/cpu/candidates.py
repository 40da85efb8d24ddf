"""The candidates for each kind of operation. None of them is asked about an empty array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module

from tilewright.cpu.context import Answers, Candidate, Context
from tilewright.cpu.ops.convolution import bias_gradient, fft, padding_modes
from tilewright.cpu.ops.convolution.candidates import propose_convolution
from tilewright.cpu.ops.convolution.separable import with_passes
from tilewright.cpu.ops.widening import floats_only
from tilewright.operations.convolution import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvTranspose,
)
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.matmul import Matmul, MatmulBackward
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.reduction import Moments, Reduce, ReduceBackward
from tilewright.operations.resample import Resample


def _deferred(module: str, name: str = "propose") -> Candidate:
    """A candidate whose module is imported when first asked, to keep `import tilewright` quick."""

    def propose(operation: Operation, context: Context) -> Answers:
        candidate: Candidate = getattr(import_module(f"tilewright.cpu.ops.{module}"), name)
        return candidate(operation, context)

    return propose


_CONVOLUTION = [propose_convolution, fft.propose, padding_modes.propose]
_FILTERING = [with_passes(_CONVOLUTION), _deferred("matmul.pointwise")]

CANDIDATES: Mapping[type[Operation], Sequence[Candidate]] = {
    BatchNorm: [_deferred("reduction")],
    BatchNormBackward: [_deferred("reduction")],
    Moments: [_deferred("reduction")],
    Reduce: [_deferred("reduction")],
    ReduceBackward: [_deferred("reduction")],
    Conv: _FILTERING,
    ConvBackwardData: _FILTERING,
    ConvBackwardWeights: [*_CONVOLUTION, bias_gradient.propose],
    ConvTranspose: _FILTERING,
    Elementwise: [_deferred("elementwise")],
    ElementwiseBackward: [_deferred("elementwise")],
    Matmul: [_deferred("matmul.planner")],
    MatmulBackward: [_deferred("matmul.planner")],
    Pad: [_deferred("pad")],
    PadBackward: [_deferred("pad")],
    Pool: [_deferred("pooling")],
    PoolBackward: [_deferred("pooling")],
    Resample: [floats_only(_deferred("resample"))],
}
