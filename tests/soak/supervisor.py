"""Runs seeds in a child process, and starts another when one dies."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

CRASH = "The process crashed or hung. Its last Python frames are on standard error.\n"


def outcomes(run_case, seeds):
    """(seed, counts, failure or None) for each seed."""
    seeds, context = iter(seeds), multiprocessing.get_context("spawn")
    while True:
        with ProcessPoolExecutor(1, context) as child:
            for seed in seeds:
                try:
                    yield seed, *child.submit(run_case, seed).result()
                except BrokenProcessPool:
                    yield seed, {"crashes": 1}, CRASH
                    break
            else:
                return
