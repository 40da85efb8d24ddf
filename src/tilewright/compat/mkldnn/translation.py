"""A descriptor as Tilewright's operations on named buffers, before any plan or memory is known."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright import post
from tilewright.compat.mkldnn.attributes import function, primitive_attr
from tilewright.compat.mkldnn.enums import round_mode
from tilewright.compat.mkldnn.memories import MemoryDesc, ViewDesc
from tilewright.errors import ShapeError
from tilewright.operations.elements import FLOAT32, DType, is_float
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import PostOp, operands, with_operands
from tilewright.operations.quantization import Quantization
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.runtime.arrays import aligned_bytes, view_as

# MKL-DNN's integers stand for themselves. Saying so makes results round and saturate.
_WHOLE_NUMBERS = Quantization((1.0,), (0,))

# For each axis that an operation sees, the tensor's axes that it merges, the slowest first.
Axes: TypeAlias = Sequence[Shape]


class Place(NamedTuple):
    """An array in the memory of one of the primitive's arguments, or in a buffer of its own."""

    buffer: str
    spec: TensorSpec
    offset: int = 0  # in bytes

    def view(self, buffers: Mapping[str, Array]) -> Array:
        return view_as(self.spec, buffers[self.buffer][self.offset :])

    def row(self, index: int) -> Place:
        """The place of one row of a matrix."""
        return self.part((index, 0), (1, self.spec.shape[1])).regrouped([(0, 1)])

    def part(self, starts: Shape, dims: Shape) -> Place:
        """The place of a box of elements."""
        skipped = sum(start * step for start, step in zip(starts, self.spec.steps, strict=True))
        offset = self.offset + skipped * self.spec.dtype.itemsize * (0 not in dims)
        return Place(self.buffer, self.spec._changed(shape=dims), offset)

    def can_regroup(self, axes: Axes) -> bool:
        shape, steps = self.spec.shape, self.spec.steps
        runs = ([axis for axis in run if shape[axis] > 1] for run in axes)
        return all(steps[a] == steps[b] * shape[b] for run in runs for a, b in pairwise(run))

    def regrouped(self, axes: Axes) -> Place:
        """The same elements along other axes, which the strides must allow."""
        shape, steps = self.spec.shape, self.spec.steps
        sizes = [math.prod(shape[axis] for axis in run) for run in axes]
        strides = [min(filter(None, (steps[axis] for axis in run)), default=0) for run in axes]
        return self._replace(spec=self.spec._changed(shape=sizes, strides=strides))


class Placed(NamedTuple):
    """An operation, and the places of its arrays."""

    operation: Operation
    inputs: Sequence[Place]
    outputs: Sequence[Place]


class Translation:
    """Operations, and the copies that bring arguments to them and take results from them.

    The plans of the main operation are those that a primitive descriptor offers.
    """

    main: Placed

    def __init__(self, tensors: Mapping[str, MemoryDesc], attr: primitive_attr) -> None:
        self.tensors, self._attr = tensors, attr
        self.copies_of: dict[str, list[Placed]] = {}  # those that fetch each argument
        self._body: list[Placed] = []
        self._copies_back: list[Placed] = []
        self._own: dict[str, Array | int] = {}  # constants, and the sizes of temporaries
        self._operands: list[Place] = []

    @property
    def steps(self) -> list[Placed]:
        return [*chain(*self.copies_of.values()), *self._body, *self._copies_back]

    def new_buffers(self) -> dict[str, Array]:
        return {
            name: aligned_bytes(own, np.zeros) if isinstance(own, int) else own
            for name, own in self._own.items()
        }

    def source(self, name: str, dtype: DType | None = None, axes: Axes | None = None) -> Place:
        """An argument as an operation can read it."""
        place, stages = self._staged(name, dtype, axes)
        self.copies_of[name] = [copying(outer, inner) for outer, inner in stages]
        return place

    def target(self, name: str, dtype: DType | None = None, axes: Axes | None = None) -> Place:
        """Like `source`, for a result. It starts as the argument does if its old values matter."""
        place, stages = self._staged(name, dtype, axes)
        if "sum post-ops" in self._attr._uses or isinstance(self.tensors[name], ViewDesc):
            self.copies_of[name] = [copying(outer, inner) for outer, inner in stages]
        self._copies_back += [copying(inner, outer) for outer, inner in reversed(stages)]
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
        """Add the main operation. An input or a result that it does not have is None."""
        given = [place for place in inputs if place is not None]
        results = [place for place in outputs if place is not None]
        self.add(Placed(operation, given + self._operands, results), is_main=True)

    def add(self, step: Placed, *, is_main: bool = False) -> None:
        """Add an operation, which runs after those that were added before."""
        self._body.append(step)
        if is_main:
            self.main = step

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
        self, name: str, dtype: DType | None, axes: Axes | None
    ) -> tuple[Place, list[tuple[Place, Place]]]:
        """Where an operation finds the argument, and the copies that lead there from its memory."""
        desc, stages = self.tensors[name], []
        layout, dtype = desc._layout, desc._dtype if dtype is None else dtype
        place = Place(name, _spec(desc._whole.dims, desc._dtype, layout.order))
        order = tuple(chain(*axes)) if axes else None
        if layout.blocks:
            usual = "C" if name.endswith("weights") else "channels_last"
            place = self.temporary(
                _spec(layout.padded(place.spec.shape), desc._dtype, order or usual)
            )
            outer, inner = layout.split(place.spec)
            stages.append((Place(name, outer), place._replace(spec=inner)))
        place = place.part(desc._offsets, desc.dims)
        if dtype != desc._dtype or (axes and not place.can_regroup(axes)):
            copy = self.temporary(_spec(desc.dims, dtype, order or place.spec.order))
            stages.append((place, copy))
            place = copy
        return place.regrouped(axes) if axes else place, stages


def converting(source: Place, target: Place, **keywords: Any) -> Elementwise:
    dtype = None if target.spec.quantization else target.spec.dtype
    return Elementwise(source.spec, dtype=dtype, out=target.spec, **keywords)


def copying(source: Place, target: Place, *post_ops: PostOp) -> Placed:
    """A copy through post-ops, whose arrays are places."""
    arrays = operands(post_ops)
    operation = converting(source, target, post_ops=on_specs(post_ops, arrays))
    return Placed(operation, [source, *arrays.values()], [target])


def on_specs(post_ops: Sequence[PostOp], arrays: Mapping[str, Place]) -> list[PostOp]:
    return with_operands(post_ops, {name: place.spec for name, place in arrays.items()})


def spec_or_none(place: Place | None) -> TensorSpec | None:
    return None if place is None else place.spec


def _spec(dims: Shape, dtype: DType, order: str | Shape) -> TensorSpec:
    return TensorSpec(dims, dtype, order, quantization=None if is_float(dtype) else _WHOLE_NUMBERS)
