"""Where a sequence's temporaries lie in its one block of memory."""

from __future__ import annotations

from bisect import insort
from collections.abc import Collection, Sequence

from tilewright.runtime.arrays import CACHE_LINE
from tilewright.runtime.steps import Step, Temporary, Tensor


class Arena:
    """The offset of each temporary, and the size of the block, in bytes.

    Temporaries whose lifetimes do not meet share a place. No output overlaps an input of its step,
    unless the step works in place.
    """

    def __init__(self, steps: Sequence[Step], kept: Collection[Tensor]) -> None:
        self.size = 0
        self.offsets: dict[Temporary, int] = {}
        self._live: list[tuple[int, int, int]] = []  # start, end and last use, by start
        self._last_use = {t.owner: time for time, step in enumerate(steps) for t in step.tensors}
        self._last_use |= {tensor.owner: len(steps) for tensor in kept}
        for time, step in enumerate(steps):
            for output in step.outputs:
                if isinstance(new := output.owner, Temporary) and new not in self.offsets:
                    self._place(new, self._replaced(new, step, time), time)

    def _replaced(self, new: Temporary, step: Step, time: int) -> Temporary | None:
        """An input that dies in the step and that `new` can overwrite, while it is in the cache."""
        for old in (step.inputs[i] for i in step.in_place if new is step.outputs[0]):
            if isinstance(old, Temporary) and self._last_use[old] == time and old.spec == new.spec:
                uses = ((i, tensor) for i, tensor in enumerate(step.inputs) if tensor.owner is old)
                if all(tensor is old and i in step.in_place for i, tensor in uses):
                    return old
        return None

    def _place(self, new: Temporary, replaced: Temporary | None, time: int) -> None:
        self._live = [span for span in self._live if span[2] >= time]
        length = new.spec.nbytes + -new.spec.nbytes % CACHE_LINE
        start = self.offsets[replaced] if replaced else self._lowest_gap(length)
        insort(self._live, (start, start + length, self._last_use[new]))
        self.offsets[new], self.size = start, max(self.size, start + length)

    def _lowest_gap(self, length: int) -> int:
        """The lowest free offset that fits, since low memory is the likeliest to be in a cache."""
        start = 0
        for live_start, live_end, _ in self._live:
            if live_start - start >= length:
                break
            start = max(start, live_end)
        return start
