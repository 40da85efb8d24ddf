"""Converters for constants, shapes, and the operators that move or pick elements."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import FormatError
from tilewright.graph.importing import Late
from tilewright.graph.layers import indexing, movement, placing, selection, views
from tilewright.graph.layers.arithmetic import CastLike
from tilewright.graph.layers.base import Layer
from tilewright.graph.layers.reduction import Reduce
from tilewright.graph.layers.resize import Resize
from tilewright.graph.onnx.call import Call, Converter
from tilewright.graph.onnx.tensors import element_type

_CONSTANTS = {
    "value": None,
    "sparse_value": None,
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}
_PADDING_MODES = {"constant": "zeros", "reflect": "reflect", "edge": "edge", "wrap": "wrap"}


def _direct(kind: type[Layer], **fields: str) -> Converter:
    """A converter to one layer on the same inputs. Each keyword names a field's attribute."""
    return lambda call: call.emit(kind, *call.given, **call.fields(**fields))


def _constant(call: Call) -> Any:
    for name, dtype in _CONSTANTS.items():
        if name in call.unread:
            return call.constant(np.asarray(call.attribute(name), dtype))
    if not call.unread:
        raise FormatError("it has no value")
    return call.constant(np.float32(0))  # refused for its unread attribute


def _constant_of_shape(call: Call) -> Any:
    value = np.reshape(call.attribute("value", np.float32(0)), ())
    return call.emit(views.Expand, call.constant(value), shape=Late(call[0]))


def _reshape(call: Call) -> Any:
    zero_copies = not call.flag("allowzero")
    return call.emit(views.Reshape, call[0], shape=Late(call[1]), zero_copies=zero_copies)


def _squeeze(call: Call) -> Any:
    """Convert Squeeze. An empty attribute counts as left out, but an empty input names no axis."""
    return call.emit(views.Squeeze, call[0], axes=call.parameter("axes", 1) or None)


def _unsqueeze(call: Call) -> Any:
    return call.emit(views.Unsqueeze, call[0], axes=call.parameter("axes", 1))


def _slice(call: Call) -> Any:
    names = ("starts", "ends", "axes", "steps")
    fields = {name: call.parameter(name, position) for position, name in enumerate(names, start=1)}
    return call.emit(views.Slice, call[0], **fields)


def _split(call: Call) -> Any:
    fields = {"axis": call.attribute("axis", 0), "sizes": call.parameter("split", 1)}
    parts = call.attribute("num_outputs", call.results)
    return call.emit(views.Split, call[0], results=call.results, parts=parts, **fields)


def _pad(call: Call) -> Any:
    listed = call.attribute("pads", None)
    pads = call[1] if listed is None else call.constant(np.array(listed, np.int64))
    pairs = call.emit(views.Transpose, call.emit(views.Reshape, pads, shape=(2, -1)))
    fields = {"mode": call.word("mode", _PADDING_MODES), "value": call.parameter("value", 2, 0)}
    return call.emit(movement.Pad, call[0], widths=Late(pairs), axes=call.late(3), **fields)


def _resize(call: Call) -> Any:
    if call.opset < 11:
        return _upsample(call)
    fields = call.fields(
        mode="mode",
        axes="axes",
        coordinates="coordinate_transformation_mode",
        rounding="nearest_mode",
        cubic_coefficient="cubic_coeff_a",
        antialias="antialias",
        exclude_outside="exclude_outside",
        aspect_ratio="keep_aspect_ratio_policy",
        outside_value="extrapolation_value",
    )
    fields |= {"region": call.late(1), "scales": call.late(2), "sizes": call.late(3)}
    return call.emit(Resize, call[0], **fields)


def _upsample(call: Call) -> Any:
    mode = call.word("mode", {"nearest": "nearest", "linear": "linear", "bilinear": "linear"})
    rules: dict[str, Any] = {"coordinates": "asymmetric", "rounding": "floor_when_enlarging"}
    return call.emit(Resize, call[0], mode=mode, scales=call.parameter("scales", 1), **rules)


def _shuffle(kind: type[Layer], call: Call) -> Any:
    blocks_first = call.word("mode", {"DCR": True, "CRD": False})
    return call.emit(kind, call[0], block=call.attribute("blocksize"), blocks_first=blocks_first)


def _scatter(call: Call, axis: int | None) -> Any:
    combine = call.word("reduction", {word: word for word in indexing.COMBINATIONS})
    return call.emit(indexing.Scatter, *call.given, axis=axis, combine=combine)


