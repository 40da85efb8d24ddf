"""A segment as a network that takes and gives tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, fx
from torch.autograd import profiler

from tilewright.graph import rewrites
from tilewright.graph.memory import Weights, Workspaces
from tilewright.graph.remainder import Pattern
from tilewright.graph.stages import Shared, Stage
from tilewright.graph.structure import Graph, Node
from tilewright.interop.torch._backend.lowering import Apply, Sizes
from tilewright.interop.torch._backend.nodes import is_pick, order_of, pattern_of, value_of
from tilewright.interop.torch._core.launching import on_pytorch_threads
from tilewright.interop.torch._core.memory import recycler
from tilewright.interop.torch._core.tensors import address_of, array_over, numpy_type
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape, TensorSpec, dense_strides
from tilewright.runtime.arrays import new_array, placement
from tilewright.runtime.engine import Engine

# For each node whose value never changes, a function that gives it.
Constants: TypeAlias = Mapping[fx.Node, Callable[[], Array]]

NO_CONSTANTS: Constants = MappingProxyType({})
_MANY_TENSORS = 64  # beside which one new block of frames, at about 20 µs, costs little


class Builder:
    """A network under construction, from the nodes of a segment in their order."""

    def __init__(
        self, lowered: Mapping[fx.Node, Apply], views: Collection[fx.Node], constants: Constants
    ) -> None:
        self._lowered, self._views, self._constants = lowered, views, constants
        self._graph, self._names = Graph(), dict[fx.Node, Sequence[str]]()
        self._sizes: dict[Pattern, str] = {}  # the inputs that are lists of sizes
        self.members: list[fx.Node] = []
        self.arguments: list[fx.Node | Sizes] = []  # what each input of the network is

    @property
    def reads(self) -> list[fx.Node]:
        found: list[fx.Node] = []
        fx.map_arg(self.arguments, found.append)
        return found

    def add(self, node: fx.Node) -> None:
        self.members.append(node)
        if node in self._lowered:
            self._names[node] = self._applied(node.name, self._lowered[node])
        else:
            assert is_pick(node)
            self._names[node] = [self._names[node.args[0]][node.args[1]]]

    def network(
        self, results: Mapping[fx.Node, bool], engine: Engine, workspaces: Workspaces
    ) -> Network:
        """The network that gives some members, each with whether it must lie as it was traced."""
        orders = {
            n.name: order_of(value_of(n)) if is_pinned else None for n, is_pinned in results.items()
        }
        for node in results:
            self._graph.output(self._names[node][0], node.name)
        shared = Shared(engine, Weights(), _no_subgraphs, workspaces, orders)
        elements = {name: pattern for pattern, name in self._sizes.items()}
        stage = Stage(rewrites.simplify(self._graph), shared, elements)
        return Network(
            stage, list(self._graph.inputs), orders, [value_of(n).dtype for n in results]
        )

    def _applied(self, label: str, apply: Apply) -> Sequence[str]:
        inputs = tuple(self._tensor(label, source) for source in apply.inputs)
        late = {field: self._list(sizes) for field, sizes in apply.late.items()}
        outputs = tuple(self._graph._fresh(label) for _ in range(apply.results))
        self._graph._append(Node(label, apply.layer, inputs, outputs, late))
        return outputs

    def _tensor(self, label: str, source: fx.Node | Apply | Array) -> str:
        if isinstance(source, Apply):
            return self._applied(label, source)[0]
        if isinstance(source, np.ndarray):
            return self._graph._adopt(label, source)
        if source not in self._names:
            if source in self._constants:
                name = self._graph._adopt(source.name, self._constants[source]())
            elif source in self._views:
                name = self._tensor(source.name, self._lowered[source])
            elif isinstance(value := value_of(source), Tensor):
                name = self._input(source, pattern_of(value.shape), numpy_type(value.dtype))
            else:
                name = self._input(source, (), np.dtype(np.float64))
            self._names[source] = [name]
        return self._names[source][0]

    def _list(self, sizes: Sizes) -> str:
        if (pattern := pattern_of(value_of(list(sizes)))) not in self._sizes:
            self._sizes[pattern] = self._input(list(sizes), (len(sizes),), np.dtype(np.int64))
        return self._sizes[pattern]

    def _input(self, argument: fx.Node | Sizes, shape: Pattern, dtype: DType) -> str:
        self.arguments.append(argument)
        name = argument.name if isinstance(argument, fx.Node) else "sizes"
        return self._graph.input(self._graph._fresh(name), shape, dtype)


class Network:
    """Call it with a tensor, a number or a list of sizes for each input."""

    __name__ = "network"  # for the code of the graph that calls it

    def __init__(
        self,
        stage: Stage,
        inputs: Sequence[str],
        orders: Mapping[str, Shape | None],
        dtypes: Sequence[torch.dtype],
    ) -> None:
        self._stage, self._inputs, self._orders = stage, inputs, list(orders.values())
        self._dtypes = {numpy_type(dtype): dtype for dtype in dtypes}

    def __call__(self, *arguments: Any) -> list[Tensor]:
        is_wide = len(arguments) + len(self._orders) >= _MANY_TENSORS
        return _in_new_block(self._run, arguments) if is_wide else self._run(arguments)

    def _run(self, arguments: Sequence[Any]) -> list[Tensor]:
        given, results = list(map(_resolved, arguments)), _Results(self._dtypes)
        arrays = dict(zip(self._inputs, map(_as_array, given), strict=True))
        is_profiled = profiler._is_profiler_enabled
        with profiler.record_function("tilewright::network") if is_profiled else nullcontext():
            outputs, _ = on_pytorch_threads(self._stage.run, arrays, None, results.allocate)
        return list(map(results.tensor, outputs.values(), self._orders))


def _in_new_block(run: Callable[[Any], list[Tensor]], arguments: Any) -> list[Tensor]:
    """Call a function with room to spare on CPython's stack of frames.

    That stack grows by blocks, and each call that crosses the end of one maps and unmaps the next.
    A graph's large frame often ends near there, and each tensor would then cost two system calls.
    """
    return run(arguments)


_in_new_block.__code__ = _in_new_block.__code__.replace(co_stacksize=1 << 15)  # no block has room


class _Results:
    """The arrays that one run of a network writes, in the memory of new tensors."""

    def __init__(self, dtypes: Mapping[DType, torch.dtype]) -> None:
        self._dtypes, self._made = dtypes, dict[int, tuple[Array, Tensor]]()

    def allocate(self, shape: Shape, dtype: DType, strides: Shape) -> Array:
        if dtype not in self._dtypes:  # a stage hands it to the next
            return new_array(shape, dtype, strides)
        steps = [stride // dtype.itemsize for stride in strides]
        tensor = recycler.new_tensor(shape, steps, self._dtypes[dtype])
        array = array_over(tensor, tensor.data_ptr())
        self._made[id(array)] = array, tensor
        return array

    def tensor(self, array: Array, order: Shape | None) -> Tensor:
        if id(array) not in self._made:  # it was evaluated between two stages
            spec = TensorSpec(array.shape, array.dtype, order or "C")
            (copy := self.allocate(array.shape, array.dtype, placement(spec)[1]))[...] = array
            array = copy
        _, tensor = self._made[id(array)]
        if order is not None and 1 in array.shape:  # PyTorch reads a memory format from those too
            tensor.as_strided_(array.shape, dense_strides(array.shape, order))
        return tensor


def _resolved(argument: Any) -> Any:
    """A tensor whose numbers lie in its memory, or any other argument as it is."""
    is_lazy = isinstance(argument, Tensor) and (argument.is_neg() or argument._is_zerotensor())
    return argument.clone() if is_lazy else argument


def _as_array(argument: Any) -> Array:
    if isinstance(argument, Tensor):
        return array_over(argument, address_of(argument))
    return np.array(argument, np.int64 if isinstance(argument, list) else np.float64)


def _no_subgraphs(_: object) -> Any:
    raise AssertionError("no node is lowered to control flow")
