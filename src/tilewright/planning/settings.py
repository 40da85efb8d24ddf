"""Settings of the engines, for the whole process."""

from __future__ import annotations

from tilewright.cpu.machine.cores import MOST_THREADS
from tilewright.cpu.threading.pool import pool
from tilewright.errors import ArgumentError
from tilewright.operations.parameters import flag, integer
from tilewright.planning.plans import primitives
from tilewright.runtime.engine import Engine


def get_threads() -> int:
    """The most threads that one call uses, the caller's included."""
    return pool.threads


def set_threads(n: int) -> None:
    """Use at most `n` threads for each call. Results keep the same bits."""
    n = integer("set_threads: n", n, least=1)
    if n > MOST_THREADS:
        raise ArgumentError(f"set_threads: n must be at most {MOST_THREADS}, got {n}")
    pool.configure(threads=n)
    primitives.clear()  # their tasks were cut for the old number


def set_flush_denormals(flush: bool) -> None:
    """Treat numbers below the normal range as zero inside kernels, and nowhere else.

    Some processors compute with such numbers tens of times more slowly. It is off at first.
    """
    pool.configure(flush_denormals=flag("set_flush_denormals: flush", flush))


def set_tf32(allow: bool) -> None:
    """Let a GPU round the factors of float32 convolutions to TF32, which has 10 bits of fraction.

    That puts them on tensor cores. It is off at first, and bears on plans made from then on.
    """
    Engine.allows_tf32 = flag("set_tf32: allow", allow)
    primitives.clear()
