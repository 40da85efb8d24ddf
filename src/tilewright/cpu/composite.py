"""Operations that are computed as a sequence of simpler ones, with temporaries between them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

from tilewright.cpu.context import Context
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.specs import TensorSpec
from tilewright.runtime import sequence
from tilewright.runtime.arrays import allocator, memory_of, view_as
from tilewright.runtime.parts import Part
from tilewright.runtime.plan import Declined, Proposal
from tilewright.runtime.routine import Prepared, Routine
from tilewright.runtime.steps import Derived, Step, Temporary, Tensor, View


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
        return ComposedRoutine(whole, parts, routines)

    for answer in context.engine.propose(main.operation, context.constant - varying):
        if isinstance(answer, Declined):
            yield answer
        elif answer.name != "reference":
            cost = answer.cost + extra_cost
            yield replace(answer, cost=cost, details=details(answer), build=partial(build, answer))


class ComposedRoutine(Routine):
    """The routines of an operation's parts. They run as a sequence, or join a longer one."""

    def __init__(
        self, whole: Operation, parts: Sequence[Part], routines: Sequence[Routine]
    ) -> None:
        self._whole, self._parts = whole, list(zip(parts, routines, strict=True))
        self._sequences: dict[tuple[bool, ...], sequence.Sequence] = {}  # by what is prepared
        prepared = {name for part, routine in self._parts for name in _prepares(part, routine)}
        self.prepares = tuple(name for name in whole.inputs if name in prepared)

    @property
    def scratch_bytes(self) -> int:
        return self._sequence((False,) * len(self._whole.inputs)).arena.size + self._kernel_bytes

    def load(self) -> None:
        for _, routine in self._parts:
            routine.load()

    def prepare(self, name: str, prepared: Prepared) -> None:
        for part, routine in self._parts:
            if own := _prepares(part, routine).get(name):
                if part.is_ahead:
                    self.prepare(part.arrays[-1][0], _run_ahead(part, routine, prepared))
                elif part.takes_views:
                    routine.prepare(own, _prepared_view(part.operation.inputs[own], prepared))
                else:
                    routine.prepare(own, prepared)

    def run(self, *arrays: Any) -> None:
        prepared = tuple([type(a) is Prepared for a in arrays[: len(self._whole.inputs)]])
        self._sequence(prepared).run(*arrays)

    def as_steps(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], in_place: Collection[int] = ()
    ) -> Iterator[Step]:
        specs = {name: spec for part, _ in self._parts[::-1] for name, spec in part.arrays}
        tensors: dict[str, Tensor] = {name: Temporary(spec) for name, spec in specs.items()}
        tensors |= zip(
            [*self._whole.inputs, *self._whole.outputs], [*inputs, *outputs], strict=True
        )
        for part, routine in self._parts:
            names = [name for name, _ in part.arrays]
            if part.is_ahead and (source := tensors[names[0]]).is_prepared:
                run_ahead = partial(_run_ahead, part, routine)
                tensors[names[-1]] = Derived(source, run_ahead, is_prepared=True)
            else:
                yield from _steps(part, routine, tensors)

    @property
    def _kernel_bytes(self) -> int:
        """The most scratch that a kernel needs. The temporaries of all levels are in one arena."""
        return max(
            routine._kernel_bytes if isinstance(routine, ComposedRoutine) else routine.scratch_bytes
            for _, routine in self._parts
        )

    def _sequence(self, prepared: tuple[bool, ...]) -> sequence.Sequence:
        if prepared not in self._sequences:
            inputs = [Tensor(is_prepared=is_prepared) for is_prepared in prepared]
            outputs = [Tensor() for _ in self._whole.outputs]
            steps = self.as_steps(inputs, outputs)
            self._sequences[prepared] = sequence.Sequence(steps, [*inputs, *outputs])
        return self._sequences[prepared]


def _prepares(part: Part, routine: Routine) -> dict[str, str]:
    """The part's own name for each input that it takes prepared, by the whole's name."""
    names = list(part.operation.inputs)[:1] if part.is_ahead else routine.prepares
    return {part.renamed.get(name, name): name for name in names}


def _steps(part: Part, routine: Routine, tensors: Mapping[str, Tensor]) -> Iterable[Step]:
    def tensor_for(own: str) -> Tensor:
        tensor = tensors[name := part.renamed.get(own, own)]
        if tensor.is_prepared and own not in routine.prepares:
            tensor = Derived(tensor, attrgetter("_snapshot"))
        spec = part.operation._specs[own]
        # A part may pass off its bytes as another type, which one that runs on NumPy would believe.
        if part.takes_views or (type(tensor) is Temporary and tensor.spec.dtype != spec.dtype):
            if tensor.is_prepared:
                return Derived(tensor, partial(_prepared_view, spec), is_prepared=True)
            return View(tensor, 0, spec)
        return Derived(tensor, itemgetter(part.slices[name])) if name in part.slices else tensor

    inputs, outputs = part.operation.inputs, part.operation.outputs
    in_place = [i for i, name in enumerate(inputs) if name in routine.in_place]
    return routine.as_steps([*map(tensor_for, inputs)], [*map(tensor_for, outputs)], in_place)


def _prepared_view(spec: TensorSpec, source: Prepared) -> Prepared:
    """A view of a prepared input, which keeps it. Both start at the same element."""

    def view(snapshot: Array) -> Prepared:
        return Prepared(view_as(spec, memory_of(snapshot)[0]), spec.quantization)

    prepared: Prepared = source._form(("view", spec), view)
    return prepared


def _run_ahead(part: Part, routine: Routine, source: Prepared) -> Prepared:
    """The result of a part on a prepared input, which keeps it."""

    def compute(snapshot: Array) -> Prepared:
        (result,) = (allocator(spec)() for spec in part.operation.outputs.values())
        routine.run(snapshot, result)
        return Prepared(result)

    prepared: Prepared = source._form(part.operation, compute)
    return prepared
