"""Operations that are made of simpler ones, as lists of those."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from tilewright.operations.convolution import (
    Conv,
    ConvBackward,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvTranspose,
    ConvTransposeBackward,
)
from tilewright.operations.elements import DType, is_float, is_half
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.operation import Operation
from tilewright.operations.specs import TensorSpec, dense

# By size in bytes, the types that an elementwise copy moves without changing a bit.
_CARRIERS = {1: "uint8", 2: "uint16", 4: "float32", 8: "float64"}


class Part(NamedTuple):
    """An operation within another. Its arrays are those of the same name, unless `renamed`.

    A name that the whole does not have is a temporary. Its spec must be dense in the first part
    that has it. A program sees only addresses, so later ones may take it for a view.
    """

    operation: Operation
    renamed: Mapping[str, str]
    # Whether it turns one input into one temporary, and so can run once when that is prepared.
    is_ahead: bool = False
    # For an array that it sees only a part of, by the whole's name: the index of that part.
    slices: Mapping[str, tuple[slice, ...]] = MappingProxyType({})
    # Whether its specs are views of the arrays' memory, in other shapes or types than their own.
    takes_views: bool = False

    @property
    def arrays(self) -> list[tuple[str, TensorSpec]]:
        """Its inputs and then its outputs, under the names that the whole knows them by."""
        own = self.operation._specs.items()
        return [(self.renamed.get(name, name), spec) for name, spec in own]


def copying(source: str, given: TensorSpec, target: str, wanted: TensorSpec) -> Part:
    """The part that copies the elements of one array to another as they are."""
    shape = [size if step else 1 for size, step in zip(wanted.shape, wanted.steps, strict=True)]
    dtype = _CARRIERS[given.dtype.itemsize]
    x, y = (TensorSpec(shape, dtype, strides=spec.steps) for spec in (given, wanted))
    return Part(Elementwise(x, out=y), {"x": source, "y": target}, takes_views=True)


def of_both_gradients(operation: ConvBackward) -> list[Part]:
    """The gradient for the weights, and then that for the data."""
    (dy, x, w), (dx, dw) = operation.inputs.values(), operation.outputs.values()
    weights = ConvBackwardWeights(dy, x, w.shape, out=dw, **operation._window)
    data = ConvBackwardData(dy, w, x.shape, out=dx, **operation._window)
    return [Part(weights, {}), Part(data, {})]


def of_transpose_gradient(operation: ConvTransposeBackward) -> list[Part]:
    """The plain convolution and its weights' gradient, once any post-ops are undone."""
    dy, x, w = (operation.inputs[name] for name in ("dy", "x", "w"))
    window, parts, gradient = operation._plain_window, [], "dy"
    if operation.post_ops:
        y, bias, gradient = dense(dy), operation.inputs.get("bias"), "dy before the post-ops"
        parts.append(Part(ConvTranspose(x, w, bias, out=y, **operation._forward_window), {}))
        undoing = ElementwiseBackward(dy, y, operation.post_ops, out=y)
        parts.append(Part(undoing, {"x": "y", "dx": gradient}))
        dy = y
    if dx := operation.outputs.get("dx"):
        parts.append(Part(Conv(dy, w, out=dx, **window), {"x": gradient, "y": "dx"}))
    if dw := operation.outputs.get("dw"):
        weights = ConvBackwardWeights(x, dy, w.shape, out=dw, **window)
        parts.append(Part(weights, {"dy": "x", "x": gradient}))
    return parts


def rounds_between_parts(operation: ConvTransposeBackward) -> bool:
    """Whether its parts need `in_float_copies`, since their own types would round their sums."""
    dy, x, w = (operation.inputs[name] for name in ("dy", "x", "w"))
    is_plain_half = is_half(dy.dtype) and dy.dtype == x.dtype == w.dtype and not operation.post_ops
    return bool(operation._converted) and not is_plain_half


def in_float_copies(
    operation: Operation,
    wide: DType,
    inputs: Mapping[str, TensorSpec],
    constant: Collection[str] = (),
    **changes: Any,
) -> tuple[list[Part], Part]:
    """The operation on copies in one type, between their conversions; and that main part alone."""
    before = {
        name: Elementwise(spec, dtype=wide)
        for name, spec in inputs.items()
        if name in operation._converted or (name not in operation._exact and spec.dtype != wide)
    }
    after = {
        name: _narrowing(spec, wide, operation.rounding)
        for name, spec in operation.outputs.items()
        if spec.quantization or (is_float(spec.dtype) and spec.dtype != wide)
    }
    specs = {name: step.outputs["y"] for name, step in before.items()}
    specs |= {name: step.inputs["x"] for name, step in after.items()}
    if isinstance(operation, Elementwise):
        changes["dtype"] = None
    main = Part(operation._with_specs(specs, **changes), {name: _copy(name) for name in specs})
    parts = [
        *(
            Part(step, {"x": name, "y": _copy(name)}, is_ahead=name in constant)
            for name, step in before.items()
        ),
        main,
        *(Part(step, {"x": _copy(name), "y": name}) for name, step in after.items()),
    ]
    return parts, main


def _narrowing(result: TensorSpec, wide: DType, rounding: str) -> Elementwise:
    dtype = None if result.quantization else result.dtype
    return Elementwise(dense(result, wide), dtype=dtype, rounding=rounding, out=result)


def _copy(name: str) -> str:
    return f"float copy of {name}"
