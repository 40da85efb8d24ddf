"""Takes a graph through the table of what each layer becomes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.graph import layers
from tilewright.graph.control import ControlFlow
from tilewright.graph.layers import views
from tilewright.graph.layers.arithmetic import Elementwise, SaturatingCast
from tilewright.graph.layers.base import Composite, Fusable, Layer, as_results, bundled
from tilewright.graph.layers.indexing import Numbers
from tilewright.graph.layers.matmul import Dense
from tilewright.graph.layers.movement import PadKernel, _NumPyPad
from tilewright.graph.layers.normalization import GroupNormKernel, LayerNormKernel
from tilewright.graph.layers.reduction import ReduceKernel, _NumPyReduce
from tilewright.graph.layers.resize import ResizeKernel
from tilewright.graph.structure import Graph, Node
from tilewright.graph.tosa import arithmetic, convolution, mlir, movement, norms, pooling, reduction
from tilewright.graph.tosa.tensors import Tensor, argument, cast, constant, narrowed
from tilewright.operations.post_ops import WITH_OPERAND
from tilewright.operations.specs import TensorSpec

_MOST_NAMED = 3  # in an error, for each reason
_RESHAPES = (views.Identity, views.Reshape, views.Flatten, views.Squeeze, views.Unsqueeze)

# Each takes the layer and its inputs, but for those of post-ops, and gives a tensor or a list.
_LOWERINGS: Mapping[type[Layer], Callable[..., Tensor | list[Tensor]]] = {
    layers.Conv: convolution.lower_convolution,
    layers.ConvTranspose: convolution.lower_convolution,
    layers.MatMul: convolution.lower_matmul,
    Dense: convolution.lower_matmul,
    layers.Pool: pooling.lower_pool,
    layers.BatchNorm: norms.lower_batch_norm,
    LayerNormKernel: norms.lower_layer_norm,
    GroupNormKernel: norms.lower_group_norm,
    layers.Softmax: norms.lower_softmax,
    layers.Attention: norms.lower_attention,
    ReduceKernel: reduction.lower_reduce,
    _NumPyReduce: reduction.lower_reduce,
    layers.Arithmetic: arithmetic.lower_arithmetic,
    layers.Cast: lambda layer, x: x,  # every result is given its layer's type
    SaturatingCast: arithmetic.lower_saturating_cast,
    layers.Quantize: arithmetic.lower_quantize,
    layers.Dequantize: arithmetic.lower_dequantize,
    Elementwise: lambda layer, x: x,
    **dict.fromkeys(_RESHAPES, movement.lower_reshape),
    views.Transpose: movement.lower_transpose,
    views.MatrixTranspose: movement.lower_matrix_transpose,
    views.Expand: movement.lower_expand,
    views.Slice: movement.lower_slices,
    views.Split: movement.lower_slices,
    PadKernel: movement.lower_pad,
    _NumPyPad: movement.lower_pad,
    layers.Concat: movement.lower_concat,
    layers.Gather: movement.lower_gather,
    ResizeKernel: movement.lower_resize,
}


def to_tosa(graph: Graph) -> str:
    """The MLIR text of a graph with fixed shapes. One error lists all that TOSA cannot express."""
    function = mlir.Function()
    tensors: dict[str, Tensor] = {}
    refusals: dict[str, list[str]] = defaultdict(list)

    @contextmanager
    def exporting(name: str) -> Iterator[None]:
        function.location = name
        try:
            yield
        except UnsupportedError as error:
            refusals[str(error)].append(name)

    def read(name: str) -> Tensor:
        if name in graph.constants:
            return constant(function, graph.constants[name])
        return tensors.get(name) or _placeholder(function, graph.specs[name])

    for name in graph.inputs:
        with exporting(name):
            spec = graph.specs[name]
            tensors[name] = argument(function, name, spec.shape, spec.dtype)
    for node in graph.nodes:
        if all(name in graph.specs for name in node.reads):  # or else a refusal came before
            with exporting(node.name):
                results = _lower_node(function, graph, node, list(map(read, node.inputs)))
                tensors.update(zip(node.outputs, results, strict=True))
    for name, tensor in graph.outputs.items():
        if tensor in graph.specs:
            with exporting(name):
                function.output(name, read(tensor).value())
    if refusals:
        listed = (f"{reason} ({_some(names)})" for reason, names in refusals.items())
        raise UnsupportedError(f"cannot export to TOSA: {'; '.join(listed)}")
    return function.module()


def _lower_node(
    function: mlir.Function, graph: Graph, node: Node, inputs: Sequence[Tensor]
) -> Sequence[Tensor]:
    if isinstance(node.layer, ControlFlow):
        raise UnsupportedError(f"control flow, here {type(node.layer).__name__}, is not exported")
    if node.outputs[0] not in graph.specs:
        raise UnsupportedError(f"the shape after {type(node.layer).__name__} depends on values")
    results = as_results(_apply(function, node.layer, *inputs))
    return [_as_tensor(function, result) for result in results]


def _apply(function: mlir.Function, layer: Layer, *values: Any) -> Any:
    inputs = [_as_tensor(function, value) for value in values]
    if (lower := _LOWERINGS.get(type(layer))) is None:
        if isinstance(layer, Composite):
            return layer.expand(partial(_apply, function), *inputs)
        if isinstance(layer, Numbers):
            return layer.array
        raise UnsupportedError(f"TOSA has nothing for {type(layer).__name__}")
    specs = layer.infer(*(x.spec for x in inputs))
    steps = layer.post_ops if isinstance(layer, Fusable) else ()
    own = len(inputs) - sum(kind in WITH_OPERAND for kind, _ in steps)
    lowered = lower(layer, *inputs[:own])
    first, *others = lowered if isinstance(lowered, list) else [lowered]
    first = arithmetic.apply_post_ops(first, steps, inputs[own:], specs[0].dtype)
    pairs = zip([first, *others], specs, strict=True)
    return bundled([cast(result, spec.dtype) for result, spec in pairs])


def _as_tensor(function: mlir.Function, value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else constant(function, value)


def _placeholder(function: mlir.Function, spec: TensorSpec) -> Tensor:
    """Stands for a result that was refused, so that the layers after it are still checked."""
    order = tuple(range(spec.ndim))
    return Tensor(function, mlir.Value("", ""), spec.shape, narrowed(spec.dtype), order)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(repr, names[:_MOST_NAMED])) + more
