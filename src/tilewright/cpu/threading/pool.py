"""The process's one thread pool, and the function that launches programs on it.

Its code, state and locks are never freed, since a worker may be spinning while Python exits.
"""

from __future__ import annotations

import ctypes
import os
import timeit
from collections.abc import Callable
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_char_p, c_int, c_int64, c_size_t, c_ulong, c_void_p
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tilewright.cpu.machine.address_space import affordable_threads
from tilewright.cpu.machine.cores import MOST_THREADS, allowed_cores, default_threads
from tilewright.cpu.threading import launcher
from tilewright.cpu.threading.launcher import RECORD_BYTES, RECORD_WORDS, Mailbox, Pool
from tilewright.language import compiler
from tilewright.language.llvm import lock
from tilewright.language.target import host_targets

Result = TypeVar("Result")

# Long enough to bridge the gap between two calls, short enough to leave BLAS its cores.
_SPIN_SECONDS = 100e-6
_METH_FASTCALL = 0x80
_NO_THREAD = c_ulong(-1).value


class OpenMP(NamedTuple):
    """The addresses of two functions of a runtime that another library has loaded."""

    parallel: int = 0
    thread_number: int = 0

    @classmethod
    def of(cls, library: ctypes.CDLL) -> OpenMP:
        """Raises AttributeError if neither the library nor one that it needs has them."""
        return cls(_address(library.GOMP_parallel), _address(library.omp_get_thread_num))


_NO_OPENMP = OpenMP()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _address(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def _allocate_forever(size: int) -> int:
    address = _python("PyMem_RawCalloc", c_void_p, c_size_t, c_size_t)(size + RECORD_BYTES, 1)
    return int(address + -address % RECORD_BYTES)


def _held_lock() -> int:
    lock = _python("PyThread_allocate_lock", c_void_p)()
    _python("PyThread_acquire_lock", c_int, c_void_p, c_int)(lock, 1)
    return int(lock)


def _thread_local_key() -> int:
    key = _python("PyThread_tss_alloc", c_void_p)()
    if not key or _python("PyThread_tss_create", c_int, c_void_p)(key):
        raise OSError("the process has no thread-local storage left")
    return int(key)


class _Workers:
    def __init__(self) -> None:
        imports = {name: _address(ctypes.pythonapi[name]) for name in launcher.IMPORTS}
        self._code = compiler.load(
            launcher.__name__, None, host_targets()[0], launcher.trace, launcher.EXPORTS, imports
        )
        self._code.keep_forever()
        self._address = _allocate_forever(MOST_THREADS * RECORD_BYTES)
        self._words = (c_int64 * (MOST_THREADS * RECORD_WORDS)).from_address(self._address)
        self._words[Pool.NAP_LOCK] = _held_lock()
        self._words[Pool.TEAM_KEY], self._words[Pool.JOIN] = _thread_local_key(), self._code["join"]
        set_thread_local = _python("PyThread_tss_set", c_int, c_void_p, c_void_p)
        self.set_team = partial(set_thread_local, self._words[Pool.TEAM_KEY])
        self._openmp = _NO_OPENMP
        self._started = 1
        self._spins = self._spins_in(_SPIN_SECONDS)

        method = _MethodDefinition.from_address(_allocate_forever(ctypes.sizeof(_MethodDefinition)))
        method.name, method.function, method.flags = b"launch", self._code["launch"], _METH_FASTCALL
        new = _python("PyCFunction_NewEx", ctypes.py_object, c_void_p, ctypes.py_object, c_void_p)
        self.launch: Callable[..., object] = new(ctypes.addressof(method), self._address, None)

    def configure(self, threads: int, flush_denormals: bool) -> int:
        """Start the workers that there is room for, and return the number of threads in use."""
        if threads > self._started:
            threads = min(threads, affordable_threads(self._started))
        start = _python("PyThread_start_new_thread", c_ulong, c_void_p, c_void_p)
        for thread in range(self._started, threads):
            mailbox = thread * RECORD_WORDS
            self._words[mailbox + Mailbox.LOCK], self._words[mailbox + Mailbox.THREAD] = (
                _held_lock(),
                thread,
            )
            if start(self._code["serve"], self._address + 8 * mailbox) == _NO_THREAD:
                self._words[mailbox + Mailbox.JOB] = launcher.MISSING
        self._started = max(self._started, threads)
        # With more threads than cores, one that spins keeps another from working.
        self._words[Pool.SPINS] = self._spins if threads <= allowed_cores() else 0
        self._words[Pool.THREADS], self._words[Pool.FLUSH_DENORMALS] = threads, flush_denormals
        return threads

    def use_openmp(self, openmp: OpenMP) -> None:
        if openmp is not self._openmp:
            self._words[Pool.OPENMP_THREAD] = openmp.thread_number  # before a launcher can need it
            self._words[Pool.OPENMP_PARALLEL], self._openmp = openmp.parallel, openmp

    def _spins_in(self, seconds: float) -> int:
        idle, trial = CFUNCTYPE(c_int64, c_int64)(self._code["idle"]), 500
        return int(trial * seconds / max(1e-7, min(timeit.repeat(lambda: idle(trial), number=1))))


class ThreadPool:
    """The pool of worker threads. It starts on first use, and again in a forked child."""

    launch: Callable[..., object]
    _workers: _Workers | None

    def __init__(self) -> None:
        self._threads = 0
        self.flush_denormals = False
        self._is_forked = False
        self._forget_workers()

    @property
    def threads(self) -> int:
        if not self._threads:
            self._threads = default_threads()
        return self._threads

    def configure(self, *, threads: int | None = None, flush_denormals: bool | None = None) -> None:
        with lock:
            self._threads = threads or self._threads
            if flush_denormals is not None:
                self.flush_denormals = flush_denormals
            if self._workers:
                self._threads = self._workers.configure(self.threads, self.flush_denormals)

    def start(self) -> None:
        with lock:
            if self._workers is None:
                threads, workers = self.threads, _Workers()
                self._threads = workers.configure(threads, self.flush_denormals)
                self._workers, self.launch = workers, workers.launch

    def run_as_guest(
        self, openmp: OpenMP, team: int, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Call a function whose launches use at most `team` threads, and those of `openmp`.

        A forked child uses the workers, since GNU OpenMP would wait for its parent's threads.
        """
        if self._workers is None:
            self.start()
        workers = self._workers
        assert workers is not None
        workers.use_openmp(_NO_OPENMP if self._is_forked else openmp)
        try:
            workers.set_team(team)
            return function(*arguments)
        finally:
            workers.set_team(0)

    def _start_and_launch(self, *buffers: object) -> object:
        self.start()
        return self.launch(*buffers)

    def _forget_workers(self) -> None:
        self._workers = None
        self.launch = self._start_and_launch

    def _after_fork(self) -> None:
        self._is_forked = True
        self._forget_workers()


pool = ThreadPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool._after_fork)
