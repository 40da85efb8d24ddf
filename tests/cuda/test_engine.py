"""The engine as users meet it: by name, with NumPy's arrays, saved, and when things go wrong."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import small_integers
from tests.support.gpu.driver import CUresult
from tests.support.gpu.lending import Lent
from tests.support.gpu.machines import driven_by, imitated_gpus, real_gpu
from tests.support.outside import CHECKOUT
from tests.support.processes import run_python, run_script
from tilewright.cuda import device
from tilewright.cuda.memory import size_class
from tilewright.planning import lookup
from tilewright.planning.plans import primitives

X = np.arange(96, dtype=np.float32).reshape(2, 3, 4, 4) % 7 - 3
W = np.arange(54, dtype=np.float32).reshape(2, 3, 3, 3) % 5 - 2


def test_numpy_arrays_go_there_and_back(gpu):
    expected = tw.conv(X, W, padding=1, algorithm="reference")
    for _ in range(3):  # the later calls take the shortcut
        y = tw.conv(X, W, padding=1, engine="cuda")
        assert type(y) is np.ndarray
        np.testing.assert_array_equal(y, expected)
    gaps = np.full((2, 2, 4, 8), 9, np.float32)
    tw.conv(
        X[..., ::-1].astype(">f4")[..., ::-1],
        W.tolist(),
        padding=1,
        out=gaps[..., ::2],
        engine="cuda",
    )
    np.testing.assert_array_equal(gaps[..., ::2], expected)
    assert (gaps[..., 1::2] == 9).all()


def test_what_was_saved_on_the_cpu_gives_the_same_results(gpu):
    on_cpu = tw.plan(tw.Conv(X, W, post_ops="relu", algorithm="direct"), constant=["w"]).compile()
    restored = tw.loads(tw.dumps(on_cpu), engine="cuda")
    assert "conv on cuda:0" in str(restored.plan) and tw.dumps(restored) == tw.dumps(on_cpu)
    for primitive in restored, pickle.loads(pickle.dumps(restored)):
        assert primitive.plan.engine == "cuda:0"
        np.testing.assert_array_equal(primitive(X, on_cpu.prepare("w", W)), on_cpu(X, W))


def test_prepared_weights_are_copied_once(bindings):
    primitive = tw.plan(tw.Conv(X, W), "cuda", constant=["w"]).compile()
    for prepared in primitive.prepare("w", W), primitive.prepare("w", Lent(W)):
        bindings.calls.clear()
        y = primitive(Lent(X), prepared)
        assert "cuMemcpyHtoDAsync" not in bindings.calls
        np.testing.assert_array_equal(y.to_numpy(), primitive(X, W))


def test_threads_share_the_engine(gpu, rng):
    arrays = [small_integers(rng, tw.TensorSpec((9000,))) for _ in range(16)]
    with ThreadPoolExecutor(4) as threads:
        sums = list(threads.map(lambda x: tw.reduce(x, "sum", engine="cuda"), arrays))
    assert sums == [x.sum() for x in arrays]


def test_the_pool_serves_repeated_calls(bindings):
    tw.batch_norm(X, engine="cuda")
    bindings.calls.clear()
    tw.batch_norm(X, engine="cuda")
    assert not {"cuMemAlloc", "cuMemFree", "cuModuleLoadData"} & set(bindings.calls)


def test_size_classes_waste_at_most_an_eighth():
    for size in (0, 1, 512, 513, 4097, 10**6, 2**30, 2**30 + 1):
        assert size <= size_class(size) <= max(size + 512, size * 9 / 8)


def test_idle_memory_is_given_up_before_memory_runs_out():
    with imitated_gpus(memory=1 << 20) as bindings:
        for size in 25_000, 120_000, 1000:
            assert (tw.elementwise(np.ones(size, "f4"), "abs", engine="cuda") == 1).all()
        assert sum(map(len, bindings.allocations.values())) < 1 << 18
        out = np.zeros(200_000, np.float32)
        with pytest.raises(tw.DeviceError, match=r"cuda:0 is out of memory: 851,968 b") as caught:
            tw.elementwise(out + 1, "abs", out=out, engine="cuda")
        assert isinstance(caught.value, MemoryError) and not out.any() and not bindings.contexts
        del caught
        assert (tw.elementwise(np.ones(120_000, "f4"), "abs", engine="cuda") == 1).all()


def test_kernels_that_nothing_uses_are_unloaded():
    with mock.patch.object(device, "_LOADED_KERNELS", 1), imitated_gpus() as bindings:
        kept = tw.plan(tw.Elementwise(X, "square"), "cuda").compile()
        for kind in "relu", "abs", "sqrt", "reciprocal":
            tw.elementwise(X, kind, engine="cuda")
            primitives.clear()
        assert len(bindings.modules) == 3
        np.testing.assert_array_equal(kept(X), X * X)


def test_a_failure_of_the_driver_is_named(bindings):
    bindings.failures["cuLaunchKernel"] = CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
    with pytest.raises(tw.DeviceError, match=r"cuda:0: cuLaunchKernel .*ILLEGAL_ADDRESS"):
        tw.elementwise(X, "abs", engine="cuda")
    assert not bindings.contexts


@pytest.mark.parametrize(
    ("options", "engine", "message"),
    [
        ({"devices": 0}, "cuda", "no GPU cuda:0: NVIDIA's driver finds none"),
        ({"devices": 2}, "cuda:2", "no GPU cuda:2: NVIDIA's driver finds only 2"),
        ({"capability": (7, 5)}, "cuda", "capability 7.5, but the cuda engine needs 8.0"),
    ],
)
def test_a_missing_or_old_gpu(options, engine, message):
    with imitated_gpus(**options), pytest.raises(tw.UnsupportedError, match=message):
        tw.conv(X, W, engine=engine)


def test_a_missing_or_broken_driver(bindings):
    bindings.failures["cuInit"] = CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
    with pytest.raises(tw.UnsupportedError, match=r"does not start: .*DRIVER_MISMATCH"):
        tw.conv(X, W, engine="cuda")
    absent = mock.Mock(**{"cuInit.side_effect": RuntimeError("no libcuda.so.1")})
    with driven_by(absent), pytest.raises(tw.UnsupportedError, match="finds no NVIDIA driver"):
        tw.conv(X, W, engine="cuda")


def test_missing_bindings():
    with (
        mock.patch.dict(sys.modules, {"cuda.bindings.driver": None}),
        mock.patch.dict(lookup._gpus, clear=True),
        pytest.raises(tw.UnsupportedError, match="pip install cuda-bindings"),
    ):
        tw.plan(tw.Conv(X, W), "cuda")


@pytest.mark.parametrize("name", ["cuda:", "cuda:-1", "cuda:x", "CUDA", "cuda:0:0", 0])
def test_bad_names(name):
    with pytest.raises(tw.ArgumentError, match="engine must be 'cpu', 'cuda' or 'cuda:N'"):
        tw.conv(X, W, engine=name)


def test_work_on_the_cpu_never_touches_cuda():
    run_script("""
        import sys
        import tilewright as tw

        tw.set_tf32(True)
        tw.elementwise([1.0], "relu")
        assert not [name for name in sys.modules if "cuda" in name or name.endswith(".gpu")]
    """)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    ["convolution", "elementwise", "inputs", "normalization", "out", "pad", "pooling", "reduction"],
)
def test_the_tests_of_the_functions_pass_on_a_real_gpu(name):
    real_gpu()
    options = ["-q", "-p", "tests.support.gpu.by_default", "-k", "not flushed"]  # a CPU's setting
    process = run_python("-m", "pytest", *options, f"tests/functions/test_{name}.py", cwd=CHECKOUT)
    assert process.returncode == 0, process.stdout
