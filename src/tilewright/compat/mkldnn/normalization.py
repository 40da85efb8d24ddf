"""Batch normalization and its gradient."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tilewright import post
from tilewright.compat._members import member
from tilewright.compat.mkldnn import descriptors, enums
from tilewright.compat.mkldnn.descriptors import DataDesc, Tensors, require_type
from tilewright.compat.mkldnn.enums import FLOATS, FORWARD, data_type
from tilewright.compat.mkldnn.enums import batch_normalization_flag as Flag
from tilewright.compat.mkldnn.memories import MemoryDesc, as_desc
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.translation import Place, Translation, copying, spec_or_none
from tilewright.compat.mkldnn.values import finite, one_of
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.specs import TensorSpec

_BACKWARD = (enums.prop_kind.backward, enums.prop_kind.backward_data)


class NormalizationDesc(DataDesc):
    """With `fuse_bn_relu`, the workspace holds the shift, from which the mask is found again."""

    prop_kind: enums.prop_kind
    epsilon: float
    flags: Flag

    def _define_normalization(self, data_desc: Any, epsilon: Any, flags: Any) -> None:
        self._define(
            data_desc=as_desc("data_desc", data_desc),
            epsilon=finite("epsilon", epsilon),
            flags=member(Flag, "flags", flags),
        )
        if self.epsilon < 0:
            raise ArgumentError(f"epsilon cannot be negative, got {epsilon}")
        if not 2 <= self.data_desc.ndims <= 5:
            raise ShapeError(f"the data must have 2 to 5 dims, got {self.data_desc.dims}")

    def _vectors(self, *names: str) -> Tensors:
        return dict.fromkeys(names, MemoryDesc(self.data_desc.dims[1:2], "f32", "x"))

    def _weights(self, name: str = "weights") -> Tensors:
        weights = MemoryDesc((2, self.data_desc.dims[1]), "f32", "nc")
        return {name: weights} if Flag.use_scale_shift in self.flags else {}

    def _workspace(self) -> Tensors:
        return self._vectors("workspace") if Flag.fuse_bn_relu in self.flags else {}

    def _problem(self) -> dict[str, Any]:
        return {"dims": self.data_desc.dims, "epsilon": self.epsilon}

    def _scale_and_shift(self, translation: Translation) -> tuple[Place, Place] | tuple[None, None]:
        if "weights" not in translation.tensors:
            return None, None
        weights = translation.source("weights")
        return weights.row(0), weights.row(1)

    def _spare(self, translation: Translation) -> Place:
        """Zeros, one for each channel, and room for a result that nobody asked for."""
        return translation.temporary(TensorSpec(self.data_desc.dims[1:2]))


class batch_normalization_forward(primitive):
    """batch_normalization_forward(pd, src, [mean, variance,] [weights,] dst,
    [mean, variance,] [workspace])

    The statistics are read with `use_global_stats`, and else written in training. The weights
    are the scale and then the shift. Training with `fuse_bn_relu` has a workspace.
    """

    class desc(NormalizationDesc):
        def __init__(
            self,
            prop_kind: enums.prop_kind | str,
            data_desc: MemoryDesc,
            epsilon: float,
            flags: int = 0,
        ) -> None:
            self._define(prop_kind=one_of("prop_kind", prop_kind, FORWARD))
            self._define_normalization(data_desc, epsilon, flags)

        @property
        def _reads_statistics(self) -> bool:
            return Flag.use_global_stats in self.flags

        def _inputs(self) -> Tensors:
            given = self._vectors("mean", "variance") if self._reads_statistics else {}
            return {"src": self.data_desc, **given, **self._weights()}

        def _outputs(self) -> Tensors:
            if self.prop_kind is enums.prop_kind.forward_inference:
                return {"dst": self.data_desc}
            found = {} if self._reads_statistics else self._vectors("mean", "variance")
            return {"dst": self.data_desc, **found, **self._workspace()}

        def _attribute_uses(self) -> Collection[str]:
            return ("eltwise post-ops", "round_down")

        def _translate(self, translation: Translation) -> None:
            require_type("src", self.data_desc, (*FLOATS, data_type.s8), "here")
            x, y, outputs = translation.source("src"), translation.target("dst"), self._outputs()
            scale, shift = self._scale_and_shift(translation)
            names = "mean", "variance"
            given = {n: translation.source(n) if self._reads_statistics else None for n in names}
            found = [
                translation.target(n) if n in outputs else self._spare(translation) for n in names
            ]
            if "workspace" in outputs:
                kept = shift or self._spare(translation)
                translation.add(copying(kept, translation.target("workspace")))
            keywords, vectors = translation.finishing(y), {"scale": scale, "shift": shift, **given}
            if Flag.fuse_bn_relu in self.flags:
                keywords["post_ops"].insert(0, post.relu())
            keywords |= {name: spec_or_none(place) for name, place in vectors.items()}
            out = tuple(place.spec for place in (y, *found))
            operation = BatchNorm(x.spec, epsilon=self.epsilon, out=out, **keywords)
            translation.compute(operation, [x, *vectors.values()], [y, *found])

    class primitive_desc(descriptors.primitive_desc, of=desc):
        """primitive_desc(desc, [attr,] engine)"""


class batch_normalization_backward(primitive):
    """batch_normalization_backward(pd, src, mean, variance, diff_dst, [weights,] [workspace,]
    diff_src, [diff_weights]). With `prop_kind.backward_data` there are no diff_weights.
    """

    class desc(NormalizationDesc):
        def __init__(
            self,
            prop_kind: enums.prop_kind | str,
            diff_data_desc: MemoryDesc,
            data_desc: MemoryDesc,
            epsilon: float,
            flags: int = 0,
        ) -> None:
            self._define(prop_kind=one_of("prop_kind", prop_kind, _BACKWARD))
            self._define_normalization(data_desc, epsilon, flags)
            self._define_gradient(diff_data_desc)

        def _inputs(self) -> Tensors:
            forward = {"src": self.data_desc, **self._vectors("mean", "variance")}
            return forward | {"diff_dst": self.diff_data_desc} | self._weights() | self._workspace()

        def _outputs(self) -> Tensors:
            has_weights = self.prop_kind is enums.prop_kind.backward
            weights = self._weights("diff_weights") if has_weights else {}
            return {"diff_src": self.diff_data_desc, **weights}

        def _translate(self, translation: Translation) -> None:
            dy, x, dx = self._gradient_places(translation)
            is_fused = Flag.fuse_bn_relu in self.flags
            vectors = {
                "mean": translation.source("mean"),
                "variance": translation.source("variance"),
                "scale": self._scale_and_shift(translation)[0],
                "shift": translation.source("workspace") if is_fused else None,
            }
            if "diff_weights" in translation.tensors:
                sums = list(map(translation.target("diff_weights").row, (0, 1)))
            else:
                sums = [self._spare(translation), self._spare(translation)]
            specs: dict[str, Any] = {name: spec_or_none(place) for name, place in vectors.items()}
            operation = BatchNormBackward(
                dy.spec,
                x.spec,
                training=Flag.use_global_stats not in self.flags,
                epsilon=self.epsilon,
                post_ops=post.relu() if is_fused else (),
                out=tuple(place.spec for place in (dx, *sums)),
                **specs,
            )
            translation.compute(operation, [dy, x, *vectors.values()], [dx, *sums])

    class primitive_desc(
        descriptors.primitive_desc, of=desc, hint=batch_normalization_forward.primitive_desc
    ):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""
