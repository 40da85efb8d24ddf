"""Pooling and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.compat.mkldnn import descriptors, enums
from tilewright.compat.mkldnn.descriptors import Tensors, require_type
from tilewright.compat.mkldnn.enums import FLOATS, FORWARD, family
from tilewright.compat.mkldnn.memories import MemoryDesc, as_desc
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.compat.mkldnn.translation import Place, Translation, spec_or_none
from tilewright.compat.mkldnn.values import one_of
from tilewright.compat.mkldnn.windows import WindowDesc
from tilewright.compat.mkldnn.workspaces import Maxima, Windows
from tilewright.errors import ArgumentError
from tilewright.operations.intake import Array
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.runtime.residence import recall

_INDICES = "indices"


class PoolingDesc(WindowDesc):
    algorithm: enums.algorithm
    kernel: Shape

    def _define_pooling(self, algorithm: Any, strides: Any, kernel: Any, *padding: Any) -> None:
        self._define(algorithm=one_of("algorithm", algorithm, family("pooling")))
        self._define_window(strides, *padding)
        self._define(kernel=self._per_axis("kernel", kernel, 1))
        self._check_channels(self._src.dims[1])
        self._check_windows(" The strides come before the kernel.")
        axes = zip(self.padding_l, self.padding_r, self.kernel, strict=True)
        may_be_empty = any(max(left, right) >= taps for left, right, taps in axes)
        if may_be_empty and self.algorithm is enums.algorithm.pooling_avg_exclude_padding:
            raise ArgumentError(
                f"{self.algorithm} needs less padding than the kernel {self.kernel}, "
                f"got {self.padding_l} and {self.padding_r}"
            )

    @property
    def _spans(self) -> Shape:
        return self.kernel

    @property
    def _is_max(self) -> bool:
        return self.algorithm is enums.algorithm.pooling_max

    @property
    def _windows(self) -> Windows:
        return Windows(self._src.dims[2:], self.kernel, self.strides, self.padding_l)

    def _workspace(self) -> Tensors:
        workspace = MemoryDesc(self._dst.dims, self._windows.index_type, "any")
        return {"workspace": workspace} if self._is_max else {}

    def _problem(self) -> dict[str, Any]:
        return super()._problem() | {"kernel": self.kernel, "algorithm": self.algorithm}

    def _indices(self, translation: Translation) -> Place | None:
        if (workspace := translation.tensors.get("workspace")) is None:
            return None
        spec = TensorSpec(workspace.dims, "int64", workspace._layout.order)
        return translation.temporary(spec, _INDICES)

    def _options(self) -> dict[str, Any]:
        counts_padding = self.algorithm is enums.algorithm.pooling_avg_include_padding
        return {
            "kind": "max" if self._is_max else "average",
            "size": self.kernel,
            "stride": self.strides,
            "padding": self._pads,
            "convention": "onednn",
            "divisor": "kernel" if counts_padding else None,
        }


class pooling_forward(primitive):
    """pooling_forward(pd, src, dst, [workspace]). Training with `pooling_max` has a workspace."""

    class desc(PoolingDesc):
        prop_kind: enums.prop_kind

        def __init__(
            self,
            prop_kind: enums.prop_kind | str,
            algorithm: enums.algorithm | str,
            src_desc: MemoryDesc,
            dst_desc: MemoryDesc,
            strides: Sequence[int],
            kernel: Sequence[int],
            padding_l: Sequence[int],
            padding_r: Sequence[int] | None = None,
            padding_kind: enums.padding_kind | str = "zero",
        ) -> None:
            self._define(
                prop_kind=one_of("prop_kind", prop_kind, FORWARD),
                src_desc=as_desc("src_desc", src_desc),
                dst_desc=as_desc("dst_desc", dst_desc),
            )
            self._define_pooling(algorithm, strides, kernel, padding_l, padding_r, padding_kind)

        def _inputs(self) -> Tensors:
            return {"src": self._src}

        def _outputs(self) -> Tensors:
            is_training = self.prop_kind is enums.prop_kind.forward_training
            return {"dst": self._dst, **(self._workspace() if is_training else {})}

        def _translate(self, translation: Translation) -> None:
            require_type("dst", self._dst, [self._src.data_type], "like src")
            x, y, indices = (
                translation.source("src"),
                translation.target("dst"),
                self._indices(translation),
            )
            # A maximum of plain integers is exact however wide they are.
            source, result = (
                place.spec._changed(quantization=None) if self._is_max else place.spec
                for place in (x, y)
            )
            out = (result, indices.spec) if indices else result
            operation = Pool(source, return_indices=bool(indices), out=out, **self._options())
            translation.compute(operation, [x], [y, indices])

    class primitive_desc(descriptors.primitive_desc, of=desc):
        """primitive_desc(desc, [attr,] engine)"""

    _desc: desc

    def _written(self, name: str) -> None:
        found = None
        if name == "workspace":
            indices = self._translation.main.outputs[1].view(self._own)
            found = Maxima(self._desc._windows, self._own[_INDICES], indices)
        self._memories[name]._written(found)


class pooling_backward(primitive):
    """pooling_backward(pd, diff_dst, [workspace,] diff_src)"""

    class desc(PoolingDesc):
        def __init__(
            self,
            algorithm: enums.algorithm | str,
            diff_src_desc: MemoryDesc,
            diff_dst_desc: MemoryDesc,
            strides: Sequence[int],
            kernel: Sequence[int],
            padding_l: Sequence[int],
            padding_r: Sequence[int] | None = None,
            padding_kind: enums.padding_kind | str = "zero",
        ) -> None:
            self._define(
                diff_src_desc=as_desc("diff_src_desc", diff_src_desc),
                diff_dst_desc=as_desc("diff_dst_desc", diff_dst_desc),
            )
            self._define_pooling(algorithm, strides, kernel, padding_l, padding_r, padding_kind)

        def _inputs(self) -> Tensors:
            return {"diff_dst": self._dst, **self._workspace()}

        def _outputs(self) -> Tensors:
            return {"diff_src": self._src}

        def _translate(self, translation: Translation) -> None:
            require_type("diff_dst", self._dst, FLOATS, "in a gradient")
            require_type("diff_src", self._src, [self._dst.data_type], "like diff_dst")
            dy, dx = translation.source("diff_dst"), translation.target("diff_src")
            indices = self._indices(translation)
            operation = PoolBackward(
                dy.spec,
                dx.spec.shape,
                indices=spec_or_none(indices),
                out=dx.spec,
                **self._options(),
            )
            translation.compute(operation, [dy, indices], [dx])

    class primitive_desc(descriptors.primitive_desc, of=desc, hint=pooling_forward.primitive_desc):
        """primitive_desc(desc, [attr,] engine, hint_fwd_pd)"""

    _desc: desc

    def _buffers(self) -> dict[str, Array]:
        buffers = super()._buffers()
        if (workspace := self._memories.get("workspace")) is None:
            return buffers
        found, windows = workspace._deferred, self._desc._windows
        if isinstance(found, Maxima) and found.windows == windows:
            return buffers | {_INDICES: found.buffer}
        workspace._bring_to_host()
        stored = workspace._logical(workspace._present("workspace"))
        recall(self._own[_INDICES])
        self._translation.main.inputs[1].view(self._own)[...] = windows.to_planes(stored)
        return buffers | {_INDICES: self._own[_INDICES]}
