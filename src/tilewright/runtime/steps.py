"""The structure of a sequence: its steps, and the tensors that they read and write.

A tensor only stands for an array, and equals nothing but itself. Each run supplies the arrays.
The specs of temporaries and views may have symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.operations.specs import TensorSpec


class Tensor:
    """An array that each run is given as an argument, and the base of the other kinds."""

    def __init__(self, *, is_prepared: bool = False) -> None:
        self.is_prepared = is_prepared  # whether it stands for a `Prepared`

    @property
    def owner(self) -> Tensor:
        """The tensor in whose memory this one lies."""
        return self


class Constant(Tensor):
    """An array that is the same object in every run."""

    def __init__(self, value: Any, *, is_prepared: bool = False) -> None:
        self.value, self.is_prepared = value, is_prepared


class Temporary(Tensor):
    """A dense array in the sequence's arena, which lives from its first use to its last."""

    def __init__(self, spec: TensorSpec) -> None:
        self.spec, self.is_prepared = spec, False


class View(Tensor):
    """An array that starts so many bytes after the first element of another tensor."""

    def __init__(self, source: Tensor, offset: int, spec: TensorSpec) -> None:
        self.source: Tensor = source.source if isinstance(source, View) else source
        self.offset: int = source.offset + offset if isinstance(source, View) else offset
        self.spec, self.is_prepared = spec, False

    @property
    def owner(self) -> Tensor:
        return self.source.owner


class Derived(Tensor):
    """A function of another tensor, such as a slice or a packed form, made before any step."""

    def __init__(
        self, source: Tensor, derive: Callable[[Any], Any], *, is_prepared: bool = False
    ) -> None:
        self.source, self.derive, self.is_prepared = source, derive, is_prepared
        self._owner = source.owner

    @property
    def owner(self) -> Tensor:
        return self._owner


class Call(NamedTuple):
    """A function, and the tensors whose arrays it takes."""

    run: Callable[..., object]
    tensors: Sequence[Tensor]


class Crossing(NamedTuple):
    """The owners of tensors that some neighbouring steps share with the steps around them."""

    entering: Collection[Tensor] = ()  # used before
    leaving: Collection[Tensor] = ()  # used afterwards


def crossings(runs: Sequence[Sequence[Step]], whole: Crossing) -> Iterator[Crossing]:
    """What crosses into and out of each run of steps, given the same for all of them together."""
    owners = [{tensor.owner for step in run for tensor in step.tensors} for run in runs]
    first = {owner: i for i, own in reversed([*enumerate(owners)]) for owner in own}
    last = {owner: i for i, own in enumerate(owners) for owner in own}
    for i, own in enumerate(owners):
        entering = {owner for owner in own if first[owner] < i or owner in whole.entering}
        yield Crossing(entering, {o for o in own if last[o] > i or o in whole.leaving})


def python_calls(steps: Iterable[Step], crossing: Crossing) -> Iterator[Call]:
    """A call for each step whose work is a function of its inputs and then its outputs."""
    return (Call(step.work, step.tensors) for step in steps)


class Step(NamedTuple):
    """One piece of work. Neighbours with the same `link` are turned into calls together."""

    work: Any  # in the form that `link` takes
    inputs: Sequence[Tensor] = ()
    outputs: Sequence[Tensor] = ()
    in_place: Collection[int] = ()  # the positions of the inputs that the first output may replace
    link: Callable[[Iterable[Step], Crossing], Iterable[Call]] = python_calls

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (*self.inputs, *self.outputs)
