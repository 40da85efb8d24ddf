"""Post-ops on their own."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.intake import Array
from tilewright.reference.post_ops import apply_post_ops, post_ops_gradient


def forward(operation: Elementwise, inputs: Mapping[str, Array]) -> list[Array]:
    return [apply_post_ops(inputs["x"], operation.post_ops, inputs)]


def backward(operation: ElementwiseBackward, inputs: Mapping[str, Array]) -> list[Array]:
    return [post_ops_gradient(inputs["dy"], inputs["x"], operation.post_ops, inputs)]
