import gc
import sys
import threading
from ctypes import CFUNCTYPE, c_int64

import pytest

from tests.support.processes import run_script
from tilewright.language import compiler
from tilewright.language.bounded import BoundedCache
from tilewright.language.collector import collector_paused
from tilewright.language.kernel import Kernel
from tilewright.language.llvm import binding
from tilewright.language.target import host_targets

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and fork")


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_loaded", BoundedCache(0))


def request(number, on_trace=lambda number: None):
    """For a function that sums the numbers below this one."""

    def trace(k):
        on_trace(number)
        with k.function("total", 0):
            total = k.variable(0)
            with k.loop(k.opaque(number)) as i:
                total.value += i
            k.leave(total.value)

    return compiler.Request("tilewright.total", number, host_targets()[0], trace, ["total"])


def load_and_check(numbers, on_trace=lambda number: None, threads=3):
    codes = compiler.load_all([request(number, on_trace) for number in numbers], threads)
    totals = [CFUNCTYPE(c_int64)(code["total"])() for code in codes]
    assert totals == [sum(range(number)) for number in numbers]


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_a_batch_compiles_each_missing_kernel_once_and_counts_them(threads):
    load_and_check([3, 5])
    traced, counts = [], []
    token = compiler.watcher.set(lambda *count: counts.append(count))
    load_and_check([9, 3, 2, 9, 5, 7, 2], traced.append, threads)
    compiler.watcher.reset(token)

    assert sorted(traced) == [2, 7, 9]
    assert sorted(counts) == [(0, 3), (1, 3), (2, 3), (3, 3)]
    assert gc.isenabled()


def test_kernels_are_compiled_side_by_side():
    meeting, threads = threading.Barrier(3), set()

    def meet(number):
        threads.add(threading.current_thread())
        meeting.wait(60)

    load_and_check([2, 3, 4], meet)
    assert len(threads - {threading.current_thread()}) == 3


def test_threads_make_the_same_objects_as_one_does():
    requests, alone = [request(number) for number in range(24)], []
    for each in requests:
        each.trace(kernel := Kernel(each.target))
        alone.append(compiler.translate(kernel))

    assert compiler._compiled(requests, threads=6) == alone


def test_an_error_reaches_the_caller_and_finished_kernels_are_kept():
    def fail(number):
        if number == 4:
            raise LookupError("no fourth")

    with pytest.raises(LookupError, match="no fourth"):
        load_and_check(range(9), fail)
    traced = []
    load_and_check(range(9), traced.append)

    assert min(traced) == 4


def test_the_caller_compiles_if_no_thread_starts(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    load_and_check(range(3))


def test_the_caller_compiles_if_it_holds_the_lock_of_llvmlite():
    with binding().ffi.lib._lock:
        load_and_check(range(3))


_SIGNAL = """
import os, signal, threading, time
from tests.language.test_batches import load_and_check

traced, handled = [], threading.Event()

def send_signal(number):
    traced.append(number)
    if number == 102:
        os.kill(os.getpid(), signal.SIGINT)
    if number >= 102:
        handled.wait(60)
        time.sleep(0.05)
"""


@posix_only
def test_ctrl_c_ends_a_batch_early_and_the_next_one_works():
    source = """
def interrupt(*_):
    handled.set()
    raise KeyboardInterrupt

signal.signal(signal.SIGINT, interrupt)
try:
    load_and_check(range(100, 300), send_signal)
except KeyboardInterrupt:
    print(len(traced))
load_and_check(range(8))
"""
    assert 3 <= int(run_script(_SIGNAL + source, TILEWRIGHT_CACHE="off").stdout) < 200


@posix_only
def test_both_sides_of_a_fork_in_a_signal_handler_finish_the_batch():
    source = """
def fork(*_):
    global child
    handled.set()
    child = os.fork()
    signal.alarm(60)

signal.signal(signal.SIGINT, fork)
load_and_check(range(100, 109), send_signal)
load_and_check(range(9, 12))
if child:
    print(os.waitpid(child, 0)[1])
"""
    assert run_script(_SIGNAL + source, TILEWRIGHT_CACHE="off").stdout == "0\n"


def test_a_batch_compiles_with_small_stacks_and_at_exit():
    source = """
        import atexit, threading
        from tests.language.test_batches import load_and_check

        threading.stack_size(1 << 15)
        load_and_check(range(3))
        assert threading.stack_size() == 1 << 15
        atexit.register(lambda: print(load_and_check(range(3, 6))))
    """
    assert run_script(source, TILEWRIGHT_CACHE="off").stdout == "None\n"


@pytest.mark.parametrize("was_on", [True, False])
def test_a_pause_leaves_the_collector_as_it_was(was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        with pytest.raises(LookupError), collector_paused(), collector_paused():
            assert not gc.isenabled()
            raise LookupError
        assert gc.isenabled() == was_on
    finally:
        gc.enable()
