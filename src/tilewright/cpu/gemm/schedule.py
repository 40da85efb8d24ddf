"""How a product is cut: into tiles, chunks of its depth, and the tasks that threads share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from tilewright.cpu.gemm.panels import Panels
from tilewright.kernels.grids import Grid


@dataclass(frozen=True)
class Schedule:
    """A task is one box and one block, or for a gradient of weights one split of the boxes.

    Only the boxes of a forward pass and the blocks depend on the number of threads.
    """

    panels: Panels
    chunk: int  # the depth of one running sum
    boxes: Grid  # of rows or pixels
    blocks: Grid  # of columns or channels
    splits: int = 1

    def __str__(self) -> str:
        cuts = f"chunks of {self.chunk}, boxes of {self.boxes.steps}, blocks of {self.blocks.steps}"
        return f"tiles of {self.panels}, {cuts}" + f", {self.splits} splits" * (self.splits > 1)


class Scheduler(ABC):
    """Estimates a product's cycles. Its schedule is worked out only to print or build a plan."""

    @cached_property
    @abstractmethod
    def schedule(self) -> Schedule: ...

    def __str__(self) -> str:
        return str(self.schedule)
