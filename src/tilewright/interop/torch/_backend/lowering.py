"""The layers of a network that compute each node of AOTAutograd's graphs, where any do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, fx

from tilewright.errors import Error
from tilewright.graph import layers
from tilewright.graph.layers.arithmetic import chain, step
from tilewright.graph.layers.base import Layer, View
from tilewright.graph.layers.matmul import Dense
from tilewright.graph.layers.views import Expand, Identity, Squeeze, Unsqueeze
from tilewright.interop.torch._backend import activations
from tilewright.interop.torch._backend.nodes import (
    COPIES,
    is_dense,
    is_pick,
    is_whole,
    tensors_of,
    usual_size,
    value_of,
)
from tilewright.interop.torch._backend.operators import PlacedWithEpilogue, as_layer
from tilewright.interop.torch._core.fills import recording
from tilewright.interop.torch._core.operators import OPERATORS, Operator
from tilewright.interop.torch._core.tensors import compute_type, numpy_type
from tilewright.interop.torch._ops.linear import linear
from tilewright.interop.torch._ops.softmax import _softmax_backward
from tilewright.interop.torch._ops.windows import paired
from tilewright.interop.torch._serving.gains import is_on_amx
from tilewright.operations.elements import is_float
from tilewright.operations.intake import Array
from tilewright.operations.post_ops import GRADIENTS
from tilewright.operations.specs import LARGEST_BYTES

aten = torch.ops.aten
Sizes: TypeAlias = Sequence[int | fx.Node]

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)


class Apply(NamedTuple):
    """A layer on the values of nodes, on constants, or on the first results of other layers."""

    layer: Layer
    inputs: Sequence[fx.Node | Apply | Array]
    late: Mapping[str, Sizes] = MappingProxyType({})  # the fields that vary from run to run
    results: int = 1

    @property
    def is_view(self) -> bool:
        inner = (each for each in self.inputs if isinstance(each, Apply))
        return isinstance(self.layer, View) and all(each.is_view for each in inner)


def lower(node: fx.Node) -> Apply | None:
    """The layers for a node. One that picks a kernel's result has none of its own."""
    if node.op != "call_function" or not (tensors := tensors_of(node)):
        return None
    try:
        if all(map(is_dense, tensors)) and (found := _lowered(node)):
            floats = [is_float(numpy_type(tensor.dtype)) for tensor in tensors]
            if node.target in OPERATORS:  # which may take a mask, and leave a result empty
                return found if usual_size(tensors[0]) and usual_size(tensors[-1]) else None
            return found if all(floats) and all(map(usual_size, tensors)) else None
    except Error:  # such as for bfloat16 without ml_dtypes
        pass
    return None


def _lowered(node: fx.Node) -> Apply | None:
    arguments: Any = node.args
    if kind := activations.activation(node):
        return _chain(arguments[0], kind)
    if found := activations.gradient(node):
        is_alike = value_of(found.dy).dtype == value_of(node).dtype and is_whole(found.dy, node)
        backward = GRADIENTS[found.step[0]], found.step[1]
        return Apply(chain(backward), [found.dy, found.x]) if is_alike else None
    if is_pick(node):
        return _piece(*arguments) if arguments[0].target in _SPLITS else None
    if node.target in _LOWERINGS:
        return _LOWERINGS[node.target](node, *arguments, **node.kwargs)
    return _operator(OPERATORS[node.target], node, *arguments) if node.target in OPERATORS else None


def _operator(called: Operator, node: fx.Node, *arguments: Any) -> Apply | None:
    """The operation that one of our operators fills its results with."""
    nodes = {id(value_of(each)): each for each in node.all_input_nodes}
    with recording() as fills, value_of(node.all_input_nodes[0]).fake_mode:
        called.function(*value_of(arguments))
    (fill,) = fills
    if any(is_pick(user) and user.args[1] >= len(fill.outputs) for user in node.users):
        return None
    if (found := as_layer(fill)) is None:
        return None
    layer, tensors, sizes = found
    late = {"shape": [nodes.get(id(size), size) for size in sizes]} if sizes else {}
    return Apply(layer, [nodes[id(tensor)] for tensor in tensors], late, len(fill.outputs))


def _chain(x: Any, *steps: Any) -> Apply:
    return Apply(chain(*steps), [x])


def _sized(
    kind: Callable[..., Layer], x: Any, fixed: Mapping[str, Any] = {}, **sizes: Sizes
) -> Apply:
    """A layer with fields that are lists of sizes, some of which may be symbols."""
    late = {name: row for name, row in sizes.items() if any(isinstance(n, fx.Node) for n in row)}
    return Apply(kind(**fixed, **{n: row for n, row in sizes.items() if n not in late}), [x], late)


