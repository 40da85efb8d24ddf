import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.support.kernels import run_kernel
from tests.support.processes import run_python, run_script
from tests.support.workload import work, work_until_shared
from tilewright.cpu.threading.pool import OpenMP, pool

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(autouse=True)
def restore_settings():
    threads = tw.get_threads()
    yield
    tw.set_threads(threads)
    tw.set_flush_denormals(False)


@pytest.mark.parametrize("threads", [1, 2, 5, 9, 64, 150])
@pytest.mark.parametrize("tasks", [0, 1, 2, 7, 65, 300])
def test_each_task_runs_once_and_steps_run_in_order(tasks, threads):
    tw.set_threads(threads)
    assert work(tasks) <= min(tasks, threads)


def test_workers_help_until_they_are_turned_off():
    tw.set_threads(2)
    assert work_until_shared()
    tw.set_threads(1)
    assert {work() for _ in range(20)} == {1}


def test_a_guest_keeps_to_its_team_and_no_other_caller_does():
    def visit():
        with ThreadPoolExecutor(1) as other:
            return {work() for _ in range(20)}, other.submit(work_until_shared).result()

    tw.set_threads(3)
    assert pool.run_as_guest(OpenMP(), 1, visit) == ({1}, True)
    assert work_until_shared()


@pytest.mark.parametrize("step", [1, 23])
def test_callers_share_the_pool_while_its_size_changes(step):
    def call(turn):
        if turn % 50 == 0:
            tw.set_threads(1 + turn // 50 % 4 * step)
        return work(tasks=1 + turn % 23 * step, rounds=300)

    with ThreadPoolExecutor(4) as callers:
        assert max(callers.map(call, range(600))) <= 1 + 3 * step


# Counts the launcher's atomic writes. No task ends until as many have started as there are threads.
MEETING = """
import ctypes
from unittest import mock
import numpy as np
import tilewright as tw
from tests.support.kernels import run_kernel
from tilewright.cpu.threading import pool
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import constant
from tilewright.planning.lookup import CPU

atomics, atomic, python = np.zeros(1, np.int64), Pointer.atomic, pool._python

def counted(operation):
    def emit(self, *operands):
        atomic(Pointer.at(constant(self.module, atomics.ctypes.data, I64), I64), "add", 1)
        return operation(self, *operands)
    return emit

def failing(name, *types):
    function, numbers = python(name, *types), iter(range(1, 1000))
    if name != "PyThread_start_new_thread":
        return function
    return lambda *given: pool._NO_THREAD if next(numbers) in MISSING else function(*given)

def meet(k, task, counts):
    counts.atomic("add", 1)
    naps = k.variable(0)
    with k.repeat_while(lambda: (counts.atomic_load() < counts[1]) & (naps.value < 2000)):
        k.call(k.integer(pool._address(ctypes.CDLL(None).usleep)), 5000)
        naps.value += 1
    (counts + 2).atomic("add", (naps.value < 2000).cast(I64))

methods = {name: counted(getattr(Pointer, name)) for name in ("atomic", "compare_and_swap")}
with mock.patch.multiple(Pointer, **methods), mock.patch.object(pool, "_python", failing):
    pool.pool.start()
threads = tw.get_threads()
counts = np.array([0, threads - len(MISSING), 0])
run_kernel(CPU, meet, [counts], tasks=threads)
print(counts[2], atomics[0])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs usleep")
@pytest.mark.parametrize(("threads", "missing"), [(64, [1, 8, 9, 32, 63]), (200, [])])
def test_every_worker_is_reached_with_a_few_atomic_operations_each(threads, missing):
    source = f"MISSING = {missing}{MEETING}"
    process = run_script(source, TILEWRIGHT_THREADS=threads, TILEWRIGHT_CACHE="off")
    met, atomics = map(int, process.stdout.split())
    assert met == threads
    assert 4 * threads < atomics < 30 * threads


def halve(k, task, array):
    array[task] *= 0.5


def test_denormals_are_flushed_on_request_and_only_inside_kernels(any_cpu):
    tw.set_threads(3)
    tiny = np.float32(1e-40)
    for flush in (False, True, False):
        tw.set_flush_denormals(flush)
        array = np.full(20_000, tiny)

        run_kernel(any_cpu, halve, [array], tasks=array.size)

        assert tiny.view(np.int32) // 2 == (tiny / 2).view(np.int32) > 0
        assert set(array.view(np.int32)) == {0 if flush else (tiny / 2).view(np.int32)}


def test_an_idle_pool_uses_no_processor_time():
    process = run_script(
        """
        import time
        from tests.support.workload import work_until_shared
        assert work_until_shared()
        time.sleep(0.05)
        start = time.process_time()
        time.sleep(0.3)
        print(time.process_time() - start)
        """,
        TILEWRIGHT_THREADS=2,
        OPENBLAS_NUM_THREADS=1,
    )
    assert float(process.stdout) < 0.01


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
@pytest.mark.parametrize(("limit", "field", "megabytes"), [("AS", 0, 700), ("DATA", 5, 200)])
def test_threads_leave_room_under_a_limit_on_memory(limit, field, megabytes):
    process = run_script(
        f"""
        import mmap, resource
        import numpy as np
        import tilewright as tw

        used = int(open("/proc/self/statm").read().split()[{field}]) * mmap.PAGESIZE
        kind = resource.RLIMIT_{limit}
        resource.setrlimit(kind, (used + ({megabytes} << 20), resource.getrlimit(kind)[1]))
        x, w = np.ones((1, 8, 16, 16), np.float32), np.ones((8, 8, 3, 3), np.float32)
        for _ in range(5):
            assert (tw.conv(x, w, algorithm="direct") == 72).all()
            tw.set_threads(64)
        np.empty({megabytes} << 18, np.uint8)  # a quarter of the room
        print(tw.get_threads())
        """,
        TILEWRIGHT_THREADS=64,
        TILEWRIGHT_CACHE="off",
        OPENBLAS_NUM_THREADS=1,
    )
    assert 1 <= int(process.stdout) < 64


# Keeps a thread in kernels, one in the compiler and one in the planner, until the process ends.
BUSY = """
import os, signal, threading, time
import numpy as np
import tilewright as tw
from tests.support.kernels import run_kernel
from tests.support.workload import CPU, work, work_until_shared

def compile_one():
    array = np.zeros(1)
    run_kernel(CPU, lambda k, task, pointer: pointer.store(pointer[0] + 1), [array])
    assert array[0] == 1

def plan_one():
    assert tw.plan(tw.Conv(np.ones((1, 8, 9, 9)), np.ones((8, 8, 3, 3)))).scratch_bytes

def repeat(action):
    while True:
        action()

for action in (work, compile_one, plan_one):
    threading.Thread(target=repeat, args=[action], daemon=True).start()
"""


@needs_fork
def test_a_child_forked_while_candidates_are_being_imported_can_plan():
    source = """
        import os, signal, sys, threading, time
        import numpy as np
        import tilewright as tw

        def plan():
            return tw.plan(tw.Pool(np.ones((1, 2, 4, 4)), "max", 2))

        class Stall:
            def find_spec(self, name, *_):
                if name.startswith("tilewright.cpu.ops.pooling.") and not importing.is_set():
                    importing.set()
                    time.sleep(0.1)

        importing = threading.Event()
        sys.meta_path.insert(0, Stall())
        threading.Thread(target=plan).start()
        assert importing.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(plan().name == "reference")
        print(os.waitpid(child, 0)[1])
    """
    assert run_script(source).stdout == "0\n"


@needs_fork
def test_a_child_forked_from_a_busy_process_has_a_pool_of_its_own():
    forks = """
for turn in range(10):  # the first comes while the other threads are still starting up
    if (child := os.fork()) == 0:
        signal.alarm(60)
        compile_one()
        plan_one()
        os._exit(0 if work_until_shared() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""
    run_script(BUSY + forks, TILEWRIGHT_THREADS=2)


@pytest.mark.parametrize("delay", [0, 0.01, 0.03, 0.1])
def test_python_exits_cleanly_beside_busy_daemon_threads(delay):
    process = run_script(f"{BUSY}work()\ntime.sleep({delay})", TILEWRIGHT_THREADS=3, timeout=60)
    assert process.stderr == ""


@pytest.mark.parametrize(
    "method", ["spawn", *(pytest.param(name, marks=needs_fork) for name in ("fork", "forkserver"))]
)
def test_primitives_travel_to_other_processes(method, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import multiprocessing
import numpy as np
import tilewright as tw

if __name__ == "__main__":
    x, w = np.ones((2, 3, 8, 8), np.float32), np.ones((4, 3, 3, 3), np.float32)
    primitive = tw.plan(tw.Conv(x, w), constant=["w"]).compile()
    packed = primitive.prepare("w", w)
    with multiprocessing.get_context({method!r}).Pool(2) as processes:
        results = processes.starmap(primitive, [(x, packed), (2 * x, packed)])
    print(*(np.unique(y) for y in [primitive(x, packed), *results]))
""")
    process = run_python(script, TILEWRIGHT_THREADS=2)
    assert process.stdout == "[27.] [27.] [54.]\n", process.stderr
