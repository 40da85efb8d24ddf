"""Recordings of a kernel's operations, and the sequence that a command buffer makes of them.

A recording depends on its arrays' shapes, strides and types, and holds none of their data. So a
kernel that is encoded again, on other arrays like them, plans nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.compat._engines import needs_no_copy
from tilewright.language.bounded import BoundedCache
from tilewright.operations.elements import DType
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad
from tilewright.operations.post_ops import PostOp, operands
from tilewright.operations.quantization import Quantized, bare, with_scale
from tilewright.operations.specs import TensorSpec, dense, describe
from tilewright.planning.plans import primitive_for
from tilewright.runtime.arrays import allocator
from tilewright.runtime.engine import Engine
from tilewright.runtime.primitive import Primitive
from tilewright.runtime.routine import Prepared
from tilewright.runtime.sequence import Sequence
from tilewright.runtime.steps import Constant, Derived, Step, Temporary, Tensor

# What a kernel is encoded on, and what stands for that while it is recorded.
Argument: TypeAlias = Array | Prepared | None
Data: TypeAlias = Array | Quantized

_sequences: BoundedCache[tuple[Recording, ...], Sequence] = BoundedCache(256)


class _Place(NamedTuple):
    """Where an array comes from: an argument or a temporary, and the views taken of that."""

    number: int  # among the arguments and then the temporaries
    views: tuple[Callable[[Any], Array], ...] = ()
    is_prepared: bool = False

    def then(self, view: Callable[[Any], Array]) -> _Place:
        return _Place(self.number, (*self.views, view))


class _Traced(np.ndarray[Any, Any]):
    """An array that knows its place, as do its slices. Its elements are never read."""

    place: _Place

    def __getitem__(self, index: Any) -> Any:
        return view_of(self, itemgetter(index))


def view_of(array: Array, view: Callable[[Array], Array]) -> Array:
    """A view other than a slice, such as a transpose, of an array that is being recorded."""
    result = view(plain := np.asarray(array))
    if not (isinstance(array, _Traced) and hasattr(array, "place") and np.ndim(result)):
        return result
    is_whole = result.__array_interface__ == plain.__array_interface__
    return array if is_whole else _traced(result, array.place.then(view))


def _traced(array: Array, place: _Place) -> Array:
    traced = array.view(_Traced)
    traced.place = place
    return traced


class _Call(NamedTuple):
    primitive: Primitive
    inputs: list[_Place]
    outputs: list[_Place]
    needs_checks: bool  # at each run, since some array may have to be copied


class Recording:
    """The primitives that one encoding of a kernel runs. It equals only itself."""

    def __init__(self, are_prepared: list[bool]) -> None:
        self.are_prepared = are_prepared  # for each argument
        self.temporaries: list[TensorSpec] = []
        self.calls: list[_Call] = []

    def steps(self, arguments: list[Tensor]) -> Iterator[Step]:
        whole = [*arguments, *map(Temporary, self.temporaries)]
        for primitive, *places, needs_checks in self.calls:
            inputs, outputs = (
                [reduce(Derived, place.views, whole[place.number]) for place in side]
                for side in places
            )
            if needs_checks:
                yield Step(primitive._run_checked, inputs, outputs)
            else:
                yield from primitive._routine.as_steps(inputs, outputs)


def sequence_of(recordings: tuple[Recording, ...]) -> Sequence:
    """The sequence that runs the recordings in order. It takes the arguments of them all."""
    if (sequence := _sequences.get(recordings)) is None:
        steps, arguments = list[Step](), list[Tensor]()
        for recording in recordings:
            own = [Tensor(is_prepared=is_prepared) for is_prepared in recording.are_prepared]
            steps += recording.steps(own)
            arguments += own
        _sequences.put(recordings, sequence := Sequence(steps, arguments))
    return sequence


class Encoder:
    """Records operations on its `arguments`. Adding one makes every check and touches no data."""

    def __init__(self, engine: Engine, arguments: list[Argument], may_overlap: bool) -> None:
        self.recording = Recording([type(argument) is Prepared for argument in arguments])
        self.arguments: list[Any] = list(map(_stand_in, arguments, range(len(arguments))))
        self._engine, self._may_overlap = engine, may_overlap

    def add(
        self, operation: Operation, *inputs: Data | None, into: Iterable[Data | None] = ()
    ) -> list[Data]:
        """Add an operation on the inputs that are not None, and return its results.

        A result goes straight to its place in `into`, or by way of a temporary if the types differ.
        """
        targets = {n: to for n, to in zip(operation.outputs, into, strict=False) if to is not None}
        specs = {name: describe(name, to) for name, to in targets.items()}
        direct = {n: spec for n, spec in specs.items() if _is_alike(spec, operation.outputs[n])}
        if not direct.items() <= operation.outputs.items():
            operation = operation._with_specs(direct)
        results = {
            name: targets[name] if name in direct else self.temporary(spec)
            for name, spec in operation.outputs.items()
        }
        given = (bare(data) for data in inputs if data is not None)
        named = dict(zip(operation.inputs, given, strict=True))
        self._call(operation, named, [*map(bare, results.values())])
        for name in targets:
            if name not in direct:
                self.map(results[name], into=targets[name])
        return list(results.values())

    def map(self, x: Data, *post_ops: PostOp, into: Data | None = None) -> Data:
        """Add an elementwise operation. With no post-ops, it changes the order or the type."""
        dtype = None if into is None or isinstance(into, Quantized) else into.dtype
        operation = Elementwise(x, post_ops, dtype=dtype, out=into)
        return self.add(operation, x, *operands(post_ops).values(), into=[into])[0]

    def clear(self, target: Data) -> None:
        """Fill an array with zeros, by padding an empty one."""
        count, *others = target.shape
        nothing = with_scale(bare(target)[:0], describe("an array", target).quantization)
        widths = [(0, count), *[(0, 0)] * len(others)]
        self.add(Pad(nothing, widths), nothing, into=[target])

    def as_type(self, x: Data, dtype: DType) -> Data:
        if x.dtype == dtype:
            return x
        return self.map(x, into=self.temporary(dense(describe("an array", x), dtype)))

    def temporary(self, spec: TensorSpec) -> Any:
        place = _Place(len(self.arguments) + len(self.recording.temporaries))
        self.recording.temporaries.append(spec)
        return with_scale(_traced(allocator(spec)(), place), spec.quantization)

    def _call(
        self, operation: Operation, inputs: dict[str, _Traced], outputs: list[_Traced]
    ) -> None:
        constant = tuple(name for name, array in inputs.items() if array.place.is_prepared)
        primitive = primitive_for(operation, self._engine, constant)
        samples = (
            [Constant(np.asarray(array)) for array in side] for side in (inputs.values(), outputs)
        )
        needs_checks = self._may_overlap or not needs_no_copy(primitive, *samples)
        places = {name: array.place for name, array in inputs.items()}
        for name in () if needs_checks else {*constant} - {*primitive._routine.prepares}:
            places[name] = places[name].then(attrgetter("_snapshot"))
        call = _Call(primitive, [*places.values()], [out.place for out in outputs], needs_checks)
        self.recording.calls.append(call)


def _stand_in(argument: Argument, number: int) -> Array | None:
    if isinstance(argument, Prepared):
        return _traced(argument._snapshot, _Place(number, is_prepared=True))
    return None if argument is None else _traced(argument, _Place(number))


def _is_alike(a: TensorSpec, b: TensorSpec) -> bool:
    return (a.dtype, a.quantization) == (b.dtype, b.quantization)
