"""A program that checks how the pool ran it. It is light to import, for child processes."""

import numpy as np

from tests.support.kernels import program_for
from tilewright.kernels.grids import Grid
from tilewright.language.module import I64
from tilewright.planning.lookup import CPU


def _count_up(k, box, counts, places, own, rounds):
    """Count in this thread's scratch, which goes wrong if another thread shares it."""
    (task,) = box.start
    own[0] = 0
    with k.loop(rounds):
        own.atomic("add", 1)
    (counts + task).atomic("add", own[0])
    places[task] = own.address


def _add_mirror_image(k, box, counts, sums, tasks):
    (task,) = box.start
    sums[task] = counts[task] + counts[tasks - 1 - task]


def work(tasks=64, rounds=2000):
    """Run two dependent steps, check them, and return how many threads took part."""
    counts, places, sums = arrays = np.zeros((3, tasks), np.int64)
    program, (counts_at, places_at, sums_at) = program_for(CPU, *arrays)
    program.step(_count_up, Grid.each(tasks), counts_at, places_at, program.local(I64, 1), rounds)
    program.step(_add_mirror_image, Grid.each(tasks), counts_at, sums_at, tasks)
    program.load()
    program.run(counts, places, sums)
    assert (counts == rounds).all()
    assert (sums == 2 * rounds).all()
    return len(set(places))


def work_until_shared():
    """Whether a second thread ever helps. On a crowded machine it may be late many times."""
    return any(work(rounds=20_000) > 1 for _ in range(500))
