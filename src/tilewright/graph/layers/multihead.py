"""Attention as ONNX defines it: with packed heads, a cache, and masks that follow from places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.graph.layers.attention import Attention
from tilewright.graph.layers.base import Apply, Composite, Glue
from tilewright.graph.layers.checks import as_count, require_integers
from tilewright.graph.layers.movement import Concat
from tilewright.graph.layers.views import Reshape, Transpose
from tilewright.operations.elements import is_float
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec, check_broadcast

OPTIONAL_INPUTS = ("mask", "past_keys", "past_values", "lengths")
_SWAP_HEADS = Transpose((0, 2, 1, 3))


class MultiHeadAttention(Composite):
    """ONNX's Attention of q, k, v and the `OPTIONAL_INPUTS` that `given` names.

    q, k and v are (batch, heads, length, size), or (batch, length, heads * size) with `heads` and
    `key_heads`. The queries follow the past keys, or end where the `lengths` of the keys do. Each
    sees the keys from `before` places back to `after` places ahead, and None sets no bound.

    It gives y, then all the keys and all the values.
    """

    given: Sequence[str] = ()
    heads: int | None = None
    key_heads: int | None = None
    scale: float | None = None
    before: int | None = None
    after: int | None = None
    pads_mask: bool = True  # whether keys past a mask's end are hidden, and not broadcast to

    def expand(self, apply: Apply, q: Any, k: Any, v: Any, *others: Any) -> Any:
        mask, *past, lengths = map(dict(zip(self.given, others, strict=True)).get, OPTIONAL_INPUTS)
        if q.ndim not in (3, 4) or not q.ndim == k.ndim == v.ndim:
            raise ShapeError(f"q {q.shape}, k {k.shape} and v {v.shape} need 3 axes each, or 4")
        if is_packed := q.ndim == 3:
            q = unpacked(apply, q, as_count("the number of heads", self.heads))
            key_heads = as_count("the number of heads of keys", self.key_heads)
            k, v = (unpacked(apply, x, key_heads) for x in (k, v))
        keys, values = k, v
        if has_past := any(x is not None for x in past):
            if any(x is None for x in past) or lengths is not None:
                raise ArgumentError("past keys and past values go together, and without lengths")
            keys, values = apply(Concat(2), past[0], k), apply(Concat(2), past[1], v)

        # The kernel's own causal mask serves without a cache, and one new key needs none.
        is_causal = self.after == 0 and not has_past and lengths is None
        is_open = is_causal or self.after is None or (lengths is None and k.shape[2] == 1)
        width = mask.shape[-1] if self.pads_mask and mask is not None and mask.ndim else None
        is_short = width is not None and width < keys.shape[2]
        if not is_open or is_short or self.before is not None or lengths is not None:
            layer = _VisibleKeys(self.before, None if is_open else self.after, is_short)
            mask = np.array(True) if mask is None else mask
            mask = apply(layer, q, k, keys, mask, *([] if lengths is None else [lengths]))
        masks = [] if mask is None else [mask]
        y = apply(Attention(is_causal, self.scale), q, keys, values, *masks)[0]
        return packed(apply, y) if is_packed else y, keys, values


def packed(apply: Apply, x: Any) -> Any:
    """(batch, heads, length, size) as (batch, length, heads * size)."""
    batch, heads, length, size = x.shape
    return apply(Reshape((batch, length, heads * size)), apply(_SWAP_HEADS, x))


def unpacked(apply: Apply, x: Any, heads: int) -> Any:
    """The inverse of `packed`."""
    batch, length, width = x.shape
    if width % heads:
        raise ShapeError(f"the last axis of shape {x.shape} does not divide into {heads} heads")
    return apply(_SWAP_HEADS, apply(Reshape((batch, length, heads, width // heads)), x))


class _VisibleKeys(Glue, is_saved=False):
    """A mask that also hides the keys outside each query's window, and those past the lengths.

    It takes q, the new keys and all the keys for their shapes, then a mask and perhaps the lengths.
    """

    before: int | None
    after: int | None
    is_short: bool  # whether the mask ends before the keys do

    def result(self, *inputs: TensorSpec) -> TensorSpec:
        q, _, keys, mask, *lengths = inputs
        if mask.dtype != bool and not is_float(mask.dtype):
            raise DTypeError(f"a mask must hold booleans or real numbers, got type {mask.dtype}")
        (batch, heads, queries, _), count = q.shape, keys.shape[2]
        width = mask.shape[-1] if self.is_short else count
        check_broadcast("the mask", mask.shape, (batch, heads, queries, width), "scores'")
        for spec in lengths:
            require_integers("lengths", spec)
            if spec.shape != (batch,):
                raise ShapeError(f"lengths {spec.shape} do not fit a batch of {batch}")
        mask_batch, mask_heads = (1, 1, 1, 1, *mask.shape)[-4:-2]
        shape = (batch if lengths else mask_batch, mask_heads, queries, count)
        return TensorSpec(shape, mask.dtype)

    def compute(self, *inputs: Array, out: Array) -> None:
        (_, new, _, mask, *lengths), (queries, count) = inputs, out.shape[2:]
        end = lengths[0].astype(np.int64).reshape(-1, 1, 1, 1) if lengths else count
        places = np.arange(queries)[:, None] + end - (queries if lengths else new.shape[2])
        out[..., : (width := mask.shape[-1] if self.is_short else count)] = mask
        columns, reach = np.arange(count), count + queries  # a longer window could overflow
        if self.after is not None:
            end = np.minimum(end, places + min(self.after, reach) + 1)
        is_hidden = columns >= np.minimum(end, width)
        if self.before is not None:
            is_hidden = is_hidden | (columns < places - min(self.before, reach))
        hidden = np.array(False if out.dtype == bool else -np.inf, out.dtype)
        np.copyto(out, hidden, where=is_hidden)
