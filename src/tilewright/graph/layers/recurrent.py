"""Recurrent layers. Their matrix products are kernels, and NumPy works the gates."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.errors import ShapeError
from tilewright.graph.layers.arithmetic import chain
from tilewright.graph.layers.base import Apply, Bound, Composite, Layer, Specs
from tilewright.graph.layers.convolution import Dense, MatMul
from tilewright.graph.layers.movement import Concat
from tilewright.graph.layers.views import Expand, Split, Transpose
from tilewright.operations.intake import Array
from tilewright.operations.parameters import choice
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.engine import Engine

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
        backwards = _BACKWARDS[choice("direction", self.direction, _BACKWARDS)]
        ways, hidden = len(backwards), r.shape[-1]
        width = _GATES[choice("cell", self.cell, _GATES)] * hidden
        if x.ndim != 3 or w.shape != (ways, width, x.shape[2]) or r.shape != (ways, width, hidden):
            raise ShapeError(f"x {x.shape}, w {w.shape} and r {r.shape} do not fit each other")

        def each_way(tensor: Any, *shape: int) -> Any:
            whole = apply(Expand((ways, *shape)), tensor)
            if whole.shape != (ways, *shape):
                raise ShapeError(f"an input has shape {tensor.shape}, not {(ways, *shape)}")
            return apply(Split(parts=2), whole) if ways == 2 else (whole,)

        w, r = (apply(Transpose((0, 2, 1)), matrices) for matrices in (w, r))
        columns = (
            each_way(w, x.shape[2], width),
            each_way(r, hidden, width),
            each_way(biases, 2 * width),
            *(each_way(state, x.shape[1], hidden) for state in (h, c)),
        )
        results = []
        for is_backward, own_w, own_r, own_biases, *states in zip(backwards, *columns, strict=True):
            w_bias, r_bias = apply(Split(axis=1, parts=2), own_biases)
            inflow = apply(chain("add"), apply(MatMul(), x, own_w), w_bias)
            sweep = _Sweep(self.cell, is_backward, self.linear_before_reset)
            results.append(apply(sweep, inflow, own_r, r_bias, lengths, *states))
        joined = zip((1, 0, 0), zip(*results, strict=True), strict=True)
        return tuple(apply(Concat(axis), *parts) for axis, parts in joined)


@dataclass(frozen=True)
class _Sweep(Layer):
    """One direction, given what flows into the gates from x at every time."""

    cell: str
    is_backward: bool
    linear_before_reset: bool

    def infer(self, *inputs: TensorSpec) -> Specs:
        inflow, h = inputs[0], inputs[-1]
        state = TensorSpec(h.shape, inflow.dtype)
        return [TensorSpec((inflow.shape[0], *h.shape), inflow.dtype), state, state]

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        (_, r, r_bias, *_), state = inputs, outputs[1]
        flow = TensorSpec((*state.shape[:2], r.shape[2]), state.dtype)
        weights = [position for position in constant if position in (1, 2)]
        product = Dense(post_ops=chain("add").post_ops).bind(
            engine, [state, r, r_bias], [flow], weights
        )

        def run(inflow: Array, r: Any, r_bias: Any, lengths: Array, *states: Array) -> None:
            def recur(h: Array) -> Array:
                product.run(h, r, r_bias, result := np.empty(flow.shape, flow.dtype))
                return result

            self._sweep(recur, inflow, lengths, *states)

        wanted = [inputs[0], *product.inputs[1:], *inputs[3:]]
        return Bound(run, f"{product.where} and NumPy", wanted, product.prepared)

    def _sweep(
        self, recur: Callable[[Array], Array], inflow: Array, lengths: Array, *states: Array
    ) -> None:
        first_h, first_c, sequence, h, c = states
        h[...], c[...] = first_h, first_c
        shortest = lengths.min(initial=len(inflow))
        for time in range(len(inflow))[:: -1 if self.is_backward else 1]:
            new_h, new_c = self._advance(recur, inflow[time], h, c)
            if time < shortest:
                sequence[time] = h[...] = new_h
                c[...] = new_c
            else:
                is_live = (time < lengths).reshape(-1, 1)
                sequence[time] = np.where(is_live, new_h, 0)
                h[...], c[...] = np.where(is_live, new_h, h), np.where(is_live, new_c, c)

    def _advance(
        self, recur: Callable[[Array], Array], inflow: Array, h: Array, c: Array
    ) -> tuple[Array, Array]:
        n, fed_back = h.shape[-1], recur(h)
        total = inflow + fed_back
        if self.cell == "rnn":
            return np.tanh(total), c
        gates = 0.5 + 0.5 * np.tanh(0.5 * total[..., :-n])  # the sigmoid
        if self.cell == "lstm":
            admit, emit, keep = gates[..., :n], gates[..., n : 2 * n], gates[..., 2 * n :]
            c = keep * c + admit * np.tanh(total[..., -n:])
            return emit * np.tanh(c), c
        keep, reset = gates[..., :n], gates[..., n:]
        past = (
            reset * fed_back[..., -n:] if self.linear_before_reset else recur(reset * h)[..., -n:]
        )
        return keep * h + (1 - keep) * np.tanh(inflow[..., -n:] + past), c
