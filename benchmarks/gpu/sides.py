"""A trial starts a burst of calls and then waits, so that the GPU is timed more than Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tilewright as tw
from benchmarks.gpu.problems import Call, problem_of
from benchmarks.harness import Case, Side, Trial, Unavailable
from benchmarks.peers import versions
from benchmarks.peers.traffic import Traffic
from tilewright.cuda.arrays import upload
from tilewright.operations.specs import describe
from tilewright.planning.lookup import find_engine

BURST = 10


def _burst(call: Call, wait: Callable[[], object]) -> Call:
    def run() -> Any:
        for _ in range(BURST):
            result = call()
        wait()
        return result

    return run


def tilewright(case: Case) -> Trial:
    problem, device = problem_of(case), find_engine("cuda").device  # type: ignore[attr-defined]
    arrays = [upload(device, array, describe("an array", array)) for array in problem.arrays]

    def wait() -> None:
        with device.driver:
            device.driver.finish()

    return Trial(_burst(problem.tilewright(*arrays), wait), lambda y: problem.error(y.to_numpy()))


def pytorch(case: Case, device: str = "cuda") -> Trial:
    """cuDNN may search for its fastest algorithm, but not round to TF32."""
    import torch

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    problem = problem_of(case)
    call = problem.pytorch(torch, *(torch.from_numpy(a).to(device) for a in problem.arrays))
    wait = getattr(torch, device).synchronize
    return Trial(_burst(call, wait), lambda y: problem.error(y.cpu().numpy()))


def moving(case: Traffic, device: str = "cuda") -> Trial:
    """A copy of as many bytes as the case must read and write: the bandwidth that can be had."""
    import torch

    source, target = torch.ones(2, sum(case.traffic) // 2, device=device)
    return Trial(_burst(lambda: target.copy_(source), getattr(torch, device).synchronize), None)


def _tilewright_version() -> str:
    try:
        find_engine("cuda")
    except tw.UnsupportedError as error:
        raise Unavailable(str(error)) from None
    return versions.tilewright()


def _pytorch_version() -> str:
    import torch

    if not torch.cuda.is_available():
        raise Unavailable("it finds no GPU")
    cudnn, gpu = torch.backends.cudnn.version(), torch.cuda.get_device_name()
    return f"{torch.__version__} with cuDNN {cudnn} on {gpu}"


TILEWRIGHT = Side("tilewright", tilewright, _tilewright_version)
PYTORCH = Side("pytorch", pytorch, _pytorch_version)
MOVING = Side("moving", moving, _pytorch_version)
