"""Convolution and its two gradients."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import Any, ClassVar

from tilewright.compat.mkldnn import descriptors, enums, formats
from tilewright.compat.mkldnn.attributes import EVERY_USE
from tilewright.compat.mkldnn.descriptors import Tensors, require_type
from tilewright.compat.mkldnn.engines import engine
from tilewright.compat.mkldnn.enums import FLOATS, FORWARD, data_type, family
from tilewright.compat.mkldnn.memories import MemoryDesc, as_desc, is_desc
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.translation import Place, Placed, Translation, spec_or_none
from tilewright.compat.mkldnn.values import one_of
from tilewright.compat.mkldnn.windows import WindowDesc
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.convolution import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    WindowOptions,
)
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape
from tilewright.operations.windows import window_span
from tilewright.planning.plans import plans
from tilewright.runtime.plan import Plan
from tilewright.runtime.routine import Prepared

_BYTES = (data_type.u8, data_type.s8)
_FROM_SUMS = (data_type.f32, data_type.s32, *_BYTES)
_WINDOW = ("strides", "dilates", "padding_l", "padding_r", "padding_kind")


class ConvolutionDesc(WindowDesc):
    algorithm: enums.algorithm
    dilates: Shape

    _tensors: ClassVar[tuple[str, ...]]  # the constructor's parameters that take a memory.desc

    def __init__(self, algorithm: enums.algorithm | str, *arguments: Any, **keywords: Any) -> None:
        self._define(algorithm=one_of("algorithm", algorithm, family("convolution")))
        given = self._by_name(arguments, keywords)
        for name in self._tensors:
            is_absent = "bias" in name and given.get(name) is None
            self._define(**{name: None if is_absent else as_desc(name, given[name])})
        padding = given["padding_l"], given.get("padding_r"), given.get("padding_kind", "zero")
        self._define_window(given["strides"], *padding)
        dilates = given.get("dilates", [0] * len(self.strides))
        self._define(dilates=self._per_axis("dilates", dilates, 0))
        self._check_shapes()

    def _by_name(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name. As in C++, the numbers of descriptors and lists pick the form."""
        tensors = list(takewhile(lambda value: value is None or is_desc(value), arguments))
        window = list(arguments[len(tensors) :])
        if window and isinstance(window[-1], enums.padding_kind | str):
            keywords = keywords | {"padding_kind": window.pop()}
        has_bias, is_dilated = len(tensors) == len(self._tensors), len(window) > 3
        tensor_names = [name for name in self._tensors if has_bias or "bias" not in name]
        window_names = [name for name in _WINDOW[:-1] if is_dilated or name != "dilates"]
        given = dict(zip(tensor_names, tensors, strict=False))
        given |= zip(window_names, window, strict=False)
        needed = {"strides", "padding_l", *(name for name in tensor_names if "bias" not in name)}
        is_placed = len(given) == len(tensors) + len(window) and given.keys().isdisjoint(keywords)
        given |= keywords
        if not (is_placed and needed <= given.keys() <= {*self._tensors, *_WINDOW}):
            usage = [
                f"[{n}]" if "bias" in n or n == "dilates" else n for n in self._tensors + _WINDOW
            ]
            raise ArgumentError(
                f"after the algorithm it takes {', '.join(usage)}; got {len(tensors)} memory "
                f"descriptors, {len(window)} further values and the keywords {list(keywords)}"
            )
        return given

    @property
    def _weights(self) -> MemoryDesc:
        return self._either("weights_desc")

    @property
    def _bias(self) -> MemoryDesc | None:
        return vars(self).get("bias_desc") or vars(self).get("diff_bias_desc")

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
        self._check_dst(filters, " A dilation of 0 is dense." if any(self.dilates) else "")
        if self._bias is not None and self._bias.dims != (filters,):
            raise ShapeError(f"the bias has dims {self._bias.dims}, but needs ({filters},)")

    def _problem(self) -> dict[str, Any]:
        return super()._problem() | {"weights dims": self._weights.dims, "dilates": self.dilates}

    def _best_format(self, name: str, tensor: MemoryDesc) -> formats.format:
        if name.endswith("weights"):
            return formats.best_for_weights(len(self.strides), self._is_grouped, self._is_inference)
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

    def _options(self) -> WindowOptions:
        return {
            "stride": self.strides,
            "padding": self._pads,
            "dilation": [gap + 1 for gap in self.dilates],
            "groups": self._groups,
            "algorithm": self.algorithm.name.removeprefix("convolution_"),
        }

    def _factor_type(
        self, translation: Translation, data: str, other: str, result: str
    ) -> DType | None:
        """Check the types, and return the one to multiply in: the result's, or None for bytes."""
        tensors, own = translation.tensors, translation.tensors[data].data_type
        require_type(data, tensors[data], FLOATS + _BYTES * (other == "weights"), "here")
        is_float, why = own in FLOATS, f"beside {data} of {own}"
        require_type(other, tensors[other], [own] if is_float else [data_type.s8], why)
        results = (own, data_type.f32) if is_float else _FROM_SUMS
        for name in tensors.keys() & {result, "bias", "diff_bias"}:
            require_type(name, tensors[name], results, why)
        return tensors[result]._dtype if is_float else None

    def _factors(self, translation: Translation, data: str, result: str) -> tuple[Place, Place]:
        dtype = self._factor_type(translation, data, "weights", result)
        weights = translation.source("weights", dtype, is_grouped=self._is_grouped)
        return translation.source(data, dtype), weights


