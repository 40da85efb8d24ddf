"""The layer for the operation of one of our operators: one that the rewrites know, if it can be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import SymInt, Tensor
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.graph import layers
from tilewright.graph.layers.arithmetic import chain, step
from tilewright.graph.layers.base import Fusable, Layer, Specs
from tilewright.graph.layers.normalization import GroupNormKernel, LayerNormKernel
from tilewright.interop.torch._backend.nodes import order_of
from tilewright.interop.torch._core.fills import Applied, Fill
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import PostOp
from tilewright.operations.specs import Shape, TensorSpec

_WITH_EPILOGUE = (tw.Conv, tw.ConvTranspose, tw.ConvBackwardData, tw.BatchNorm, tw.GroupNorm)
_ON_IMAGES = ("Conv", "ConvTranspose", "ConvBackwardData", "PoolBackward")


class Placed(Applied, is_saved=False):
    """An operation in a network, where one option may be a list of sizes that vary."""

    shape_name: str = ""
    shape: Sequence[int] = ()
    weights_order: Shape = ()

    def infer(self, *inputs: TensorSpec) -> Specs:
        results = self.operation(*inputs).outputs.items()
        x = dict(zip(self.arrays, inputs, strict=False)).get("x")
        return [y._changed(order=self._order(name, y, x)) for name, y in results]

    def _order(self, name: str, result: TensorSpec, x: TensorSpec | None) -> Any:
        """A gradient lies as its tensor does. Without that, images are channels last."""
        if name == "dw":
            return self.weights_order
        if name == "dx" and x:
            return x.order
        return "channels_last" if self.kind in _ON_IMAGES else result.order

    def _operation(self, inputs: Specs, **options: Any) -> Operation:
        return super()._operation(
            inputs, **options, **{self.shape_name: self.shape} if self.shape_name else {}
        )


class PlacedWithEpilogue(Fusable, Placed, is_saved=False):
    """An operation in a network that takes the elementwise steps after it."""

    def operation_with(self, *inputs: Any, post_ops: Sequence[PostOp], **options: Any) -> Operation:
        return self._operation(inputs, post_ops=post_ops, **options)


def as_layer(fill: Fill) -> tuple[Layer, list[Tensor], Sequence[Any]] | None:
    """The layer, its inputs, and the sizes for its field `shape` if any of them are symbols."""
    options = dict(fill.options)
    varying = [
        n for n, v in options.items() if any(isinstance(x, SymInt) for x in tree_leaves(_listed(v)))
    ]
    if not varying and (known := _known_layer(fill)):
        return known, list(fill.inputs.values()), ()
    if not {*varying} <= {"x", "x_shape", "size", "output_size"} or len(varying) > 1:
        return None
    fields: dict[str, Any] = {"shape_name": varying[0]} if varying else {}
    sizes = options.pop(varying[0]) if varying else ()
    if fill.kind in (tw.ConvBackward, tw.ConvBackwardWeights):
        fields["weights_order"] = order_of(fill.outputs[-1])
    fill = fill._replace(options=options)
    if fill.kind in _WITH_EPILOGUE:
        layer = fill._replace(post_ops=()).layer(
            PlacedWithEpilogue, post_ops=fill.post_ops, **fields
        )
    else:
        layer = fill.layer(Placed, **fields)
    return layer, list(fill.inputs.values()), sizes


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _known_layer(fill: Fill) -> Layer | None:
    options, names, steps = dict(fill.options), list(fill.inputs), fill.post_ops
    given = {name: value for name, value in options.items() if value is not None}
    match fill.kind:
        case tw.Conv if fill.preferred == "auto":
            return layers.Conv(**given)
        case tw.ConvTranspose if fill.preferred == "auto":
            del given["padding_mode"]
            return layers.ConvTranspose(**given)
        case tw.BatchNorm if names[1:3] == ["scale", "shift"]:
            return layers.BatchNorm(**given, post_ops=steps)
        case tw.GroupNorm if names[1:] == ["scale", "shift"] and given.pop("axis") == 1:
            return GroupNormKernel(**given, post_ops=steps)
        case tw.LayerNorm if _is_of_last_axes(fill):
            affine = tuple(step({"scale": "multiply", "shift": "add"}[name]) for name in names[1:])
            return LayerNormKernel(**given, post_ops=affine + steps)
        case tw.Attention:
            return layers.Attention(**given)
        case tw.Pool:
            return layers.Pool(**given)
        case tw.Elementwise:
            return chain(*steps)
    return None


def _is_of_last_axes(norm: Fill) -> bool:
    axes, rank = list(norm.options["axis"]), norm.inputs["x"].ndim
    return axes == list(range(rank - len(axes), rank))
