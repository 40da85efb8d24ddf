"""Recurrent layers. Their matrix products are kernels, and NumPy computes the gates."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from inspect import signature
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import ArgumentError, ShapeError
from tilewright.graph.layers.arithmetic import Cast, chain, typed_like
from tilewright.graph.layers.base import Apply, Bound, Composite, Layer, Specs, Step
from tilewright.graph.layers.matmul import Dense, MatMul
from tilewright.graph.layers.movement import Concat
from tilewright.graph.layers.quantization import DynamicQuantize
from tilewright.graph.layers.views import Expand, Split, Transpose
from tilewright.operations.elements import is_half
from tilewright.operations.intake import Array
from tilewright.operations.parameters import choice, real, show
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.engine import Engine

_Callback: TypeAlias = Callable[[Array], object]

_GATES = {"rnn": 1, "gru": 3, "lstm": 4}
_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_USUAL_ACTIVATIONS = {"rnn": "tanh", "gru": "sigmoid tanh", "lstm": "sigmoid tanh tanh"}
# Each takes its numbers, then x.
_ACTIVATIONS: Mapping[str, Callable[..., Any]] = {
    "sigmoid": lambda x: np.tanh(x / 2) / 2 + 0.5,
    "tanh": lambda x: np.tanh(x),
    "relu": lambda x: np.maximum(x, 0),
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "leaky_relu": lambda slope, x: np.where(x < 0, slope * x, x),
    "thresholded_relu": lambda threshold, x: np.where(x <= threshold, 0, x),
    "elu": lambda alpha, x: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x),
    "linear": lambda scale, shift, x: scale * x + shift,
    "hard_sigmoid": lambda scale, shift, x: np.clip(scale * x + shift, 0, 1),
    "scaled_tanh": lambda outer, inner, x: outer * np.tanh(inner * x),
}


class Recurrent(Composite):
    """ONNX's RNN, GRU or LSTM, with time as the first axis.

    It takes x, w, r, the biases, the sequences' lengths, the first h and c, and perhaps an LSTM's
    peepholes. All after r broadcast. It gives the sequence of h, the last h and the last c.

    `activations` are pairs of a kind and its numbers, such as `("leaky_relu", (0.1,))`, for one
    direction or for each. `clip` bounds the gates' sums, and `state_clip` an LSTM's c. With
    `input_forget`, an LSTM's forget gate is one minus its input gate. With `quantizes_state`, each
    product with r reads h as `DynamicQuantize` rounds it.
    """

    cell: str = "lstm"
    direction: str = "forward"
    linear_before_reset: bool = False
    activations: tuple[Step, ...] = ()
    clip: float | None = None
    input_forget: bool = False
    quantizes_state: bool = False
    state_clip: float | None = None

    def expand(self, apply: Apply, x: Any, *inputs: Any) -> Any:
        if len(inputs) != 6 and (len(inputs), self.cell) != (7, "lstm"):
            raise ArgumentError(f"it takes 7 inputs, or 8 with peepholes, got {1 + len(inputs)}")
        w, r, biases, lengths, h, c, *peepholes = inputs
        if is_half(x.dtype):  # the state is a sum over time, which would stall in 16 bits
            wide = (t if t is lengths else apply(Cast("float32"), t) for t in (x, *inputs))
            return tuple(typed_like(apply, result, x) for result in self.expand(apply, *wide))
        loops = self._loops()
        directions, hidden = len(loops), r.shape[-1]
        width = _GATES[self.cell] * hidden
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
            *(each_direction(tensor, 3 * hidden) for tensor in peepholes),
            *(each_direction(state, x.shape[1], hidden) for state in (h, c)),
        )
        results = []
        for layer, own_w, own_r, own_biases, *others in zip(loops, *columns, strict=True):
            w_bias, r_bias = apply(Split(axis=1, parts=2), own_biases)
            projected_x = apply(chain("add"), apply(MatMul(), x, own_w), w_bias)
            results.append(apply(layer, projected_x, own_r, r_bias, lengths, *others))
        joined = zip((1, 0, 0), zip(*results, strict=True), strict=True)
        return tuple(apply(Concat(axis), *parts) for axis, parts in joined)

    def _loops(self) -> list[_Recurrence]:
        """The time loop of each direction."""
        backwards = _BACKWARDS[choice("direction", self.direction, _BACKWARDS)]
        usual = _USUAL_ACTIVATIONS[choice("cell", self.cell, _GATES)].split()
        count, steps = len(usual), self.activations or tuple((kind, ()) for kind in usual)
        if len(steps) not in (count, 2 * count):
            raise ArgumentError(f"it takes {count} activations for a direction, got {len(steps)}")
        for kind, numbers in steps:
            function = _ACTIVATIONS[choice("an activation", kind, _ACTIVATIONS)]
            *names, _ = signature(function).parameters
            if len([real(f"a number of {kind}", number) for number in numbers]) != len(names):
                raise ArgumentError(f"{kind} takes ({', '.join(names)}), got {show(numbers)}")
        for name, limit in (("clip", self.clip), ("state_clip", self.state_clip)):
            if limit is not None and not limit > 0:
                raise ArgumentError(f"{name} must be positive, got {limit}")
        options = self.linear_before_reset, self.clip, self.input_forget, self.quantizes_state
        return [
            _Recurrence(self.cell, is_backward, own, *options, self.state_clip)
            for is_backward, own in zip(backwards, (steps[:count], steps[-count:]), strict=False)
        ]


class _Recurrence(Layer, is_saved=False):
    """The time loop of one direction, given the input projection x @ w + bias of every step."""

    cell: str
    is_backward: bool
    activations: tuple[Step, ...]
    linear_before_reset: bool = False
    clip: float | None = None
    input_forget: bool = False
    quantizes_state: bool = False
    state_clip: float | None = None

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

        rounded = _rounding(engine, state) if self.quantizes_state else None

        def run(projected_x: Array, r: Any, r_bias: Any, lengths: Array, *states: Array) -> None:
            sums = np.empty(gates.shape, gates.dtype)

            def recur(h: Array) -> None:
                product.run(rounded(h) if rounded else h, r, r_bias, sums)

            self._run_steps(recur, sums, projected_x, lengths, *states)

        wanted = [inputs[0], *product.inputs[1:], *inputs[3:]]
        return Bound(run, f"{product.where} and NumPy", wanted, product.prepared)

    def _run_steps(
        self, recur: _Callback, sums: Array, projected_x: Array, lengths: Array, *states: Array
    ) -> None:
        """Run the time loop. `recur(h)` writes the recurrent projection h @ r + bias to `sums`."""
        *peepholes, first_h, first_c, sequence, h, c = states
        h[...], c[...] = first_h, first_c
        advance = _CELLS[self.cell](self, recur, sums, h, c, *peepholes)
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


def _rounding(engine: Engine, spec: TensorSpec) -> Callable[[Array], Array]:
    """The function that gives the real numbers of an array's dynamically quantised bytes."""
    specs = DynamicQuantize().infer(spec)
    quantize = DynamicQuantize().bind(engine, [spec], specs, ()).run

    def rounded(x: Array) -> Array:
        q, scale, zero_point = results = [np.empty(each.shape, each.dtype) for each in specs]
        quantize(x, *results)
        return np.asarray(np.subtract(q, zero_point, dtype=x.dtype) * scale)

    return rounded


