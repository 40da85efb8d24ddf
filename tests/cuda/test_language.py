"""Threads, barriers and warp operations, and the faults that the imitated GPU must notice."""

import signal

import numpy as np
import pytest

import tilewright as tw
from tests.support.processes import run_python
from tilewright.cuda.arrays import upload
from tilewright.cuda.divisors import Divisor
from tilewright.cuda.program import Placed, Program
from tilewright.language import compiler
from tilewright.language.gpu import GpuKernel, ptx_of
from tilewright.language.module import F32, I32
from tilewright.planning.lookup import find_engine


def launch(emit, x, *arguments, blocks=1, threads=64):
    """Run `emit(k, x, y, *arguments)`, and return y, which starts as a copy of x."""
    device, spec = find_engine("cuda").device, tw.TensorSpec(x.shape, x.dtype)
    program = Program(device, {"x": Placed(spec), "y": Placed(spec)}, "half_even")
    program.step(emit, blocks, threads, program.view("x").base, program.view("y").base, *arguments)
    arrays = [upload(device, x, spec) for _ in range(2)]
    program.run([array._address for array in arrays])
    return arrays[1].to_numpy()


def reverse_blocks(k, x, y, waits):
    board, first = k.shared(F32, k.threads), k.block * k.threads
    board[k.thread] = x[first + k.thread]
    if waits:
        k.barrier()
    y[first + k.thread] = board[k.threads - 1 - k.thread]


def test_a_barrier_orders_shared_memory(gpu):
    x = np.arange(192, dtype=np.float32).reshape(3, 64)
    np.testing.assert_array_equal(launch(reverse_blocks, x, True, blocks=3), x[:, ::-1])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_threads_of_a_warp_swap_vectors(gpu, dtype):
    def swap(k, x, y, distance):
        (y + k.thread * 2).store(k.swap((x + k.thread * 2).load(2), distance))

    x = (np.arange(128).reshape(64, 2) * 3**25).astype(dtype)
    np.testing.assert_array_equal(launch(swap, x, 21), x[np.arange(64) ^ 21])


def copy_odd_vectors(k, x, y, waits):
    mine = k.shared(F32, 4 * k.threads) + 4 * k.thread
    k.start_copy(mine, x + 4 * k.thread, 4, (k.thread & 1).equals(1))
    k.group_copies()
    if waits:
        k.await_copies(0)
    (y + 4 * k.thread).store(mine.load(4))
    k.await_copies(0)


def test_a_copy_to_shared_memory_brings_a_vector_or_zeros(gpu):
    x = np.arange(1, 257, dtype=np.float32).reshape(64, 4)
    np.testing.assert_array_equal(
        launch(copy_odd_vectors, x, True), x * (np.arange(64) % 2)[:, None]
    )


def test_the_imitation_shows_a_copy_that_is_not_awaited(bindings):
    assert np.isnan(launch(copy_odd_vectors, np.ones(256, np.float32), False)).all()


def test_division_by_a_multiplier_is_exact(gpu, rng):
    def divide(k, x, y, divisor):
        y[k.thread] = x[k.thread] // divisor

    for value in (1, 2, 3, 7, 641, 65535, 65537, 2**30 - 1, 2**30 + 1, 2**31 - 1):
        multiples = rng.integers(1, (2**31 - 1) // value, 31, endpoint=True) * value
        x = np.int32([0, 2**31 - 1, *multiples, *(multiples - 1)])
        np.testing.assert_array_equal(launch(divide, x, Divisor(value)), x // value)


def test_ptx_is_kept_on_disk(tmp_path, monkeypatch):
    def trace():
        with (k := GpuKernel(32, I32)).entry([]):
            k.barrier()
        return k

    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    text = ptx_of("tilewright.example", (), trace)
    assert text == compiler.translate(trace(), assembly=True) and b"bar.sync" in text
    assert ptx_of("tilewright.example", (), pytest.fail) == text


@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_imitation_shows_a_missing_barrier(bindings, is_reversed):
    bindings.is_reversed = is_reversed
    assert np.isnan(launch(reverse_blocks, np.ones(64, np.float32), False)).any()


def some_skip_a_barrier(k, x, y):
    with k.when(k.thread < 32):
        k.barrier()


def some_skip_a_swap(k, x, y):
    with k.when(k.thread > 0):
        y[k.thread] = k.swap(x[k.thread], 1)


def load_across_vectors(k, x, y):
    y.store((x + 1).load(4))


@pytest.mark.parametrize(
    ("emit", "message"),
    [
        (some_skip_a_barrier, "wait together"),
        (some_skip_a_swap, "wait together"),
        (load_across_vectors, "misaligned"),
    ],
)
def test_the_imitation_refuses_what_a_gpu_would(bindings, emit, message):
    with pytest.raises(AssertionError, match=message):
        launch(emit, np.ones(64, np.float32))


@pytest.mark.parametrize("source", ["x", "k.shared(x.dtype, 64)"])
def test_the_imitation_dies_of_a_read_past_the_end(bindings, source, tmp_path):
    script = f"""if True:
        import numpy as np
        from tests.cuda.test_language import launch
        from tests.support.gpu.machines import imitated_gpus

        def emit(k, x, y):
            y[k.thread] = {source}[k.thread + 65]

        with imitated_gpus():
            launch(emit, np.ones(128, np.float32))
    """
    assert run_python("-c", script, cwd=tmp_path).returncode == -signal.SIGSEGV
