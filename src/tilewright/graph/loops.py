"""The layers that run a subgraph again and again."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, Error, ShapeError
from tilewright.graph import rewrites
from tilewright.graph.control import Body, ControlFlow, Subgraph
from tilewright.graph.layers.base import as_axis, stand_in
from tilewright.graph.limits import require_memory
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec

_ARRAY_BYTES = 256  # about what NumPy needs for an array beside its elements


class _Iteration(ControlFlow, is_saved=False):
    """Passes `states` tensors from each iteration to the next, and stacks the other outputs.

    `declared` has a type's name and a shape for each of those, or None. They serve where no
    iteration runs and they cannot be inferred.
    """

    holds = ("step",)

    step: Subgraph
    states: int = 0
    declared: Sequence[tuple[str, Sequence[int]] | None] = ()

    @property
    def body(self) -> Subgraph:
        return self.step

    def _stacks(self, rows: _Rows, inputs: Sequence[Array]) -> list[Array]:
        """Each stacked output, with the iterations first. `inputs` are like those of the step."""
        if rows.rows:
            return [np.stack(column) for column in zip(*rows.rows, strict=True)]
        tensors = list(self.step.outputs)[len(self.step.outputs) - len(self.declared) :]
        inferred: dict[str, TensorSpec] = {}
        with suppress(Error):  # a step that never runs need not be valid
            shapes = dict(zip(self.step.inputs, (x.shape for x in inputs), strict=True))
            if tensors:
                graph = rewrites.simplify(self.step.taking(x.dtype for x in inputs), shapes)
                inferred = {n: graph.specs[t] for n, t in graph.outputs.items() if t in graph.specs}
        stacks = []
        for name, declared in zip(tensors, self.declared, strict=True):
            spec = inferred.get(name) or (declared and TensorSpec(declared[1], declared[0]))
            if not spec:
                raise ShapeError("no iteration runs, and the type of a stacked output is unknown")
            stacks.append(np.empty((0, *spec.shape), spec.dtype))
        return stacks


class Loop(_Iteration):
    """Repeats `step` while a condition holds, up to some number of times.

    The inputs are that number, the first condition and the states. The step takes the iteration's
    number, the condition and the states, and gives the next condition and states and the outputs
    to stack. `ranks` are those that it wants for the number and the condition.
    """

    ranks: tuple[int, int] = (0, 0)

    def run(self, body: Body, *arrays: Array) -> Sequence[Array]:
        most, goes_on = _single("the trip count", arrays[0]), _single("the condition", arrays[1])
        states, captured = arrays[2 : 2 + self.states], arrays[2 + self.states :]
        count, rows, true = 0, _Rows(), np.array(True, ndmin=self.ranks[1])

        def inputs() -> list[Array]:
            return [np.array(count, np.int64, ndmin=self.ranks[0]), true, *states, *captured]

        while goes_on and count < most:
            condition, *results = body(inputs())
            goes_on, states = _single("the condition", condition), tuple(results[: self.states])
            rows.append(results[self.states :])
            count += 1
        return [*states, *self._stacks(rows, inputs())]


class Scan(_Iteration):
    """Runs `step` on the states and on each slice of the inputs that follow them.

    Each of those inputs is sliced along one of `input_axes`, and each output that is no state is
    stacked along one of `output_axes`. Those marked in `*_reversed` run from last to first.
    """

    input_axes: Sequence[int] = (0,)
    input_reversed: Sequence[bool] = (False,)
    output_axes: Sequence[int] = ()
    output_reversed: Sequence[bool] = ()

    def run(self, body: Body, *arrays: Array) -> Sequence[Array]:
        end = self.states + len(self.input_axes)
        states, scanned, captured = arrays[: self.states], arrays[self.states : end], arrays[end:]
        ways = zip(scanned, self.input_axes, self.input_reversed, strict=True)
        sequences = [_turned(np.moveaxis(x, as_axis(a, x.ndim), 0), back) for x, a, back in ways]
        if len(set(lengths := [len(x) for x in sequences])) != 1:
            raise ShapeError(f"the scanned inputs must have one length, got {lengths}")
        rows = _Rows()
        for i in range(lengths[0]):
            results = body([*states, *(x[i, ...] for x in sequences), *captured])
            states = tuple(results[: self.states])
            rows.append(results[self.states :])
        slices = (stand_in(TensorSpec(x.shape[1:], x.dtype)) for x in sequences)
        stacks = self._stacks(rows, [*states, *slices, *captured])
        ways = zip(stacks, self.output_axes, self.output_reversed, strict=True)
        outputs = (np.moveaxis(_turned(y, back), 0, as_axis(a, y.ndim)) for y, a, back in ways)
        return [*states, *outputs]


class _Rows:
    """The outputs to stack, of each iteration so far."""

    def __init__(self) -> None:
        self.rows: list[Sequence[Array]] = []

    def append(self, row: Sequence[Array]) -> None:
        if not row:
            return
        self.rows.append(row)
        first, last = ([y.shape for y in self.rows[i]] for i in (0, -1))
        if first != last:
            raise ShapeError(f"the outputs to stack have shapes {first} at first, and then {last}")
        size = sum(2 * y.nbytes + _ARRAY_BYTES for y in row)  # stacking copies them
        require_memory(f"stacking {len(self.rows):,} iterations", len(self.rows) * size)


def _single(name: str, array: Array) -> Any:
    if array.size != 1:
        raise ArgumentError(f"{name} must be a single number, got shape {array.shape}")
    return array.item()


def _turned(x: Array, is_reversed: bool) -> Array:
    return x[::-1] if is_reversed else x
