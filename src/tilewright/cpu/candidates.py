"""The candidates for each kind of operation. None of them is asked about an empty array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.cpu.context import Candidate
from tilewright.operations.operation import Operation

CANDIDATES: Mapping[type[Operation], Sequence[Candidate]] = {}