def _range(call: Call) -> Any:
    call.ignore("stash_type")
    start, limit, delta = (Late(call[position]) for position in range(3))
    return call.emit(indexing.Range, call[0], start=start, limit=limit, delta=delta)


def _top_k(call: Call) -> Any:
    call.ignore("sorted")
    fields = {"axis": call.attribute("axis", -1), "largest": call.flag("largest", True)}
    return call.emit(selection.TopK, call[0], results=2, k=call.parameter("k", 1), **fields)


def _non_max_suppression(call: Call) -> Any:
    return call.emit(
        selection.NonMaxSuppression,
        call[0],
        call[1],
        most_per_class=call.late(2, 0),
        overlap_threshold=call.late(3, 0.0),
        score_threshold=call.late(4),
        centred=call.flag("center_point_box"),
    )


def _triangle(call: Call) -> Any:
    upper = call.flag("upper", True)
    return call.emit(indexing.Triangle, call[0], diagonal=call.late(1, 0), upper=upper)


def _eye_like(call: Call) -> Any:
    if (code := call.attribute("dtype", None)) is None:
        one = call.emit(CastLike, call.constant(np.float32(1)), call[0])
    else:
        one = call.constant(np.ones((), element_type(code)))
    ones = call.emit(views.Expand, one, shape=Late(call.emit(indexing.ShapeOf, call[0])))
    triangle = partial(call.emit, indexing.Triangle, diagonal=call.attribute("k", 0))
    return triangle(triangle(ones, upper=True), upper=False)


def _one_hot(call: Call) -> Any:
    axis = call.attribute("axis", -1)
    return call.emit(placing.OneHot, call[0], call[2], depth=Late(call[1]), axis=axis)


def _compress(call: Call) -> Any:
    axis, flat = call.attribute("axis", None), partial(call.emit, views.Reshape, shape=(-1,))
    indices = flat(call.emit(selection.NonZero, flat(call[1])))
    x = flat(call[0]) if axis is None else call[0]
    return call.emit(indexing.Gather, x, indices, axis=axis or 0)


def _unique(call: Call) -> Any:
    fields = {"axis": call.attribute("axis", None), "ascending": call.flag("sorted", True)}
    return call.emit(selection.Unique, call[0], results=4, **fields)


def _update_cache(call: Call) -> Any:
    circular = call.word("mode", {"linear": False, "circular": True})
    axis = call.attribute("axis", -2)
    return call.emit(placing.UpdateCache, *call.given, axis=axis, circular=circular)


OPERATORS: Mapping[str, Converter] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Shape": _direct(indexing.ShapeOf, start="start", end="end"),
    "Size": lambda call: call.emit(Reduce, call.emit(indexing.ShapeOf, call[0]), kind="product"),
    "Identity": lambda call: call[0],
    "Reshape": _reshape,
    "Flatten": _direct(views.Flatten, axis="axis"),
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _direct(views.Transpose, axes="perm"),
    "Expand": lambda call: call.emit(views.Expand, call[0], shape=Late(call[1])),
    "Slice": _slice,
    "Split": _split,
    "Concat": _direct(movement.Concat, axis="axis"),
    "Tile": lambda call: call.emit(movement.Tile, call[0], repeats=Late(call[1])),
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _upsample,
    "DepthToSpace": partial(_shuffle, movement.DepthToSpace),
    "SpaceToDepth": partial(_shuffle, movement.SpaceToDepth),
    "Gather": _direct(indexing.Gather, axis="axis"),
    "GatherElements": _direct(indexing.GatherElements, axis="axis"),
    "GatherND": _direct(indexing.GatherND, batch_axes="batch_dims"),
    "Scatter": lambda call: _scatter(call, call.attribute("axis", 0)),
    "ScatterElements": lambda call: _scatter(call, call.attribute("axis", 0)),
    "ScatterND": lambda call: _scatter(call, None),
    "TensorScatter": _update_cache,
    "Trilu": _triangle,
    "EyeLike": _eye_like,
    "OneHot": _one_hot,
    "ReverseSequence": _direct(
        placing.ReverseSequences, batch_axis="batch_axis", time_axis="time_axis"
    ),
    "Compress": _compress,
    "Unique": _unique,
    "TopK": _top_k,
    "NonZero": _direct(selection.NonZero),
    "NonMaxSuppression": _non_max_suppression,
}
