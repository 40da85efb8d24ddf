"""PyTorch's threads and processes."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.processes import run_python, run_script


def test_two_processes_train_one_model(tmp_path):
    def run(rank):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        script = Path(__file__).with_name("distributed.py")
        return run_python(
            script, rank, tmp_path / "meeting", GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS=1
        )

    with ThreadPoolExecutor(2) as threads:
        processes = list(threads.map(run, range(2)))

    errors = "".join(process.stderr for process in processes)
    assert [process.returncode for process in processes] == [0, 0], errors
    assert processes[0].stdout == processes[1].stdout != ""
    assert "strides" not in processes[0].stderr  # its warning of a gradient that must be copied


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_operators_run_on_the_threads_of_pytorch_except_after_a_fork():
    run_script(
        """
        import os, signal, threading
        import torch
        import tilewright.interop.torch as twt

        x = torch.ones(64, 1 << 14)

        def check():
            assert twt.reduce(x, "sum", 1).tolist() == [1 << 14] * 64

        def count_threads_started(threads):
            # OpenMP gives each thread that calls it a team of its own, which the pool does not.
            torch.set_num_threads(threads)
            before = set(os.listdir("/proc/self/task"))
            check()
            started.append(len(set(os.listdir("/proc/self/task")) - before))

        check()
        started = []
        for threads in (1, 2, 4):
            (caller := threading.Thread(target=count_threads_started, args=[threads])).start()
            caller.join()
        assert started == [0, 1, 3], started

        if (child := os.fork()) == 0:
            signal.alarm(60)
            check()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        """,
        TILEWRIGHT_THREADS=3,
        OMP_NUM_THREADS=2,
    )
