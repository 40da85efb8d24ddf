"""PyTorch's side of a case that runs in either direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from benchmarks.harness import Array
from benchmarks.peers import versions


def timed(
    forward: Callable[..., Any], arrays: Sequence[Array], dy: Array, direction: str
) -> Callable[[], Any]:
    """A call of `forward` that records no graph, or just the backward pass through its graph."""
    import torch

    torch.set_num_threads(versions.threads())
    inputs = [torch.from_numpy(array) for array in arrays]
    if direction == "forward":
        return partial(forward, *inputs)
    y = forward(*(tensor.requires_grad_() for tensor in inputs))
    gradient = torch.from_numpy(dy)
    return partial(torch.autograd.grad, y, inputs, gradient, retain_graph=True, allow_unused=True)
