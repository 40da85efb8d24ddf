"""Sides that misbehave. They are in a module that a worker can import."""

import os
import time

from benchmarks.harness import Side, Trial
from benchmarks.harness.worker import time_limit
from benchmarks.peers import versions


def _wrong(case):
    return Trial(lambda: 1.0, check=lambda result: result)


def _crash_going_forward(case):
    if case.direction == "forward":
        os._exit(7)
    return Trial(lambda: 0.0, check=lambda result: result)


def oversleep():
    with time_limit(0.01):
        time.sleep(30)


WRONG = Side("wrong", _wrong, versions.tilewright)
CRASHING = Side("crashing", _crash_going_forward, versions.tilewright)
