"""Local response normalization and its gradient, as pooling and post-ops.

dst = src * base ** -beta, where base = k + alpha * the mean square of a window of src.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tilewright import post
from tilewright.compat.mkldnn import descriptors, enums
from tilewright.compat.mkldnn.descriptors import DataDesc, State, Tensors, require_type
from tilewright.compat.mkldnn.enums import FLOATS, FORWARD, family
from tilewright.compat.mkldnn.memories import MemoryDesc, as_desc
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.translation import Place, Placed, Translation, copying, on_specs
from tilewright.compat.mkldnn.values import finite, one_of
from tilewright.errors import ShapeError
from tilewright.operations.elements import FLOAT32
from tilewright.operations.parameters import integer
from tilewright.operations.pooling import Pool
from tilewright.operations.post_ops import PostOp, operands
from tilewright.operations.specs import Shape, dense


class LrnDesc(DataDesc):
    """The workspace holds the base, in f32."""

    algorithm: enums.algorithm
    local_size: int
    alpha: float
    beta: float
    k: float

    def _define_lrn(self, algorithm: Any, data_desc: Any, local_size: Any, **numbers: Any) -> None:
        self._define(
            algorithm=one_of("algorithm", algorithm, family("lrn")),
            data_desc=as_desc("data_desc", data_desc),
            local_size=integer("local_size", local_size, least=1),
            **{name: finite(name, number) for name, number in numbers.items()},
        )
        if self.data_desc.ndims != 4:
            raise ShapeError(f"the data must have dims (N, C, H, W), got {self.data_desc.dims}")

    def _problem(self) -> dict[str, Any]:
        names = "algorithm", "local_size", "alpha", "beta", "k"
        return {"dims": self.data_desc.dims} | {name: getattr(self, name) for name in names}

    def _workspace(self) -> Tensors:
        return {"workspace": MemoryDesc(self.data_desc.dims, "f32", "any")}

    @property
    def _along(self) -> Shape:
        return (1,) if self.algorithm is enums.algorithm.lrn_across_channels else (2, 3)

    @property
    def _weight(self) -> float:
        """The factor of each square in the base."""
        return float(self.alpha / self.local_size ** len(self._along))

    @property
    def _reach(self) -> Shape:
        """How far a window extends to either side along each axis. An even size is rounded down."""
        most = [(self.local_size - 1) // 2 * (axis in self._along) for axis in range(4)]
        return tuple(map(min, most, self.data_desc.dims))

    def _pooling(self, kind: str, x: Place, y: Place, *post_ops: PostOp) -> Placed:
        """Pooling over the window of each element, with C as one of three spatial axes."""
        space = [axis for axis in x.spec.order if axis]
        axes, padding = [(0,), (), *((axis,) for axis in space)], [self._reach[a] for a in space]
        if not x.spec.size:  # pooling takes an empty batch, but no empty plane
            axes, padding = [(0, 1, 2, 3), (), ()], [0]
        x, y = x.regrouped(axes), y.regrouped(axes)
        arrays = {name: place.regrouped(axes) for name, place in operands(post_ops).items()}
        operation = Pool(
            x.spec,
            kind,
            [2 * reach + 1 for reach in padding],
            stride=1,
            padding=padding,
            divisor="kernel",
            l2="sum",
            post_ops=on_specs(post_ops, arrays),
            out=y.spec,
        )
        return Placed(operation, [x, *arrays.values()], [y])

    def _base(self, x: Place, base: Place) -> Placed:
        return self._pooling("l2", x, base, post.square(), post.linear(self._weight, self.k))

    def _power(self, base: Place) -> list[PostOp]:
        """The post-ops that raise the base to -beta. For the usual beta, roots are quicker."""
        if self.beta == 0.75:
            return [post.sqrt(), post.multiply(base), post.reciprocal(), post.sqrt()]
        return [post.power(-self.beta)]


class lrn_forward(primitive):
    """lrn_forward(pd, src, [workspace,] dst). Training has a workspace, which comes before dst."""

    class desc(LrnDesc):
        prop_kind: enums.prop_kind

        def __init__(
            self,
            prop_kind: enums.prop_kind | str,
            algorithm: enums.algorithm | str,
            data_desc: MemoryDesc,
            local_size: int,
            alpha: float,
            beta: float,
            k: float = 1.0,
        ) -> None:
            self._define(prop_kind=one_of("prop_kind", prop_kind, FORWARD))
            self._define_lrn(algorithm, data_desc, local_size, alpha=alpha, beta=beta, k=k)

        def _inputs(self) -> Tensors:
            return {"src": self.data_desc}

        def _outputs(self) -> Tensors:
            is_training = self.prop_kind is enums.prop_kind.forward_training
            return {"dst": self.data_desc, **(self._workspace() if is_training else {})}

        def _translate(self, translation: Translation) -> None:
            require_type("src", self.data_desc, FLOATS, "here")
            x, y = translation.source("src", FLOAT32), translation.target("dst")
            is_kept = "workspace" in translation.tensors
            base = (
                translation.target("workspace") if is_kept else translation.temporary(dense(x.spec))
            )
            translation.add(self._base(x, base), is_main=True)
            translation.add(copying(base, y, *self._power(base), post.multiply(x)))

    class primitive_desc(descriptors.primitive_desc, of=desc):
        """primitive_desc(desc, [attr,] engine)"""

    def _signature(self, state: State, count: int) -> tuple[Translation, Mapping[str, MemoryDesc]]:
        tensors = dict(state.translation.tensors)
        tensors["dst"] = tensors.pop("dst")
        return state.translation, tensors


class lrn_backward(primitive):
    """lrn_backward(pd, src, diff_dst, [workspace,] diff_src). The workspace only saves time."""

    class desc(LrnDesc):
        _needs_workspace = False

        def __init__(
            self,
            algorithm: enums.algorithm | str,
            data_desc: MemoryDesc,
            diff_data_desc: MemoryDesc,
            local_size: int,
            alpha: float,
            beta: float,
            k: float = 1.0,
        ) -> None:
            self._define_lrn(algorithm, data_desc, local_size, alpha=alpha, beta=beta, k=k)
            self._define_gradient(diff_data_desc)

        def _inputs(self) -> Tensors:
            return {"src": self.data_desc, "diff_dst": self.diff_data_desc, **self._workspace()}

        def _outputs(self) -> Tensors:
            return {"diff_src": self.diff_data_desc}

        def _translate(self, translation: Translation) -> None:
            dy, x, dx = self._gradient_places(translation, dtype=FLOAT32)
            direct, shared = (translation.temporary(dense(x.spec)) for _ in range(2))
            if "workspace" in translation.tensors:
                base = translation.source("workspace")
            else:
                translation.add(self._base(x, base := translation.temporary(dense(x.spec))))
            # Each element has a gradient through its own result, and one through each base near it.
            translation.add(copying(base, direct, *self._power(base), post.multiply(dy)))
            translation.add(copying(direct, shared, post.multiply(x), post.divide(base)))
            taps = math.prod(2 * reach + 1 for reach in self._reach)
            factor = post.linear(-2 * self.beta * self._weight * taps)
            total = self._pooling("average", shared, dx, factor, post.multiply(x), post.add(direct))
            translation.add(total, is_main=True)

    class primitive_desc(descriptors.primitive_desc, of=desc, hint=lrn_forward.primitive_desc):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""

    def _signature(self, state: State, count: int) -> tuple[Translation, Mapping[str, MemoryDesc]]:
        tensors = dict(state.translation.tensors)
        if count != len(tensors) - 1:
            return state.translation, tensors
        del tensors["workspace"]
        state.desc._translate(translation := Translation(tensors, state.attr))
        return translation, tensors
