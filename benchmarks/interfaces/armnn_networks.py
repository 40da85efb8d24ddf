"""Networks through PyArmNN, each beside the native call that does the same."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
import tilewright.compat.armnn as ann
from benchmarks.harness import Array, Case, Trial, random_array, relative_error, unwritten

_WINDOW = {"stride": 2, "padding": 1, "layout": "nhwc", "convention": "armnn"}
_CHANNELS, _DEPTH = 32, 3


@dataclass(frozen=True, kw_only=True)
class Network(Case):
    """One max pooling built from layers, or a stack of convolutions parsed from a TFLite file."""

    images: int
    size: int

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.images, self.size, self.size, _CHANNELS

    @property
    def shape(self) -> str:
        return "x".join(map(str, self.x_shape))


def cases() -> list[Case]:
    return [
        Network(group="built", name="max-pooling", images=8, size=224),
        Network(group="built", name="max-pooling", images=32, size=224),
        Network(group="parsed", name="convolutions", images=1, size=80),
        Network(group="parsed", name="convolutions", images=1, size=160),
    ]


def native(case: Network) -> Trial:
    x = random_array(case.x_shape, 1)
    if case.group == "built":
        return _trial(case, partial(tw.pool, x, "max", 3, out=unwritten(_pooled(x)), **_WINDOW))
    model = tw.load_model(_file(case))
    return _trial(case, lambda: model.run(x)["y"])


def interface(case: Network) -> Trial:
    """Each call makes its input tensors and reads its results, as an application does."""
    x, runtime = random_array(case.x_shape, 1), ann.IRuntime()
    network, source, result = _built(x) if case.group == "built" else _parsed(case)
    number, _ = runtime.LoadNetwork(ann.Optimize(network, ["CpuAcc"], runtime.GetDeviceSpec())[0])
    outputs = ann.make_output_tensors([result])

    def run() -> Array:
        runtime.EnqueueWorkload(number, ann.make_input_tensors([source], [x]), outputs)
        return ann.workload_tensors_to_ndarray(outputs)[0]

    return _trial(case, run)


def _pooled(x: Array) -> tuple[int, ...]:
    return len(x), x.shape[1] // 2, x.shape[2] // 2, _CHANNELS


def _built(x: Array) -> tuple[Any, ...]:
    descriptor = ann.Pooling2dDescriptor(m_DataLayout=ann.DataLayout_NHWC, m_PadLeft=1, m_PadTop=1)
    descriptor.m_PoolWidth = descriptor.m_PoolHeight = 3
    descriptor.m_StrideX = descriptor.m_StrideY = 2
    network = ann.INetwork()
    slot = network.AddInputLayer(0).GetOutputSlot(0)
    slot.SetTensorInfo(source := ann.TensorInfo(x.shape, ann.DataType_Float32))
    slot.Connect((layer := network.AddPooling2dLayer(descriptor)).GetInputSlot(0))
    layer.GetOutputSlot(0).SetTensorInfo(result := ann.TensorInfo(_pooled(x), ann.DataType_Float32))
    layer.GetOutputSlot(0).Connect(network.AddOutputLayer(0).GetInputSlot(0))
    return network, (0, source), (0, result)


def _parsed(case: Network) -> tuple[Any, ...]:
    parser = ann.ITfLiteParser()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tflite")).write_bytes(_file(case))
        network = parser.CreateNetworkFromBinaryFile(path)
    source = parser.GetNetworkInputBindingInfo(0, "x")
    return network, source, parser.GetNetworkOutputBindingInfo(0, "y")


def _filters() -> list[Array]:
    return [random_array((_CHANNELS, 3, 3, _CHANNELS), 2 + i) / 16 for i in range(_DEPTH)]


def _file(case: Network) -> bytes:
    from benchmarks.tflite.builder import RELU, VALID, Builder

    model = Builder()
    x, bias = model.input(case.x_shape, name="x"), model.constant(np.zeros(_CHANNELS, np.float32))
    options = {"padding": VALID, "stride_h": 1, "stride_w": 1, "fused_activation_function": RELU}
    for depth, filters in enumerate(_filters(), 1):
        inputs = [x, model.constant(filters), bias]
        x = model.add("CONV_2D", inputs, name="y" if depth == _DEPTH else None, **options)
    return model.build(x)


def _trial(case: Network, run: Callable[[], Array]) -> Trial:
    """It is checked in float64 at the first pixel of each image."""
    reach = 2 if case.group == "built" else 2 * _DEPTH + 1
    x = random_array(case.x_shape, 1)[:, :reach, :reach].astype(np.float64)
    for filters in _filters() if case.group == "parsed" else ():
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
        x = np.einsum("nyxcij,oijc->nyxo", windows, filters).clip(0)
    return Trial(run, lambda y: relative_error(y[:, 0, 0], x.max((1, 2))))
