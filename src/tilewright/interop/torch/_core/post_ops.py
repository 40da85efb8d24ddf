"""Post-ops as operators take them: the kinds in one text, and their numbers in one list."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from tilewright.errors import UnsupportedError
from tilewright.graph.layers.base import Step
from tilewright.operations.parameters import choice
from tilewright.operations.post_ops import KINDS, PostOps, as_post_ops


def encode_post_ops(name: str, post_ops: PostOps) -> tuple[str, list[float]]:
    steps = as_post_ops(name, post_ops)
    for step in steps:
        if step.operand is not None:
            raise UnsupportedError(
                f"{name}: on tensors, a post-op cannot take an array, as {step.kind!r} does. "
                "Use PyTorch's own operator for that step."
            )
    return " ".join([step.kind for step in steps]), [n for step in steps for n in step.numbers]


def decode_post_ops(kinds: str, numbers: Sequence[float]) -> tuple[Step, ...]:
    rest, names = iter(numbers), [choice("a post-op", kind, KINDS) for kind in kinds.split()]
    return tuple((kind, tuple(islice(rest, len(KINDS[kind])))) for kind in names)
