"""The candidates for each kind of operation. None of them is asked about an empty array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.cpu import bias_gradient, elementwise, fft, pad, padding_modes, pooling, resample
from tilewright.cpu.context import Candidate
from tilewright.cpu.convolution.candidates import propose_convolution
from tilewright.cpu.reduction import normalization, statistics
from tilewright.cpu.widening import floats_only
from tilewright.operations.convolution import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvTranspose,
)
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.reduction import Moments, Reduce, ReduceBackward
from tilewright.operations.resample import Resample

_CONVOLUTION = [propose_convolution, fft.propose, padding_modes.propose]

CANDIDATES: Mapping[type[Operation], Sequence[Candidate]] = {
    BatchNorm: [normalization.batch_norm],
    BatchNormBackward: [normalization.batch_norm_backward],
    Moments: [statistics.moments],
    Reduce: [statistics.reduce],
    ReduceBackward: [statistics.reduce_backward],
    Conv: _CONVOLUTION,
    ConvBackwardData: _CONVOLUTION,
    ConvBackwardWeights: [*_CONVOLUTION, bias_gradient.propose],
    ConvTranspose: _CONVOLUTION,
    Elementwise: [elementwise.propose],
    ElementwiseBackward: [elementwise.propose],
    Pad: [pad.propose],
    PadBackward: [pad.propose],
    Pool: [pooling.propose],
    PoolBackward: [pooling.propose],
    Resample: [floats_only(resample.propose)],
}
