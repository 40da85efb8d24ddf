"""The inner product, or fully connected layer, and its two gradients."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.compat.mkldnn import descriptors, formats
from tilewright.compat.mkldnn.memories import MemoryDesc
from tilewright.compat.mkldnn.packing import ReadsWeights
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.products import (
    BackwardData,
    BackwardWeights,
    Forward,
    ProductDesc,
    bias_gradient,
)
from tilewright.compat.mkldnn.translation import Axes, Place, Translation, spec_or_none
from tilewright.errors import ShapeError
from tilewright.operations.matmul import Matmul
from tilewright.operations.specs import Shape

_TRANSPOSED = [(1,), (0,)]


class InnerProductDesc(ProductDesc):
    """All the axes of src and of the weights but the first merge into the depth of a product."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._define_tensors(arguments, keywords)
        src, weights = self._src.dims, self._weights.dims
        if not 2 <= len(src) <= 5:
            raise ShapeError(f"src must have 2 to 5 dims, got {src}")
        if weights[1:] != src[1:] or 0 in weights:
            raise ShapeError(
                f"the weights have dims {weights}, but src {src} needs "
                f"(O, {', '.join(map(str, src[1:]))}), with no size of 0, whatever the format"
            )
        if self._dst.dims != (needed := (src[0], weights[0])):
            raise ShapeError(
                f"dst has dims {self._dst.dims}, but src {src} and weights {weights} give {needed}"
            )
        self._check_bias()

    def _problem(self) -> dict[str, Any]:
        return {"src dims": self._src.dims, "weights dims": self._weights.dims}

    def _best_format(self, name: str, tensor: MemoryDesc) -> formats.format:
        """As in MKL-DNN, src and the weights have their channels first unless the other has not."""
        is_weights = name.endswith("weights")
        other = self._src if is_weights else self._weights
        has_channels_last = tensor.ndims > 2 and not other._is_any and _depth_axes(other)[-1] == 1
        if is_weights:
            return formats.for_weights(tensor.ndims - 2, False, has_channels_last)
        return (formats.best_for_data if has_channels_last else formats.plain)(tensor.ndims)

    def _axes(self, tensors: Mapping[str, MemoryDesc]) -> Mapping[str, Axes]:
        """Both follow the weights, which are usually the larger, so that only src may be copied."""
        matrix = [(0,), _depth_axes(tensors.get("weights") or tensors["diff_weights"])]
        return {"src": matrix, "weights": matrix}

    def _forward(
        self, translation: Translation, x: Place, w: Place, b: Place | None, y: Place
    ) -> None:
        _multiply(translation, x, w.regrouped(_TRANSPOSED), b, y)

    def _backward_data(self, translation: Translation, dy: Place, w: Place, dx: Place) -> None:
        _multiply(translation, dy, w, None, dx)

    def _backward_weights(
        self, translation: Translation, dy: Place, x: Place, dw: Place, db: Place | None
    ) -> None:
        _multiply(translation, dy.regrouped(_TRANSPOSED), x, None, dw)
        if db:
            translation.add(bias_gradient(dy, db))


def _depth_axes(tensor: MemoryDesc) -> Shape:
    """The axes after the first, from the slowest to the fastest."""
    return tuple(axis for axis in tensor._layout.order if axis)


def _multiply(translation: Translation, a: Place, b: Place, bias: Place | None, y: Place) -> None:
    operation = Matmul(a.spec, b.spec, spec_or_none(bias), out=y.spec, **translation.finishing(y))
    translation.compute(operation, [a, b, bias], [y])


class inner_product_forward(ReadsWeights):
    """inner_product_forward(pd, src, weights, [bias,] dst)"""

    class desc(Forward, InnerProductDesc):
        """desc(prop_kind, src_desc, weights_desc, [bias_desc,] dst_desc)"""

    class primitive_desc(descriptors.primitive_desc, of=desc):
        """primitive_desc(desc, [attr,] engine)"""


class inner_product_backward_data(ReadsWeights):
    """inner_product_backward_data(pd, diff_dst, weights, diff_src)"""

    class desc(BackwardData, InnerProductDesc):
        """desc(diff_src_desc, weights_desc, diff_dst_desc)"""

    class primitive_desc(
        descriptors.primitive_desc, of=desc, hint=inner_product_forward.primitive_desc
    ):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""


class inner_product_backward_weights(primitive):
    """inner_product_backward_weights(pd, src, diff_dst, diff_weights, [diff_bias])"""

    class desc(BackwardWeights, InnerProductDesc):
        """desc(src_desc, diff_weights_desc, [diff_bias_desc,] diff_dst_desc)"""

    class primitive_desc(
        descriptors.primitive_desc, of=desc, hint=inner_product_forward.primitive_desc
    ):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""
