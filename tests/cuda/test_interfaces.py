"""The three original interfaces reach the engine through their devices."""

import pickle

import numpy as np
import pytest

import tilewright as tw
import tilewright.compat.armnn as ann
import tilewright.compat.mkldnn as dnn
from tests.support.armnn_networks import Layer, Typed, build, dot_of, execute, optimize
from tests.support.mps_kernels import every_kernel, result_of
from tilewright.compat import mps


def assert_launched(gpu):
    assert gpu.bindings is None or "cuLaunchKernel" in gpu.bindings.calls


@pytest.mark.parametrize("kernel", every_kernel(), ids=lambda kernel: type(kernel).__name__)
def test_an_mps_kernel_archived_on_the_cpu_gives_the_same_results(gpu, kernel):
    restored = mps.MPSKernel.unarchive(kernel.archive(), mps.all_devices()[1])
    assert restored.device == mps.MTLDevice("cuda") == pickle.loads(pickle.dumps(restored.device))
    np.testing.assert_allclose(result_of(restored), result_of(kernel), rtol=1e-5, atol=1e-5)
    assert_launched(gpu)


def test_arm_nn_runs_on_gpu_acc(gpu, rng):
    x, w = (rng.integers(-3, 4, shape).astype("f4") for shape in [(1, 2, 6, 6), (4, 2, 3, 3)])
    strides = {"StrideX": 1, "StrideY": 1}
    layers = [
        Layer("Convolution2d", strides, constants=((w, Typed()),)),
        Layer("Activation", {"Function": "ActivationFunction_ReLu"}),
        Layer("Pooling2d", {"PoolWidth": 2, "PoolHeight": 2, **strides}),
    ]
    assert "GpuAcc" in ann.IRuntime().GetDeviceSpec().GetSupportedBackends()
    optimized, messages = optimize(ann, build(ann, x.shape, layers)[0], ["GpuAcc", "CpuRef"])
    assert messages == () and "CpuRef" not in dot_of(optimized)
    expected = tw.pool(tw.conv(x, w, post_ops="relu", algorithm="direct"), "max", 2, stride=1)
    np.testing.assert_array_equal(execute(ann, optimized, x)[0].ravel(), expected.ravel())
    assert_launched(gpu)


def test_mkl_dnn_runs_on_its_gpu_engine(gpu, rng):
    engine, memory = dnn.engine(dnn.engine.gpu, 0), dnn.memory
    assert pickle.loads(pickle.dumps(engine)) == engine != dnn.engine(dnn.engine.cpu, 0)
    dy, w = (rng.integers(-3, 4, shape).astype("f4") for shape in [(1, 4, 3, 3), (4, 2, 3, 3)])
    dx = np.full((1, 2, 7, 7), np.nan, np.float32)
    formats = memory.nchw, memory.oihw, memory.nchw
    descs = [memory.desc(a.shape, memory.f32, f) for a, f in zip((dx, w, dy), formats, strict=True)]
    window = (2, 2), (0, 0), (0, 0), dnn.padding_kind.zero
    forward = dnn.convolution_forward.desc(dnn.forward, dnn.convolution_direct, *descs, *window)
    hint = dnn.convolution_forward.primitive_desc(forward, engine)
    kind = dnn.convolution_backward_data
    pd = kind.primitive_desc(kind.desc(dnn.convolution_direct, *descs, *window), engine, hint)
    held = [
        memory(memory.primitive_desc(desc, engine), array)
        for desc, array in zip(descs, (dx, w, dy), strict=True)
    ]
    dnn.stream(dnn.stream.eager).submit([kind(pd, *held[::-1])]).wait()
    expected = tw.conv_backward_data(dy, w, dx.shape, stride=2, algorithm="reference")
    np.testing.assert_array_equal(dx, expected)
    assert_launched(gpu)
