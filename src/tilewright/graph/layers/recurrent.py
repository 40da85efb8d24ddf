"""Recurrent layers. Their matrix products are kernels, and NumPy computes the gates."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import ShapeError
from tilewright.graph.layers.arithmetic import Cast, chain, typed_like
from tilewright.graph.layers.base import Apply, Bound, Composite, Layer, Specs
from tilewright.graph.layers.matmul import Dense, MatMul
from tilewright.graph.layers.movement import Concat
from tilewright.graph.layers.views import Expand, Split, Transpose
from tilewright.operations.elements import is_half
from tilewright.operations.intake import Array
from tilewright.operations.parameters import choice
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.engine import Engine

_Callback: TypeAlias = Callable[[Array], object]

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class Recurrent(Composite):
    """ONNX's RNN, GRU or LSTM, with their usual activations, and with time as the first axis.

    It takes x, w, r, the biases, the sequences' lengths, and the first h and c. The last four
    broadcast. It gives the sequence of h, the last h and the last c.
    """

    cell: str = "lstm"
    direction: str = "forward"
    linear_before_reset: bool = False

    def expand(
        self, apply: Apply, x: Any, w: Any, r: Any, biases: Any, lengths: Any, h: Any, c: Any
    ) -> Any:
        if is_half(x.dtype):  # the state is a sum over time, which would stall in 16 bits
            wide, w, r, biases, h, c = (apply(Cast("float32"), t) for t in (x, w, r, biases, h, c))
            results = self.expand(apply, wide, w, r, biases, lengths, h, c)
            return tuple(typed_like(apply, result, x) for result in results)
        backwards = _BACKWARDS[choice("direction", self.direction, _BACKWARDS)]
        directions, hidden = len(backwards), r.shape[-1]
        width = _GATES[choice("cell", self.cell, _GATES)] * hidden
        if (
            x.ndim != 3
            or w.shape != (directions, width, x.shape[2])
            or r.shape != (directions, width, hidden)
        ):
            raise ShapeError(f"x {x.shape}, w {w.shape} and r {r.shape} do not fit each other")

        def each_direction(tensor: Any, *shape: int) -> Any:
            whole = apply(Expand((directions, *shape)), tensor)
            if whole.shape != (directions, *shape):
                raise ShapeError(f"an input has shape {tensor.shape}, not {(directions, *shape)}")
            return apply(Split(parts=2), whole) if directions == 2 else (whole,)

        w, r = (apply(Transpose((0, 2, 1)), matrices) for matrices in (w, r))
        columns = (
            each_direction(w, x.shape[2], width),
            each_direction(r, hidden, width),
            each_direction(biases, 2 * width),
            *(each_direction(state, x.shape[1], hidden) for state in (h, c)),
        )
        results = []
        for is_backward, own_w, own_r, own_biases, *states in zip(backwards, *columns, strict=True):
            w_bias, r_bias = apply(Split(axis=1, parts=2), own_biases)
            projected_x = apply(chain("add"), apply(MatMul(), x, own_w), w_bias)
            layer = _Recurrence(self.cell, is_backward, self.linear_before_reset)
            results.append(apply(layer, projected_x, own_r, r_bias, lengths, *states))
        joined = zip((1, 0, 0), zip(*results, strict=True), strict=True)
        return tuple(apply(Concat(axis), *parts) for axis, parts in joined)


@dataclass(frozen=True)
class _Recurrence(Layer, is_saved=False):
    """The time loop of one direction, given the input projection x @ w + bias of every step."""

    cell: str
    is_backward: bool
    linear_before_reset: bool

    def infer(self, *inputs: TensorSpec) -> Specs:
        projected_x, h = inputs[0], inputs[-1]
        state = TensorSpec(h.shape, projected_x.dtype)
        return [TensorSpec((projected_x.shape[0], *h.shape), projected_x.dtype), state, state]

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        (_, r, r_bias, *_), state = inputs, outputs[1]
        gates = TensorSpec((*state.shape[:2], r.shape[2]), state.dtype)
        weights = [position for position in constant if position in (1, 2)]
        product = Dense(post_ops=chain("add").post_ops).bind(
            engine, [state, r, r_bias], [gates], weights
        )

        def run(projected_x: Array, r: Any, r_bias: Any, lengths: Array, *states: Array) -> None:
            sums = np.empty(gates.shape, gates.dtype)
            self._run_steps(
                lambda h: product.run(h, r, r_bias, sums), sums, projected_x, lengths, *states
            )

        wanted = [inputs[0], *product.inputs[1:], *inputs[3:]]
        return Bound(run, f"{product.where} and NumPy", wanted, product.prepared)

    def _run_steps(
        self, recur: _Callback, sums: Array, projected_x: Array, lengths: Array, *states: Array
    ) -> None:
        """Run the time loop. `recur(h)` writes the recurrent projection h @ r + bias to `sums`."""
        first_h, first_c, sequence, h, c = states
        h[...], c[...] = first_h, first_c
        advance = _CELLS[self.cell](self, recur, sums, h, c)
        shortest = lengths.min(initial=len(projected_x))
        for time in range(len(projected_x))[:: -1 if self.is_backward else 1]:
            if time < shortest:
                advance(projected_x[time])
                sequence[time] = h
                continue
            is_live, old_h, old_c = (time < lengths).reshape(-1, 1), h.copy(), c.copy()
            advance(projected_x[time])
            sequence[time] = np.where(is_live, h, 0)
            h[...], c[...] = np.where(is_live, h, old_h), np.where(is_live, c, old_c)


# Each cell gives the function that takes one step's input projection, and updates h and c. A step
# is so short that making views and temporaries would take most of its time.


def _rnn(layer: _Recurrence, recur: _Callback, sums: Array, h: Array, c: Array) -> _Callback:
    def advance(projected_x: Array) -> None:
        recur(h)
        np.tanh(np.add(sums, projected_x, out=sums), out=h)

    return advance


def _lstm(layer: _Recurrence, recur: _Callback, sums: Array, h: Array, c: Array) -> _Callback:
    input_gate, output_gate, forget_gate, candidate = np.split(sums, 4, axis=-1)
    activate_gates = _sigmoid_of(sums[..., : 3 * h.shape[-1]])

    def advance(projected_x: Array) -> None:
        recur(h)
        np.add(sums, projected_x, out=sums)
        activate_gates()
        np.multiply(np.tanh(candidate, out=candidate), input_gate, out=candidate)
        np.add(np.multiply(c, forget_gate, out=c), candidate, out=c)
        np.multiply(np.tanh(c, out=h), output_gate, out=h)

    return advance


def _gru(layer: _Recurrence, recur: _Callback, sums: Array, h: Array, c: Array) -> _Callback:
    total = np.empty_like(sums)
    update_gate, reset, candidate = np.split(total, 3, axis=-1)
    past, activate_gates = sums[..., 2 * h.shape[-1] :], _sigmoid_of(total[..., : 2 * h.shape[-1]])

    def advance(projected_x: Array) -> None:
        recur(h)
        np.add(sums, projected_x, out=total)
        activate_gates()
        if layer.linear_before_reset:
            np.multiply(past, reset, out=past)
        else:
            recur(np.multiply(reset, h, order="C"))
        np.tanh(np.add(projected_x[..., 2 * h.shape[-1] :], past, out=candidate), out=candidate)
        np.add(update_gate * (h - candidate), candidate, out=h)

    return advance


def _sigmoid_of(gates: Array) -> Callable[[], None]:
    half = np.array(0.5, gates.dtype)

    def apply() -> None:
        np.tanh(np.multiply(gates, half, out=gates), out=gates)
        np.add(np.multiply(gates, half, out=gates), half, out=gates)

    return apply


_CELLS = {"rnn": _rnn, "gru": _gru, "lstm": _lstm}