# Views


def _reshape(_: fx.Node, x: fx.Node, shape: Sizes) -> Apply:
    return _sized(layers.Reshape, x, shape=shape)


def _expand(_: fx.Node, x: Any, shape: Sizes, **others: Any) -> Apply:
    return _sized(Expand, x, shape=[1 if size == -1 else size for size in shape])


def _transpose(node: fx.Node, x: fx.Node, first: int = 0, second: int = -1) -> Apply:
    if axes := list(range(value_of(node).ndim)):
        axes[first], axes[second] = axes[second], axes[first]
    return Apply(layers.Transpose(axes), [x])


def _squeeze(node: fx.Node, x: fx.Node, axes: Any = None) -> Apply:
    shape = value_of(x).shape
    asked = range(len(shape)) if axes is None or not shape else np.atleast_1d(axes).tolist()
    return Apply(Squeeze([a for a in asked if type(shape[a]) is int and shape[a] == 1]), [x])


def _slice(_: Any, x: Any, axis: int = 0, start: Any = None, end: Any = None, by: Any = 1) -> Apply:
    end = LARGEST_BYTES if end is None else end
    return _sized(layers.Slice, x, {"axes": [axis]}, starts=[start or 0], ends=[end], steps=[by])


def _select(_: Any, x: fx.Node, axis: int, index: Any) -> Apply | None:
    if isinstance(index, fx.Node):
        return None
    return Apply(Squeeze([axis]), [_slice(None, x, axis, index, index + 1 or None)])


def _piece(split: fx.Node, index: int) -> Apply | None:
    """One result of a split, as a slice of what is split."""
    x, *others = split.args
    if split.target is aten.unbind.int:
        return _select(None, x, others[0] if others else 0, index)
    axis = others[1] if others[1:] else 0
    sizes = [piece.shape[axis] for piece in value_of(split)[: index + 1]]
    is_fixed = all(type(size) is int for size in sizes)
    return _slice(None, x, axis, sum(sizes[:-1]), sum(sizes)) if is_fixed else None


# Arithmetic


def _arithmetic(kind: str, node: fx.Node, a: Any, b: Any, alpha: Any = 1) -> Apply | None:
    if not isinstance(value_of(a), Tensor):
        return None
    if not isinstance(value_of(b), Tensor):
        return _with_number(kind, node, a, b) if alpha == 1 else None
    if alpha != 1 or not (is_whole(a, node) or (is_whole(b, node) and kind != "divide")):
        return None
    if value_of(a).dtype == value_of(b).dtype:
        return Apply(layers.Arithmetic(kind), [a, b])
    if kind not in ("add", "multiply"):
        return None
    for x, other in [(a, b), (b, a)]:  # as autocast leaves them
        if is_whole(x, node) and value_of(x).dtype == value_of(node).dtype == torch.float32:
            return Apply(chain(kind), [x, other])
    return None


def _with_number(kind: str, node: fx.Node, x: Any, number: Any) -> Apply | None:
    if x.target is aten.expand.default:  # as in the gradient of a mean
        few = _with_number(kind, node, x.args[0], number)
        return few and _expand(node, few, x.args[1])
    dtype = numpy_type(compute_type(value_of(node)))
    if isinstance(number, fx.Node):
        operand: Any = Apply(layers.Cast(dtype.name), [number])
    elif isinstance(number, int | float):
        with np.errstate(over="ignore"):
            operand = np.array(float(number), dtype)
    else:
        return None
    if value_of(node).dtype.itemsize == dtype.itemsize:
        return Apply(layers.Arithmetic(kind), [x, operand])
    return Apply(chain(step("add", -1.0) if kind == "subtract" else kind), [x, operand])


def _power(_: fx.Node, x: fx.Node, exponent: Any) -> Apply | None:
    powers = {1: _chain(x), 2: _chain(x, "square"), 3: Apply(chain("square", "multiply"), [x, x])}
    return powers.get(exponent)


def _from_result(*steps: Any) -> Callable[..., Apply | None]:
    """The gradient of a function whose slope follows from its result y, by steps that may use y."""

    def lowering(node: fx.Node, dy: fx.Node, y: fx.Node) -> Apply | None:
        operands = [y] * steps.count("multiply")
        return Apply(chain(*steps, "multiply"), [y, *operands, dy]) if is_whole(y, node) else None

    return lowering


def _cast(node: fx.Node, x: fx.Node, **_: Any) -> Apply:
    return Apply(layers.Cast(numpy_type(value_of(node).dtype).name), [x])


def _reduce(
    kind: str, node: fx.Node, x: fx.Node, axes: Any = None, keepdims: bool = False, **_: Any
) -> Apply | None:
    is_plain = value_of(x).ndim and value_of(x).dtype == value_of(node).dtype
    return Apply(layers.Reduce(kind, axes or None, keepdims), [x]) if is_plain else None


