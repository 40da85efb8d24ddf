"""Converters for the operators that move or convert elements as they are stored."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.importing import Late
from tilewright.graph.layers.arithmetic import Cast
from tilewright.graph.layers.base import Layer
from tilewright.graph.layers.blocks import (
    BatchToSpace,
    BlocksToChannels,
    ChannelsToBlocks,
    SpaceToBatch,
)
from tilewright.graph.layers.indexing import Gather, GatherND, Range, Scatter, ShapeOf
from tilewright.graph.layers.movement import Concat, Pad, Tile
from tilewright.graph.layers.placing import OneHot, ReverseSequences
from tilewright.graph.layers.selection import NonZero, TopK
from tilewright.graph.layers.views import (
    Expand,
    Reshape,
    Slice,
    Split,
    Squeeze,
    Transpose,
    Unsqueeze,
)
from tilewright.graph.limits import LONGEST_PARAMETER
from tilewright.graph.tflite.arithmetic import complex_part
from tilewright.graph.tflite.call import Call, Converter
from tilewright.graph.tflite.parsing import Tensor

_END = np.iinfo(np.int64).max  # past any axis
_MASK_BITS = 32


def _with_inputs(kind: type[Layer], call: Call, **positions: int) -> Any:
    """A layer on the first input, with the other inputs as the fields that these keywords name."""
    return call.emit(kind, call.stored(0), **{f: call.late(i) for f, i in positions.items()})


def _sizes(call: Call, position: int) -> Any:
    return call.emit(Cast, call.stored(position), dtype="int64")


def _reshape(call: Call) -> Any:
    if call.has(1) and len(call.declared(1).shape) == 1:
        shape = _sizes(call, 1)
    else:
        listed = call.option("new_shape") or []
        shape = call.constant([] if listed == [0] else listed, np.int64)  # as old files write ()
    if call.declared(0).type == "complex64":
        shape = call.emit(Concat, shape, call.constant([2], np.int64))
    return call.emit(Reshape, call.stored(0), shape=Late(shape))


def _squeeze(call: Call) -> Any:
    is_complex, rank = call.declared(0).type == "complex64", len(call.declared(0).shape)
    axes = {axis + rank if axis < 0 else axis for axis in call.option("squeeze_dims") or ()}
    if is_complex and rank in axes:
        raise FormatError(f"there is no axis {rank} among {rank}")
    return call.emit(Squeeze, call.stored(0), axes=sorted(axes) or None)


def _slice(call: Call) -> Any:
    starts, sizes = _sizes(call, 1), _sizes(call, 2)
    is_rest = call.compute("less", sizes, 0)
    ends = call.compute("where", is_rest, _END, call.compute("add", starts, sizes))
    return call.emit(Slice, call.stored(0), starts=Late(starts), ends=Late(ends))


def _strided_slice(call: Call) -> Any:
    """Python's indexing, where masks say which entries are open, an ellipsis, None or a number."""
    (count,) = call.declared(1).shape
    if count > _MASK_BITS:
        raise FormatError(f"it has {count} entries, over {_MASK_BITS}")
    no_start, no_end, ellipsis, new, single = (
        np.array([call.option(f"{name}_mask") >> i & 1 for i in range(count)], bool)
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    new, single = new & ~ellipsis, single & ~new & ~ellipsis
    axes = np.arange(count) - count * (np.cumsum(ellipsis) > 0)  # from the end, after an ellipsis
    starts, ends, steps = (_sizes(call, position) for position in (1, 2, 3))
    where = partial(call.compute, "where")
    if call.option("offset"):
        ends = call.compute("add", starts, ends)
    steps = where(single, 1, steps)
    is_forward = call.compute("greater", steps, 0)
    starts = where(no_start, where(is_forward, 0, _END), starts)
    ends = where(no_end, where(is_forward, _END, -_END), ends)
    if single.any():
        following = where(call.compute("equal", starts, -1), _END, call.compute("add", starts, 1))
        ends = where(single, following, ends)
    cut = call.constant(np.flatnonzero(~(new | ellipsis)))
    fields = {"starts": starts, "ends": ends, "steps": steps}
    late = {name: Late(call.emit(Gather, each, cut)) for name, each in fields.items()}
    y = call.emit(Unsqueeze, call.stored(0), axes=axes[new]) if new.any() else call.stored(0)
    y = call.emit(Slice, y, axes=axes[~(new | ellipsis)], **late)
    return call.emit(Squeeze, y, axes=axes[single]) if single.any() else y


def _reverse(call: Call) -> Any:
    axes = np.ravel(call.known(1))
    starts, ends, steps = ([each] * len(axes) for each in (-1, -_END, -1))
    return call.emit(Slice, call.stored(0), starts=starts, ends=ends, axes=axes, steps=steps)


def _split(call: Call) -> Any:
    count = len(call.results)
    return call.emit_several(Split, call.stored(1), axis=_number(call, 0), parts=count)


def _split_by_sizes(call: Call) -> Any:
    x, axis, sizes = call.stored(0), _number(call, 2), _sizes(call, 1)
    if -1 in (listed := call.known(1)):
        length = call.emit(Gather, call.emit(ShapeOf, x), axis.tensor)
        rest = call.compute("subtract", length, sum(listed) + 1)
        sizes = call.compute("where", np.equal(listed, -1), rest, sizes)
    return call.emit_several(Split, x, axis=axis, sizes=Late(sizes))


def _number(call: Call, position: int) -> Late:
    """An input of one element, as a field."""
    return Late(call.emit(Reshape, call.stored(position), shape=()))


def _unpack(call: Call) -> tuple[str, ...]:
    axis, count = call.option("axis"), len(call.results)
    parts = call.emit_several(Split, call.stored(0), axis=axis, sizes=[1] * count)
    return tuple(call.emit(Squeeze, part, axes=(axis,)) for part in parts)


def _piece(call: Call, position: int) -> str:
    """An input in the quantisation of the result."""
    given, wanted = call.declared(position), call.results[0]
    if given.quantization and wanted.quantization and _steps(given) != _steps(wanted):
        return call.tensors.quantized(call[position], wanted)
    return call.stored(position)


def _steps(tensor: Tensor) -> list[list[float]]:
    assert tensor.quantization
    return [numbers.tolist() for numbers in tensor.quantization[:2]]


def _concatenation(call: Call) -> Any:
    call.word("fused_activation_function", ("none",))
    return call.emit(Concat, *(_piece(call, i) for i in range(len(call))), axis=call.option("axis"))


def _pack(call: Call) -> Any:
    axis = call.option("axis")
    pieces = (call.emit(Unsqueeze, call.stored(i), axes=(axis,)) for i in range(len(call)))
    return call.emit(Concat, *pieces, axis=axis)


def _requantized(call: Call, y: str) -> str:
    """The result of moving the first input's real numbers, as that input is stored."""
    return call.tensors.quantized(y, call.declared(0))


def _pad(call: Call) -> str:
    value = Late(call[2]) if call.has(2) else 0
    return _requantized(call, call.emit(Pad, call[0], widths=call.late(1), value=value))


def _mirror_pad(call: Call) -> str:
    mode = call.word("mode", ("reflect", "symmetric"))
    return _requantized(call, call.emit(Pad, call[0], widths=call.late(1), mode=mode))


def _space_to_batch(call: Call) -> Any:
    axes = range(1, 1 + min(call.declared(1).shape[0], LONGEST_PARAMETER))
    padded = _requantized(call, call.emit(Pad, call[0], widths=call.late(2), axes=axes))
    return call.emit(SpaceToBatch, padded, block=call.late(1))


def _shuffle(kind: type[Layer], call: Call) -> Any:
    return call.emit(kind, call.stored(0), block=call.option("block_size"))


def _gather(call: Call) -> Any:
    if call.option("batch_dims"):
        raise UnsupportedError("batch_dims")
    return call.emit(Gather, call.stored(0), call.stored(1), axis=call.option("axis"))


def _embedding_lookup(call: Call) -> Any:
    table = call.stored(1) if call.results[0].type == call.declared(1).type else call[1]
    return call.emit(Gather, table, call.stored(0))


def _one_hot(call: Call) -> Any:
    values = (call.emit(Reshape, call.stored(position), shape=(1,)) for position in (3, 2))
    # A negative index is on nowhere, as one that is too large is.
    indices = call.compute("where", call.compute("less", call[0], 0), call.stored(1), call[0])
    fields = {"depth": call.late(1), "axis": call.option("axis")}
    return call.emit(OneHot, indices, call.emit(Concat, *values), **fields)


def _top_k(call: Call) -> tuple[str, str]:
    values, positions = call.emit_several(TopK, call.stored(0), k=call.late(1))
    return values, call.typed(positions, 1)


def _cast(call: Call) -> str:
    is_complex = call.declared(0).type == "complex64"
    return call.typed(complex_part(0, call) if is_complex else call.stored(0))


def _reverse_sequence(call: Call) -> Any:
    axes = {"batch_axis": call.option("batch_dim"), "time_axis": call.option("seq_dim")}
    return call.emit(ReverseSequences, call.stored(0), call.stored(1), **axes)


def _scatter(call: Call) -> Any:
    zeros = call.emit(Expand, call.constant(0, call.results[0].dtype), shape=call.late(2))
    return call.emit(Scatter, zeros, call.stored(0), call.stored(1), combine="add")


def _zeros_like(call: Call) -> Any:
    zero, shape = call.constant(0, call.results[0].dtype), call.emit(ShapeOf, call.stored(0))
    return call.emit(Expand, zero, shape=Late(shape))


OPERATORS: Mapping[str, Converter] = {
    "BATCH_TO_SPACE_ND": partial(_with_inputs, BatchToSpace, block=1, crops=2),
    "BROADCAST_TO": partial(_with_inputs, Expand, shape=1),
    "CAST": _cast,
    "CONCATENATION": _concatenation,
    "DENSIFY": lambda call: call.stored(0),
    "DEPTH_TO_SPACE": partial(_shuffle, ChannelsToBlocks),
    "EMBEDDING_LOOKUP": _embedding_lookup,
    "EXPAND_DIMS": partial(_with_inputs, Unsqueeze, axes=1),
    "FILL": lambda call: call.emit(Expand, call.stored(1), shape=call.late(0)),
    "GATHER": _gather,
    "GATHER_ND": lambda call: call.emit(GatherND, call.stored(0), call.stored(1)),
    "MIRROR_PAD": _mirror_pad,
    "ONE_HOT": _one_hot,
    "PACK": _pack,
    "PAD": _pad,
    "PADV2": _pad,
    "RANGE": partial(_with_inputs, Range, start=0, limit=1, delta=2),
    "RANK": lambda call: call.constant(len(call.declared(0).shape), np.int32),
    "RESHAPE": _reshape,
    "REVERSE_SEQUENCE": _reverse_sequence,
    "REVERSE_V2": _reverse,
    "SCATTER_ND": _scatter,
    "SHAPE": lambda call: call.typed(call.emit(ShapeOf, call.stored(0))),
    "SLICE": _slice,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "SPACE_TO_DEPTH": partial(_shuffle, BlocksToChannels),
    "SPLIT": _split,
    "SPLIT_V": _split_by_sizes,
    "SQUEEZE": _squeeze,
    "STRIDED_SLICE": _strided_slice,
    "TILE": partial(_with_inputs, Tile, repeats=1),
    "TOPK_V2": _top_k,
    "TRANSPOSE": partial(_with_inputs, Transpose, axes=1),
    "UNPACK": _unpack,
    "WHERE": lambda call: call.emit(Transpose, call.emit(NonZero, call.stored(0))),
    "ZEROS_LIKE": _zeros_like,
}
