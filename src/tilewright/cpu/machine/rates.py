"""The one table of rates behind every cost estimate. They rank plans, and promise nothing.

Rates are those of one core. Those marked "issue rate" are what x86 and Arm cores of the last ten
years can start in a cycle. The others were fitted with `python -m benchmarks planner`, unless they
name another source.
"""

from __future__ import annotations

from tilewright.cpu.machine.processor import Machine
from tilewright.language.values import ceil_div

CYCLES_PER_SECOND = 3.3e9

# Cycles for one vector.
FMA = 0.5  # issue rate
LOAD = 0.55  # issue rate, and a tenth for the loads that wait
SPLIT_LOAD = 1.3  # a load that straddles two cache lines, as most do along a row
ALU = 0.3  # any other arithmetic; issue rate
STORE = 4.0  # a result that leaves the first cache
COPY = 1.5  # between caches
PARTIAL_SUM = 2.0  # adding it to one in memory
TRANSPOSE = 6.0  # its share of a square's shuffles, with its load and its store
SCALING = 16.0  # packing, measuring and scaling weights for paired products
SCALED_ROW = 5.0  # the same for the data
HORIZONTAL = 6.0  # combining its lanes into one

# Cycles for one event.
FMA_LATENCY = 4  # until the result of an FMA can be used; the vendors' figure
LOOP = 2.0  # to enter a loop, or to go round one
NEST = 18.0  # to set up a nest of loops, and to mispredict its end
NUMPY_CALL = 3_300  # with the Python around it; about a microsecond
PLANNING = 3_300_000  # a layer of a network that must be planned anew for each shape
LEAST_TASK = 20_000  # less work than this is not worth handing to another thread

# Bytes that one core streams in a cycle.
L2_BYTES, L3_BYTES, MEMORY_BYTES = 48, 22, 11
NUMPY_BYTES = 8  # in one pass of NumPy over cached data, such as one round of its FFT

SUMS_IN_FLIGHT = int(FMA_LATENCY / FMA)  # the independent sums that keep the FMA pipes busy

_TASKS_PER_THREAD = 4


def seconds(cycles: float) -> float:
    return cycles / CYCLES_PER_SECOND


def traffic(machine: Machine, size: float, footprint: float | None = None) -> float:
    """The cycles to stream `size` bytes from wherever a working set of `footprint` bytes lives."""
    footprint = size if footprint is None else footprint
    if footprint <= machine.caches.l2 * 0.75:
        return size / L2_BYTES
    return size / (L3_BYTES if footprint <= machine.caches.l3 * 0.5 else MEMORY_BYTES)


def overlapped(arithmetic: float, memory: float) -> float:
    """The cycles for work that the processor does at the same time, though never perfectly."""
    return max(arithmetic, memory) + 0.3 * min(arithmetic, memory)


def tasks_for(cycles: float, most: int) -> int:
    """The number of tasks that some work is worth cutting into, whatever the threads."""
    return max(1, min(most, int(cycles / LEAST_TASK)))


def wanted_tasks(machine: Machine, cycles: float, each: int = _TASKS_PER_THREAD) -> int:
    """The number of tasks that keeps every thread busy to the end, if the work is worth it."""
    return tasks_for(cycles, 1 if machine.threads == 1 else machine.threads * each)


def rounds(tasks: int, threads: int) -> float:
    """The number of tasks that the last thread runs. Uneven cores add part of one."""
    return ceil_div(tasks, threads) + 0.06 * (threads > 1)
