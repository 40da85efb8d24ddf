"""Converters for the embeddings, attentions and norms that ONNX Runtime fuses in encoders."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.importing import Late
from tilewright.graph.layers.arithmetic import Arithmetic, Cast, CastLike
from tilewright.graph.layers.encoders import OPTIONAL_INPUTS, PaddedAttention, RmsNorm
from tilewright.graph.layers.indexing import Gather, ShapeOf
from tilewright.graph.layers.matmul import MatMul
from tilewright.graph.layers.movement import Concat
from tilewright.graph.layers.normalization import LayerNorm
from tilewright.graph.layers.reduction import Reduce
from tilewright.graph.layers.views import Expand, Slice, Split, Squeeze, Unsqueeze
from tilewright.graph.onnx.call import Call, Converter
from tilewright.graph.onnx.fused import added
from tilewright.graph.onnx.quantization import dequantized, scaled_product

_EPSILON = 1e-12
_WORDS, _POSITIONS, _SEGMENTS, _SCALE, _SHIFT, _MASK = range(2, 8)  # inputs of the embeddings


def _embedding(call: Call, real: Callable[[str, int], str], position_ids: str | None) -> Any:
    """`real(numbers, position)` decodes numbers of the input at a position."""
    call.ignore("mask_index_type")

    def rows(table: int, ids: str) -> str:
        return real(call.emit(Gather, call[table], ids), table)

    if position_ids:
        positions = rows(_POSITIONS, position_ids)
    else:
        length = Late(call.emit(ShapeOf, call[0], start=1))
        positions = real(call.emit(Slice, call[_POSITIONS], starts=(0,), ends=length), _POSITIONS)
    segments = rows(_SEGMENTS, call[1]) if call.optional(1) else None
    total = added(call, rows(_WORDS, call[0]), positions, segments)
    vectors = (real(call[position], position) for position in (_SCALE, _SHIFT))
    y = call.emit(LayerNorm, total, *vectors, epsilon=call.attribute("epsilon", _EPSILON))
    return y, _lengths(call), total


def _lengths(call: Call) -> Any:
    """The number of ones in each row of the embeddings' mask, or 0 if there is no mask."""
    if (mask := call.optional(_MASK)) is None:
        batch = Late(call.emit(ShapeOf, call[0], end=1))
        return call.emit(Expand, call.constant(np.int32(0)), shape=batch)
    is_one = call.emit(Arithmetic, mask, call.constant(np.int32(1)), kind="equal")
    return call.emit(Reduce, call.emit(Cast, is_one, dtype="int32"), kind="sum", axis=1)


def _quantized_embedding(call: Call) -> Any:
    def real(numbers: str, position: int) -> str:
        return dequantized(call, numbers, call[position + 6], call[position + 11], -1)

    return _embedding(call, real, None)[:2]


def _skip_norm(call: Call) -> Any:
    total = added(call, call[0], call.optional(4), call[1])
    epsilon = call.attribute("epsilon", _EPSILON)
    vectors = filter(None, (call[2], call.optional(3)))
    return *call.emit(LayerNorm, total, *vectors, results=3, epsilon=epsilon), total


def _skip_rms_norm(call: Call) -> Any:
    total = added(call, call[0], call.optional(3), call[1])
    epsilon = call.attribute("epsilon", _EPSILON)
    y, factor = call.emit(RmsNorm, total, call[2], results=2, epsilon=epsilon)
    mean = call.emit(Expand, call.constant(np.float32(0)), shape=Late(call.emit(ShapeOf, factor)))
    return y, mean, factor, total


def _rms_norm(call: Call) -> Any:
    call.ignore("stash_type")
    fields = call.fields(axis="axis", epsilon="epsilon")
    y, factor = call.emit(RmsNorm, call[0], call[1], results=2, **fields)
    return call.emit(CastLike, y, call[1]), factor


def _attend(call: Call, q: str, k: str, v: str, **optional: str | None) -> Any:
    given = {name: tensor for name, tensor in optional.items() if tensor}
    fields = {
        "heads": call.attribute("num_heads"),
        "scale": call.attribute("scale", 0) or None,
        "causal": call.flag("unidirectional"),
        **call.fields(penalty="mask_filter_value"),
    }
    inputs = (q, k, v, *given.values())
    return call.emit(PaddedAttention, *inputs, results=3, given=tuple(given), **fields)


def _self_attention(call: Call, qkv: str, past: str | None, **optional: str | None) -> Any:
    """The attention of q, k and v that lie side by side. Its cache stacks keys and values."""
    call.require("do_rotary", 0)
    call.require("past_present_share_buffer", 0)
    call.ignore("rotary_embedding_dim")
    if len(sizes := call.attribute("qkv_hidden_sizes", [])) not in (0, 3):
        raise FormatError(f"qkv_hidden_sizes must be 3 numbers, got {sizes}")
    q, k, v = call.emit(Split, qkv, results=3, axis=-1, sizes=sizes or None, parts=3)
    if past:
        halves = call.emit(Split, past, results=2, sizes=(1, 1))
        optional["past_keys"], optional["past_values"] = (
            call.emit(Squeeze, half, axes=(0,)) for half in halves
        )
    y, *present = _attend(call, q, k, v, **optional)
    if call.results == 1:
        return y
    return y, call.emit(Concat, *(call.emit(Unsqueeze, x, axes=(0,)) for x in present))


def _attention(call: Call) -> Any:
    qkv = added(call, call.emit(MatMul, call[0], call[1]), call.optional(2))
    padding, past, score_bias = map(call.optional, (3, 4, 5))
    return _self_attention(call, qkv, past, padding=padding, score_bias=score_bias)


def _quantized_attention(call: Call) -> Any:
    inputs = call[0], call[1], call[3], call[4], *map(call.optional, (6, 7, 2))
    qkv = scaled_product(call.on(inputs))
    return _self_attention(call, qkv, call.optional(8), padding=call.optional(5))


def _multi_head_attention(call: Call) -> Any:
    if not (call.optional(1) and call.optional(2)):
        raise UnsupportedError("packed keys and values")
    if call.optional(8) or call.optional(9):
        raise UnsupportedError("a shared buffer for the past")
    if call.results > 3:
        raise UnsupportedError("the scores as a result")
    optional = {name: call.optional(i) for i, name in enumerate(OPTIONAL_INPUTS, start=3)}
    return _attend(call, call[0], call[1], call[2], **optional)


RUNTIME_OPERATORS: Mapping[str, Converter] = {
    "EmbedLayerNormalization": lambda call: _embedding(call, lambda x, _: x, call.optional(8)),
    "QEmbedLayerNormalization": _quantized_embedding,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "Attention": _attention,
    "QAttention": _quantized_attention,
    "MultiHeadAttention": _multi_head_attention,
}
# ONNX Runtime puts these in the standard's domain, which does not have them.
UNOFFICIAL_OPERATORS: Mapping[str, Converter] = {"SimplifiedLayerNormalization": _rms_norm}
