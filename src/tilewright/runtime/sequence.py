"""Sequences: steps that run in order, in as few calls as their engine can link them into."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, TypeAlias

from tilewright.lazy import lazy
from tilewright.operations.intake import Array
from tilewright.runtime import scratch
from tilewright.runtime.arena import Arena
from tilewright.runtime.arrays import view_as
from tilewright.runtime.steps import Call, Constant, Derived, Step, Temporary, Tensor

Arrays: TypeAlias = dict[Tensor, Any]


class Sequence:
    """Steps on arguments, constants and temporaries. Any number of threads may run it at once.

    The `kept` tensors can still be read after the last step. Making a sequence compiles nothing.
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
            self.run_on(self.placed_in(block), arguments)
            scratch.give_back(block)
        else:
            for call in self._constant_calls:
                call()

    def placed_in(self, block: Array) -> Arrays:
        """The constants, and the temporaries in a block of `arena.size` bytes, for `run_on`."""
        arrays = self._constants.copy()
        for temporary, offset in self.arena.offsets.items():
            arrays[temporary] = view_as(temporary.spec, block[offset:])
        return _with_derived(arrays, self._derived[Temporary])

    def run_on(self, placed: Arrays, arguments: Iterable[Any]) -> Arrays:
        """Run in memory that no other run is using, and return the array of each tensor."""
        arrays = placed.copy()
        arrays.update(zip(self.arguments, arguments, strict=True))
        array_of = _with_derived(arrays, self._derived[Tensor]).__getitem__
        for run, tensors in self.calls:
            run(*map(array_of, tensors))
        return arrays

    @lazy
    def calls(self) -> list[Call]:
        neighbours = groupby(self.steps, attrgetter("link"))
        return [call for link, steps in neighbours for call in link(steps)]

    @lazy
    def _constant_calls(self) -> list[Callable[[], object]]:
        """The calls with their arrays, for a sequence that has only constants."""
        return [partial(run, *map(self._constants.get, tensors)) for run, tensors in self.calls]

    @lazy
    def _tensors(self) -> Collection[Tensor]:
        """Every tensor, each after the one that it is derived from."""
        found: dict[Tensor, None] = {}
        for tensor in (*(tensor for call in self.calls for tensor in call.tensors), *self.kept):
            derived = []
            while isinstance(tensor, Derived) and tensor not in found:
                derived.append(tensor)
                tensor = tensor.source
            found[tensor] = None
            while derived:
                found[derived.pop()] = None
        return found

    @lazy
    def _derived(self) -> dict[type[Tensor], list[Derived]]:
        """The derived tensors by the kind of their owner, which decides how often they are made."""
        kinds: dict[type[Tensor], list[Derived]] = {Constant: [], Temporary: [], Tensor: []}
        for tensor in self._tensors:
            if isinstance(tensor, Derived):
                kinds[type(tensor.owner)].append(tensor)
        return kinds

    @lazy
    def _constants(self) -> Arrays:
        arrays: Arrays = {t: t.value for t in self._tensors if isinstance(t, Constant)}
        return _with_derived(arrays, self._derived[Constant])


def _with_derived(arrays: Arrays, derived: Iterable[Derived]) -> Arrays:
    for tensor in derived:
        arrays[tensor] = tensor.derive(arrays[tensor.source])
    return arrays
