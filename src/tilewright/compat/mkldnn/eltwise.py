"""Activation functions and their gradients."""

from __future__ import annotations

from typing import Any

from tilewright.compat.mkldnn import descriptors, enums
from tilewright.compat.mkldnn.attributes import function
from tilewright.compat.mkldnn.descriptors import DataDesc, Tensors
from tilewright.compat.mkldnn.enums import FORWARD, family
from tilewright.compat.mkldnn.memories import MemoryDesc, as_desc
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.translation import Translation, converting
from tilewright.compat.mkldnn.values import finite, one_of
from tilewright.operations.elementwise import ElementwiseBackward
from tilewright.operations.post_ops import PostOp


class EltwiseDesc(DataDesc):
    algorithm: enums.algorithm
    alpha: float
    beta: float

    def _define_function(self, algorithm: Any, data_desc: Any, alpha: Any, beta: Any) -> None:
        self._define(
            algorithm=one_of("algorithm", algorithm, family("eltwise")),
            data_desc=as_desc("data_desc", data_desc),
            alpha=finite("alpha", alpha),
            beta=finite("beta", beta),
        )

    @property
    def _function(self) -> PostOp:
        return function(self.algorithm, self.alpha, self.beta)

    def _problem(self) -> dict[str, Any]:
        return {"dims": self.data_desc.dims, "algorithm": self.algorithm}


class eltwise_forward(primitive):
    """eltwise_forward(pd, src, dst). The two may be one memory."""

    class desc(EltwiseDesc):
        def __init__(
            self,
            prop_kind: enums.prop_kind | str,
            algorithm: enums.algorithm | str,
            data_desc: MemoryDesc,
            alpha: float = 0.0,
            beta: float = 0.0,
        ) -> None:
            self._define(prop_kind=one_of("prop_kind", prop_kind, FORWARD))
            self._define_function(algorithm, data_desc, alpha, beta)

        def _inputs(self) -> Tensors:
            return {"src": self.data_desc}

        def _outputs(self) -> Tensors:
            return {"dst": self.data_desc}

        def _translate(self, translation: Translation) -> None:
            x, y = translation.source("src"), translation.target("dst")
            translation.compute(converting(x, y, post_ops=self._function), [x], [y])

    class primitive_desc(descriptors.primitive_desc, of=desc):
        """primitive_desc(desc, [attr,] engine)"""


class eltwise_backward(primitive):
    """eltwise_backward(pd, src, diff_dst, diff_src)"""

    class desc(EltwiseDesc):
        def __init__(
            self,
            algorithm: enums.algorithm | str,
            diff_data_desc: MemoryDesc,
            data_desc: MemoryDesc,
            alpha: float = 0.0,
            beta: float = 0.0,
        ) -> None:
            self._define_function(algorithm, data_desc, alpha, beta)
            self._define_gradient(diff_data_desc)

        def _inputs(self) -> Tensors:
            return {"src": self.data_desc, "diff_dst": self.diff_data_desc}

        def _outputs(self) -> Tensors:
            return {"diff_src": self.diff_data_desc}

        def _translate(self, translation: Translation) -> None:
            dy, x, dx = self._gradient_places(translation)
            operation = ElementwiseBackward(dy.spec, x.spec, self._function, out=dx.spec)
            translation.compute(operation, [dy, x], [dx])

    class primitive_desc(descriptors.primitive_desc, of=desc, hint=eltwise_forward.primitive_desc):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""
