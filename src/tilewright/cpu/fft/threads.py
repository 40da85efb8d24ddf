"""Threads for NumPy calls, which the native pool cannot make. They last for one call."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import Thread

import numpy as np

from tilewright.cpu.pool import pool


def share(tasks: int, work: Callable[[Iterator[int]], None]) -> None:
    """Call `work` on each thread, with an iterator over the tasks that the thread wins."""
    waiting, failures = deque(range(tasks)), list[BaseException]()

    def won() -> Iterator[int]:
        with suppress(IndexError):
            while not failures:
                yield waiting.popleft()

    def serve() -> None:
        try:
            with np.errstate(all="ignore"):
                work(won())
        except BaseException as failure:
            failures.append(failure)

    helpers = []
    with suppress(RuntimeError):  # a thread that cannot start, as at exit, costs only speed
        for _ in range(min(pool.threads, tasks) - 1):
            (helper := Thread(target=serve, name="tilewright-fft")).start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
