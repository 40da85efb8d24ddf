"""What an operator computes: one operation, which fills the results that it has allocated.

An operator's function only ever runs on tensors without memory. So the one function tells
PyTorch's compiler what it returns, and tells a launch or a network which operation to run.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

import tilewright as tw
from tilewright.errors import DTypeError
from tilewright.graph.algorithms import preferring
from tilewright.graph.layers.base import Bound, Kernel, Specs, Step
from tilewright.interop.torch._core.post_ops import decode_post_ops
from tilewright.interop.torch._core.tensors import FLOATS
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import PostOp
from tilewright.runtime.engine import Engine

Out = TypeVar("Out")


class Fill(NamedTuple):
    """An operation on tensors."""

    kind: type[Operation]
    inputs: Mapping[str, Tensor]  # in the order of the operation's
    options: Mapping[str, Any]
    post_ops: tuple[Step, ...]
    preferred: str  # an algorithm to use wherever it serves
    outputs: tuple[Tensor, ...]

    def layer(self, kind: type[Applied] | None = None, **fields: Any) -> Applied:
        options = tuple(self.options.items())
        given = self.kind.__name__, tuple(self.inputs), options, self.post_ops, self.preferred
        return (kind or Applied)(*given, **fields)


class Applied(Kernel, is_saved=False):
    """Any operation as a layer, by the name of its class and of the arrays that it is given."""

    kind: str
    arrays: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    own_post_ops: tuple[Step, ...]
    preferred: str

    def operation(self, *inputs: Any, out: Any = None) -> Operation:
        return self._operation(inputs, out=out)

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        return super().bind(preferring(engine, self.preferred), inputs, outputs, constant)

    def _operation(self, inputs: Specs, **options: Any) -> Operation:
        if self.own_post_ops:
            options["post_ops"] = [PostOp(*step) for step in self.own_post_ops]
        arrays = dict(zip(self.arrays, inputs, strict=True))
        operation: Operation = getattr(tw, self.kind)(**arrays, **dict(self.options) | options)
        assert tuple(operation.inputs)[: len(arrays)] == self.arrays, (
            "kernels take them by position"
        )
        return operation


_fills: ContextVar[list[Fill]] = ContextVar("fills")


@contextmanager
def recording() -> Iterator[list[Fill]]:
    """Yields the list of the fills that are asked for in the block."""
    token = _fills.set(fills := list[Fill]())
    try:
        yield fills
    finally:
        _fills.reset(token)


def fill(out: Out, kind: type[Operation], *arguments: Any, **keywords: Any) -> Out:
    """Say that an operation on these arguments writes `out`, and return that.

    An operator whose parameters have the operation's names may pass its `locals()`.
    """
    if (first := (*arguments, *keywords.values())[0]).dtype not in FLOATS:
        raise DTypeError(f"{kind.name} needs a floating-point tensor, got {first.dtype}")
    if (fills := _fills.get(None)) is not None:
        given = dict(zip(inspect.signature(kind).parameters, arguments, strict=False)) | keywords
        steps = decode_post_ops(given.pop("post_ops", ""), given.pop("numbers", ()))
        preferred = given.pop("preferred", "auto")
        inputs = {n: given.pop(n) for n in kind._arrays if isinstance(given.get(n), Tensor)}
        outputs = out if isinstance(out, tuple) else (out,)
        fills.append(Fill(kind, inputs, given, steps, preferred, outputs))
    return out
