"""Threads that compile while their caller waits. They live for one batch of kernels.

The caller holds the lock for them, so they must never take it. Whatever they leave undone, through
an error, a fork or a lack of threads, the caller does itself.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TypeVar

from tilewright.language.collector import collector_paused
from tilewright.language.llvm import lock, serves_other_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

# Tracing and parsing, a fifth of the work, run on one thread at a time. More would only wait.
_MOST_HELPERS = 6
_STACK_BYTES = 8 << 20  # LLVM recurses deeply, and the program may have asked for small stacks
_POLL_SECONDS = 0.002

_jobs: deque[Callable[[], None]] = deque()
_at_work: list[AbstractContextManager[object]] = []  # each helper holds one of these locks


def map_on_threads(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """`work(item)` for each item, on up to so many threads. Hold the lock to call it."""
    results: dict[int, Result] = {}

    def do(i: int) -> None:
        results[i] = work(items[i])

    helpers = min(threads, len(items), _MOST_HELPERS)
    if helpers > 1 and serves_other_threads() and not sys.is_finalizing():
        _share([partial(do, i) for i in range(len(items))], helpers)
    return [results[i] if i in results else work(item) for i, item in enumerate(items)]


@collector_paused()  # or a helper could run the program's finalizers, which may take the lock
def _share(jobs: Sequence[Callable[[], None]], helpers: int) -> None:
    try:
        _jobs.extend(jobs)
        if sum(_start_helper() for _ in range(helpers)):
            while _jobs:  # not `join`, which takes a thread for finished once it is interrupted
                time.sleep(_POLL_SECONDS)
    finally:
        _dismiss()


def _start_helper() -> bool:
    _at_work.append(at_work := threading.RLock())
    usual = threading.stack_size(_STACK_BYTES)
    try:
        threading.Thread(target=_help, args=[at_work], name="tilewright compiler").start()
    except RuntimeError:
        return False
    finally:
        threading.stack_size(usual)
    return True


def _help(at_work: AbstractContextManager[object]) -> None:
    with at_work:
        with suppress(BaseException):  # the jobs ran out, or the caller will meet the error too
            while True:
                _jobs.popleft()()
        _jobs.clear()


def _dismiss() -> None:
    """Drop the jobs that have not begun, and wait for those that have."""
    _jobs.clear()
    while _at_work:
        with _at_work[-1]:
            del _at_work[-1:]


def _before_fork() -> None:
    """The lock does not hold back a fork by the caller itself, in a signal handler."""
    with lock:
        _dismiss()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
