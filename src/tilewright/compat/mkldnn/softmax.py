"""Softmax and its gradient."""

from __future__ import annotations

from typing import Any

from tilewright.compat.mkldnn import descriptors, enums
from tilewright.compat.mkldnn.descriptors import DataDesc, Tensors, require_type
from tilewright.compat.mkldnn.enums import FLOATS, FORWARD
from tilewright.compat.mkldnn.memories import MemoryDesc, as_desc
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.translation import Translation
from tilewright.compat.mkldnn.values import axis_of, one_of
from tilewright.operations.softmax import Softmax, SoftmaxBackward


class SoftmaxDesc(DataDesc):
    softmax_axis: int

    def _define_softmax(self, data_desc: Any, softmax_axis: Any) -> None:
        self._define(data_desc=as_desc("data_desc", data_desc))
        self._define(softmax_axis=axis_of("softmax_axis", softmax_axis, self.data_desc.dims))

    def _problem(self) -> dict[str, Any]:
        return {"dims": self.data_desc.dims, "softmax_axis": self.softmax_axis}


class softmax_forward(primitive):
    """softmax_forward(pd, src, dst). The two may be one memory."""

    class desc(SoftmaxDesc):
        def __init__(
            self, prop_kind: enums.prop_kind | str, data_desc: MemoryDesc, softmax_axis: int
        ) -> None:
            self._define(prop_kind=one_of("prop_kind", prop_kind, FORWARD))
            self._define_softmax(data_desc, softmax_axis)

        def _inputs(self) -> Tensors:
            return {"src": self.data_desc}

        def _outputs(self) -> Tensors:
            return {"dst": self.data_desc}

        def _translate(self, translation: Translation) -> None:
            require_type("src", self.data_desc, FLOATS, "here")
            x, y = translation.source("src"), translation.target("dst")
            translation.compute(Softmax(x.spec, self.softmax_axis, out=y.spec), [x], [y])

    class primitive_desc(descriptors.primitive_desc, of=desc):
        """primitive_desc(desc, [attr,] engine)"""


class softmax_backward(primitive):
    """softmax_backward(pd, dst, diff_dst, diff_src). It reads the forward pass's result."""

    class desc(SoftmaxDesc):
        diff_desc: MemoryDesc

        def __init__(self, diff_desc: MemoryDesc, data_desc: MemoryDesc, softmax_axis: int) -> None:
            self._define_softmax(data_desc, softmax_axis)
            self._define_gradient(diff_desc, "diff_desc")

        def _inputs(self) -> Tensors:
            return {"dst": self.data_desc, "diff_dst": self.diff_desc}

        def _outputs(self) -> Tensors:
            return {"diff_src": self.diff_desc}

        def _translate(self, translation: Translation) -> None:
            dy, y, dx = self._gradient_places(translation, "dst")
            operation = SoftmaxBackward(dy.spec, y.spec, self.softmax_axis, out=dx.spec)
            translation.compute(operation, [dy, y], [dx])

    class primitive_desc(descriptors.primitive_desc, of=desc, hint=softmax_forward.primitive_desc):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""
