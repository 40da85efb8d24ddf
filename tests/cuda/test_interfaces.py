"""The three original interfaces reach the engine through their devices."""

import copy
import gc
import pickle
from itertools import cycle

import numpy as np
import pytest

import tilewright as tw
import tilewright.compat.armnn as ann
import tilewright.compat.mkldnn as dnn
from tests.compat.mps import test_batch_normalization
from tests.support.armnn_networks import Layer, Typed, build, dot_of, execute, optimize
from tests.support.gpu.machines import counting_copies
from tests.support.mkldnn import submit
from tests.support.mps_kernels import every_kernel, result_of
from tilewright.compat import mps
from tilewright.runtime import residence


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


def mps_network(engine):
    """A function from pixels to chances, through temporary images that share their memory."""
    device, rng = mps.MTLDevice(engine), np.random.default_rng(0)
    queue = device.make_command_queue()

    def weighted(kind, size, depth):
        descriptor = mps.MPSCNNConvolutionDescriptor(size, size, depth, 4)
        w, bias = rng.standard_normal((4, size, size, depth)) / 4, rng.standard_normal(4)
        return kind(device, descriptor, w, bias)

    kernels = [
        weighted(mps.MPSCNNConvolution, 3, 3),
        mps.MPSCNNNeuron(device, mps.MPSNNNeuronDescriptor(mps.MPSCNNNeuronType.relu)),
        weighted(mps.MPSCNNConvolution, 3, 4),
        mps.MPSCNNPoolingMax(device, 2, 2, stride_in_pixels_x=2, stride_in_pixels_y=2),
        weighted(mps.MPSCNNFullyConnected, 3, 4),
    ]

    def run(pixels):
        commands, image = queue.make_command_buffer(), mps.MPSImage(pixels)
        for kernel in kernels:
            descriptor = kernel.destination_image_descriptor([image])
            image = kernel.encode(commands, image, mps.MPSTemporaryImage(commands, descriptor))
        chances = np.full((len(pixels), 1, 1, 4), np.nan, np.float32)
        mps.MPSCNNSoftMax(device).encode(commands, image, mps.MPSImage(chances))
        commands.commit()
        return chances

    return run


def test_an_mps_network_copies_only_its_first_image_and_its_last(gpu, rng):
    on_gpu, on_cpu = mps_network("cuda"), mps_network("cpu")
    for _ in range(3):
        pixels = rng.standard_normal((2, 6, 6, 3), np.float32)
        with counting_copies(gpu.engine) as copies:
            np.testing.assert_allclose(on_gpu(pixels), on_cpu(pixels), 1e-4, 1e-6)
    assert copies == [1, 1]


def test_the_statistics_in_an_mps_state_reach_the_host(gpu, rng):
    device = mps.MTLDevice("cuda")
    commands = device.make_command_queue().make_command_buffer()
    test_batch_normalization.test_a_training_step(3, device, commands, rng)


class TrainingStep:
    """Convolution, max pooling and their gradients. Each primitive takes the next engine."""

    def __init__(self, *kinds):
        engines, rng = cycle(map(dnn.engine, kinds)), np.random.default_rng(0)
        self.x, self.dx = np.zeros((2, 2, 3, 6, 6), np.float32)
        w = rng.integers(-3, 4, (8, 3, 3, 3)).astype("f4")

        def held(dims, format, *array):
            return dnn.memory(((dims, dnn.memory.f32, format), next(engines)), *array)

        def described(kind, *arguments, hint=()):
            return kind.primitive_desc(kind.desc(*arguments), next(engines), *hint)

        x, dx = (held(array.shape, "nchw", array) for array in (self.x, self.dx))
        self.weights, self.y = held(w.shape, "OIhw8i8o"), held((2, 8, 6, 6), "nChw8c")
        dy, pooled = held((2, 8, 6, 6), "nChw8c"), held((2, 8, 3, 3), "nhwc")
        submit(dnn.reorder(held(w.shape, "oihw", w), self.weights))

        descs = [m.get_primitive_desc().desc() for m in (x, self.weights, self.y, pooled)]
        conv = dnn.convolution_direct, *descs[:3], (1, 1), (1, 1), (1, 1), dnn.zero
        pool = dnn.pooling_max, *descs[2:], (2, 2), (2, 2), (0, 0), (0, 0), dnn.zero
        convolves = described(dnn.convolution_forward, dnn.forward_training, *conv)
        pools = described(dnn.pooling_forward, dnn.forward_training, *pool)
        unpools = described(dnn.pooling_backward, *pool, hint=[pools])
        spreads = described(dnn.convolution_backward_data, *conv, hint=[convolves])
        self.workspace = dnn.memory(pools.workspace_primitive_desc())
        self.primitives = [
            dnn.convolution_forward(convolves, x, self.weights, self.y),
            dnn.pooling_forward(pools, self.y, pooled, self.workspace),
            dnn.pooling_backward(unpools, pooled, self.workspace, dy),
            dnn.convolution_backward_data(spreads, dy, self.weights, dx),
        ]

    def __call__(self, x):
        self.x[...] = x
        submit(*self.primitives)
        return self.dx


def test_an_mkl_dnn_step_copies_only_the_memories_that_its_caller_can_see(gpu, rng):
    on_gpu, on_cpu = TrainingStep("gpu"), TrainingStep("cpu")
    for _ in range(3):
        x = rng.integers(-3, 4, on_gpu.x.shape)
        with counting_copies(gpu.engine) as copies:
            np.testing.assert_array_equal(on_gpu(x), on_cpu(x))
    assert copies == [1, 1]


@pytest.mark.parametrize("kinds", [["gpu"], ["gpu", "cpu"], ["cpu", "gpu"], ["gpu", "gpu", "cpu"]])
@pytest.mark.parametrize("name", ["y", "weights", "workspace"])
def test_an_mkl_dnn_memory_comes_back_for_the_cpu_and_for_its_caller(gpu, rng, kinds, name):
    steps = TrainingStep(*kinds), TrainingStep("cpu")
    for look in copy.deepcopy, copy.deepcopy, copy.copy, copy.copy, copy.deepcopy:
        x = rng.integers(-3, 4, steps[0].x.shape)
        np.testing.assert_array_equal(*(step(x) for step in steps))
        contents = [look(getattr(step, name)).get_data_handle() for step in steps]
        np.testing.assert_array_equal(*contents)
        for array in contents:
            array *= 2


def test_a_dropped_mkl_dnn_memory_leaves_the_gpu(bindings):
    (step := TrainingStep("gpu"))(1)
    assert residence._lodged
    del step
    gc.collect()
    assert not residence._lodged
