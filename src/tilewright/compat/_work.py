"""Operations that are planned and bound to arrays now, to run later."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from tilewright.errors import Error
from tilewright.operations.elements import DType
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import PostOp, operands
from tilewright.operations.quantization import Quantized
from tilewright.operations.specs import TensorSpec, dense, describe
from tilewright.planning.lookup import EngineLike, find_engine
from tilewright.planning.plans import plans, primitive_for
from tilewright.runtime.arrays import allocator
from tilewright.runtime.engine import Engine
from tilewright.runtime.primitive import mark_all_written

Data: TypeAlias = Array | Quantized


class Work:
    """A list of steps. Adding one makes every check and touches no data; a call runs them all."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._steps: list[Callable[[], object]] = []

    def __call__(self) -> None:
        for step in self._steps:
            step()

    def then(self, step: Callable[[], object]) -> None:
        self._steps.append(step)

    def writes(self, *results: object) -> None:
        """Name the caller's arrays that the next steps write, so that their libraries are told."""
        self.then(partial(mark_all_written, results))

    def add(
        self, operation: Operation, *inputs: Data | None, into: Sequence[Data | None] = ()
    ) -> list[Data]:
        """Add an operation on the inputs that are not None, and return its results' arrays.

        A result goes straight to its array in `into`, or by way of a new one if the types differ.
        """
        targets = dict(zip(operation.outputs, into, strict=False))
        specs = {name: describe(name, to) for name, to in targets.items() if to is not None}
        direct = {n: spec for n, spec in specs.items() if _is_alike(spec, operation.outputs[n])}
        if not direct.items() <= operation.outputs.items():
            operation = operation._with_specs(direct)
        results = {
            name: target if name in direct and (target := targets[name]) is not None else _new(spec)
            for name, spec in operation.outputs.items()
        }
        given = [array for array in inputs if array is not None]
        primitive = primitive_for(operation, self._engine)
        self.then(partial(primitive, *given, out=tuple(results.values())))
        for name in specs:
            if name not in direct:
                self.map(results[name], into=targets[name])
        return list(results.values())

    def map(self, x: Data, *post_ops: PostOp, into: Data | None = None) -> Data:
        """With no post-ops, this changes the memory order or the type."""
        dtype = into.dtype if isinstance(into, np.ndarray) else None
        operation = Elementwise(x, post_ops, dtype=dtype, out=into)
        return self.add(operation, x, *operands(post_ops).values(), into=[into])[0]

    def as_type(self, x: Data, dtype: DType) -> Data:
        if x.dtype == dtype:
            return x
        return self.map(x, into=_new(dense(describe("an array", x), dtype)))


def working_engine(engine: EngineLike) -> Engine:
    """The engine. It raises if the machine lacks what the engine needs."""
    plans(Elementwise(TensorSpec((1,))), engine)
    return find_engine(engine)


def is_present(engine: str) -> bool:
    try:
        working_engine(engine)
    except Error:
        return False
    return True


def _is_alike(a: TensorSpec, b: TensorSpec) -> bool:
    return (a.dtype, a.quantization) == (b.dtype, b.quantization)


def _new(spec: TensorSpec) -> Data:
    array = allocator(spec)()
    return Quantized._of(array, spec.quantization) if spec.quantization else array
