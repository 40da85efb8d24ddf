"""The yardstick of work that is bound by memory: just moving its bytes."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Protocol

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Side, Trial, random_array
from benchmarks.peers import versions


class Traffic(Protocol):
    @property
    def traffic(self) -> tuple[int, int]:
        """The float32 elements to read and to write, if each is touched once."""


def _move(copied: tuple[Array, Array], read: Array, written: Array) -> None:
    np.copyto(*copied)
    read.view(np.int32).max(initial=0)
    written.fill(1)


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(tw.get_threads())


def _prepare(case: Traffic) -> Trial:
    """Each thread copies as much as is both read and written, then reads or writes the rest."""
    reads, writes = (count // tw.get_threads() for count in case.traffic)
    both, shares = min(reads, writes), []
    for _ in range(tw.get_threads()):
        source, target = random_array([reads], seed=0), random_array([writes], seed=0)
        shares.append(partial(_move, (target[:both], source[:both]), source[both:], target[both:]))

    def run() -> None:
        others = [_helpers().submit(share) for share in shares[1:]]
        shares[0]()
        for other in others:
            other.result()

    return Trial(run, None)


MOVING = Side("moving", _prepare, partial(versions.of_module, "numpy"))
