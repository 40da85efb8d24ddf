"""What ONNX Runtime's operators for encoders need beyond the standard's layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import ShapeError, UnsupportedError
from tilewright.graph.layers.arithmetic import Arithmetic, Cast, chain, step
from tilewright.graph.layers.base import Apply, Composite, Glue, as_axis
from tilewright.graph.layers.checks import as_count, require_integers
from tilewright.graph.layers.multihead import MultiHeadAttention, packed, unpacked
from tilewright.graph.layers.normalization import LayerNormKernel
from tilewright.graph.layers.views import Reshape, Split, Transpose
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec

OPTIONAL_INPUTS = ("biases", "padding", "score_bias", "past_keys", "past_values")


class PaddedAttention(Composite):
    """ONNX Runtime's MultiHeadAttention of q, k, v and the `OPTIONAL_INPUTS` that `given` names.

    q is (batch, length, heads * size). So are k and v, or else (batch, heads, length, size), and
    then they have their biases already. `penalty` is added to the scores of the keys that are
    padding, which is given as for `PaddingMask`. It gives y, then all the keys and all the values.
    """

    given: Sequence[str] = ()
    heads: int = 1
    scale: float | None = None
    causal: bool = False
    penalty: float = -10000.0

    def expand(self, apply: Apply, q: Any, k: Any, v: Any, *others: Any) -> Any:
        named = dict(zip(self.given, others, strict=True))
        biases, padding, mask, past_keys, past_values = map(named.get, OPTIONAL_INPUTS)
        if q.ndim != 3 or k.ndim not in (3, 4) or v.ndim != k.ndim:
            raise ShapeError(f"q {q.shape} needs 3 axes, and k {k.shape} and v {v.shape} 3 or 4")
        heads, (batch, queries, width) = as_count("the number of heads", self.heads), q.shape
        factors = [q, k, v]
        if biases is not None:
            sizes = width, width, v.shape[-1] * (heads if v.ndim == 4 else 1)
            pairs = zip(factors, apply(Split(-1, sizes), biases), strict=True)
            factors = [apply(Arithmetic("add"), x, bias) if x.ndim == 3 else x for x, bias in pairs]
        q, k, v = (unpacked(apply, x, heads) if x.ndim == 3 else x for x in factors)

        if padding is not None:
            keys = k.shape[2] + (0 if past_keys is None else past_keys.shape[2])
            penalties = apply(PaddingMask(batch, queries, keys, self.penalty), padding)
            if mask is not None:
                penalties = apply(Arithmetic("add"), apply(Cast("float32"), mask), penalties)
            mask = penalties
        inputs = {"mask": mask, "past_keys": past_keys, "past_values": past_values}
        inputs = {name: x for name, x in inputs.items() if x is not None}
        after = 0 if self.causal and queries > 1 else None
        layer = MultiHeadAttention(tuple(inputs), scale=self.scale, after=after, pads_mask=False)
        y, *present = apply(layer, q, k, v, *inputs.values())
        return packed(apply, y), *present


class PaddingMask(Glue, is_saved=False):
    """What to add to the scores (batch, heads, queries, keys): `penalty` for padding, or else 0.

    Its input has 0 for padding, as (batch, keys) or (batch, queries, keys). Or it is a vector with
    the end of each sequence, and perhaps then the start of each.
    """

    batch: int
    queries: int
    keys: int
    penalty: float

    def result(self, padding: TensorSpec) -> TensorSpec:
        require_integers("the mask", padding)
        batch, queries, keys, shape = self.batch, self.queries, self.keys, padding.shape
        if padding.ndim == 4 or shape == (3 * batch + 2,):
            raise UnsupportedError(f"a mask of shape {shape} is of a form that is only for GPUs")
        forms = (batch,), (2 * batch,), (batch, keys), (batch, queries, keys), (batch, 1), (1, 1)
        if not any(len(form) == padding.ndim and form == shape for form in forms):
            raise ShapeError(
                f"a mask of shape {shape} does not fit a batch of {batch} "
                f"with {queries} queries and {keys} keys"
            )
        return TensorSpec((batch, 1, queries if padding.ndim == 3 else 1, keys), np.float32)

    def compute(self, padding: Array, out: Array) -> None:
        (batch, *_, keys), rows = out.shape, out[:, 0]
        if padding.ndim == 1:
            columns, bounds = np.arange(keys), padding[:, None, None]
            is_padding = columns >= bounds[:batch]
            if len(bounds) > batch:
                is_padding |= columns < bounds[batch:]
        elif padding.ndim == 2:  # a single column stands for no mask
            is_padding = (padding[:, None] <= 0) & (padding.shape[1] > 1)
        else:
            is_padding = padding <= 0
        rows[...] = np.where(is_padding, self.penalty, 0)


class RmsNorm(Composite):
    """x over the root of its mean square along the axes from `axis` on, times a scale.

    Its other result is the reciprocal of that root.
    """

    axis: int = -1
    epsilon: float = 1e-5

    def expand(self, apply: Apply, x: Any, scale: Any) -> Any:
        axes = tuple(range(axis := as_axis(self.axis, x.ndim), x.ndim))
        kernel = LayerNormKernel(axes, self.epsilon, center=False, post_ops=(step("multiply"),))
        y, _, squares = apply(kernel, x, scale)
        factor = apply(chain(step("linear", 1.0, self.epsilon), "sqrt", "reciprocal"), squares)
        return y, apply(Reshape(x.shape[:axis] + (1,) * len(axes)), factor)


class BatchFirst(Composite):
    """A stack of matrices (rows, *batch, columns) as (*batch, rows, columns)."""

    def expand(self, apply: Apply, x: Any) -> Any:
        if x.ndim < 3:
            raise ShapeError(f"shape {x.shape} has no batch between its rows and its columns")
        return apply(Transpose((*range(1, x.ndim - 1), 0, x.ndim - 1)), x)
