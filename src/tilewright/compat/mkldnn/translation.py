"""A descriptor as Tilewright's operations on named buffers, before any plan or memory is known."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright import post
from tilewright.compat.mkldnn.attributes import function, primitive_attr
from tilewright.compat.mkldnn.enums import round_mode
from tilewright.compat.mkldnn.memories import MemoryDesc
from tilewright.errors import ShapeError
from tilewright.operations.elements import FLOAT32, DType, is_float
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import PostOp
from tilewright.operations.quantization import Quantization
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.runtime.arrays import aligned_bytes, view_as

# MKL-DNN's integers stand for themselves. Saying so makes results round and saturate.
_WHOLE_NUMBERS = Quantization((1.0,), (0,))


class Place(NamedTuple):
    """An array in the memory of one of the primitive's arguments, or in a buffer of its own."""

    buffer: str
    spec: TensorSpec
    offset: int = 0  # in bytes

    def view(self, buffers: Mapping[str, Array]) -> Array:
        return view_as(self.spec, buffers[self.buffer][self.offset :])

    def row(self, index: int) -> Place:
        """The place of one row of a matrix."""
        spec = self.spec._changed(shape=self.spec.shape[1:], strides=self.spec.steps[1:])
        return Place(self.buffer, spec, index * self.spec.steps[0] * spec.dtype.itemsize)


class Placed(NamedTuple):
    """An operation, and the places of its arrays."""

    operation: Operation
    inputs: Sequence[Place]
    outputs: Sequence[Place]


class Translation:
    """One main operation, and the copies that bring arguments to it and take results from it."""

    main: Placed

    def __init__(self, tensors: Mapping[str, MemoryDesc], attr: primitive_attr) -> None:
        self.tensors, self._attr = tensors, attr
        self.before: list[Placed] = []
        self.after: list[Placed] = []
        self._own: dict[str, Array | int] = {}  # constants, and the sizes of temporaries
        self._operands: list[Place] = []

    def new_buffers(self) -> dict[str, Array]:
        return {
            name: aligned_bytes(own, np.zeros) if isinstance(own, int) else own
            for name, own in self._own.items()
        }

    def source(self, name: str, dtype: DType | None = None, *, is_grouped: bool = False) -> Place:
        """An argument as an operation can read it. Its groups are joined to its second axis."""
        place, stages = self._staged(name, dtype, is_grouped)
        self.before += [copying(outer, inner) for outer, inner in stages]
        return place

    def target(self, name: str, dtype: DType | None = None, *, is_grouped: bool = False) -> Place:
        """Like `source`, for a result. It starts as the argument does if a sum will read it."""
        place, stages = self._staged(name, dtype, is_grouped)
        if "sum post-ops" in self._attr._uses:
            self.before += [copying(outer, inner) for outer, inner in stages]
        self.after += [copying(inner, outer) for outer, inner in reversed(stages)]
        return place

    def temporary(self, spec: TensorSpec, name: str | None = None) -> Place:
        name = name or f"temporary {len(self._own)}"
        self._own[name] = spec.nbytes
        return Place(name, spec)

    def finishing(self, result: Place) -> dict[str, Any]:
        """The main operation's keywords that apply the attributes."""
        steps = self._scaling(result.spec.shape)
        for entry in self._attr._entries:
            if entry.alg is None:
                steps.append(post.add(result.spec, entry.scale))
                self._operands.append(result)
            else:
                steps.append(function(entry.alg, entry.alpha, entry.beta))
                steps += [post.linear(entry.scale)] if entry.scale != 1 else []
        is_down = self._attr._round_mode is round_mode.round_down
        return {"post_ops": steps, "rounding": "down" if is_down else "half_even"}

    def compute(
        self, operation: Operation, inputs: Sequence[Place | None], outputs: Sequence[Place | None]
    ) -> None:
        """Set the main operation. An input or a result that it does not have is None."""
        given = [place for place in inputs if place is not None]
        results = [place for place in outputs if place is not None]
        self.main = Placed(operation, given + self._operands, results)

    def _scaling(self, dims: Shape) -> list[PostOp]:
        mask, scales = self._attr.get_output_scales()
        shape = [size if mask >> axis & 1 else 1 for axis, size in enumerate(dims)]
        if mask >> len(dims) or math.prod(shape) != len(scales):
            needed = "has too few axes" if mask >> len(dims) else f"needs {math.prod(shape)}"
            raise ShapeError(
                f"there are {len(scales)} output scales with mask {mask}, "
                f"but a result of dims {dims} {needed}"
            )
        if len(set(scales)) == 1:
            return [post.linear(scales[0])] if scales[0] != 1 else []
        self._own["scales"] = np.array(scales, FLOAT32).view(np.uint8)
        self._operands.append(Place("scales", TensorSpec(shape)))
        return [post.multiply(self._operands[-1].spec)]

    def _staged(
        self, name: str, dtype: DType | None, is_grouped: bool
    ) -> tuple[Place, list[tuple[Place, Place]]]:
        """Where an operation finds the argument, and the copies that lead there from its memory."""
        desc, stages = self.tensors[name], []
        layout, dtype = desc._layout, desc._dtype if dtype is None else dtype
        place = Place(name, _spec(desc.dims, desc._dtype, layout.order))
        if layout.blocks:
            order = "C" if name.endswith("weights") else "channels_last"
            plain = self.temporary(_spec(layout.padded(desc.dims), desc._dtype, order))
            outer, inner = layout.split(plain.spec)
            stages.append((Place(name, outer), plain._replace(spec=inner)))
            place = plain._replace(spec=plain.spec._changed(shape=desc.dims))
        if dtype != desc._dtype or (is_grouped and _joined(place.spec) is None):
            copy = self.temporary(_spec(desc.dims, dtype, "C" if is_grouped else place.spec.order))
            stages.append((place, copy))
            place = copy
        if is_grouped and (joined := _joined(place.spec)) is not None:
            place = place._replace(spec=joined)
        return place, stages


def converting(source: Place, target: Place, **keywords: Any) -> Elementwise:
    dtype = None if target.spec.quantization else target.spec.dtype
    return Elementwise(source.spec, dtype=dtype, out=target.spec, **keywords)


def copying(source: Place, target: Place) -> Placed:
    return Placed(converting(source, target), [source], [target])


def spec_or_none(place: Place | None) -> TensorSpec | None:
    return None if place is None else place.spec


def _spec(dims: Shape, dtype: DType, order: str | Shape) -> TensorSpec:
    return TensorSpec(dims, dtype, order, quantization=None if is_float(dtype) else _WHOLE_NUMBERS)


def _joined(weights: TensorSpec) -> TensorSpec | None:
    """The weights with their first two axes merged, or None if the strides do not allow it."""
    (groups, filters, *sizes), (outer, inner, *steps) = weights.shape, weights.steps
    if groups > 1 and filters > 1 and outer != inner * filters:
        return None
    return weights._changed(shape=(groups * filters, *sizes), strides=(inner or outer, *steps))