class _ReadsWeights(primitive):
    """Weights that only primitives can write are packed once, when a second run finds them."""

    _seen: int | None = None  # the version of the weights in the last run
    _packed: Prepared | None = None

    def _run(self) -> None:
        version, seen, self._seen = self._memories["weights"]._version, self._seen, None
        if version is None or version != seen or "w" not in self._main._routine.prepares:
            if self._packed:
                self._packed, self._bound = None, {}
        elif self._packed is None:  # from where the last run read them, after any reorder
            weights = self._translation.main.inputs[1].view(self._own | self._bound)
            self._packed, self._bound = self._main.prepare("w", weights), {}
        super()._run()
        self._seen = version

    def _inputs(self, placed: Placed, buffers: Mapping[str, Array]) -> list[Array | Prepared]:
        inputs = super()._inputs(placed, buffers)
        if self._packed and placed is self._translation.main:
            inputs[1] = self._packed
        return inputs


class convolution_forward(_ReadsWeights):
    """convolution_forward(pd, src, weights, [bias,] dst)"""

    class desc(ConvolutionDesc):
        """desc(prop_kind, algorithm, src_desc, weights_desc, [bias_desc,] dst_desc,
        strides, [dilates,] padding_l, padding_r, padding_kind). A dilation of 0 is dense."""

        _tensors = ("src_desc", "weights_desc", "bias_desc", "dst_desc")

        def __init__(
            self, prop_kind: Any, algorithm: Any, *arguments: Any, **keywords: Any
        ) -> None:
            self._define(prop_kind=one_of("prop_kind", prop_kind, FORWARD))
            super().__init__(algorithm, *arguments, **keywords)

        def _inputs(self) -> Tensors:
            bias = {"bias": self._bias} if self._bias else {}
            return {"src": self._src, "weights": self._weights, **bias}

        def _outputs(self) -> Tensors:
            return {"dst": self._dst}

        def _attribute_uses(self) -> Collection[str]:
            return EVERY_USE

        def _translate(self, translation: Translation) -> None:
            (x, w), y = self._factors(translation, "src", "dst"), translation.target("dst")
            bias = translation.source("bias") if self._bias else None
            keywords: dict[str, Any] = {**self._options(), **translation.finishing(y)}
            operation = Conv(x.spec, w.spec, spec_or_none(bias), out=y.spec, **keywords)
            translation.compute(operation, [x, w, bias], [y])

    class primitive_desc(descriptors.primitive_desc, of=desc):
        """primitive_desc(desc, [attr,] engine)"""


class convolution_backward_data(_ReadsWeights):
    """convolution_backward_data(pd, diff_dst, weights, diff_src)"""

    class desc(ConvolutionDesc):
        """desc(algorithm, diff_src_desc, weights_desc, diff_dst_desc,
        strides, [dilates,] padding_l, padding_r, padding_kind). A dilation of 0 is dense."""

        _tensors = ("diff_src_desc", "weights_desc", "diff_dst_desc")

        def _inputs(self) -> Tensors:
            return {"diff_dst": self._dst, "weights": self._weights}

        def _outputs(self) -> Tensors:
            return {"diff_src": self._src}

        def _attribute_uses(self) -> Collection[str]:
            return ("output scales", "round_down") if self._dst.data_type in _BYTES else ()

        def _translate(self, translation: Translation) -> None:
            (dy, w), dx = (
                self._factors(translation, "diff_dst", "diff_src"),
                translation.target("diff_src"),
            )
            keywords: dict[str, Any] = {**self._options(), **translation.finishing(dx)}
            operation = ConvBackwardData(dy.spec, w.spec, dx.spec.shape, out=dx.spec, **keywords)
            translation.compute(operation, [dy, w], [dx])

    class primitive_desc(
        descriptors.primitive_desc, of=desc, hint=convolution_forward.primitive_desc
    ):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""


class convolution_backward_weights(primitive):
    """convolution_backward_weights(pd, src, diff_dst, diff_weights, [diff_bias])"""

    class desc(ConvolutionDesc):
        """desc(algorithm, src_desc, diff_weights_desc, [diff_bias_desc,] diff_dst_desc,
        strides, [dilates,] padding_l, padding_r, padding_kind). A dilation of 0 is dense."""

        _tensors = ("src_desc", "diff_weights_desc", "diff_bias_desc", "diff_dst_desc")

        def _inputs(self) -> Tensors:
            return {"src": self._src, "diff_dst": self._dst}

        def _outputs(self) -> Tensors:
            bias = {"diff_bias": self._bias} if self._bias else {}
            return {"diff_weights": self._weights, **bias}

        def _translate(self, translation: Translation) -> None:
            dtype = self._factor_type(translation, "src", "diff_dst", "diff_weights")
            if self._bias and self._bias.data_type is data_type.f32:
                dtype = self._bias._dtype
            x, dy = translation.source("src", dtype), translation.source("diff_dst", dtype)
            dw = translation.target("diff_weights", dtype, is_grouped=self._is_grouped)
            dbias = translation.target("diff_bias", dtype) if self._bias else None
            out = (dw.spec, dbias.spec) if dbias else dw.spec
            operation = ConvBackwardWeights(
                dy.spec, x.spec, dw.spec.shape, with_bias=bool(dbias), out=out, **self._options()
            )
            translation.compute(operation, [dy, x], [dw, dbias])

    class primitive_desc(
        descriptors.primitive_desc, of=desc, hint=convolution_forward.primitive_desc
    ):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""
