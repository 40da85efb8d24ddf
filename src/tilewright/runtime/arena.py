"""Where a sequence's temporaries lie in its one block of memory."""

from __future__ import annotations

from bisect import insort
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import attrgetter

from tilewright.runtime.arrays import CACHE_LINE
from tilewright.runtime.steps import Step, Temporary, Tensor
from tilewright.symbolic.sizes import greater, is_size
from tilewright.symbolic.traces import sampler
from tilewright.symbolic.trees import structure

_BY_START = attrgetter("start")


@dataclass(eq=False)
class _Place:
    """The memory of a temporary, and of those that overwrite it in place."""

    length: int  # which may be symbolic
    start: int  # these two are for the sample sizes
    end: int
    last_use: int
    below: list[_Place] = field(default_factory=list)  # those that are in use at the same time


class Arena:
    """The offset of each temporary, and the size of the block, in bytes.

    Temporaries whose lifetimes do not meet share a place. No output overlaps an input of its step,
    unless the step works in place. Symbolic sizes keep the order that suits their samples.
    """

    def __init__(self, steps: Sequence[Step], kept: Collection[Tensor]) -> None:
        self._places: dict[Temporary, _Place] = {}
        self._live: list[_Place] = []  # by start
        self._sampled = sampler()
        self._last_use = {t.owner: time for time, step in enumerate(steps) for t in step.tensors}
        self._last_use |= {tensor.owner: len(steps) for tensor in kept}
        for time, step in enumerate(steps):
            for output in step.outputs:
                if isinstance(new := output.owner, Temporary) and new not in self._places:
                    self._place(new, self._replaced(new, step, time), time)

        starts, ends = dict[_Place, int](), dict[_Place, int]()
        for place in sorted(dict.fromkeys(self._places.values()), key=_BY_START):
            starts[place] = _highest([ends[other] for other in place.below])
            ends[place] = starts[place] + place.length
        self.offsets = {temporary: starts[place] for temporary, place in self._places.items()}
        self.size = _highest(list(ends.values()))

    def _replaced(self, new: Temporary, step: Step, time: int) -> Temporary | None:
        """An input that dies in the step and that `new` can overwrite, while it is in the cache."""
        for old in (step.inputs[i] for i in step.in_place if new is step.outputs[0]):
            if isinstance(old, Temporary) and self._last_use[old] == time:
                uses = ((i, tensor) for i, tensor in enumerate(step.inputs) if tensor.owner is old)
                is_free = all(tensor is old and i in step.in_place for i, tensor in uses)
                if is_free and structure(old.spec) == structure(new.spec):
                    return old
        return None

    def _place(self, new: Temporary, replaced: Temporary | None, time: int) -> None:
        if replaced:
            self._places[new] = self._places[replaced]
            self._places[new].last_use = self._last_use[new]
            return
        self._live = [place for place in self._live if place.last_use >= time]
        length = (new.spec.nbytes + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
        start = self._lowest_gap(room := max(1, self._sampled(length)))
        place = self._places[new] = _Place(length, start, start + room, self._last_use[new])
        for other in self._live:
            lower, upper = sorted((other, place), key=_BY_START)
            upper.below.append(lower)
        insort(self._live, place, key=_BY_START)

    def _lowest_gap(self, length: int) -> int:
        """The lowest free offset that fits, since low memory is the likeliest to be in a cache."""
        start = 0
        for place in self._live:
            if place.start - start >= length:
                break
            start = place.end
        return start


def _highest(ends: Sequence[int]) -> int:
    symbolic = {id(end): end for end in ends if is_size(end)}
    fixed = [end for end in ends if not is_size(end)]
    return reduce(greater, [*symbolic.values(), *([max(fixed)] if fixed else [])] or [0])
