"""Engines by name."""

from __future__ import annotations

from typing import TypeAlias

from tilewright.cpu.engine import CpuEngine
from tilewright.errors import ArgumentError
from tilewright.operations.parameters import show
from tilewright.runtime.engine import Engine

EngineLike: TypeAlias = str | Engine | None

CPU = CpuEngine()


def find_engine(engine: EngineLike) -> Engine:
    if isinstance(engine, Engine):
        return engine
    if engine is None or (isinstance(engine, str) and engine == "cpu"):
        return CPU
    raise ArgumentError(f"engine must be 'cpu', got {show(engine)}")
