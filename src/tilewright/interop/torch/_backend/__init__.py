"""The backend "tilewright" of `torch.compile`.

Dynamo's graph  ->  joint graph  ->  forward and backward graphs  ->  networks and the rest
  our operators       `training`       AOTAutograd's partition          `lowering`, `segments`
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from tilewright.errors import ArgumentError
from tilewright.graph.algorithms import preferring
from tilewright.interop.torch._backend import freezing, segments, training
from tilewright.interop.torch._ops.convolution import as_algorithm
from tilewright.interop.torch._serving.modes import TRACED, Tracing
from tilewright.operations.parameters import choice, flag
from tilewright.planning.lookup import CPU
from tilewright.runtime.engine import Engine


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile a graph of Dynamo's. The options are "freeze" and "algorithm"."""
    label, options = "torch.compile with backend='tilewright'", options or {}
    if mode not in (None, "default"):
        raise ArgumentError(f"{label} has no mode {mode!r}: that is for Inductor")
    for name in options:
        choice(f"{label}: an option", name, ("freeze", "algorithm"))
    is_frozen = flag(f"{label}: freeze", options.get("freeze", False))
    engine = preferring(CPU, as_algorithm(label, options.get("algorithm", "auto")))
    _serve_calls(module)
    compiler = aot_autograd(
        partition_fn=training.partition,
        fw_compiler=partial(_compile_pass, engine),
        inference_compiler=partial(_compile_frozen if is_frozen else _compile_inference, engine),
    )
    compiled: Callable[..., Any] = compiler(module, examples)
    return compiled


def _serve_calls(module: fx.GraphModule) -> None:
    """Have AOTAutograd trace our operators, and so their gradients, for the calls that we serve."""

    def served(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]
            if has_free_unbacked_symbols(tensors):  # its sizes depend on values
                return function(*arguments, **keywords)
            return Tracing("auto").__torch_function__(function, (), arguments, keywords)

        return call

    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                if node.op == "call_function" and node.target in TRACED:
                    node.target = served(node.target)
            part.recompile()


def _compile_pass(engine: Engine, module: fx.GraphModule, _: Any) -> Callable[..., Any]:
    return _boxed(segments.assemble(module, engine))


def _compile_inference(engine: Engine, module: fx.GraphModule, _: Any) -> Callable[..., Any]:
    segments.classify(module.graph)
    return _boxed(segments.assemble(module, engine))


def _compile_frozen(engine: Engine, module: fx.GraphModule, _: Any) -> Callable[..., Any]:
    about = torch._guards.TracingContext.get().fw_metadata
    weights = set(about.static_input_indices) - set(about.mutated_inp_runtime_indices)
    return _boxed(freezing.Frozen(module, engine, sorted(weights)))


def _boxed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as AOTAutograd calls it, with its arguments in one list."""

    def run(arguments: list[Any]) -> Any:
        with torch._C._DisableAutocast():  # the graph has its casts
            return function(*arguments)

    vars(run)["_boxed_call"] = True
    return run
