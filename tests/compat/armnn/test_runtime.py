from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
import tilewright.compat.armnn as ann
from tests.support.armnn_networks import (
    Layer,
    Typed,
    build,
    execute,
    make_info,
    optimize,
    run_network,
)
from tests.support.fast_layer import check_contract

X = np.arange(6, dtype=np.float32).reshape(2, 3)
INFO = make_info(ann, X.shape)
SQUARE = Layer("Activation", {"Function": "ActivationFunction_Square"})


@pytest.fixture
def runtime():
    """Its network 0 gives the square of its input, and the input itself."""
    runtime = ann.IRuntime(ann.CreationOptions())
    network, _ = build(ann, X.shape, [SQUARE], outputs=(1, 0))
    assert runtime.LoadNetwork(optimize(ann, network)[0]) == (0, "")
    return runtime


def run(runtime, x):
    outputs = ann.make_output_tensors([(0, INFO), (1, INFO)])
    runtime.EnqueueWorkload(0, ann.make_input_tensors([(0, INFO)], [x]), outputs)
    return ann.workload_tensors_to_ndarray(outputs)


@pytest.mark.parametrize("x", [X, X.ravel(), np.asfortranarray(X), X.astype(">f4")])
def test_inputs_as_users_have_them(runtime, x):
    np.testing.assert_array_equal(run(runtime, x), [X**2, X])
    assert x.flags.writeable


def test_an_input_tensor_sees_changes_to_its_array(runtime):
    x = X.copy()
    inputs = ann.make_input_tensors([(0, INFO)], [x])
    outputs = ann.make_output_tensors([(0, INFO), (1, INFO)])
    x += 1
    runtime.EnqueueWorkload(0, inputs, outputs)
    np.testing.assert_array_equal(ann.workload_tensors_to_ndarray(outputs), [x**2, x])


def test_an_output_tensor_may_be_the_input(runtime):
    outputs = ann.make_output_tensors([(0, INFO), (1, INFO)])
    outputs[0][1].get_memory_area()[:] = X.ravel()
    runtime.EnqueueWorkload(0, [(0, ann.ConstTensor(outputs[0][1]))], outputs)
    np.testing.assert_array_equal(ann.workload_tensors_to_ndarray(outputs), [X**2, X])


def test_one_tensor_may_take_several_outputs_and_keeps_the_last():
    runtime, tensor = ann.IRuntime(), ann.Tensor(INFO)
    layers = [SQUARE, SQUARE, Layer("Addition", sources=(1, 2))]
    runtime.LoadNetwork(optimize(ann, build(ann, X.shape, layers, outputs=(2, 3, 1))[0])[0])
    outputs = [(0, tensor), (1, ann.Tensor(INFO)), (2, tensor)]
    runtime.EnqueueWorkload(0, [(0, ann.ConstTensor(INFO, X))], outputs)
    np.testing.assert_array_equal(ann.workload_tensors_to_ndarray(outputs)[1:], [X**2 + X**4, X**2])


def test_the_profiler_times_each_workload_of_the_runs_while_it_is_enabled(runtime):
    profiler = runtime.GetProfiler(0)
    run(runtime, X)
    with pytest.raises(RuntimeError, match="recorded no run"):
        ann.get_profiling_data(profiler)
    for is_enabled in (True, True, False):
        profiler.EnableProfiling(is_enabled)
        np.testing.assert_array_equal(run(runtime, X), [X**2, X])

    whole, workloads = ann.get_profiling_data(profiler)

    ((name, square),) = workloads.items()
    assert (name, square["backend"]) == ("RefElementwiseWorkload_Execute_#3", "CpuRef")
    assert whole["time_unit"] == square["time_unit"] == "us"
    pairs = list(zip(square["execution_time"], whole["execution_time"], strict=True))
    assert [0 < part <= total for part, total in pairs] == [True, True]
    assert profiler.event_log().count("RefElementwiseWorkload_Execute") == 3


def test_threads_share_a_network(runtime):
    with ThreadPoolExecutor(4) as pool:
        squares = list(pool.map(lambda i: run(runtime, X + i)[0], range(40)))
    np.testing.assert_array_equal(squares, [(X + i) ** 2 for i in range(40)])


def test_a_layer_keeps_its_own_weights():
    weights = np.full((1, 1, 1, 1), 2, np.float32)
    layer = Layer("Convolution2d", {"StrideX": 1, "StrideY": 1}, [(weights, Typed())])
    network, _ = build(ann, (1, 1, *X.shape), [layer])
    weights[...] = 0
    np.testing.assert_array_equal(execute(ann, optimize(ann, network)[0], X)[0][0, 0], 2 * X)


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        ([], r"ids \[0, 1\], got \[0\]"),
        ([(0, ann.Tensor(INFO))], r"got \[0, 0\]"),
        ([(1, ann.Tensor())], "output 1 is an empty tensor"),
        ([(1, ann.Tensor(make_info(ann, (5,))))], "output 1 has 5 elements"),
        ([(1, ann.Tensor(make_info(ann, X.shape, Typed("Float16"))))], "has type float16"),
        ([(1, ann.ConstTensor(INFO, X))], "must be of type Tensor"),
        ([ann.Tensor(INFO)], "pairs"),
    ],
)
def test_a_bad_workload_writes_nothing(runtime, second, reason):
    first = ann.Tensor(INFO)
    first.get_memory_area()[:] = np.nan
    with pytest.raises(tw.Error, match=reason):
        runtime.EnqueueWorkload(0, [(0, ann.ConstTensor(INFO, X))], [(0, first), *second])
    assert np.isnan(first.get_memory_area()).all()


def test_unknown_ids(runtime):
    with pytest.raises(RuntimeError, match=r"no output has id 2; the ids are \[0, 1\]"):
        runtime.GetOutputTensorInfo(0, 2)
    runtime.UnloadNetwork(0)
    with pytest.raises(RuntimeError, match="no network is loaded with id 0"):
        run(runtime, X)


def test_a_tensor_too_large_for_memory_is_refused():
    with pytest.raises(tw.ShapeError, match="GiB"):
        ann.Tensor(make_info(ann, (2**31,) * 3))


def test_a_convolution_keeps_the_accuracy_contract(rng):
    window = {"StrideX": 1, "StrideY": 1, "PadLeft": 1, "PadRight": 1, "PadTop": 1, "PadBottom": 1}

    def convolve(x, w, dy):
        return [run_network(ann, x, [Layer("Convolution2d", window, [(w, Typed())])])]

    check_contract(rng, convolve)
