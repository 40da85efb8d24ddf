"""Engines by name."""

from __future__ import annotations

import re
from typing import TypeAlias

from tilewright.cpu.engine import CpuEngine
from tilewright.errors import ArgumentError
from tilewright.language.llvm import lock
from tilewright.operations.parameters import show
from tilewright.runtime.engine import Engine

EngineLike: TypeAlias = str | Engine | None

CPU = CpuEngine()
_gpus: dict[int, Engine] = {}


def find_engine(engine: EngineLike) -> Engine:
    """The engine of a name. Naming a GPU starts its driver, or raises `UnsupportedError`."""
    if isinstance(engine, Engine):
        return engine
    if engine is None or (isinstance(engine, str) and engine == "cpu"):
        return CPU
    if isinstance(engine, str) and (match := re.fullmatch(r"cuda(?::([0-9]{1,9}))?", engine)):
        ordinal = int(match[1] or 0)
        return _gpus.get(ordinal) or _start_gpu(ordinal)
    raise ArgumentError(f"engine must be 'cpu', 'cuda' or 'cuda:N', got {show(engine)}")


def engine_beside(name: str, engine: EngineLike, ordinal: int) -> Engine:
    """The engine of the GPU that a call's arrays lie on. `engine` must not contradict it."""
    home = f"cuda:{ordinal}"
    is_open = engine is None or (isinstance(engine, str) and engine == "cuda")
    if (found := find_engine(home if is_open else engine)).name != home:
        raise ArgumentError(f"{name}: the arrays lie on {home}, but the engine is {found.name}")
    return found


def _start_gpu(ordinal: int) -> Engine:
    with lock:
        from tilewright.cuda.engine import CudaEngine

        if ordinal not in _gpus:
            _gpus[ordinal] = CudaEngine(ordinal)
        return _gpus[ordinal]
