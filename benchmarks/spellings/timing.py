"""The spellings of a problem and their yardsticks take turns in one worker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial

from benchmarks.harness import Measurement, Row, Settings
from benchmarks.harness.worker import Failure, Stopped, Worker, best_time, time_limit, time_once
from benchmarks.peers.traffic import MOVING
from benchmarks.spellings import check
from benchmarks.spellings.calls import Call, build
from benchmarks.spellings.problems import Problem
from benchmarks.spellings.ways import Spelling, Traffic, traffic

TIME_LIMIT = 2.0  # seconds, after which a call is stopped
_MOST_STOPS = 3  # after which the problem's other spellings are not tried
# A call that takes more seconds than these is not run again, or is run only once more.
_VERY_SLOW, _SLOW = 0.5, 0.05
_SHARE_OF_BUDGET = 0.25  # for one turn, as a problem has some twenty spellings


def measure(
    worker: Worker, problem: Problem, spellings: Sequence[Spelling], peak: float, settings: Settings
) -> Row:
    """A row with a side for each spelling. `peak` is in float32 operations a second.

    A side's facts hold the seconds that `arithmetic` and `memory` need, and whether it `stopped`.
    """
    found = _first_runs(worker, problem, spellings)
    timed = {s: measured for s, measured in found.items() if measured.seconds}
    yardsticks = {traffic(problem, spelling): Measurement() for spelling in timed}
    everything: dict[Spelling | Traffic, Measurement] = {**timed, **yardsticks}
    for turn in range(settings.rounds):
        limit = _SLOW if turn else _VERY_SLOW
        due = {key: m.seconds or 0 for key, m in everything.items() if (m.seconds or 0) < limit}
        try:
            times = worker.call(_take_turns, problem, due, settings.budget * _SHARE_OF_BUDGET)
        except Failure as reason:
            found |= {s: Measurement(note=f"in the turns: {reason}", failed=True) for s in timed}
            break
        for key, seconds in zip(due, times, strict=True):
            # A gradient's first run had a sparse dy, so any later time replaces it.
            earlier = everything[key].seconds if turn or problem.direction == "forward" else None
            everything[key].seconds = min(seconds, earlier or seconds)
    for spelling, measured in timed.items():
        memory = yardsticks[traffic(problem, spelling)].seconds or 0
        measured.facts |= {"arithmetic": problem.flops / peak, "memory": memory}
    sides = {spelling.name: measured for spelling, measured in found.items()}
    return Row(problem.label, problem.group, problem.direction, 1, problem.flops, sides)


def _first_runs(
    worker: Worker, problem: Problem, spellings: Sequence[Spelling]
) -> dict[Spelling, Measurement]:
    found, stops = dict.fromkeys(spellings, Measurement(note="not tried")), 0
    for spelling in spellings:
        try:
            found[spelling] = worker.call(_first_run, problem, spelling, TIME_LIMIT)
        except Stopped:
            plan = worker.call(_plan_name, problem, spelling)
            found[spelling] = Measurement(TIME_LIMIT, note=plan, facts={"stopped": 1})
            if (stops := stops + 1) == _MOST_STOPS:
                break
        except Failure as reason:
            found[spelling] = Measurement(note=str(reason), failed=True)
    return found


# The rest runs in the worker, which builds its calls again if it was stopped.


@lru_cache(maxsize=1)
def _calls(problem: Problem) -> Callable[[Spelling], Call]:
    """The calls of the latest problem, each built once."""
    return cache(partial(build, problem))


@lru_cache(maxsize=8)
def _yardstick(moved: Traffic) -> Callable[[], object]:
    return MOVING.prepare(moved).run


def _plan_name(problem: Problem, spelling: Spelling) -> str:
    return _calls(problem)(spelling).plan().name


def _first_run(problem: Problem, spelling: Spelling, limit: float) -> Measurement:
    call = _calls(problem)(spelling)
    plan = call.plan()
    plan.compile()  # which neither the time nor its limit should count
    with time_limit(limit):
        seconds, error = check.checked_run(problem, call)
    if not error <= (tolerance := check.tolerance(call)):
        raise Failure(f"{plan.name}: an error of {error:.1e}, over {tolerance:.1e}")
    return Measurement(seconds, error, plan.name)


def _take_turns(
    problem: Problem, due: dict[Spelling | Traffic, float], budget: float
) -> list[float]:
    """A time for each spelling or yardstick, given its best so far."""
    times = []
    for key, best in due.items():
        run = _yardstick(key) if isinstance(key, Traffic) else _calls(problem)(key).run
        times.append(best_time(run, budget) if best < _SLOW else time_once(run))
    return times
