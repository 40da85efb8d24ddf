"""A model's choice of algorithm for its convolutions."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from tilewright.errors import UnsupportedError
from tilewright.operations.convolution import Convolution
from tilewright.operations.operation import Operation
from tilewright.operations.products import SumOfProducts
from tilewright.planning.lookup import CPU
from tilewright.runtime.engine import Engine
from tilewright.runtime.plan import Declined, Plan, Proposal

# These save work only where windows overlap, and sum in floats.
TRANSFORMS = ("winograd", "fft")


def preferring(engine: Engine, algorithm: str) -> Engine:
    """An engine that uses the algorithm for each convolution that names none, wherever it can.

    Whatever plans a convolution asks an engine, so this reaches matrix products, recurrent layers
    and layers that are planned in each run.
    """
    return engine if algorithm == "auto" else _Preferring(engine, algorithm, engine.name)


@dataclass(frozen=True)
class _Preferring(Engine):
    engine: Engine
    algorithm: str
    name: str

    def propose(
        self, operation: Operation, constant: frozenset[str]
    ) -> Iterable[Proposal | Declined]:
        return self.engine.propose(operation, constant)

    def plans(self, operation: Operation, constant: frozenset[str] = frozenset()) -> list[Plan]:
        if isinstance(operation, SumOfProducts) and operation.algorithm == "auto":
            slides = operation.geometry.slides if isinstance(operation, Convolution) else ()
            if any(slide.taps > 1 for slide in slides) or self.algorithm not in TRANSFORMS:
                with suppress(UnsupportedError):
                    return self.engine.plans(operation._replace(algorithm=self.algorithm), constant)
        return self.engine.plans(operation, constant)


# For what is computed ahead. That is saved, so it must suit any algorithm that it is loaded with.
DIRECT = preferring(CPU, "direct")
