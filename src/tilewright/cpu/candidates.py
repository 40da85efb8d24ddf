"""The candidates for each kind of operation. None of them is asked about an empty array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

from tilewright.cpu.context import Candidate, Context
from tilewright.operations.attention import DotProductAttention
from tilewright.operations.convolution import (
    Conv,
    ConvBackward,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvTranspose,
    ConvTransposeBackward,
)
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.layouts import MOST_WINDOWS
from tilewright.operations.lookup import Lookup
from tilewright.operations.matmul import MatrixProduct
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.pooling import PoolBackward, Pooling
from tilewright.operations.reduction import Reduction
from tilewright.operations.resize import Resizing
from tilewright.runtime.plan import Declined, Proposal


def _module(name: str) -> Any:
    return import_module(f"tilewright.cpu.ops.{name}")


def _deferred(module: str, function: str = "propose") -> Candidate:
    """A candidate whose module is imported when first asked, to keep `import tilewright` quick."""
    return lambda *asked: getattr(_module(module), function)(*asked)


def _of_few_axes(candidate: Candidate) -> Candidate:
    """A candidate that is asked only about convolutions of up to three spatial axes."""
    return lambda operation, context: (
        () if operation.geometry.layout.rank > MOST_WINDOWS else candidate(operation, context)
    )


_CONVOLUTION = [
    _of_few_axes(_deferred("convolution.candidates", "propose_convolution")),
    _of_few_axes(_deferred("convolution.fft")),
    _of_few_axes(_deferred("convolution.padding_modes")),
    _deferred("convolution.many_axes"),
]


def _with_passes(operation: Operation, context: Context) -> Any:
    return _module("convolution.separable").with_passes(_CONVOLUTION)(operation, context)


# By a class of operation, a base of several, or a union.
CANDIDATES: dict[Any, Sequence[Candidate]] = {
    Conv | ConvBackwardData | ConvTranspose: [
        _with_passes,
        _of_few_axes(_deferred("matmul.pointwise")),
    ],
    Conv: [_of_few_axes(_deferred("matmul.windows"))],
    ConvBackward: [_deferred("convolution.both_gradients")],
    ConvBackwardWeights: [*_CONVOLUTION, _deferred("convolution.bias_gradient")],
    ConvTransposeBackward: [_deferred("convolution.transpose_gradient")],
    DotProductAttention: [_deferred("attention")],
    Elementwise | ElementwiseBackward: [_deferred("elementwise")],
    Lookup: [_deferred("lookup")],
    MatrixProduct: [_deferred("matmul.planner")],
    Pad | PadBackward: [_deferred("pad")],
    Pooling: [_deferred("pooling"), _deferred("filtering.pooling")],
    Conv | ConvBackwardData | Pooling: [_deferred("reordering")],
    PoolBackward: [_deferred("pooling.scatter")],
    Reduction: [_deferred("reduction")],
    Resizing: [_deferred("resize")],
}


def ask_all(operation: Operation, context: Context) -> Iterator[Proposal | Declined]:
    for kind, candidates in CANDIDATES.items():
        for candidate in candidates if isinstance(operation, kind) else ():
            yield from candidate(operation, context)
