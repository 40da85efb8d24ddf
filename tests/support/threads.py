"""Other numbers of threads, for a while."""

from contextlib import contextmanager

import numpy as np

import tilewright as tw


@contextmanager
def using_threads(count):
    before = tw.get_threads()
    tw.set_threads(count)
    try:
        yield
    finally:
        tw.set_threads(before)


def same_at_any_thread_count(compute):
    """`compute` gives some arrays, whose bits must not change."""
    runs = []
    for count in (1, 2, 5, 7):
        with using_threads(count):
            runs.append([np.asarray(result).tobytes() for result in compute()])
    assert all(run == runs[0] for run in runs)
