"""What the nodes of AOTAutograd's graphs say of their values."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, optimization_hint
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tilewright.graph.remainder import Pattern
from tilewright.interop.torch._core.tensors import FLOATS
from tilewright.operations.specs import Shape

aten = torch.ops.aten

COPIES = aten.alias.default, aten.detach.default, aten.clone.default


def value_of(argument: Any) -> Any:
    """The traced value of a node, or of the nodes in a list. Anything else is its own value."""
    return fx.map_arg(argument, lambda node: node.meta.get("val"))


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by name, with the defaults of those that it was not given."""
    parameters = node.target._schema.arguments
    given = dict(zip((p.name for p in parameters), node.args, strict=False)) | dict(node.kwargs)
    return {p.name: given.get(p.name, p.default_value) for p in parameters}


def tensors_of(node: fx.Node) -> list[Tensor]:
    """The traced values of a node's results and arguments that are tensors."""
    values = tree_leaves(value_of([node, *node.all_input_nodes]))
    return [value for value in values if isinstance(value, Tensor)]


def is_dense(tensor: Tensor) -> bool:
    """Whether a traced tensor is one on the CPU whose sizes follow from the graph's inputs."""
    is_typed = tensor.dtype in (*FLOATS, torch.bool, torch.int64)
    is_plain = (
        tensor.device.type == "cpu" and tensor.layout == torch.strided and not tensor.is_neg()
    )
    return bool(is_typed and is_plain and not has_free_unbacked_symbols(tensor))


def is_whole(x: Any, node: fx.Node) -> bool:
    """Whether an argument is a tensor that has the shape of a node's result."""
    return isinstance(value_of(x), Tensor) and str(value_of(x).shape) == str(value_of(node).shape)


def usual_size(tensor: Tensor) -> int:
    """The number of elements that a tensor had when it was traced."""
    return int(optimization_hint(tensor.numel()))


def order_of(tensor: Tensor) -> Shape:
    """The axes of a traced tensor from slowest to fastest, with those of size 1 in place."""
    strides, sizes = (
        [optimization_hint(n) for n in row] for row in (tensor.stride(), tensor.shape)
    )
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def pattern_of(sizes: Any) -> Pattern:
    """Traced sizes as a network declares them. Those that must be equal have one name."""
    formulas = (size.node.expr if isinstance(size, SymInt) else size for size in sizes)
    return tuple(int(n) if isinstance(n, int) or n.is_number else str(n) for n in formulas)


def is_pick(node: Any) -> bool:
    """Whether it is a node that picks one of another's results."""
    return isinstance(node, fx.Node) and node.target is operator.getitem


def derive_sizes(graph: fx.Graph) -> None:
    """Compute sizes from the graph's symbols, so that no tensor is kept only to be measured."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    symbols = {
        value.node.expr: fx.Proxy(node, tracer)
        for node in graph.find_nodes(op="placeholder")
        if isinstance(value := value_of(node), SymInt)
    }
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        formula = size.node.expr if isinstance(size := value_of(node), SymInt) else None
        if formula is None or formula.is_number or not formula.free_symbols <= symbols.keys():
            continue
        before = node.prev
        with graph.inserting_before(node):
            derived = sympy_interp(PythonReferenceAnalysis, symbols, formula).node
        while (before := before.next) is not node:
            arguments, keywords = value_of((before.args, before.kwargs))
            before.meta = node.meta | {"val": before.target(*arguments, **keywords)}
        node.replace_all_uses_with(derived)
        graph.erase_node(node)
