"""Calls work on their caller's stream, and keep their order whichever streams they are on."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import local
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.support.gpu.driver import LEGACY
from tests.support.gpu.lending import Lent, LentByInterface, taken

X = np.arange(-12, 12, dtype=np.float32).reshape(2, 3, 4)
FIRST, SECOND = 0x7F00, 0x7F80
WAITS = {"cuStreamSynchronize", "cuCtxSynchronize"}


class CuPyArray(Lent):
    pass


@pytest.fixture
def current(monkeypatch):
    """Poses as CuPy, whose current stream on this thread is `current.ptr`."""
    stream = local()
    cuda = SimpleNamespace(get_current_stream=lambda ordinal: stream)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=CuPyArray, cuda=cuda))
    return stream


def test_a_call_lies_between_its_callers_work_and_waits_for_no_other_stream(bindings, current):
    current.ptr, x, out = FIRST, CuPyArray(np.zeros_like(X)), CuPyArray(np.zeros_like(X))
    tw.elementwise(x, "abs", out=out)
    bindings.streams[LEGACY].pending.append(lambda: pytest.fail("it is no part of the call"))

    bindings.streams[FIRST].pending.append(lambda: np.copyto(x.array, X))
    tw.elementwise(x, "abs", out=out)
    bindings.streams[FIRST].pending.append(lambda: x.array.fill(7))

    assert set(x.streams) == {FIRST} and not WAITS & {*bindings.calls} and not out.array.any()
    bindings.finish(FIRST)
    np.testing.assert_array_equal(out.array, abs(X))


def test_a_loop_on_one_stream_reuses_memory_without_waiting(bindings, current):
    current.ptr, seen = FIRST, []
    for factor in range(4):
        y = taken(tw.elementwise(CuPyArray(X), tw.post.linear(factor)), FIRST)
        memory = bindings.allocations[y.ctypes.data][: y.nbytes].view(y.dtype)
        bindings.streams[FIRST].pending.append(lambda memory=memory: seen.append(memory.copy()))
        del y

    assert len(bindings.allocations) == 1 and not WAITS & {*bindings.calls}
    bindings.finish(FIRST)
    np.testing.assert_array_equal(seen, np.outer(range(4), X))


@pytest.mark.parametrize("consumer", [LEGACY, FIRST, SECOND])
@pytest.mark.parametrize("later", [0, FIRST, SECOND])
def test_memory_is_reused_only_after_its_borrowers_work(bindings, current, consumer, later):
    current.ptr, seen = FIRST, []
    address = taken(tw.elementwise(CuPyArray(X)), consumer).ctypes.data
    memory = bindings.allocations[address][: X.nbytes].view(X.dtype)
    bindings.streams[consumer].pending.append(lambda: seen.append(memory.copy()))

    current.ptr = later
    y = tw.elementwise(CuPyArray(X), "abs")

    assert y._address == address
    np.testing.assert_array_equal(y.to_numpy(), abs(X))
    np.testing.assert_array_equal(seen, [X.ravel()])


@pytest.mark.parametrize("later", [0, SECOND])
def test_a_result_outlives_the_stream_that_made_it(bindings, current, later):
    current.ptr = FIRST
    y = tw.elementwise(CuPyArray(X), "abs")
    bindings.streams[FIRST].is_destroyed, current.ptr = True, later

    z = taken(tw.elementwise(y, tw.post.add(CuPyArray(X))), later or LEGACY)

    bindings.finish(later or LEGACY)
    np.testing.assert_array_equal(z, abs(X) + X)


def test_arrays_on_two_streams_are_both_awaited(bindings, current):
    current.ptr, x, operand = FIRST, np.zeros_like(X), np.zeros_like(X)
    for stream, array in (FIRST, x), (SECOND, operand):
        bindings.streams[stream].pending.append(lambda array=array: np.copyto(array, X))

    add = tw.post.add(LentByInterface(bindings, operand, stream=SECOND))

    np.testing.assert_array_equal(tw.elementwise(CuPyArray(x), add).to_numpy(), 2 * X)


def test_threads_on_streams_of_their_own_share_the_pool(bindings, current):
    def chain(stream):
        current.ptr, out = stream, CuPyArray(np.zeros_like(X))
        for _ in range(20):
            tw.elementwise(tw.elementwise(CuPyArray(X), tw.post.add(out)), out=out)
        bindings.finish(stream or LEGACY)
        return out.array

    with ThreadPoolExecutor(3) as threads:
        for total in threads.map(chain, (0, FIRST, SECOND)):
            np.testing.assert_array_equal(total, 20 * X)
