"""The engine of one GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from tilewright.cuda import (
    attention,
    convolution,
    elementwise,
    lookup,
    matmul,
    pad,
    pooling,
    resize,
    statistics,
)
from tilewright.cuda.arrays import DeviceArray, upload
from tilewright.cuda.composite import compose
from tilewright.cuda.device import Device
from tilewright.cuda.offers import Context, Offer
from tilewright.cuda.primitive import CudaPrimitive
from tilewright.cuda.routine import Kernels, WithoutData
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
from tilewright.operations.intake import Array
from tilewright.operations.lookup import Lookup
from tilewright.operations.matmul import MatrixProduct
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.pooling import Pooling
from tilewright.operations.products import SumOfProducts
from tilewright.operations.reduction import Reduction
from tilewright.operations.resize import Resizing
from tilewright.operations.specs import spec_of
from tilewright.runtime.engine import DeviceEngine
from tilewright.runtime.parts import (
    Part,
    in_float_copies,
    of_both_gradients,
    of_transpose_gradient,
    rounds_between_parts,
)
from tilewright.runtime.plan import Declined, Proposal

# None of them is asked about an empty array.
_CANDIDATES: Mapping[Any, Callable[[Any, Context], Iterable[Offer | Declined]]] = {
    Conv | ConvBackwardData | ConvBackwardWeights | ConvTranspose: convolution.propose,
    Elementwise | ElementwiseBackward: elementwise.propose,
    Reduction: statistics.propose,
    Pad | PadBackward: pad.propose,
    MatrixProduct: matmul.propose,
    Lookup: lookup.propose,
    Pooling: pooling.propose,
    DotProductAttention: attention.propose,
    Resizing: resize.propose,
}


class CudaEngine(DeviceEngine):
    """Plans for one GPU. It starts the driver, and raises `UnsupportedError` if there is none."""

    def __init__(self, ordinal: int) -> None:
        self.device = Device(ordinal)
        self.name = self.device.driver.name

    def upload(self, array: Array) -> DeviceArray:
        return upload(self.device, array, spec_of("an array", array))

    def download(self, copy: DeviceArray, target: Array) -> None:
        copy._copy_to(target)

    def propose(
        self, operation: Operation, constant: frozenset[str]
    ) -> Iterator[Proposal | Declined]:
        specs = operation._specs
        if not all(spec.size for spec in specs.values()):
            asked = "reference" if operation.algorithm == "auto" else operation.algorithm
            build = partial(WithoutData, self.device, operation)
            yield Proposal("reference", 0.0, build, algorithm=asked, primitive=CudaPrimitive)
            return
        operation = operation._as_quantized()
        for answer in _ask(
            operation, Context(self.device.driver.multiprocessors, self.allows_tf32)
        ):
            yield self._proposal(operation, answer) if isinstance(answer, Offer) else answer

    def _proposal(self, operation: Operation, offer: Offer) -> Proposal:
        build = partial(Kernels, self.device, operation, offer.lay_out)
        return Proposal(offer.name, offer.cost, build, offer.details, primitive=CudaPrimitive)


def _ask(operation: Operation, context: Context) -> Iterable[Offer | Declined]:
    if parts := _parts(operation):
        return compose(parts, partial(_ask, context=context))
    if name := _with_several_scales(operation):
        return [Declined("every kernel", f"{name} has more than one scale or zero point")]
    candidates = (c for kind, c in _CANDIDATES.items() if isinstance(operation, kind))
    return [answer for candidate in candidates for answer in candidate(operation, context)]


def _parts(operation: Operation) -> list[Part]:
    if isinstance(operation, ConvBackward):
        return of_both_gradients(operation)
    if not isinstance(operation, ConvTransposeBackward):
        return []
    if rounds_between_parts(operation):
        return in_float_copies(operation, operation.compute_type, operation.inputs)[0]
    return of_transpose_gradient(operation)


def _with_several_scales(operation: Operation) -> str | None:
    """An array whose quantisation varies, other than in the scales that integer sums take last."""
    sums = operation.sums if isinstance(operation, SumOfProducts) else None
    served = list(operation.inputs)[1:2] if sums and len({*sums.zero_point_cycle}) == 1 else []
    if sums and "bias" in operation.inputs and sums.takes(operation.inputs["bias"]):
        served.append("bias")
    varying = (
        n for n, s in operation._specs.items() if s.quantization and s.quantization.axis is not None
    )
    return next((name for name in varying if name not in served), None)
