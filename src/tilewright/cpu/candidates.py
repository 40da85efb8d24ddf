"""The candidates for each kind of operation. None of them is asked about an empty array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from tilewright.cpu.context import Candidate, Context
from tilewright.cpu.ops.convolution import bias_gradient, fft, padding_modes
from tilewright.cpu.ops.convolution.candidates import propose_convolution
from tilewright.cpu.ops.convolution.separable import with_passes
from tilewright.cpu.ops.matmul import pointwise
from tilewright.operations.attention import DotProductAttention
from tilewright.operations.convolution import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvTranspose,
    ConvTransposeBackward,
)
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.matmul import MatrixProduct
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.pooling import Pooling
from tilewright.operations.reduction import Reduction
from tilewright.operations.resize import Resizing
from tilewright.runtime.plan import Declined, Proposal


def _deferred(module: str) -> Candidate:
    """A candidate whose module is imported when first asked, to keep `import tilewright` quick."""
    return lambda *asked: import_module(f"tilewright.cpu.ops.{module}").propose(*asked)


_CONVOLUTION = [propose_convolution, fft.propose, padding_modes.propose]

# By a class of operation, a base of several, or a union.
CANDIDATES: dict[Any, Sequence[Candidate]] = {
    Conv | ConvBackwardData | ConvTranspose: [with_passes(_CONVOLUTION), pointwise.propose],
    ConvBackwardWeights: [*_CONVOLUTION, bias_gradient.propose],
    ConvTransposeBackward: [_deferred("convolution.transpose_gradient")],
    DotProductAttention: [_deferred("attention")],
    Elementwise | ElementwiseBackward: [_deferred("elementwise")],
    MatrixProduct: [_deferred("matmul.planner")],
    Pad | PadBackward: [_deferred("pad")],
    Pooling: [_deferred("pooling")],
    Reduction: [_deferred("reduction")],
    Resizing: [_deferred("resize")],
}


def ask_all(operation: Operation, context: Context) -> Iterator[Proposal | Declined]:
    for kind, candidates in CANDIDATES.items():
        for candidate in candidates if isinstance(operation, kind) else ():
            yield from candidate(operation, context)