# Each cell gives the function that takes one step's input projection, and updates h and c. A step
# is so short that making views and temporaries would take most of its time.


def _rnn(layer: _Recurrence, recur: _Callback, sums: Array, h: Array, c: Array) -> _Callback:
    activate = _activation(layer.activations[0], layer.clip, sums, h)

    def advance(projected_x: Array) -> None:
        recur(h)
        np.add(sums, projected_x, out=sums)
        activate()

    return advance


def _lstm(
    layer: _Recurrence, recur: _Callback, sums: Array, h: Array, c: Array, *peepholes: Array
) -> _Callback:
    input_gate, output_gate, forget_gate, candidate = np.split(sums, 4, axis=-1)
    for_gates, for_candidate, for_state = layer.activations
    activate_candidate = _activation(for_candidate, layer.clip, candidate, candidate)
    activate_state = _activation(for_state, None, c, h)

    def peeping(gate: Array, weights: Array) -> Callable[[], object]:
        activate = _activation(for_gates, layer.clip, gate, gate)
        return lambda: (np.add(gate, weights * c, out=gate), activate())

    if peepholes:  # the output gate sees the new c, and the others the old one
        parts = np.split(peepholes[0], 3, axis=-1)
        first, last, second = map(peeping, (input_gate, output_gate, forget_gate), parts)
        early, late = [first, second], [last]
    else:
        gates = sums[..., : 3 * h.shape[-1]]
        early, late = [_activation(for_gates, layer.clip, gates, gates)], []
    if layer.input_forget:
        early.append(partial(np.subtract, 1, input_gate, out=forget_gate))
    if limit := layer.state_clip:
        late.insert(0, partial(np.clip, c, -limit, limit, out=c))

    def advance(projected_x: Array) -> None:
        recur(h)
        np.add(sums, projected_x, out=sums)
        for activate in early:
            activate()
        np.multiply(activate_candidate(), input_gate, out=candidate)
        np.add(np.multiply(c, forget_gate, out=c), candidate, out=c)
        for activate in late:
            activate()
        np.multiply(activate_state(), output_gate, out=h)

    return advance


def _gru(layer: _Recurrence, recur: _Callback, sums: Array, h: Array, c: Array) -> _Callback:
    total = np.empty_like(sums)
    update_gate, reset, candidate = np.split(total, 3, axis=-1)
    past, gates = sums[..., 2 * h.shape[-1] :], total[..., : 2 * h.shape[-1]]
    activate_gates = _activation(layer.activations[0], layer.clip, gates, gates)
    activate_candidate = _activation(layer.activations[1], layer.clip, candidate, candidate)

    def advance(projected_x: Array) -> None:
        recur(h)
        np.add(sums, projected_x, out=total)
        activate_gates()
        if layer.linear_before_reset:
            np.multiply(past, reset, out=past)
        else:
            recur(np.multiply(reset, h, order="C"))
        np.add(projected_x[..., 2 * h.shape[-1] :], past, out=candidate)
        activate_candidate()
        np.add(update_gate * (h - candidate), candidate, out=h)

    return advance


def _activation(step: Step, clip: float | None, x: Array, out: Array) -> Callable[[], Any]:
    """The function that writes the activation of x to `out`, and returns that."""
    (kind, numbers), half = step, np.array(0.5, x.dtype)

    def sigmoid() -> Any:
        np.tanh(np.multiply(x, half, out=out), out=out)
        return np.add(np.multiply(out, half, out=out), half, out=out)

    def any_other() -> Array:
        out[...] = _ACTIVATIONS[kind](*numbers, x if clip is None else x.clip(-clip, clip))
        return out

    in_place: dict[str, Any] = {"sigmoid": sigmoid, "tanh": partial(np.tanh, x, out=out)}
    return in_place[kind] if clip is None and kind in in_place else any_other


_CELLS: Mapping[str, Callable[..., _Callback]] = {"rnn": _rnn, "gru": _gru, "lstm": _lstm}
