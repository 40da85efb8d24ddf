"""What the interfaces ask of an engine: whether it works, and steps on the caller's own arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import combinations, starmap

from tilewright.errors import Error
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.specs import TensorSpec
from tilewright.planning.lookup import EngineLike, find_engine
from tilewright.planning.plans import plans
from tilewright.runtime.engine import Engine
from tilewright.runtime.overlap import may_overlap
from tilewright.runtime.primitive import Primitive
from tilewright.runtime.steps import Constant, Step, Temporary


def working_engine(engine: EngineLike) -> Engine:
    """The engine. It raises if the machine lacks what the engine needs."""
    plans(Elementwise(TensorSpec((1,))), engine)
    return find_engine(engine)


def is_present(engine: str) -> bool:
    try:
        working_engine(engine)
    except Error:
        return False
    return True


def steps_of(
    primitive: Primitive,
    inputs: Sequence[Constant | Temporary],
    outputs: Sequence[Constant | Temporary],
) -> Iterable[Step]:
    """The steps of the primitive's routine, or one call with checks if some array needs a copy."""
    if needs_no_copy(primitive, inputs, outputs):
        return primitive._routine.as_steps(inputs, outputs)
    return [Step(primitive._run_checked, inputs, outputs)]


def needs_no_copy(
    primitive: Primitive,
    inputs: Sequence[Constant | Temporary],
    outputs: Sequence[Constant | Temporary],
) -> bool:
    """Whether the primitive's routine can take these arrays just as they lie."""
    if primitive.plan.engine != "cpu":  # any of them may stand for a place on the GPU
        return False
    for (name, spec), tensor in zip(primitive.plan.specs.items(), (*inputs, *outputs), strict=True):
        if isinstance(tensor, Temporary):
            if tensor.spec != spec:
                return False
        elif not (tensor.is_prepared or primitive._fits[name](tensor.value)):
            return False
    read = [t.value if isinstance(t, Constant) else None for t in inputs]
    written = {i: t.value for i, t in enumerate(outputs) if isinstance(t, Constant)}
    are_clear = all(primitive._is_clear(array, i, read) for i, array in written.items())
    return are_clear and not any(starmap(may_overlap, combinations(written.values(), 2)))
