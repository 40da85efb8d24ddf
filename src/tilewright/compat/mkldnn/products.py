"""What convolution, deconvolution and the inner product share: weights, a bias and three passes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import Any, ClassVar

from tilewright.compat.mkldnn import enums
from tilewright.compat.mkldnn.attributes import EVERY_USE
from tilewright.compat.mkldnn.descriptors import PairDesc, Tensors, require_type
from tilewright.compat.mkldnn.enums import BYTES, FLOATS, FORWARD, data_type
from tilewright.compat.mkldnn.memories import MemoryDesc, as_desc, is_desc
from tilewright.compat.mkldnn.translation import Axes, Place, Placed, Translation
from tilewright.compat.mkldnn.values import one_of
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.elements import DType
from tilewright.operations.reduction import Reduce

_FROM_SUMS = (data_type.f32, data_type.s32, *BYTES)
_OPTIONAL = {"bias_desc", "diff_bias_desc", "dilates", "padding_r", "padding_kind"}


class ProductDesc(PairDesc):
    """A descriptor derives from a pass, which places the tensors, and a layer, which multiplies."""

    _tensors: ClassVar[tuple[str, ...]]  # the constructor's parameters that take a memory.desc
    _further: ClassVar[tuple[str, ...]] = ()  # those that follow

    def _define_tensors(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> dict[str, Any]:
        """Define the tensors, and return all the arguments by name.

        As in C++, the numbers of descriptors and of further values pick the form.
        """
        tensors = list(takewhile(lambda value: value is None or is_desc(value), arguments))
        further, every = arguments[len(tensors) :], self._tensors + self._further
        has_bias = len(tensors) == len(self._tensors)
        names = [name for name in self._tensors if has_bias or "bias" not in name]
        given = dict(zip(names, tensors, strict=False)) | self._name_further(further)
        is_placed = len(given) == len(arguments) and given.keys().isdisjoint(keywords)
        given |= keywords
        if not (is_placed and set(every) - _OPTIONAL <= given.keys() <= set(every)):
            usage = [f"[{n}]" if "bias" in n or n == "dilates" else n for n in every]
            raise ArgumentError(
                f"its last arguments are {', '.join(usage)}; got {len(tensors)} memory "
                f"descriptors, {len(further)} further values and the keywords {list(keywords)}"
            )
        for name in self._tensors:
            is_absent = "bias" in name and given.get(name) is None
            self._define(**{name: None if is_absent else as_desc(name, given[name])})
        return given

    def _name_further(self, values: tuple[Any, ...]) -> dict[str, Any]:
        return {}

    @property
    def _weights(self) -> MemoryDesc:
        return self._either("weights_desc")

    @property
    def _bias(self) -> MemoryDesc | None:
        return vars(self).get("bias_desc") or vars(self).get("diff_bias_desc")

    def _check_bias(self) -> None:
        if self._bias is not None and self._bias.dims != (needed := self._dst.dims[1:2]):
            raise ShapeError(f"the bias has dims {self._bias.dims}, but needs {needed}")

    def _axes(self, tensors: Mapping[str, MemoryDesc]) -> Mapping[str, Axes]:
        """How the operations see "src" and "weights", or their gradients, if not as they are."""
        raise NotImplementedError

    def _forward(
        self, translation: Translation, x: Place, w: Place, b: Place | None, y: Place
    ) -> None:
        raise NotImplementedError

    def _backward_data(self, translation: Translation, dy: Place, w: Place, dx: Place) -> None:
        raise NotImplementedError

    def _backward_weights(
        self, translation: Translation, dy: Place, x: Place, dw: Place, db: Place | None
    ) -> None:
        raise NotImplementedError

    def _places(self, translation: Translation, dtype: DType | None, *names: str) -> list[Place]:
        """The places of some tensors, in a type if one is given."""
        axes, outputs = self._axes(translation.tensors), self._outputs()
        return [
            (translation.target if name in outputs else translation.source)(
                name, dtype, axes.get(name.removeprefix("diff_"))
            )
            for name in names
        ]

    def _factor_type(
        self, translation: Translation, data: str, other: str, result: str
    ) -> DType | None:
        """Check the types, and return the one to multiply in: the result's, or None for bytes."""
        tensors, own = translation.tensors, translation.tensors[data].data_type
        require_type(data, tensors[data], FLOATS + BYTES * (other == "weights"), "here")
        is_float, why = own in FLOATS, f"beside {data} of {own}"
        require_type(other, tensors[other], [own] if is_float else [data_type.s8], why)
        results = (own, data_type.f32) if is_float else _FROM_SUMS
        for name in tensors.keys() & {result, "bias", "diff_bias"}:
            require_type(name, tensors[name], results, why)
        return tensors[result]._dtype if is_float else None


class Forward(ProductDesc):
    _tensors = ("src_desc", "weights_desc", "bias_desc", "dst_desc")

    def __init__(self, prop_kind: enums.prop_kind | str, *arguments: Any, **keywords: Any) -> None:
        self._define(prop_kind=one_of("prop_kind", prop_kind, FORWARD))
        super().__init__(*arguments, **keywords)

    def _inputs(self) -> Tensors:
        bias = {"bias": self._bias} if self._bias else {}
        return {"src": self._src, "weights": self._weights, **bias}

    def _outputs(self) -> Tensors:
        return {"dst": self._dst}

    def _attribute_uses(self) -> Collection[str]:
        return EVERY_USE

    def _translate(self, translation: Translation) -> None:
        dtype = self._factor_type(translation, "src", "weights", "dst")
        x, w, y = self._places(translation, dtype, "src", "weights", "dst")
        self._forward(translation, x, w, translation.source("bias") if self._bias else None, y)


class BackwardData(ProductDesc):
    _tensors = ("diff_src_desc", "weights_desc", "diff_dst_desc")

    def _inputs(self) -> Tensors:
        return {"diff_dst": self._dst, "weights": self._weights}

    def _outputs(self) -> Tensors:
        return {"diff_src": self._src}

    def _translate(self, translation: Translation) -> None:
        names = "diff_dst", "weights", "diff_src"
        dtype = self._factor_type(translation, *names)
        self._backward_data(translation, *self._places(translation, dtype, *names))


class BackwardWeights(ProductDesc):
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
        dy, x, dw = self._places(translation, dtype, "diff_dst", "src", "diff_weights")
        db = translation.target("diff_bias", dtype) if self._bias else None
        self._backward_weights(translation, dy, x, dw, db)


def bias_gradient(dy: Place, db: Place) -> Placed:
    others = (0, *range(2, dy.spec.ndim))
    return Placed(Reduce(dy.spec, "sum", others, out=db.spec), [dy], [db])
