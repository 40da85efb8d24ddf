"""Deconvolution, the adjoint of a convolution from its dst to its src, and its two gradients."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.compat.mkldnn import descriptors, formats
from tilewright.compat.mkldnn.convolution import ConvolutionDesc
from tilewright.compat.mkldnn.memories import MemoryDesc
from tilewright.compat.mkldnn.packing import ReadsWeights
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.products import BackwardData, BackwardWeights, Forward, bias_gradient
from tilewright.compat.mkldnn.translation import Axes, Place, Translation, spec_or_none
from tilewright.operations.convolution import ConvTranspose


class DeconvolutionDesc(ConvolutionDesc):
    """Its weights are ([G,] O, I, ...) too, where O counts the channels of its own dst."""

    _family = "deconvolution"
    _is_transposed = True

    def _best_format(self, name: str, tensor: MemoryDesc) -> formats.format:
        if name.endswith("weights") and self._is_grouped and len(self.strides) == 2:
            return formats.format["giohw"]  # the one in which G and I merge without a copy
        return super()._best_format(name, tensor)

    def _axes(self, tensors: Mapping[str, MemoryDesc]) -> Mapping[str, Axes]:
        channels = [(0, 2), (1,)] if self._is_grouped else [(1,), (0,)]
        window = range(2 + self._is_grouped, self._weights.ndims)
        return {"weights": [*channels, *((axis,) for axis in window)]}

    def _forward(
        self, translation: Translation, x: Place, w: Place, b: Place | None, y: Place
    ) -> None:
        unreached = [max(room, 0) % n for room, n in zip(self._rooms, self.strides, strict=True)]
        keywords = self._options() | translation.finishing(y)
        keywords["output_padding"] = unreached
        operation = ConvTranspose(x.spec, w.spec, spec_or_none(b), out=y.spec, **keywords)
        translation.compute(operation, [x, w, b], [y])

    def _backward_data(self, translation: Translation, dy: Place, w: Place, dx: Place) -> None:
        super()._forward(translation, dy, w, None, dx)

    def _backward_weights(
        self, translation: Translation, dy: Place, x: Place, dw: Place, db: Place | None
    ) -> None:
        super()._backward_weights(translation, x, dy, dw, None)
        if db:
            translation.add(bias_gradient(dy, db))


class deconvolution_forward(ReadsWeights):
    """deconvolution_forward(pd, src, weights, [bias,] dst)"""

    class desc(Forward, DeconvolutionDesc):
        """desc(prop_kind, algorithm, src_desc, weights_desc, [bias_desc,] dst_desc,
        strides, [dilates,] padding_l, padding_r, padding_kind). A dilation of 0 is dense."""

    class primitive_desc(descriptors.primitive_desc, of=desc):
        """primitive_desc(desc, [attr,] engine)"""


class deconvolution_backward_data(ReadsWeights):
    """deconvolution_backward_data(pd, diff_dst, weights, diff_src)"""

    class desc(BackwardData, DeconvolutionDesc):
        """desc(algorithm, diff_src_desc, weights_desc, diff_dst_desc,
        strides, [dilates,] padding_l, padding_r, padding_kind). A dilation of 0 is dense."""

    class primitive_desc(
        descriptors.primitive_desc, of=desc, hint=deconvolution_forward.primitive_desc
    ):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""


class deconvolution_backward_weights(primitive):
    """deconvolution_backward_weights(pd, src, diff_dst, diff_weights, [diff_bias])"""

    class desc(BackwardWeights, DeconvolutionDesc):
        """desc(algorithm, src_desc, diff_weights_desc, [diff_bias_desc,] diff_dst_desc,
        strides, [dilates,] padding_l, padding_r, padding_kind). A dilation of 0 is dense."""

    class primitive_desc(
        descriptors.primitive_desc, of=desc, hint=deconvolution_forward.primitive_desc
    ):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""
