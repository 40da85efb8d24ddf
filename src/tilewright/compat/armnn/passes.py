"""What `Optimize` does to valid steps. Each pass leaves every step after those that it reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tilewright.compat.armnn.descriptors import (
    PadDescriptor,
    Pooling2dDescriptor,
)
from tilewright.compat.armnn.descriptors.windows import ConvolutionDescriptor
from tilewright.compat.armnn.enums import DataLayout, DataType, PaddingMethod, PoolingAlgorithm
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.quantization import quantize
from tilewright.compat.armnn.steps import Step, new_guid
from tilewright.compat.armnn.translation import translate
from tilewright.graph.rewrites.fold_pad import fold_pad


def fold_pads(steps: Sequence[Step]) -> list[Step]:
    """Moves each pad that only a pooling or a convolution reads into that layer's descriptor."""
    reads = Counter(key for step in steps for key in step.sources)
    kept: dict[str, Step] = {}
    for step in steps:
        while step.sources and reads[key := step.sources[0]] == 1 and key in kept:
            if (folded := _folded(kept[key], step)) is None:
                break
            step = folded
            del kept[key]
        kept[step.key] = step
    return list(kept.values())


def fix_softmax_scales(steps: Sequence[Step]) -> list[Step]:
    """Gives a softmax of QAsymmU8 the scale 1/256 and the offset 0, whatever its slot says."""
    fixed: dict[str, TensorInfo] = {}
    result = []
    for step in steps:
        if step.type == "Softmax" and step.output.GetDataType() == DataType.QAsymmU8:
            fixed[step.key] = TensorInfo(step.output.GetShape(), DataType.QAsymmU8, 1 / 256, 0)
            step = replace(step, outputs=(fixed[step.key],))
        read = tuple(map(fixed.get, step.sources, step.inputs))
        step = replace(step, inputs=read + step.inputs[len(read) :])
        result.append(replace(step, outputs=step.inputs) if step.type == "Output" else step)
    return result


def reduce_to_float16(steps: Sequence[Step]) -> list[Step]:
    """Makes Float16 of every Float32 tensor but the network's own inputs and outputs."""
    result: list[Step] = []
    halved: dict[str, str] = {}  # the key of the conversion after each input
    for step in steps:
        step = replace(step, sources=tuple(halved.get(key, key) for key in step.sources))
        single, half = step.output, _halved(step.output)
        if step.computes:
            result.append(_halved_step(step))
        elif single == half:
            result.append(step)
        elif step.type == "Input":
            conversion = _conversion("ConvertFp32ToFp16", step.key, single, half)
            halved[step.key] = conversion.key
            result += [step, conversion]
        else:
            conversion = _conversion("ConvertFp16ToFp32", step.sources[0], half, single)
            result += [conversion, replace(step, sources=(conversion.key,))]
    return result


def with_signed_bytes(step: Step) -> Step:
    """QAsymmU8 as QAsymmS8: the same real numbers, from integers that are each 128 lower."""
    descriptor = step.descriptor
    if isinstance(descriptor, PadDescriptor) and step.output.GetDataType() == DataType.QAsymmU8:
        stored = quantize(descriptor.m_PadValue, 1, 0, "uint8")
        descriptor = replace(descriptor, m_PadValue=stored - 128)
    return replace(
        step,
        descriptor=descriptor,
        inputs=tuple(map(_signed, step.inputs)),
        outputs=tuple(map(_signed, step.outputs)),
        constants=tuple(
            (a ^ 128).view(np.int8) if a.dtype == np.uint8 else a for a in step.constants
        ),
    )


def _signed(info: TensorInfo) -> TensorInfo:
    if info.GetDataType() != DataType.QAsymmU8:
        return info
    scale, offset = info.GetQuantizationScale(), info.GetQuantizationOffset()
    return TensorInfo(info.GetShape(), DataType.QAsymmS8, scale, offset - 128)


def _folded(pad: Step, step: Step) -> Step | None:
    widths, window = pad.descriptor, step.descriptor
    if not isinstance(widths, PadDescriptor) or not pad.output.IsTypeSpaceMatch(pad.inputs[0]):
        return None
    if not isinstance(window, Pooling2dDescriptor | ConvolutionDescriptor):
        return None
    is_nhwc = window.m_DataLayout == DataLayout.NHWC
    kind = window.m_PoolType if isinstance(window, Pooling2dDescriptor) else None
    if pad.output.IsQuantized() and is_nhwc and kind == PoolingAlgorithm.Average:
        return None  # Arm NN leaves this one to its backends
    value = _real_value(widths.m_PadValue, pad.output, kind == PoolingAlgorithm.Max)
    if not _graph_would_fold(replace(pad, descriptor=replace(widths, m_PadValue=value)), step):
        return None
    (top, bottom), (left, right) = widths.m_PadList[1:3] if is_nhwc else widths.m_PadList[2:]
    window = replace(
        window,
        m_PadTop=window.m_PadTop + top,
        m_PadBottom=window.m_PadBottom + bottom,
        m_PadLeft=window.m_PadLeft + left,
        m_PadRight=window.m_PadRight + right,
    )
    if isinstance(window, Pooling2dDescriptor):
        window.m_PaddingMethod = PaddingMethod.IgnoreValue
    return replace(
        step,
        descriptor=window,
        name=f"folded-{pad.name}-into-{step.name}",
        inputs=(*pad.inputs, *step.inputs[1:]),
        sources=(*pad.sources, *step.sources[1:]),
    )


def _real_value(value: float, info: TensorInfo, is_max: bool) -> float:
    """A number that is neutral to the window exactly if the stored value is."""
    if not info.IsQuantized():
        return value
    if is_max:
        return -np.inf if value <= np.iinfo(info._dtype).min else 0
    return value != info.GetQuantizationOffset()


def _graph_would_fold(pad: Step, step: Step) -> bool:
    """Whether the graph's own rewrite finds that a fold keeps the shape and the values."""

    def in_float32(typed: Step, *sources: str) -> Step:
        *inputs, output = (
            TensorInfo(info.GetShape(), DataType.Float32) for info in (*typed.inputs, typed.output)
        )
        return replace(
            typed, inputs=tuple(inputs), outputs=(output,), sources=sources, constants=()
        )

    weights = [f"weights {position}" for position in range(1, len(step.inputs))]
    pair = [in_float32(pad, "x"), in_float32(step, pad.key, *weights)]
    graph = translate(pair, [step.key])
    return len(fold_pad(graph).nodes) < len(graph.nodes)


def _halved(info: TensorInfo) -> TensorInfo:
    is_single = info.GetDataType() == DataType.Float32
    return TensorInfo(info.GetShape(), DataType.Float16) if is_single else info


def _halved_step(step: Step) -> Step:
    inputs = tuple(map(_halved, step.inputs))
    pairs = zip(step.constants, inputs[len(step.sources) :], strict=True)
    with np.errstate(over="ignore"):
        constants = tuple(array.astype(info._dtype, copy=False) for array, info in pairs)
    outputs = tuple(map(_halved, step.outputs))
    return replace(step, inputs=inputs, outputs=outputs, constants=constants)


def _conversion(type: str, source: str, given: TensorInfo, wanted: TensorInfo) -> Step:
    return Step(type, inputs=(given,), outputs=(wanted,), sources=(source,), guid=new_guid())
