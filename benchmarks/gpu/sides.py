"""Both libraries on PyTorch's tensors. Results are checked against PyTorch in float64."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import tilewright as tw
from benchmarks.gpu.problems import Call, Problem, problem_of
from benchmarks.harness import Case, Side, Trial, Unavailable
from benchmarks.peers import versions
from benchmarks.peers.traffic import Traffic

_BURST = 4
_HEAD_START_CYCLES = 2_000_000  # about a millisecond


def on_the_gpus_clock(call: Call) -> float:
    """The seconds of one call in a burst. The GPU is busy until Python has started them all."""
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    start.record()
    for _ in range(_BURST):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / _BURST


def error(problem: Problem, result: Any) -> float:
    import torch

    with torch.backends.cudnn.flags(enabled=False):
        exact = problem.pytorch(*(t.double().contiguous() for t in problem.tensors))().double()
    return float((result - exact).norm() / exact.norm())


def tilewright(case: Case) -> Trial:
    import torch

    problem = problem_of(case, "cuda")
    call = problem.tilewright(*problem.tensors)
    return Trial(call, lambda y: error(problem, torch.from_dlpack(y)), timer=on_the_gpus_clock)


def use_cudnn_fully() -> None:
    """cuDNN may search for its fastest algorithm, but not round to TF32."""
    import torch

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False


def pytorch(case: Case) -> Trial:
    use_cudnn_fully()
    problem = problem_of(case, "cuda")
    return Trial(
        problem.pytorch(*problem.tensors), partial(error, problem), timer=on_the_gpus_clock
    )


def moving(case: Traffic) -> Trial:
    """A copy of as many bytes as the case must read and write: the bandwidth that can be had."""
    import torch

    source, target = (torch.rand(sum(case.traffic) // 2, device="cuda") for _ in range(2))
    return Trial(partial(target.copy_, source), None, timer=on_the_gpus_clock)


def _on_the_hosts_clock(prepare: Callable[[Case], Trial], case: Case) -> Trial:
    return replace(prepare(case), timer=None)


def starting(side: Side) -> Side:
    """The side, timed only until its call returns."""
    return replace(side, prepare=partial(_on_the_hosts_clock, side.prepare))


def tilewright_version() -> str:
    pytorch_version()
    try:
        tw.plan(tw.Elementwise(tw.TensorSpec((1,))), "cuda")
    except tw.UnsupportedError as error:
        raise Unavailable(str(error)) from None
    return versions.tilewright()


def pytorch_version() -> str:
    import torch

    if not torch.cuda.is_available():
        raise Unavailable("PyTorch finds no GPU")
    cudnn, gpu = torch.backends.cudnn.version(), torch.cuda.get_device_name()
    return f"{torch.__version__} with cuDNN {cudnn} on {gpu}"


TILEWRIGHT = Side("tilewright", tilewright, tilewright_version)
PYTORCH = Side("pytorch", pytorch, pytorch_version)
MOVING = Side("moving", moving, pytorch_version)
