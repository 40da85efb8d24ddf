"""Rewrites. Each takes a graph and gives another that computes the same. Private."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from tilewright.graph.rewrites.avoid_copies import avoid_copies
from tilewright.graph.rewrites.choose_orders import choose_orders
from tilewright.graph.rewrites.delay_dequantize import delay_dequantize
from tilewright.graph.rewrites.expand_composites import expand_composites
from tilewright.graph.rewrites.fold_batch_norm import fold_batch_norm
from tilewright.graph.rewrites.fold_constants import fold_constants
from tilewright.graph.rewrites.fold_pad import fold_pad
from tilewright.graph.rewrites.fold_weights import fold_weights
from tilewright.graph.rewrites.fuse_dynamic_quantization import fuse_dynamic_quantization
from tilewright.graph.rewrites.fuse_post_ops import fuse_post_ops
from tilewright.graph.rewrites.fuse_quantization import fuse_quantization
from tilewright.graph.rewrites.join_in_place import join_in_place
from tilewright.graph.rewrites.lower_arithmetic import lower_arithmetic
from tilewright.graph.rewrites.recognize_activations import recognize_activations
from tilewright.graph.rewrites.recognize_attention import recognize_attention
from tilewright.graph.rewrites.recognize_norms import recognize_norms
from tilewright.graph.rewrites.recognize_views import recognize_views
from tilewright.graph.rewrites.share_repeats import share_repeats
from tilewright.graph.rewrites.tabulate import tabulate
from tilewright.graph.structure import Graph
from tilewright.operations.specs import TensorSpec

Rewrite = Callable[[Graph], Graph]

# These leave layers as a person would write them, so that they can be saved and exported.
FOLDS: Sequence[Rewrite] = (fold_batch_norm, fold_pad)
# These turn them into kernels. An activation that is spelled out can only fuse once it has a name.
LOWERINGS: Sequence[Rewrite] = (
    share_repeats,
    recognize_norms,
    expand_composites,
    recognize_attention,
    recognize_views,
    avoid_copies,
    share_repeats,
    fuse_dynamic_quantization,
    lower_arithmetic,
    recognize_activations,
    fuse_post_ops,
    fold_weights,
    delay_dequantize,
    fuse_quantization,
    expand_composites,  # those whose shapes became known on the way, as guards fixed a size
)


def simplify(graph: Graph, shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """Fold what can be folded. Given the inputs' shapes, it infers all others that it can."""
    return _apply(FOLDS, fold_constants(graph, shapes))


def optimize(graph: Graph, inputs: Mapping[str, TensorSpec]) -> Graph:
    """The graph that runs, on inputs that lie as given. Its specs hold memory orders."""
    simple = simplify(graph, {name: spec.shape for name, spec in inputs.items()})
    ordered = choose_orders(tabulate(_apply(LOWERINGS, simple)), inputs)
    fused = fuse_post_ops(ordered, is_ordered=True)  # its copies can take post-ops too
    return join_in_place(fused)


def _apply(rewrites: Sequence[Rewrite], graph: Graph) -> Graph:
    return reduce(lambda result, rewrite: rewrite(result), rewrites, graph)
