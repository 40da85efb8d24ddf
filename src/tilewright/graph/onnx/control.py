"""Converters for If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.control import If, Subgraph
from tilewright.graph.importing import Late
from tilewright.graph.layers.base import as_results
from tilewright.graph.loops import Loop, Scan
from tilewright.graph.onnx.call import Call, Converter
from tilewright.graph.onnx.messages import proto
from tilewright.graph.onnx.tensors import element_type
from tilewright.graph.structure import Node


def _if(call: Call) -> Any:
    then, otherwise = (
        call.scope.subgraph(call.attribute(name), []) for name in ("then_branch", "else_branch")
    )
    if len(then.outputs) != len(otherwise.outputs):
        raise FormatError(f"its branches give {len(then.outputs)} and {len(otherwise.outputs)}")
    captured = then.inputs | otherwise.inputs
    for branch in (then, otherwise):
        branch.inputs = dict(captured)
        branch._tensors.update(captured)
    fields: dict[str, Any] = {"then": then, "otherwise": otherwise, "condition": Late(call[0])}
    return _typed(call, then, call.emit(If, *captured, results=_results(call, then), **fields))


def _loop(call: Call) -> Any:
    source = call.attribute("body")
    most = call.optional(0) or call.constant(np.int64(np.iinfo(np.int64).max))
    condition = call.optional(1) or call.constant(np.True_)
    inputs = [most, condition, *(call[i] for i in range(2, len(call.inputs)))]
    step, states = call.scope.subgraph(source, inputs), len(inputs) - 2
    results = call.emit(
        Loop,
        *inputs,
        *list(step.inputs)[len(inputs) :],
        results=_results(call, step, states, unseen=1),
        step=step,
        states=states,
        declared=[_declared(value) for value in source.output[1 + states :]],
        ranks=[len(value.type.tensor_type.shape.dim) for value in source.input[:2]],
    )
    return _typed(call, step, results)


def _scan(call: Call) -> Any:
    source, is_batched = call.attribute("body"), call.opset < 9
    if is_batched and call.optional(0):
        raise UnsupportedError("sequence_lens")
    inputs = [call[i] for i in range(is_batched, len(call.inputs))]
    if not 1 <= (scanned := call.attribute("num_scan_inputs")) <= len(inputs):
        raise FormatError(f"it scans {scanned} of {len(inputs)} inputs")
    step, states = call.scope.subgraph(source, inputs), len(inputs) - scanned
    count, stacked = _results(call, step, states), source.output[states:]
    fields = {
        "step": step,
        "states": states,
        "declared": [_declared(value) for value in stacked],
        "input_axes": _each(call, "scan_input_axes", scanned),
        "input_reversed": _each(
            call, "directions" if is_batched else "scan_input_directions", scanned
        ),
        "output_axes": _each(call, "scan_output_axes", len(stacked)),
        "output_reversed": _each(call, "scan_output_directions", len(stacked)),
    }
    if is_batched:  # a scan along the batch, of scans along the next axis
        fields = {
            "step": _only(call.label, Scan(**fields), count),
            "declared": [None] * count,
            **dict.fromkeys(("input_axes", "input_reversed"), (0,) * len(inputs)),
            **dict.fromkeys(("output_axes", "output_reversed"), (0,) * count),
        }
    captured = list(step.inputs)[len(inputs) :]
    return _typed(call, step, call.emit(Scan, *inputs, *captured, results=count, **fields))


def _only(label: str, scan: Scan, results: int) -> Subgraph:
    """A subgraph that is one scan."""
    graph = Subgraph()
    inputs = tuple(graph.input(name, None) for name in scan.step.inputs)
    outputs = tuple(graph._fresh(label) for _ in range(results))
    graph._append(Node(label, scan, inputs, outputs))
    graph.outputs = {name: name for name in outputs}
    return graph


def _each(call: Call, name: str, count: int) -> Sequence[int]:
    values: Sequence[int] = call.attribute(name, [0] * count)
    if len(values) != count:
        raise FormatError(f"{name} has {len(values)} entries, not {count}")
    return values


def _results(call: Call, body: Subgraph, states: int = 0, unseen: int = 0) -> int:
    """The number of a layer's results: its subgraph's outputs, but for the first `unseen`."""
    count = len(body.outputs) - unseen
    if count < (least := max(call.results, states)):
        raise FormatError(f"its subgraph has {len(body.outputs)} outputs, not {least + unseen}")
    return count


def _typed(call: Call, body: Subgraph, results: Any) -> Any:
    """The results, noted to have the element types of the subgraph's last outputs."""
    for result, output in zip(
        reversed(as_results(results)), reversed(body.outputs.values()), strict=False
    ):
        call.scope.types.equate(result, body, output)
    return results


def _declared(value: proto.ValueInfoProto) -> tuple[str, list[int]] | None:
    """The type and shape that a file gives an output, with 0 for each size that may vary."""
    tensor = value.type.tensor_type
    with suppress(UnsupportedError):
        return element_type(tensor.elem_type).name, [max(n.dim_value, 0) for n in tensor.shape.dim]
    return None


OPERATORS: Mapping[str, Converter] = {"If": _if, "Loop": _loop, "Scan": _scan}