def _softmax(log: bool, node: fx.Node, x: fx.Node, axis: int, is_widened: bool) -> Apply | None:
    is_plain = value_of(x).ndim and not is_widened
    return Apply(layers.Softmax(axis=axis, log=log), [x]) if is_plain else None


def _softmax_gradient(log: bool, node: fx.Node, dy: Any, y: Any, axis: int, _: Any) -> Apply | None:
    is_plain = value_of(y).ndim and value_of(dy).dtype == value_of(node).dtype
    return _operator(_softmax_backward, node, dy, y, [axis], log) if is_plain else None


def _product(_: fx.Node, a: Any, b: Any, bias: Any = None) -> Apply | None:
    return None if is_on_amx(value_of(a)) else Apply(Dense(), [a, b, *([bias] if bias else [])])


def _biased_product(node: fx.Node, bias: Any, a: Any, b: Any, **factors: Any) -> Apply | None:
    return _product(node, a, b, bias) if all(f == 1 for f in factors.values()) else None


def _linear(node: fx.Node, x: Any, w: Any, bias: Any, algorithm: str) -> Apply | None:
    found = _product(node, x, Apply(layers.Transpose(), [w]), bias)
    if found is None or algorithm == "auto":
        return found
    arrays = ("a", "b", "bias")[: len(found.inputs)]
    return found._replace(layer=PlacedWithEpilogue("Matmul", arrays, (), (), algorithm))


def _concat(
    node: fx.Node, pieces: Sequence[Any], axis: int = 0, is_new: bool = False
) -> Apply | None:
    if any(value_of(piece).dtype != value_of(node).dtype for piece in pieces):
        return None
    return Apply(
        layers.Concat(axis), [Apply(Unsqueeze([axis]), [x]) if is_new else x for x in pieces]
    )


def _pad(_: fx.Node, x: fx.Node, widths: Sizes, value: Any = 0) -> Apply | None:
    if any(isinstance(n, fx.Node) for n in (*widths, value)):
        return None
    pairs = paired(widths)
    return Apply(layers.Pad(pairs, value=value, axes=[-1 - i for i in range(len(pairs))]), [x])


_OPERATIONS = {aten.add: "add", aten.sub: "subtract", aten.mul: "multiply", aten.div: "divide"}
_LOWERINGS: Mapping[Any, Callable[..., Apply | None]] = {
    # A network's tensors never change, and it chooses their memory orders, so a clone is a view.
    **dict.fromkeys(COPIES, lambda _, x, **__: Apply(Identity(), [x])),
    **dict.fromkeys([aten.view.default, aten._unsafe_view.default], _reshape),
    **dict.fromkeys([aten.t.default, aten.transpose.int], _transpose),
    **dict.fromkeys([aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims], _squeeze),
    **dict.fromkeys(_SPLITS, lambda _, x, *__: Apply(Identity(), [x])),  # see `_piece`
    aten.permute.default: lambda _, x, axes: Apply(
        layers.Transpose([a % len(axes) for a in axes]), [x]
    ),
    aten.unsqueeze.default: lambda _, x, axis: Apply(Unsqueeze([axis]), [x]),
    aten.expand.default: _expand,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    **{op.Tensor: partial(_arithmetic, kind) for op, kind in _OPERATIONS.items()},
    **{op.Scalar: partial(_arithmetic, kind) for op, kind in _OPERATIONS.items()},
    aten.neg.default: lambda _, x: Apply(layers.Arithmetic("negative"), [x]),
    aten.rsqrt.default: lambda _, x: _chain(x, "sqrt", "reciprocal"),
    aten.pow.Tensor_Scalar: _power,
    aten.sigmoid_backward.default: _from_result(step("linear", -1.0, 1.0), "multiply"),
    aten.tanh_backward.default: _from_result("square", step("linear", -1.0, 1.0)),
    aten._to_copy.default: _cast,
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList], partial(_reduce, "sum")),
    **dict.fromkeys([aten.mean.default, aten.mean.dim], partial(_reduce, "mean")),
    aten._softmax.default: partial(_softmax, False),
    aten._log_softmax.default: partial(_softmax, True),
    aten._softmax_backward_data.default: partial(_softmax_gradient, False),
    aten._log_softmax_backward_data.default: partial(_softmax_gradient, True),
    **dict.fromkeys([aten.mm.default, aten.bmm.default], _product),
    aten.addmm.default: _biased_product,
    linear.overload: _linear,
    aten.cat.default: _concat,
    aten.stack.default: partial(_concat, is_new=True),
    aten.constant_pad_nd.default: _pad,
}
