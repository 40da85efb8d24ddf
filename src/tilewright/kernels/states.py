"""The running state of a reduction or a window: a vector for each of its fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright.language.kernel import Variable
from tilewright.language.values import Value

State: TypeAlias = Sequence[Value]


class Accumulator:
    """A state that is carried through loops."""

    def __init__(self, first: State) -> None:
        self._variables = [Variable(value) for value in first]

    @property
    def state(self) -> State:
        return [variable.value for variable in self._variables]

    def update(self, step: Callable[..., State], *arguments: object) -> None:
        """Replace the state by `step(state, *arguments)`."""
        for variable, value in zip(self._variables, step(self.state, *arguments), strict=True):
            variable.value = value


def merge_lanes(state: State, merge: Callable[[State, State], State], lanes: int = 1) -> State:
    """The state with its lanes merged, half against half, until so many are left."""
    while (half := state[0].lanes // 2) >= lanes:
        low, high = ([field.shuffle(range(i, i + half)) for field in state] for i in (0, half))
        state = merge(low, high)
    return state
