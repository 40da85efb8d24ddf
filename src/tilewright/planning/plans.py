"""From operations to plans and primitives."""

from __future__ import annotations

import copyreg
from collections.abc import Collection, Hashable
from typing import Any

from tilewright.errors import ArgumentError
from tilewright.language.bounded import BoundedCache
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import choice, show
from tilewright.planning.lookup import EngineLike, find_engine
from tilewright.runtime.plan import Plan
from tilewright.runtime.primitive import Primitive
from tilewright.verbose import report

# The primitive cache: by operation, and by the quicker keys that the one-call functions make.
primitives: BoundedCache[Hashable, Any] = BoundedCache(2048)


def plans(
    operation: Operation, engine: EngineLike = None, constant: Collection[str] = ()
) -> list[Plan]:
    """Every way that the engine can compute the operation, cheapest first.

    `constant` names the inputs that you will pass through `prepare`, so that packing them does
    not count toward a plan's cost.
    """
    if not isinstance(operation, Operation):
        raise ArgumentError(
            f"only an operation, such as tw.Conv, can be planned: {show(operation)}"
        )
    names = constant if isinstance(constant, list | tuple | set | frozenset) else [constant]
    label = f"{operation.name}: a constant input"
    checked = frozenset(choice(label, name, operation.inputs) for name in names)
    return find_engine(engine).plans(operation, checked)


def plan(operation: Operation, engine: EngineLike = None, constant: Collection[str] = ()) -> Plan:
    """The cheapest way that the engine can compute the operation: the first of `plans`."""
    best = plans(operation, engine, constant)[0]
    report(best)
    return best


def primitive_for(
    operation: Operation, engine: EngineLike = None, constant: tuple[str, ...] = ()
) -> Primitive:
    """The compiled cheapest plan, from a bounded cache."""
    key = (operation, find_engine(engine), constant)
    primitive: Primitive | None = primitives.get(key)
    if primitive is None:
        primitives.put(key, primitive := plan(operation, engine, constant).compile())
    return primitive


def _unpickle_plan(operation: Operation, engine: str, constant: frozenset[str], name: str) -> Plan:
    """The candidate that was pickled if this machine has it, or else the cheapest."""
    return min(plans(operation, engine, constant), key=lambda offered: offered.name != name)


def _pickle_plan(chosen: Plan) -> tuple[Any, ...]:
    return _unpickle_plan, (chosen.operation, chosen.engine, chosen._constant, chosen.name)


copyreg.pickle(Plan, _pickle_plan)
