"""How many threads fit under the limits that `ulimit -v` and `ulimit -d` set."""

from __future__ import annotations

import mmap
import sys
from pathlib import Path

from tilewright.cpu.machine.cores import MOST_THREADS

_USAGE = Path("/proc/self/statm")
_ARENA_BYTES = 64 << 20  # what glibc's malloc reserves for a new thread
_USUAL_STACK_BYTES = 8 << 20
# The workers take one part in this many. The rest is for arrays, the compiler and other threads.
_SHARE = 4


def affordable_threads(running: int) -> int:
    """The most threads to have, the caller's included, given how many there are already."""
    if sys.platform != "linux" or not _USAGE.exists():
        return MOST_THREADS
    import resource

    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stack = _USUAL_STACK_BYTES if stack == resource.RLIM_INFINITY else stack
    most = MOST_THREADS
    # Each limit, with the field of statm that counts against it, and the bytes of one worker.
    for kind, field, cost in (
        (resource.RLIMIT_AS, 0, stack + _ARENA_BYTES),
        (resource.RLIMIT_DATA, 5, stack),
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            used = int(_USAGE.read_bytes().split()[field]) * mmap.PAGESIZE
            room = limit - used + (running - 1) * cost
            most = min(most, 1 + room // (_SHARE * cost))
    return max(most, running)
