import numpy as np
import pytest

import tilewright as tw
import tilewright.compat.armnn as ann
from tests.support.armnn_networks import Layer, Typed, build, dot_of, execute, make_info, optimize
from tilewright.compat.armnn import backends
from tilewright.planning.lookup import CPU
from tilewright.runtime.engine import Engine
from tilewright.runtime.plan import Declined

X = np.arange(-8, 8, dtype=np.float32).reshape(1, 1, 4, 4)
WINDOW = {"PoolWidth": 2, "PoolHeight": 2, "StrideX": 2, "StrideY": 2}
LAYERS = [
    Layer("Activation", {"Function": "ActivationFunction_Abs"}),
    Layer("Pooling2d", WINDOW),
    Layer("Activation", {"Function": "ActivationFunction_Square"}),
]


class EngineWithoutPooling(Engine):
    name = "stand-in"

    def __init__(self):
        self.planned = []

    def propose(self, operation, constant):
        if isinstance(operation, tw.Pool):
            return [Declined("pooling", "it has no such kernel")]
        self.planned.append(operation)
        return CPU.propose(operation, constant)


def use_as_gpu(monkeypatch, engine):
    def working_engine(name):
        if name == "cuda" and engine is None:
            raise tw.UnsupportedError("no GPU was found")
        return engine if name == "cuda" else CPU

    monkeypatch.setattr(backends, "working_engine", working_engine)


def test_a_missing_backend_is_passed_over_in_silence(monkeypatch):
    use_as_gpu(monkeypatch, None)
    network, _ = build(ann, X.shape, LAYERS)
    optimized, messages = optimize(ann, network, ["GpuAcc", "EthosNAcc", "CpuAcc", "CpuRef"])
    assert messages == ()
    assert dot_of(optimized).count("BackendID : CpuAcc") == 5
    assert ann.IRuntime().GetDeviceSpec().GetSupportedBackends() == ("CpuAcc", "CpuRef")
    with pytest.raises(tw.UnsupportedError, match=r"\[GpuAcc\] are supported.*\[CpuAcc CpuRef\]"):
        optimize(ann, network, ["GpuAcc"])
    support = ann.GetILayerSupportByBackendId("GpuAcc")
    assert not support.IsBackendRegistered()
    assert "no GPU was found" in support.IsInputSupported(make_info(ann, X.shape)).reason


def test_a_layer_falls_back_alone(monkeypatch):
    use_as_gpu(monkeypatch, gpu := EngineWithoutPooling())
    network, _ = build(ann, X.shape, LAYERS, outputs=(1, 3))
    optimized, (message,) = optimize(ann, network, ["GpuAcc", "CpuRef"])
    assert "'Pooling2d2' is not supported on requested backend GpuAcc" in message
    assert "it has no such kernel" in message
    assert dot_of(optimized).count("BackendID : CpuRef") == 1
    gpu.planned.clear()
    first, last = execute(ann, optimized, X, outputs=2)
    assert len(gpu.planned) == 2
    np.testing.assert_array_equal(first, np.abs(X))
    assert last.ravel().tolist() == [64, 36, 25, 49]
    with pytest.raises(tw.UnsupportedError, match="it has no such kernel"):
        optimize(ann, network, ["GpuAcc"])


def test_each_query_says_yes_or_why_not():
    support = ann.GetILayerSupportByBackendId(ann.BackendId("CpuRef"))
    x, vector, weights = (make_info(ann, shape) for shape in [(1, 2, 4, 4), (2,), (2, 2, 1, 1)])
    strides = {"m_StrideX": 1, "m_StrideY": 1}
    pooling = ann.Pooling2dDescriptor(m_PoolWidth=1, m_PoolHeight=1, **strides)
    convolution = ann.Convolution2dDescriptor(m_BiasEnabled=True, **strides)
    depthwise = ann.DepthwiseConvolution2dDescriptor(**strides)
    queries = [
        (support.IsPooling2dSupported, pooling),
        (support.IsPadSupported, ann.PadDescriptor([(0, 0)] * 4)),
        (support.IsMeanSupported, ann.MeanDescriptor([0], True)),
        (support.IsActivationSupported, ann.ActivationDescriptor()),
        (support.IsConvolution2dSupported, convolution, weights, vector),
        (support.IsDepthwiseConvolutionSupported, depthwise, make_info(ann, (1, 2, 1, 1))),
        (support.IsBatchNormalizationSupported, *[vector] * 4, ann.BatchNormalizationDescriptor()),
        (support.IsAdditionSupported, x),
    ]
    for query, *rest in queries:
        assert query(x, x, *rest) == (True, "")
        assert "Signed32" in query(make_info(ann, (1, 2, 4, 4), Typed("Signed32")), x, *rest).reason
    assert support.IsInputSupported(x)
    assert support.IsOutputSupported(x)
    assert "no backend 'Npu'" in ann.GetILayerSupportByBackendId("Npu").IsInputSupported(x).reason
