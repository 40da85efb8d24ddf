"""Inference with frozen weights: the networks have copies of them, folded and packed once."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from tilewright.interop.torch._backend import segments
from tilewright.interop.torch._backend.nodes import is_dense, is_pick, usual_size, value_of
from tilewright.interop.torch._core.tensors import address_of, array_over
from tilewright.operations.intake import Array
from tilewright.runtime.engine import Engine

_VERSION = attrgetter("_version")


class _Stamp:
    """What shows that weights have changed.

    Fused optimisers and batch norms leave the versions as they are, so it has some elements too.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._addresses = list(map(address_of, weights))
        self._have_versions = [not weight.is_inference() for weight in weights]
        self._firsts = [(ctypes.c_char * w.itemsize).from_address(w.data_ptr()) for w in weights]
        self._state = self._state_of(weights)

    def fits(self, weights: Sequence[Tensor]) -> bool:
        are_in_place = list(map(Tensor.data_ptr, weights)) == self._addresses
        return are_in_place and self._state_of(weights) == self._state

    def _state_of(self, weights: Sequence[Tensor]) -> tuple[list[int], bytes]:
        return list(map(_VERSION, compress(weights, self._have_versions))), b"".join(self._firsts)


class _Snapshot(NamedTuple):
    stamp: _Stamp
    run: Callable[..., Any]
    watchers: list[weakref.ref[Tensor]]  # which drop it when a weight is freed


class Frozen:
    """A graph that takes the inputs at some positions for constants.

    Dynamo gives one graph to all the models of a class, so each set of weights has a snapshot.
    It is taken again when its stamp no longer fits them.
    """

    def __init__(self, module: fx.GraphModule, engine: Engine, positions: Sequence[int]) -> None:
        self._module, self._engine = module, engine
        inputs = module.graph.find_nodes(op="placeholder")
        self._positions = [i for i in positions if _has_elements(value_of(inputs[i]))]
        self._weights = [inputs[position] for position in self._positions]
        self._constants = set(self._weights)
        for node in module.graph.nodes:
            is_pure = (
                isinstance(node.target, OpOverload) or is_pick(node)
            ) and not node.is_impure()
            if is_pure and node.all_input_nodes and self._constants >= {*node.all_input_nodes}:
                self._constants.add(node)
        segments.classify(module.graph, self._constants)
        self._snapshots: dict[tuple[int, ...], _Snapshot] = {}

    def __call__(self, *arguments: Any) -> Any:
        weights = [arguments[position] for position in self._positions]
        known = self._snapshots.get(key := tuple(map(id, weights)))
        if known is None or not known.stamp.fits(weights):
            watchers = [weakref.ref(w, lambda _: self._snapshots.pop(key, None)) for w in weights]
            known = self._snapshots[key] = _Snapshot(
                _Stamp(weights), self._assembled(weights), watchers
            )
        return known.run(*arguments)

    def _assembled(self, weights: Sequence[Tensor]) -> Callable[..., Any]:
        values: dict[fx.Node, Any] = dict(zip(self._weights, weights, strict=True))

        def value(node: fx.Node) -> Any:
            if node not in values:
                arguments, keywords = fx.map_arg((node.args, node.kwargs), value)
                values[node] = node.target(*arguments, **keywords)
            return values[node]

        def copy(node: fx.Node) -> Array:
            tensor = value(node).resolve_neg()
            return array_over(tensor, address_of(tensor)).copy("K")

        with torch.no_grad():
            copies = {node: cache(partial(copy, node)) for node in self._constants}
            assembled: Callable[..., Any] = segments.assemble(self._module, self._engine, copies)
        values.clear()  # or the cycle of `value` would keep the weights
        return assembled


def _has_elements(weight: Any) -> bool:
    return isinstance(weight, Tensor) and is_dense(weight) and usual_size(weight) > 0
