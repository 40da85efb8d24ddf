"""Operations that need some axes whole, and run block by block along the others.

A `Split` says how each array lines up with the work. A result that several blocks add to, as the
gradient of a broadcast array is, comes as one share from each, and those are summed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tilewright.interop.dask.boxes import Box, Cuts, Grid, cut_at, edges_of, grid_of
from tilewright.interop.dask.calls import Tensors, as_type, call, quantize_keyword, widened
from tilewright.interop.dask.tasks import Block, Result, map_boxes
from tilewright.interop.dask.trees import per_block, total
from tilewright.operations.elements import FLOAT32, is_half
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.quantization import bare
from tilewright.operations.specs import Shape, TensorSpec


class Split(NamedTuple):
    """The ways in which an operation's work may be cut."""

    # How many independent units there are along each axis of the work: 1 if it must stay whole.
    # Along such an axis, an array has equally many elements for each unit, or one for all.
    units: Shape
    # By an array's name, the axis of the work for each of its own. By default, the last ones.
    axes: Mapping[str, Sequence[int]] = MappingProxyType({})
    # The keywords that differ for a block, given the operation, a box of units and its arrays.
    changes: Callable[[Any, Box, Tensors], Mapping[str, Any]] | None = None

    def axes_of(self, name: str, spec: TensorSpec) -> Sequence[int]:
        return self.axes.get(name, range(len(self.units) - spec.ndim, len(self.units)))

    def part(self, units: range, axis: int, size: int) -> range:
        """The elements that go with some units, for an array of this size along the axis."""
        each = size // self.units[axis]
        return range(1) if size == 1 else range(units.start * each, units.stop * each)

    def box_of(self, name: str, spec: TensorSpec, box: Box) -> Box:
        pairs = zip(self.axes_of(name, spec), spec.shape, strict=True)
        return tuple(self.part(box[axis], axis, size) for axis, size in pairs)


class _Shares(NamedTuple):
    """How the tasks' shares of one result lie in an array."""

    result: Result
    added: Shape  # the axes that the result lacks
    summed: Shape  # those with an element for each block: the added and the broadcast ones


def blockwise(
    split_of: Callable[[Any], Split], operation: Operation, tensors: Tensors
) -> list[Any]:
    split, outputs = split_of(operation), operation.outputs
    grid = _finest_cuts(split, operation, tensors)
    shares = [_shares(split, grid, name, spec) for name, spec in outputs.items()]

    def block(box: Box) -> Block:
        reads = {name: split.box_of(name, spec, box) for name, spec in operation.inputs.items()}
        first = split.box_of(*next(iter(outputs.items())), box)
        return Block(reads, {"box": box, **quantize_keyword(operation, first)})

    function = partial(_run, operation, split.changes, shares)
    results = [own.result for own in shares]
    arrays = map_boxes(operation.name, function, tensors, map(block, product(*grid)), results)
    return [
        as_type(total(array, own.summed).squeeze(own.added), spec.dtype) if own.summed else array
        for array, own, spec in zip(arrays, shares, outputs.values(), strict=True)
    ]


def _finest_cuts(split: Split, operation: Operation, tensors: Tensors) -> list[Cuts]:
    """Along each axis, the cuts of whichever input has most, moved back to the start of a unit."""
    grid: list[Cuts] = [(range(count),) for count in split.units]
    for name, spec in operation.inputs.items():
        chunks = grid_of(bare(tensors[name]).chunks)
        for axis, cuts in zip(split.axes_of(name, spec), chunks, strict=True):
            count, size = split.units[axis], cuts[-1].stop
            own = cut_at((edge * count // size for edge in edges_of(cuts)), count)
            grid[axis] = max(grid[axis], own, key=len)
    return grid


def _shares(split: Split, grid: Grid, name: str, spec: TensorSpec) -> _Shares:
    own = split.axes_of(name, spec)
    lacking = [axis for axis, cuts in enumerate(grid) if len(cuts) > 1 and axis not in own]
    axes, sizes = sorted([*own, *lacking]), iter(spec.shape)
    shape = [1 if axis in lacking else next(sizes) for axis in axes]
    cuts = [
        tuple(split.part(units, axis, size) for units in grid[axis])
        for axis, size in zip(axes, shape, strict=True)
    ]
    summed = tuple(i for i, size in enumerate(shape) if size == 1 and len(cuts[i]) > 1)
    dtype = FLOAT32 if summed and is_half(spec.dtype) else spec.dtype
    return _Shares(Result(per_block(cuts, summed), dtype), tuple(map(axes.index, lacking)), summed)


def _run(
    operation: Operation,
    changes: Callable[[Any, Box, Tensors], Mapping[str, Any]] | None,
    shares: Sequence[_Shares],
    arrays: Tensors,
    box: Box,
    **keywords: Any,
) -> list[Array]:
    if changes:
        keywords |= changes(operation, box, arrays)
    if [own.result.dtype for own in shares] != [s.dtype for s in operation.outputs.values()]:
        keywords["dy"] = widened(arrays["dy"])  # which decides the type of all gradients
    pairs = zip(call(operation, arrays, **keywords), shares, strict=True)
    return [np.expand_dims(as_type(array, own.result.dtype), own.added) for array, own in pairs]
