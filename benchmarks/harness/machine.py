"""The processor, and the most arithmetic that it can do."""

from __future__ import annotations

import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.harness.worker import best_time
from tilewright.cpu.machine.processor import chosen_target, host_caches
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import fma

_CHAINS = 12  # enough to hide the latency of two or three FMA units, in 16 registers
_STEPS = 100_000
_TASKS_PER_THREAD = 16


def describe() -> dict[str, Any]:
    """Call it in a worker, where the run's threads and instruction set hold."""
    target = chosen_target()
    return {
        "processor": f"{_processor()} ({target.cpu})",
        "caches_kib": [size >> 10 for size in host_caches()],
        "isa": target.isa,
        "threads": tw.get_threads(),
        "peak_gflops": fma_peak() / 1e9,
        "python": platform.python_version(),
    }


def fma_peak() -> float:
    """The float32 operations a second of all threads, on numbers that stay in registers."""
    target, tasks = chosen_target(), _TASKS_PER_THREAD * tw.get_threads()
    sums = np.zeros((tasks, _CHAINS * target.lanes(np.dtype(np.float32)), 1), np.float32)
    one = np.ones((sums.shape[1], 1, 1), np.float32)
    # A program takes its arrays from an operation. This one only lends their shapes.
    program = Program(tw.Conv(sums, one, groups=len(one)), target)
    program.step(_count_by_fma, Grid.each(tasks), program.array("x"), program.array("w"), _STEPS)
    program.load()
    seconds = best_time(lambda: program.run(sums, one), budget=0.2)
    if not (sums == _STEPS).all():
        raise RuntimeError("the kernel that measures the FMA peak skipped some of its work")
    return 2 * _STEPS * sums.size / seconds


def _count_by_fma(k: Kernel, box: Box, sums: Pointer, ones: Pointer, steps: Any) -> None:
    (task,), lanes = box.start, k.lanes(sums.dtype)
    one, places = ones.load(lanes), [sums + (task * _CHAINS + i) * lanes for i in range(_CHAINS)]
    # Zeros that LLVM cannot see through, or it would merge the chains into one.
    chains = [k.variable(place.load(lanes) * 0.0) for place in places]
    with k.loop(steps):
        for chain in chains:
            chain.value = fma(chain.value, one, one)
    for place, chain in zip(places, chains, strict=True):
        place.store(chain.value)


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
