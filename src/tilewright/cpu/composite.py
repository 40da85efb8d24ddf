"""Operations that are computed as a sequence of simpler ones, with temporaries between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from tilewright.cpu.context import Context
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.specs import TensorSpec
from tilewright.runtime import scratch
from tilewright.runtime.arrays import allocator, view_as
from tilewright.runtime.plan import Declined, Proposal
from tilewright.runtime.routine import Prepared, Routine


class Part(NamedTuple):
    """An operation within another. Its arrays are those of the same name, unless `renamed`.

    A name that the whole does not have is a temporary. Its spec must be dense.
    """

    operation: Operation
    renamed: Mapping[str, str]
    # Whether it turns one input into one temporary, and so can run once when that is prepared.
    is_ahead: bool = False
    # For an array that it sees only a part of, by the whole's name: the index of that part.
    slices: Mapping[str, tuple[slice, ...]] = MappingProxyType({})

    @property
    def arrays(self) -> list[tuple[str, TensorSpec]]:
        """In the order of a call, under the names that the whole knows them by."""
        own = (*self.operation.inputs.items(), *self.operation.outputs.items())
        return [(self.renamed.get(name, name), spec) for name, spec in own]


def compose(
    whole: Operation, context: Context, parts: Sequence[Part], main: Part
) -> Iterator[Proposal | Declined]:
    """An answer for each one that the main part gets. The other parts take their best plans."""
    others = {i: context.plan(part.operation) for i, part in enumerate(parts) if part is not main}
    extra_cost = sum(plan.cost for i, plan in others.items() if not parts[i].is_ahead)
    ahead = {part.arrays[-1][0] for part in parts if part.is_ahead}
    varying = {name for name, outer in main.renamed.items() if outer not in ahead}

    def details(chosen: Proposal) -> dict[str, object]:
        own = dict(chosen.details)
        inner = own.pop("steps", main.operation.name)  # the main part may be composed too
        steps = [str(inner) if part is main else part.operation.name for part in parts]
        return {"steps": ", ".join(steps), **own}

    def build(chosen: Proposal) -> Routine:
        routines = [
            others[i]._routine if i in others else chosen.build() for i in range(len(parts))
        ]
        return Composite(whole, parts, routines)

    for answer in context.engine.propose(main.operation, context.constant - varying):
        if isinstance(answer, Declined):
            yield answer
        elif answer.name != "reference":
            cost = answer.cost + extra_cost
            yield replace(answer, cost=cost, details=details(answer), build=partial(build, answer))


class Composite(Routine):
    def __init__(
        self, whole: Operation, parts: Sequence[Part], routines: Sequence[Routine]
    ) -> None:
        names = [*whole.inputs, *whole.outputs]
        specs = {name: spec for part in parts for name, spec in part.arrays if name not in names}
        self._temporaries = list(specs.values())
        self._steps = [
            _Step(
                routine,
                [[*names, *specs].index(name) for name, _ in part.arrays],
                [name in routine.prepares for name in part.operation.inputs],
                part.operation if part.is_ahead else None,
                [(i, part.slices[n]) for i, (n, _) in enumerate(part.arrays) if n in part.slices],
            )
            for part, routine in zip(parts, routines, strict=True)
        ]
        self._preparers = [
            (part.renamed.get(name, name), routine, name)
            for part, routine in zip(parts, routines, strict=True)
            for name in routine.prepares
        ]
        self._ahead = {
            part.arrays[0][0]: (step, part.arrays[-1][0])
            for part, step in zip(parts, self._steps, strict=True)
            if part.is_ahead
        }
        direct = (name for name, _, _ in self._preparers if name in whole.inputs)
        self.prepares = (*direct, *self._ahead)

    @property
    def scratch_bytes(self) -> int:
        own = sum(spec.nbytes for spec in self._temporaries)
        return own + max(step.routine.scratch_bytes for step in self._steps)

    def load(self) -> None:
        for step in self._steps:
            step.routine.load()

    def prepare(self, name: str, prepared: Prepared) -> None:
        if name in self._ahead:
            step, temporary = self._ahead[name]
            self.prepare(temporary, step.result_ahead(prepared))
        for outer_name, routine, inner_name in self._preparers:
            if outer_name == name:
                routine.prepare(inner_name, prepared)

    def run(self, *arrays: Any) -> None:
        blocks = [scratch.borrow(spec.nbytes) for spec in self._temporaries]
        everything: list[Any] = [*arrays, *map(view_as, self._temporaries, blocks)]
        for step in self._steps:
            given = [everything[position] for position in step.positions]
            if step.ahead and type(given[0]) is Prepared:
                everything[step.positions[-1]] = step.result_ahead(given[0])
                continue
            for i, takes in enumerate(step.takes_prepared):
                if type(given[i]) is Prepared and not takes:
                    given[i] = given[i]._snapshot
            for i, index in step.slices:
                given[i] = given[i][index]
            step.routine.run(*given)
        for block in reversed(blocks):
            scratch.give_back(block)


class _Step(NamedTuple):
    routine: Routine
    positions: Sequence[int]  # of its arrays, among the whole's and then the temporaries
    takes_prepared: Sequence[bool]  # for each input
    ahead: Operation | None  # that of a part that can run ahead
    slices: Sequence[tuple[int, tuple[slice, ...]]]  # by the position among its own arrays

    def result_ahead(self, source: Prepared) -> Prepared:
        def compute(snapshot: Array) -> Prepared:
            assert self.ahead is not None
            (result,) = (allocator(spec)() for spec in self.ahead.outputs.values())
            self.routine.run(snapshot, result)
            return Prepared(result)

        prepared: Prepared = source._form(self.ahead, compute)
        return prepared
