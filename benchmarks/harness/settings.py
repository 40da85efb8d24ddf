"""The options of one run."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from benchmarks.harness.results import Measurement

# The variables that hold each library to an instruction set.
ISA_CAPS = {
    "avx2": {
        "TILEWRIGHT_ISA": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    }
}


@dataclass(frozen=True)
class Settings:
    threads: int
    isa: str | None = None
    rounds: int = 3
    budget: float = 0.04  # seconds for one side's turn at one case
    deadline: float = math.inf  # by `time.monotonic`, after which no case is begun
    only: str = ""  # a regular expression, sought in the cases' labels
    sides: tuple[str, ...] = ()  # none means all, as for the directions
    directions: tuple[str, ...] = ()
    # From an earlier run of the same suite: by the case's label, then by side.
    earlier: Mapping[str, Mapping[str, Measurement]] = field(default_factory=dict)

    def environment(self) -> dict[str, str]:
        """For a process in which something is timed."""
        threads = ("TILEWRIGHT_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
        return {
            **os.environ,
            **dict.fromkeys(threads, str(self.threads)),
            **(ISA_CAPS[self.isa] if self.isa else {}),
            "OPENBLAS_NUM_THREADS": "1",  # NumPy's checks must leave no threads spinning
        }
