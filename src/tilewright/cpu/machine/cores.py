"""How many cores this process may use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from tilewright.errors import ArgumentError

MOST_THREADS = 1024


def default_threads() -> int:
    if text := os.environ.get("TILEWRIGHT_THREADS", "").strip():
        if not (threads := _count(text)) or threads > MOST_THREADS:
            raise ArgumentError(f"TILEWRIGHT_THREADS must be 1 to {MOST_THREADS}, got {text!r}")
        return threads
    # OpenMP's variable may list a count per level of nesting, and is not ours to complain about.
    threads = _count(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip())
    return min(threads or allowed_cores(), MOST_THREADS)


@cache
def allowed_cores(root: Path = Path("/")) -> int:
    """The number of cores that the affinity mask and every enclosing cgroup's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *(math.ceil(quota) for quota in _quotas(root))])


def _count(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def _quotas(root: Path) -> Iterator[float]:
    try:
        lines = (root / "proc/self/cgroup").read_bytes().splitlines()
    except OSError:
        return
    for line in map(os.fsdecode, lines):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):  # in a container, only the top one is there
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = b" ".join((root / mount / folder / name).read_bytes() for name in files)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    yield quota / period
