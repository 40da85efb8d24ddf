"""Both libraries on PyTorch's tensors. Results are checked against PyTorch in float64."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import tilewright as tw
from benchmarks.gpu import networks
from benchmarks.gpu.problems import TINY, Call, Problem, problem_of
from benchmarks.harness import Case, Side, Trial, Unavailable
from benchmarks.peers import versions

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


def checker(problem: Problem) -> Callable[[Any], float]:
    """The function from a result to its relative error."""
    exact = problem.pytorch(*(t.double().contiguous() for t in problem.tensors))().double()
    return lambda result: float((result - exact).norm() / exact.norm())


def _timer(case: Case) -> Callable[[Call], float] | None:
    """A tiny call is timed only until it returns."""
    return None if case.name == TINY else on_the_gpus_clock


def tilewright(case: Case) -> Trial:
    import torch

    if isinstance(case, networks.Network):
        return networks.tilewright(case)
    problem = problem_of(case, "cuda")
    call, check = problem.tilewright(*problem.tensors), checker(problem)
    return Trial(call, lambda y: check(torch.from_dlpack(y)), timer=_timer(case))


def pytorch(case: Case) -> Trial:
    """cuDNN may search for its fastest algorithm, but not round to TF32."""
    import torch

    cudnn = torch.backends.cudnn
    cudnn.benchmark = cudnn.allow_tf32 = False  # the check needs no search
    if isinstance(case, networks.Network):
        trial = networks.pytorch(case)
    else:
        problem = problem_of(case, "cuda")
        trial = Trial(problem.pytorch(*problem.tensors), checker(problem), timer=_timer(case))
    cudnn.benchmark = True
    return trial


def moving(case: Case) -> Trial:
    """A copy of as many bytes as the case must read and write: the bandwidth that can be had."""
    import torch

    if not hasattr(case, "traffic"):
        raise Unavailable("it stands only beside the sweeps")
    source, target = (torch.rand(sum(case.traffic) // 2, device="cuda") for _ in range(2))
    return Trial(partial(target.copy_, source), None, timer=on_the_gpus_clock)


def _tilewright_version() -> str:
    _pytorch_version()
    try:
        tw.plan(tw.Elementwise(tw.TensorSpec((1,))), "cuda")
    except tw.UnsupportedError as error:
        raise Unavailable(str(error)) from None
    return versions.tilewright()


def _pytorch_version() -> str:
    import torch

    if not torch.cuda.is_available():
        raise Unavailable("PyTorch finds no GPU")
    cudnn, gpu = torch.backends.cudnn.version(), torch.cuda.get_device_name()
    return f"{torch.__version__} with cuDNN {cudnn} on {gpu}"


TILEWRIGHT = Side("tilewright", tilewright, _tilewright_version)
PYTORCH = Side("pytorch", pytorch, _pytorch_version)
MOVING = Side("moving", moving, _pytorch_version)
