"""A side's own process. It holds one trial at a time, and is idle between requests."""

from __future__ import annotations

import math
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.harness.results import Measurement
from benchmarks.harness.settings import Settings
from benchmarks.harness.suite import Case, Side, Trial, Unavailable

CHECKOUT = Path(__file__).parents[2]
_TIMED_OUT = 124  # an exit status


class Failure(Exception):
    """A side raised, crashed or gave a wrong result."""


class Stopped(Failure):
    """A process ran past its `time_limit`."""


class Worker:
    """Calls functions in a process of its own, which starts on demand and again after a crash."""

    def __init__(
        self, settings: Settings, environment: Mapping[str, str | None] | None = None
    ) -> None:
        variables = {**settings.environment(), **(environment or {})}
        self._environment = {name: text for name, text in variables.items() if text is not None}
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._process = process = self._process or subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            cwd=CHECKOUT,
        )
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            status = process.wait()
            self.close()
            if status == _TIMED_OUT:
                raise Stopped("it ran past its time limit") from None
            raise Failure(f"its process ended with status {status}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process as process:
                process.kill()
        self._process = None


_trial: Trial


def begin(side: Side, case: Case) -> Measurement:
    """Prepare the case, run it once and check the result."""
    global _trial
    _trial = side.prepare(case)
    result = _trial.run()
    error = _trial.check(result) if _trial.check else None
    tolerance = case.tolerance if _trial.tolerance is None else _trial.tolerance
    if error is not None and not error <= tolerance:
        raise Failure(f"{_trial.note}: an error of {error:.1e}, over {tolerance:.1e}")
    return Measurement(math.inf, error, _trial.note, dict(_trial.facts))


def take_turn(budget: float) -> float:
    return best_time(_trial.run, budget, _trial.timer)


def best_time(
    run: Callable[[], object], budget: float, timer: Callable[..., float] | None = None
) -> float:
    """The shortest of the calls that fit. The first finds the caches cold, so there are two."""
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < 2 or time.perf_counter() < deadline:
        times.append((timer or time_once)(run))
    return min(times)


def time_once(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """End this worker's process if the block takes longer. Nothing gentler stops a kernel."""
    (timer := threading.Timer(seconds, os._exit, [_TIMED_OUT])).start()
    try:
        yield
    finally:
        timer.cancel()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            answer = _answer(*pickle.load(sys.stdin.buffer))
            _wait_until_idle()
            pickle.dump(answer, answers)
            answers.flush()


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except (ImportError, Unavailable) as error:
        return Unavailable(str(error))
    except Failure as error:
        return error
    except Exception as error:
        traceback.print_exc()
        return Failure(f"{type(error).__name__}: {error}")


def _wait_until_idle(nap: float = 0.005, most_naps: int = 100) -> None:
    """OpenMP's threads spin on after a call, and would take cores from the next side."""
    for _ in range(most_naps):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return
