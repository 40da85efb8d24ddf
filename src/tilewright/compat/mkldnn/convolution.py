"""Convolution and its two gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from tilewright.compat.mkldnn import descriptors, enums, formats
from tilewright.compat.mkldnn.engines import engine
from tilewright.compat.mkldnn.enums import BYTES, data_type, family
from tilewright.compat.mkldnn.memories import MemoryDesc
from tilewright.compat.mkldnn.packing import ReadsWeights
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.products import BackwardData, BackwardWeights, Forward, ProductDesc
from tilewright.compat.mkldnn.translation import Axes, Place, Translation, spec_or_none
from tilewright.compat.mkldnn.values import one_of
from tilewright.compat.mkldnn.windows import WindowDesc
from tilewright.errors import ShapeError
from tilewright.operations.convolution import Conv, ConvBackwardData, ConvBackwardWeights
from tilewright.operations.specs import Shape
from tilewright.operations.windows import window_span
from tilewright.planning.plans import plans
from tilewright.runtime.plan import Plan


class ConvolutionDesc(ProductDesc, WindowDesc):
    algorithm: enums.algorithm
    dilates: Shape

    _family: ClassVar[str] = "convolution"
    _further = ("strides", "dilates", "padding_l", "padding_r", "padding_kind")

    def __init__(self, algorithm: enums.algorithm | str, *arguments: Any, **keywords: Any) -> None:
        self._define(algorithm=one_of("algorithm", algorithm, family(self._family)))
        given = self._define_tensors(arguments, keywords)
        padding = given["padding_l"], given.get("padding_r"), given.get("padding_kind", "zero")
        self._define_window(given["strides"], *padding)
        dilates = given.get("dilates", [0] * len(self.strides))
        self._define(dilates=self._per_axis("dilates", dilates, 0))
        self._check_shapes()

    def _name_further(self, values: tuple[Any, ...]) -> dict[str, Any]:
        has_kind = bool(values) and isinstance(values[-1], enums.padding_kind | str)
        lists = values[: len(values) - has_kind]
        names = [name for name in self._further[:-1] if len(lists) > 3 or name != "dilates"]
        kind = {"padding_kind": values[-1]} if has_kind else {}
        return dict(zip(names, lists, strict=False)) | kind

    @property
    def _is_grouped(self) -> bool:
        return self._weights.ndims > self._src.ndims

    @property
    def _is_inference(self) -> bool:
        is_declared = vars(self).get("prop_kind") is enums.prop_kind.forward_inference
        return is_declared or self._weights.data_type is data_type.s8

    @property
    def _groups(self) -> int:
        return self._weights.dims[0] if self._is_grouped else 1

    @property
    def _spans(self) -> Shape:
        taps = self._weights.dims[-len(self.dilates) :]
        return tuple(window_span(n, gap + 1) for n, gap in zip(taps, self.dilates, strict=True))

    def _check_shapes(self) -> None:
        src, weights = self._src.dims, self._weights.dims
        if len(weights) - len(src) not in (0, 1) or 0 in weights:
            raise ShapeError(
                f"the weights have dims {weights}, but src {src} needs (O, I, ...) with "
                f"{len(src)} sizes or (G, O, I, ...) with {len(src) + 1}, none of them 0"
            )
        filters, depth = (size * self._groups for size in weights[self._is_grouped :][:2])
        if depth != src[1]:
            raise ShapeError(
                f"src {src} has {src[1]} channels, but the weights {weights} take {depth}. "
                "Dims are in the order (N, C, ...) and (O, I, ...), whatever the format."
            )
        self._check_channels(filters)
        self._check_windows(" A dilation of 0 is dense." if any(self.dilates) else "")
        self._check_bias()

    def _problem(self) -> dict[str, Any]:
        return super()._problem() | {"weights dims": self._weights.dims, "dilates": self.dilates}

    def _best_format(self, name: str, tensor: MemoryDesc) -> formats.format:
        if name.endswith("weights"):
            # Kernels pack from any format, so weights that change keep the usual one. For
            # constant ones a reorder is welcome: its result can be packed once.
            return formats.for_weights(len(self.strides), self._is_grouped, self._is_inference)
        return super()._best_format(name, tensor)

    def _plans(self, translation: Translation, on: engine) -> list[Plan]:
        """The plans to offer. As in MKL-DNN, the reference is the last of the direct ones."""
        operation = translation.main.operation
        is_constant = self._is_inference and self._weights._is_any
        found = plans(operation, on._engine, ["w"] if is_constant else [])
        is_direct = operation.algorithm == "direct" and on._engine.name == "cpu"
        if is_direct and found[-1].name != "reference":
            found += plans(operation._replace(algorithm="reference"), on._engine)
        return found

    def _axes(self, tensors: Mapping[str, MemoryDesc]) -> Mapping[str, Axes]:
        grouped = [(0, 1), *((axis,) for axis in range(2, self._weights.ndims))]
        return {"weights": grouped} if self._is_grouped else {}

    def _options(self) -> dict[str, Any]:
        return {
            "stride": self.strides,
            "padding": self._pads,
            "dilation": [gap + 1 for gap in self.dilates],
            "groups": self._groups,
            "algorithm": self.algorithm.name.removeprefix(f"{self._family}_"),
        }

    def _forward(
        self, translation: Translation, x: Place, w: Place, b: Place | None, y: Place
    ) -> None:
        keywords = self._options() | translation.finishing(y)
        operation = Conv(x.spec, w.spec, spec_or_none(b), out=y.spec, **keywords)
        translation.compute(operation, [x, w, b], [y])

    def _backward_data(self, translation: Translation, dy: Place, w: Place, dx: Place) -> None:
        keywords = self._options() | translation.finishing(dx)
        operation = ConvBackwardData(dy.spec, w.spec, dx.spec.shape, out=dx.spec, **keywords)
        translation.compute(operation, [dy, w], [dx])

    def _backward_weights(
        self, translation: Translation, dy: Place, x: Place, dw: Place, db: Place | None
    ) -> None:
        out = (dw.spec, db.spec) if db else dw.spec
        operation = ConvBackwardWeights(
            dy.spec, x.spec, dw.spec.shape, with_bias=bool(db), out=out, **self._options()
        )
        translation.compute(operation, [dy, x], [dw, db])


class convolution_forward(ReadsWeights):
    """convolution_forward(pd, src, weights, [bias,] dst)"""

    class desc(Forward, ConvolutionDesc):
        """desc(prop_kind, algorithm, src_desc, weights_desc, [bias_desc,] dst_desc,
        strides, [dilates,] padding_l, padding_r, padding_kind). A dilation of 0 is dense."""

    class primitive_desc(descriptors.primitive_desc, of=desc):
        """primitive_desc(desc, [attr,] engine)"""


class convolution_backward_data(ReadsWeights):
    """convolution_backward_data(pd, diff_dst, weights, diff_src)"""

    class desc(BackwardData, ConvolutionDesc):
        """desc(algorithm, diff_src_desc, weights_desc, diff_dst_desc,
        strides, [dilates,] padding_l, padding_r, padding_kind). A dilation of 0 is dense."""

        def _attribute_uses(self) -> Collection[str]:
            return ("output scales", "round_down") if self._dst.data_type in BYTES else ()

    class primitive_desc(
        descriptors.primitive_desc, of=desc, hint=convolution_forward.primitive_desc
    ):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""


class convolution_backward_weights(primitive):
    """convolution_backward_weights(pd, src, diff_dst, diff_weights, [diff_bias])"""

    class desc(BackwardWeights, ConvolutionDesc):
        """desc(algorithm, src_desc, diff_weights_desc, [diff_bias_desc,] diff_dst_desc,
        strides, [dilates,] padding_l, padding_r, padding_kind). A dilation of 0 is dense."""

    class primitive_desc(
        descriptors.primitive_desc, of=desc, hint=convolution_forward.primitive_desc
    ):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""
