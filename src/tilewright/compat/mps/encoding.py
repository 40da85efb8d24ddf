"""Encoders, which turn a kernel's operations into the steps of a command buffer's sequence."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from typing import TypeAlias

from tilewright.compat._engines import steps_of
from tilewright.operations.elements import DType
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import PostOp, operands
from tilewright.operations.quantization import Quantized, bare
from tilewright.operations.specs import TensorSpec, dense, describe
from tilewright.planning.plans import primitive_for
from tilewright.runtime.engine import Engine
from tilewright.runtime.steps import Constant, Step, Temporary

# One of the caller's arrays, or the spec that an encoder gave for a temporary.
Data: TypeAlias = Array | Quantized | TensorSpec


class Encoder:
    """Plans operations on the caller's arrays. Adding one makes every check and touches no data."""

    def __init__(self, engine: Engine) -> None:
        self.steps: list[Step] = []
        self.written: list[object] = []  # the caller's arrays, whose libraries must be told
        self._engine = engine
        self._temporaries: dict[int, Temporary] = {}  # by the `id` of the spec

    def add(
        self, operation: Operation, *inputs: Data | None, into: Sequence[Data | None] = ()
    ) -> list[Data]:
        """Add an operation on the inputs that are not None, and return its results.

        A result goes straight to its place in `into`, or by way of a temporary if the types differ.
        """
        targets = {n: to for n, to in zip(operation.outputs, into, strict=False) if to is not None}
        specs = {name: describe(name, to) for name, to in targets.items()}
        direct = {n: spec for n, spec in specs.items() if _is_alike(spec, operation.outputs[n])}
        if not direct.items() <= operation.outputs.items():
            operation = operation._with_specs(direct)
        results = {
            name: targets[name] if name in direct else self._temporary(spec)
            for name, spec in operation.outputs.items()
        }
        given = [self._tensor(data) for data in inputs if data is not None]
        primitive = primitive_for(operation, self._engine)
        self.steps += steps_of(primitive, given, [*map(self._tensor, results.values())])
        for name in targets:
            if name not in direct:
                self.map(results[name], into=targets[name])
        return list(results.values())

    def map(self, x: Data, *post_ops: PostOp, into: Data | None = None) -> Data:
        """Add an elementwise operation. With no post-ops, it changes the order or the type."""
        dtype = None if into is None or isinstance(into, Quantized) else into.dtype
        operation = Elementwise(x, post_ops, dtype=dtype, out=into)
        return self.add(operation, x, *operands(post_ops).values(), into=[into])[0]

    def as_type(self, x: Data, dtype: DType) -> Data:
        if x.dtype == dtype:
            return x
        return self.map(x, into=self._temporary(dense(describe("an array", x), dtype)))

    def _temporary(self, spec: TensorSpec) -> TensorSpec:
        temporary = Temporary(own := copy(spec))
        self._temporaries[id(own)] = temporary
        return own

    def _tensor(self, data: Data) -> Constant | Temporary:
        if isinstance(data, TensorSpec):
            return self._temporaries[id(data)]
        return Constant(bare(data))


def _is_alike(a: TensorSpec, b: TensorSpec) -> bool:
    return (a.dtype, a.quantization) == (b.dtype, b.quantization)
