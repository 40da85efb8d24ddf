"""Python threads for NumPy's calls, which the native pool cannot make."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tilewright.cpu.threading.pool import pool

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future


Task = TypeVar("Task")


def share(tasks: Sequence[Task], work: Callable[[Iterator[Task]], None]) -> None:
    """Call `work` on each thread, with an iterator over the tasks that the thread wins.

    The caller works too, so a worker that is busy or missing costs only speed.
    """
    waiting, failures, threads = deque(tasks), list[BaseException](), pool.threads

    def won() -> Iterator[Task]:
        with suppress(IndexError):
            while not failures:
                yield waiting.popleft()

    def serve() -> None:
        try:
            with np.errstate(all="ignore"):
                work(won())
        except BaseException as failure:
            failures.append(failure)

    offers: list[Future[None]] = []
    with suppress(RuntimeError):  # no thread may start while the interpreter exits
        for _ in range(min(threads, len(tasks)) - 1):
            offers.append(_workers(threads - 1, os.getpid()).submit(serve))
    serve()
    for offer in offers:
        if not offer.cancel():
            offer.result()
    if failures:
        raise failures[0]


@lru_cache(maxsize=1)
def _workers(count: int, process: int) -> Executor:
    """Threads that sleep between calls, since starting one takes as long as a small transform.

    A forked child has none of its parent's threads, so the process is part of the key.
    """
    from concurrent.futures import ThreadPoolExecutor  # which is slow to import

    return ThreadPoolExecutor(count, "tilewright-fft")
