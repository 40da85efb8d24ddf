"""Attributes: output scales, post-ops and rounding."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright import post
from tilewright.compat._members import member
from tilewright.compat.mkldnn.copying import Copyable
from tilewright.compat.mkldnn.enums import algorithm, family, post_op_kind, round_mode
from tilewright.compat.mkldnn.errors import OutOfMemory, as_mkldnn_errors, expect
from tilewright.compat.mkldnn.values import finite, one_of
from tilewright.errors import ArgumentError
from tilewright.operations.parameters import integer, is_sequence, show
from tilewright.operations.post_ops import PostOp
from tilewright.planning import saving

MOST_POST_OPS = 4

_FUNCTIONS: Mapping[algorithm, Callable[[float, float], PostOp]] = {
    algorithm.eltwise_relu: lambda alpha, beta: post.relu(alpha),
    algorithm.eltwise_tanh: lambda alpha, beta: post.tanh(),
    algorithm.eltwise_elu: lambda alpha, beta: post.elu(alpha),
    algorithm.eltwise_square: lambda alpha, beta: post.square(),
    algorithm.eltwise_abs: lambda alpha, beta: post.abs(),
    algorithm.eltwise_sqrt: lambda alpha, beta: post.sqrt(rectified=True),
    algorithm.eltwise_linear: post.linear,
    algorithm.eltwise_bounded_relu: lambda alpha, beta: post.bounded_relu(alpha),
    algorithm.eltwise_soft_relu: lambda alpha, beta: post.softplus(),
    algorithm.eltwise_logistic: lambda alpha, beta: post.sigmoid(),
    algorithm.eltwise_exp: lambda alpha, beta: post.exp(),
    algorithm.eltwise_gelu: lambda alpha, beta: post.gelu("tanh"),
}


def function(kind: algorithm, alpha: float, beta: float) -> PostOp:
    return _FUNCTIONS[kind](alpha, beta)


class Entry(NamedTuple):
    """A post-op. A sum has no algorithm."""

    scale: float
    alg: algorithm | None = None
    alpha: float = 0.0
    beta: float = 0.0

    @property
    def kind(self) -> post_op_kind:
        return post_op_kind.sum if self.alg is None else post_op_kind.eltwise


@dataclass(init=False)
class post_ops(Copyable):
    """Up to four steps that follow the output scales."""

    _entries: tuple[Entry, ...] = ()

    def len(self) -> int:
        return len(self._entries)

    __len__ = len

    @as_mkldnn_errors("post_ops.kind")
    def kind(self, index: int) -> post_op_kind:
        return self._entry(index).kind

    @as_mkldnn_errors("post_ops.append_sum")
    def append_sum(self, scale: float = 1.0) -> None:
        """Add `scale` times what the destination held."""
        self._append(Entry(finite("scale", scale)))

    @as_mkldnn_errors("post_ops.append_eltwise")
    def append_eltwise(
        self, scale: float, alg: algorithm | str, alpha: float = 0.0, beta: float = 0.0
    ) -> None:
        """Apply the function, and multiply by `scale`."""
        scale, alg = finite("scale", scale), one_of("alg", alg, family("eltwise"))
        self._append(Entry(scale, alg, finite("alpha", alpha), finite("beta", beta)))

    @as_mkldnn_errors("post_ops.get_params_sum")
    def get_params_sum(self, index: int) -> float:
        """The scale of the sum post-op at an index."""
        return self._entry(index, post_op_kind.sum).scale

    @as_mkldnn_errors("post_ops.get_params_eltwise")
    def get_params_eltwise(self, index: int) -> Entry:
        """The (scale, alg, alpha, beta) of the eltwise post-op at an index."""
        return self._entry(index, post_op_kind.eltwise)

    def _append(self, entry: Entry) -> None:
        if self.len() == MOST_POST_OPS:
            raise OutOfMemory(f"post_ops holds at most {MOST_POST_OPS} entries")
        self._entries += (entry,)

    def _entry(self, index: int, kind: post_op_kind | None = None) -> Entry:
        if integer("index", index, least=0) >= self.len():
            raise ArgumentError(f"index is {index}, but there are {self.len()} entries")
        if kind not in (None, (entry := self._entries[index]).kind):
            raise ArgumentError(f"entry {index} is of kind {entry.kind}, not {kind}")
        return entry

    def __repr__(self) -> str:
        return f"<post_ops: {', '.join(str(e.alg or e.kind) for e in self._entries) or 'none'}>"


@dataclass(init=False)
class primitive_attr(Copyable):
    """A result has its bias added, is scaled, takes the post-ops, and is rounded and saturated."""

    _mask: int = 0
    _scales: tuple[float, ...] = (1.0,)
    _entries: tuple[Entry, ...] = ()
    _round_mode: round_mode = round_mode.round_nearest

    def get_output_scales(self) -> tuple[int, list[float]]:
        """The output scales, as (mask, scales)."""
        return self._mask, list(self._scales)

    @as_mkldnn_errors("primitive_attr.set_output_scales")
    def set_output_scales(self, mask: int, scales: Sequence[float]) -> None:
        """The scales vary along each logical axis n of the result for which `mask` has bit n."""
        mask = integer("mask", mask, least=0)
        if not is_sequence(scales) or not len(scales):
            raise ArgumentError(f"scales must be a list of numbers, got {show(scales)}")
        if not mask and len(scales) != 1:
            raise ArgumentError(
                f"mask 0 takes one scale, got {len(scales)}. For one for each channel, use mask 2."
            )
        self._mask, self._scales = mask, tuple(finite("a scale", scale) for scale in scales)

    def get_post_ops(self) -> post_ops:
        """A copy of the post-ops."""
        ops = post_ops()
        ops._entries = self._entries
        return ops

    @as_mkldnn_errors("primitive_attr.set_post_ops")
    def set_post_ops(self, ops: post_ops) -> None:
        """Set the post-ops to a copy of these."""
        self._entries = expect("ops", ops, post_ops)._entries

    def get_int_output_round_mode(self) -> round_mode:
        return self._round_mode

    @as_mkldnn_errors("primitive_attr.set_int_output_round_mode")
    def set_int_output_round_mode(self, mode: round_mode | str) -> None:
        self._round_mode = member(round_mode, "mode", mode)

    @property
    def _uses(self) -> set[str]:
        """The features that the attributes ask for beyond the defaults."""
        uses = {f"{entry.kind} post-ops" for entry in self._entries}
        if set(self._scales) != {1}:
            uses.add("output scales")
        if self._round_mode is round_mode.round_down:
            uses.add("round_down")
        return uses

    def __repr__(self) -> str:
        return f"<primitive_attr: {', '.join(sorted(self._uses)) or 'defaults'}>"


EVERY_USE = frozenset({"output scales", "sum post-ops", "eltwise post-ops", "round_down"})


def _post_ops_fields(ops: post_ops) -> dict[str, Any]:
    rows = [(e.scale, e.alg.name, e.alpha, e.beta) if e.alg else (e.scale,) for e in ops._entries]
    return {"entries": rows}


def _restored_post_ops(entries: Any) -> post_ops:
    ops = post_ops()
    for row in entries:
        ops.append_sum(*row) if len(row) == 1 else ops.append_eltwise(*row)
    return ops


def _attr_fields(attr: primitive_attr) -> dict[str, Any]:
    scales = {"mask": attr._mask, "scales": attr._scales}
    return scales | {"ops": attr.get_post_ops(), "mode": attr._round_mode.name}


def _restored_attr(mask: Any, scales: Any, ops: Any, mode: Any) -> primitive_attr:
    attr = primitive_attr()
    attr.set_output_scales(mask, scales)
    attr.set_post_ops(ops)
    attr.set_int_output_round_mode(mode)
    return attr


saving.register("mkldnn.post_ops", post_ops, _post_ops_fields, _restored_post_ops)
saving.register("mkldnn.primitive_attr", primitive_attr, _attr_fields, _restored_attr)
