"""The engine of one GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from tilewright.cuda import convolution, elementwise, matmul, pad, pooling, statistics
from tilewright.cuda.device import Device
from tilewright.cuda.offers import Context, Offer
from tilewright.cuda.primitive import CudaPrimitive
from tilewright.cuda.routine import Kernels, WithoutData
from tilewright.operations.convolution import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvTranspose,
)
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.matmul import MatrixProduct
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.pooling import Pooling
from tilewright.operations.reduction import Reduction
from tilewright.runtime.engine import Engine
from tilewright.runtime.plan import Declined, Proposal

# None of them is asked about an empty array.
_CANDIDATES: Mapping[Any, Callable[[Any, Context], Iterable[Offer | Declined]]] = {
    Conv | ConvBackwardData | ConvBackwardWeights | ConvTranspose: convolution.propose,
    Elementwise | ElementwiseBackward: elementwise.propose,
    Reduction: statistics.propose,
    Pad | PadBackward: pad.propose,
    MatrixProduct: matmul.propose,
    Pooling: pooling.propose,
}


class CudaEngine(Engine):
    """Plans for one GPU. It starts the driver, and raises `UnsupportedError` if there is none."""

    def __init__(self, ordinal: int) -> None:
        self.device = Device(ordinal)
        self.name = self.device.driver.name

    def propose(
        self, operation: Operation, constant: frozenset[str]
    ) -> Iterator[Proposal | Declined]:
        specs = operation._specs
        if not all(spec.size for spec in specs.values()):
            asked = "reference" if operation.algorithm == "auto" else operation.algorithm
            build = partial(WithoutData, self.device, operation)
            yield Proposal("reference", 0.0, build, algorithm=asked, primitive=CudaPrimitive)
            return
        for name, spec in specs.items():
            if spec.quantization and spec.quantization.axis is not None:
                yield Declined("every kernel", f"{name} has more than one scale")
                return
        context = Context(self.device.driver.multiprocessors, self.allows_tf32)
        for kind, candidate in _CANDIDATES.items():
            for offer in candidate(operation, context) if isinstance(operation, kind) else ():
                yield self._proposal(operation, offer) if isinstance(offer, Offer) else offer

    def _proposal(self, operation: Operation, offer: Offer) -> Proposal:
        build = partial(Kernels, self.device, operation, offer.lay_out)
        return Proposal(offer.name, offer.cost, build, offer.details, primitive=CudaPrimitive)
