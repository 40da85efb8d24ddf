"""Operations that are planned and bound to arrays now, to run later."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.engines.lookup import EngineLike, find_engine
from tilewright.engines.planning import plans, primitive_for
from tilewright.errors import Error
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import PostOp, operands
from tilewright.operations.specs import TensorSpec, dense, describe
from tilewright.runtime.arrays import allocator
from tilewright.runtime.engine import Engine
from tilewright.runtime.primitive import Primitive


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

    def add(
        self, what: Operation | Primitive, *inputs: Any, into: Sequence[Array | None] = ()
    ) -> list[Array]:
        """Add an operation on the inputs that are not None, and return its results' arrays.

        A result that has no array in `into` gets a new one. One of another type is converted.
        """
        primitive = what if isinstance(what, Primitive) else primitive_for(what, self._engine)
        specs = list(primitive.operation.outputs.values())
        targets = [*into, *[None] * (len(specs) - len(into))]
        results = [
            target if target is not None and target.dtype == spec.dtype else allocator(spec)()
            for target, spec in zip(targets, specs, strict=True)
        ]
        given = [array for array in inputs if array is not None]
        self.then(partial(primitive, *given, out=tuple(results)))
        for result, target in zip(results, targets, strict=True):
            if target is not None and target is not result:
                self.copy(result, target)
        return results

    def map(self, x: Array, *post_ops: PostOp, into: Array | None = None) -> Array:
        operation = Elementwise(x, post_ops, out=fitting(into, x.dtype))
        return self.add(operation, x, *operands(post_ops).values(), into=[into])[0]

    def copy(self, source: Array, target: Array) -> None:
        """Change the memory order or the type. A target of integers must hold every value."""
        if source.dtype == target.dtype and source.dtype in (np.float32, np.float64):
            self.map(source, into=target)
        else:
            self.then(partial(_convert, source, target))

    def as_type(self, array: Array, dtype: np.dtype[Any]) -> Array:
        if array.dtype == dtype:
            return array
        converted = allocator(dense(describe("an array", array), dtype))()
        self.copy(array, converted)
        return converted


def fitting(target: Array | None, dtype: np.dtype[Any]) -> Array | None:
    """An operation's `out`: the target, unless the result will have to be converted."""
    return target if target is not None and target.dtype == dtype else None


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


def _convert(source: Array, target: Array) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(target, source, casting="unsafe")
