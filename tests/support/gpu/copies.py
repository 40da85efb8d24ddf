"""A GPU thread's asynchronous copies to shared memory, each made as late as it may be."""

from functools import cache

import numpy as np

from tests.support.gpu.scheduler import MOST_THREADS, at
from tilewright.language import compiler
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE
from tilewright.language.target import host_targets

_RING = 256
# A copy's target, source, size, the bytes of it that are read, and its group.
_queues = np.zeros((MOST_THREADS, _RING, 5), np.int64)
_started, _done, _groups = np.zeros((3, MOST_THREADS), np.int64)


def _entry(k, thread, number):
    return at(k, _queues) + (thread * _RING + number % _RING) * _queues.shape[-1]


def _trace(k):
    with k.function("start_copy", 5) as (thread, *copy):
        entry = _entry(k, thread, at(k, _started)[thread])
        for i, field in enumerate([*copy, at(k, _groups)[thread]]):
            entry[i] = field
        at(k, _started)[thread] += 1
        with k.loop(copy[2]) as i:
            Pointer.at(copy[0], BYTE)[i] = 255

    with k.function("group_copies", 1) as (thread,):
        at(k, _groups)[thread] += 1

    with k.function("await_copies", 2) as (thread, unfinished):
        awaited = at(k, _groups)[thread] - unfinished
        with k.loop(at(k, _done)[thread], at(k, _started)[thread]) as number:
            target, source, size, read, group = (_entry(k, thread, number)[i] for i in range(5))
            with k.when(group < awaited):
                with k.loop(read) as i:
                    Pointer.at(target, BYTE)[i] = Pointer.at(source, BYTE)[i]
                with k.loop(read, size) as i:
                    Pointer.at(target, BYTE)[i] = 0
                at(k, _done)[thread] += 1


@cache
def code():
    names = ["start_copy", "group_copies", "await_copies"]
    return compiler.load(__name__, (), host_targets()[0], _trace, names)


def are_done():
    """Whether every copy was awaited. Those that were not are forgotten."""
    result = (_started == _done).all()
    _done[:] = _started
    return result
