"""Sequences: steps that run in order, in as few calls as their engine can link them into."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from tilewright.lazy import lazy
from tilewright.operations.intake import Array
from tilewright.runtime import scratch
from tilewright.runtime.arena import Arena
from tilewright.runtime.arrays import memory_of
from tilewright.runtime.steps import (
    Call,
    Constant,
    Crossing,
    Derived,
    Step,
    Temporary,
    Tensor,
    View,
    crossings,
)
from tilewright.symbolic.trees import structure

Arrays: TypeAlias = dict[Tensor, Any]


class Layout(NamedTuple):
    """The numbers of a sequence that follow from its sizes."""

    arena_bytes: int
    # The shape, the offset and the strides in bytes of temporaries and views. Many share a place.
    places: tuple[tuple[tuple[int, ...], int, tuple[int, ...]], ...]


class Sequence:
    """Steps on arguments, constants and temporaries. Any number of threads may run it at once.

    The `kept` tensors can still be read after the last step. Making a sequence compiles nothing.
    If its sizes are symbolic, so is its `layout`, and each run needs one with their values.
    """

    def __init__(
        self, steps: Iterable[Step], arguments: Iterable[Tensor] = (), kept: Collection[Tensor] = ()
    ) -> None:
        self.steps, self.arguments, self.kept = list(steps), list(arguments), kept
        self.arena = Arena(self.steps, kept)

    def run(self, *arguments: Any) -> None:
        """Run in borrowed memory."""
        if arguments or self.arena.offsets:
            block = scratch.borrow(self.arena.size)
            self.run_on(self.placed_in(block, self.layout), self.layout, arguments)
            scratch.give_back(block)
        else:
            for call in self._constant_calls:
                call()

    def placed_in(self, block: Array, layout: Layout) -> Arrays:
        """The constants, and the temporaries in a block of the arena's size, for `run_on`."""
        arrays = self._constants.copy()
        for (number, dtype), tensors in self._in_arena.items():
            shape, offset, strides = layout.places[number]
            array = np.ndarray(shape, dtype, block, offset, strides)
            for tensor in tensors:
                arrays[tensor] = array
        return self._with_derived(arrays, self._derived[Temporary], layout)

    def run_on(self, placed: Arrays, layout: Layout, arguments: Iterable[Any]) -> Arrays:
        """Run in memory that no other run is using, and return the array of each tensor."""
        arrays = placed.copy()
        arrays.update(zip(self.arguments, arguments, strict=True))
        array_of = self._with_derived(arrays, self._derived[Tensor], layout).__getitem__
        for run, tensors in self.calls:
            run(*map(array_of, tensors))
        return arrays

    @lazy
    def calls(self) -> list[Call]:
        runs = [list(steps) for _, steps in groupby(self.steps, attrgetter("link"))]
        pairs = zip(runs, crossings(runs, Crossing((), {t.owner for t in self.kept})), strict=True)
        return [call for steps, crossing in pairs for call in steps[0].link(steps, crossing)]

    @lazy
    def layout(self) -> Layout:
        one_of_each = {number: tensor for tensor, number in self._numbers.items()}
        return Layout(self.arena.size, tuple(map(self._place, one_of_each.values())))

    def _place(self, tensor: Temporary | View) -> Any:
        source, offset = (tensor.source, tensor.offset) if type(tensor) is View else (tensor, 0)
        offset += self.arena.offsets[source] if type(source) is Temporary else 0
        spec = tensor.spec
        return spec.shape, offset, tuple(step * spec.dtype.itemsize for step in spec.steps)

    def _with_derived(
        self, arrays: Arrays, derived: Iterable[Derived | View], layout: Layout
    ) -> Arrays:
        for tensor in derived:
            if isinstance(tensor, Derived):
                arrays[tensor] = tensor.derive(arrays[tensor.source])
            else:
                shape, offset, strides = layout.places[self._numbers[tensor]]
                memory, first = memory_of(arrays[tensor.source])
                dtype = tensor.spec.dtype
                arrays[tensor] = np.ndarray(shape, dtype, memory, first + offset, strides)
        return arrays

    @lazy
    def _constant_calls(self) -> list[Callable[[], object]]:
        """The calls with their arrays, for a sequence that has only constants."""
        return [partial(run, *map(self._constants.get, tensors)) for run, tensors in self.calls]

    @lazy
    def _tensors(self) -> Collection[Tensor]:
        """Every tensor that needs an array, each after the one that it is made from."""
        found: dict[Tensor, None] = {}
        for tensor in (*(tensor for call in self.calls for tensor in call.tensors), *self.kept):
            derived = []
            while _is_derived(tensor) and tensor not in found:
                derived.append(tensor)
                tensor = tensor.source
            found[tensor] = None
            while derived:
                found[derived.pop()] = None
        return found

    @lazy
    def _numbers(self) -> dict[Temporary | View, int]:
        """The position in a layout of each tensor that has one."""
        placed = [tensor for tensor in self._tensors if isinstance(tensor, Temporary | View)]
        places: dict[Hashable, int] = {}
        return {t: places.setdefault(structure(self._place(t)), len(places)) for t in placed}

    @lazy
    def _in_arena(self) -> dict[tuple[int, np.dtype[Any]], list[Tensor]]:
        """The tensors that can share an array, by its place and its type."""
        groups: dict[tuple[int, np.dtype[Any]], list[Tensor]] = defaultdict(list)
        for tensor, number in self._numbers.items():
            if not _is_derived(tensor):
                groups[number, tensor.spec.dtype].append(tensor)
        return groups

    @lazy
    def _derived(self) -> dict[type[Tensor], list[Derived | View]]:
        """The derived tensors by how often they are made: once, for each block, or in each run."""
        kinds: dict[type[Tensor], list[Derived | View]] = {Constant: [], Temporary: [], Tensor: []}
        sized: set[Tensor] = set()
        for tensor in filter(_is_derived, self._tensors):
            kind = type(tensor.owner)
            if kind is Constant and (isinstance(tensor, View) or tensor.source in sized):
                kind = Temporary
                sized.add(tensor)
            kinds[kind].append(tensor)
        return kinds

    @lazy
    def _constants(self) -> Arrays:
        arrays: Arrays = {t: t.value for t in self._tensors if isinstance(t, Constant)}
        return self._with_derived(arrays, self._derived[Constant], Layout(0, ()))


def _is_derived(tensor: Tensor) -> TypeGuard[Derived | View]:
    """Whether its array is made from another tensor's. A view of a temporary needs none."""
    is_view = isinstance(tensor, View) and not isinstance(tensor.source, Temporary)
    return is_view or isinstance(tensor, Derived)
