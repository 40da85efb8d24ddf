"""Optimised networks in Graphviz's language, laid out as Arm NN's are."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilewright.compat.armnn.descriptors import Convolution2dDescriptor, StringifyLayerParameters
from tilewright.compat.armnn.enums import DataLayout
from tilewright.compat.armnn.steps import Step

_SPECIAL_IN_A_RECORD = re.compile(r'[\\"{}|<>]')


def as_dot(steps: Sequence[Step]) -> str:
    by_key = {
        key: (step, info)
        for step in steps
        for key, info in zip(step.keys, step.outputs, strict=True)
    }
    lines = ['node [shape="record"]', 'edge [fontsize=8 fontcolor="blue" fontname="arial-bold"]']
    for step in steps:
        rows = "".join(f"{key} : {_escaped(text)}\\l" for key, text in _parameters(step).items())
        lines.append(f'{step.guid} [label="{{{step.type}|{rows}}}"]')
    for step in steps:
        for source, info in (by_key[key] for key in step.sources):
            sizes = ",".join(map(str, info.GetShape()))
            lines.append(f"{source.guid} -> {step.guid} [label=< [{sizes}] >]")
    return "digraph Optimized {\n" + "".join(f"    {line};\n" for line in lines) + "}\n"


def _parameters(step: Step) -> dict[str, str]:
    parameters = {}
    if isinstance(step.descriptor, Convolution2dDescriptor):
        filters, *rest = step.inputs[1].GetShape()
        height, width = rest[1:] if step.descriptor.m_DataLayout == DataLayout.NCHW else rest[:2]
        sizes = {"OutputChannels": filters, "FilterWidth": width, "FilterHeight": height}
        parameters = {key: str(size) for key, size in sizes.items()}
    parameters |= StringifyLayerParameters(step.descriptor)
    if step.name:
        parameters["LayerName"] = step.name
    return parameters | {"LayerType": step.type, "BackendID": step.backend}


def _escaped(text: str) -> str:
    printable = text if text.isprintable() else ascii(text)[1:-1]
    return _SPECIAL_IN_A_RECORD.sub(r"\\\g<0>", printable).replace("&", "&amp;")
