"""Binds a layer whose sizes may be symbolic, for the values that they have in a run.

The layer is planned under a trace. The plan then serves all the values that pass that trace's
guards, and a run only works out its numbers. One that is too specific is made for each run.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from tilewright.graph.layers.base import Bound, Specs
from tilewright.graph.structure import Node
from tilewright.language.llvm import lock
from tilewright.runtime.engine import Engine
from tilewright.runtime.routine import Template
from tilewright.runtime.steps import Step, Tensor
from tilewright.symbolic.traces import Formula, TooSpecific, Trace, nominal
from tilewright.symbolic.trees import filled, sizes_in

_MOST_PLANS = 64
_MOST_PINNED = 16  # a size up to this, such as a short row's, may have a plan to itself
_MOST_MISJUDGED = 16  # the factor by which a size may differ from its nominal value


class Work(NamedTuple):
    """A bound layer. With symbolic sizes, its program or function is a sequence's argument."""

    bound: Bound
    template: Template | None = None
    form: int = 0  # equal for those of one binder that may take each other's place in a sequence

    def argument(self, numbers: Sequence[int]) -> object:
        return self.template.program(numbers) if self.template else self.bound.run

    def steps(
        self, node: Node, argument: Tensor | None, inputs: list[Tensor], outputs: list[Tensor]
    ) -> Iterator[Step]:
        bound, in_place = self.bound, self.bound.in_place
        if self.template:
            yield from self.template.as_steps(argument, inputs, outputs, in_place)
        elif argument:
            yield Step(partial(_run, node), [argument, *inputs], outputs, [i + 1 for i in in_place])
            return
        elif bound.routine:
            yield from bound.routine.as_steps(inputs, outputs, in_place)
        else:
            yield Step(partial(_run, node, bound.run), inputs, outputs, in_place)
            return
        if bound.mend:
            yield Step(bound.mend, outputs)


class Binder:
    """The work of one layer on some specs. Equal layers on equal specs share a binder."""

    def __init__(
        self,
        node: Node,
        specs: tuple[Specs, Specs],
        constant: Collection[int],
        engine: Engine,
        outer: Trace,
    ) -> None:
        self._node, self._constant, self._engine, self._outer = node, constant, engine, outer
        self._arguments = (node.layer, *specs)
        self._sizes = sizes_in(self._arguments)
        self.argument = Tensor() if self._sizes else None
        self._plans: list[tuple[Formula, Work | None]] = []  # the newest first
        self._forms: dict[Hashable, int] = {}

    def at(self, values: Sequence[int]) -> tuple[Work, Sequence[int]]:
        """The work for these values of the symbols, and the numbers of its argument."""
        for formula, work in self._plans:  # noqa: B007
            if (numbers := formula(values)) is not None:
                break
        else:
            formula, work = plan = self._plan(values)
            self._plans = [plan, *self._plans[: _MOST_PLANS - 1]]
            numbers = formula(values)
            assert numbers is not None
        if work is not None:
            return work, numbers
        return self._work(self._bind(filled(self._arguments, self._sizes, numbers))), ()

    def _plan(self, values: Sequence[int]) -> tuple[Formula, Work | None]:
        """A formula and the work that it serves, or else one for the sizes to bind the layer to."""
        trace = Trace(self._outer.symbols, values, self._outer, _MOST_PINNED)
        if not self._sizes:
            return trace.formula(), self._work(self._bind(self._arguments))
        with lock, trace:
            try:
                work = self._traced()
            except TooSpecific:
                return trace.formula(self._sizes), None
            return trace.formula(work.template.sizes if work.template else ()), work

    def _traced(self) -> Work:
        _, inputs, outputs = self._arguments
        for size in sizes_in([spec.shape for spec in (*inputs, *outputs)]):
            near = nominal(size)
            if not 0 < near <= size * _MOST_MISJUDGED or size > near * _MOST_MISJUDGED:
                raise TooSpecific
        if (bound := self._bind(self._arguments)).is_portable:
            return self._work(bound)
        if bound.routine is None:
            raise TooSpecific
        template = bound.routine.template(bound.prepared)
        bound.routine.load()
        return self._work(bound, template)

    def _bind(self, arguments: Any) -> Bound:
        layer, inputs, outputs = arguments
        with self._node.blamed(layer):
            bound: Bound = layer.bind(self._engine, inputs, outputs, self._constant)
        return bound

    def _work(self, bound: Bound, template: Template | None = None) -> Work:
        constants = tuple(bound.inputs[i] for i in self._constant)
        form = template and template.form, constants, (*bound.prepared,), (*bound.in_place,)
        with lock:
            return Work(bound, template, self._forms.setdefault(form, len(self._forms)))


def _run(node: Node, function: Any, *arrays: Any) -> None:
    """Run a step in Python, and name its layer if values are at fault."""
    try:
        function(*arrays)
    except (IndexError, ValueError):
        with node.blamed():
            raise
