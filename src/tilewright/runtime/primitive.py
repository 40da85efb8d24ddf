"""Primitives: compiled plans, which check the arrays that they are given and run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from itertools import combinations, starmap
from typing import Any, Protocol

import numpy as np

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.device_arrays import DeviceView
from tilewright.operations.elements import FLOAT32, FLOAT64, compute_type, is_float
from tilewright.operations.intake import Array, as_array
from tilewright.operations.operation import Operation, check_result, each_out
from tilewright.operations.parameters import choice
from tilewright.operations.promotion import check_quantization
from tilewright.operations.pytorch import mark_written
from tilewright.operations.quantization import Quantized
from tilewright.operations.specs import TensorSpec, spec_of
from tilewright.runtime.arrays import allocator, copy_as, fit_test
from tilewright.runtime.overlap import are_separate, is_same_view, may_overlap, overlap
from tilewright.runtime.routine import Prepared, Routine


class Planned(Protocol):
    """What a primitive knows of the `Plan` that it was compiled from."""

    operation: Operation
    engine: str
    name: str
    _constant: frozenset[str]

    @property
    def _routine(self) -> Routine: ...

    @property
    def specs(self) -> dict[str, TensorSpec]: ...

    def compile(self) -> Primitive: ...


class Primitive:
    """A compiled plan. Call it with the operation's arrays, from any number of threads at once.

    An array in another memory order than the plan's is copied first.
    """

    def __init__(self, plan: Planned, routine: Routine) -> None:
        self.plan, self.operation, self._routine = plan, plan.operation, routine
        self._allocators = [allocator(spec) for spec in plan.operation.outputs.values()]
        self._fits = {name: fit_test(spec) for name, spec in plan.specs.items()}
        self._outputs_fit = [self._fits[name] for name in plan.operation.outputs]
        self._input_names = tuple(plan.operation.inputs)
        self._out_label = self._label("out")
        self._quantization = next(iter(plan.operation.outputs.values())).quantization
        self._bundle = self._bundle_quantized if self._quantization else plan.operation._bundle

    def prepare(self, name: str, array: Any) -> Prepared:
        """A snapshot of a constant input, packed for the kernel. Pass it in the input's place."""
        name = choice(f"{self.operation.name}: the input to prepare", name, self.operation.inputs)
        spec = self.operation.inputs[name]
        source = self._checked(name, array._given if isinstance(array, Prepared) else array)
        prepared = Prepared(self._copy(name, source), spec.quantization)
        if name in self._routine.prepares:
            self._routine.prepare(name, prepared)
        return prepared

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        names = self._input_names
        if len(arrays) != len(names):
            raise ArgumentError(
                f"{self.operation.name}: this primitive takes {len(names)} arrays "
                f"({', '.join(names)}), got {len(arrays)}"
            )
        inputs = list(map(self._input, names, arrays))
        return self._run(inputs) if out is None else self._run_into(inputs, out)

    def _run_checked(self, *arrays: Any) -> None:
        """Take the inputs and then the outputs as a routine does, but copy those that need it."""
        count = len(self._input_names)
        self(*arrays[:count], out=arrays[count:])

    def _run(self, inputs: Iterable[Any]) -> Any:
        """Run on inputs that are known to lie as planned."""
        allocators = self._allocators
        outputs = [allocators[0]()] if len(allocators) == 1 else [new() for new in allocators]
        self._routine.run(*inputs, *outputs)
        return self._bundle(outputs)

    def _run_into(self, inputs: Collection[Any], out: Any) -> Any:
        given = out if type(out) is tuple else (out,)
        if self._are_ready(given, inputs):
            self._routine.run(*inputs, *given)
            return self._bundle(list(given))
        given = each_out(self.operation.name, out, len(self._allocators))
        targets = list(map(self._target, self.operation.outputs, given, self._allocators))
        self._require_apart(targets)
        outputs, results = [], []
        for i, (name, target) in enumerate(zip(self.operation.outputs, targets, strict=True)):
            is_usable = self._fits[name](target) and self._is_clear(target, i, inputs)
            outputs.append(target if is_usable else self._allocators[i]())
            results.append(target if given[i] is None else given[i])
        mark_all_written(given)
        self._routine.run(*inputs, *outputs)
        for target, output in zip(targets, outputs, strict=True):
            if output is not target:
                target[...] = output
        return self._bundle(results)

    def _require_apart(self, targets: Iterable[Array]) -> None:
        if any(starmap(overlap, combinations(targets, 2))):
            raise ArgumentError(f"{self.operation.name}: the arrays of out overlap each other")

    def _are_ready(self, targets: tuple[Any, ...], inputs: Collection[Any]) -> bool:
        """A quick test of whether the kernel can write straight to these arrays."""
        if len(targets) != len(self._outputs_fit):
            return False
        for fits, target in zip(self._outputs_fit, targets):  # noqa: B905
            if not (fits(target) and target.flags.writeable):
                return False
        if are_separate(targets, inputs):
            return True
        return len(targets) == 1 and self._is_clear(targets[0], 0, inputs)

    def _bundle_quantized(self, results: list[Any]) -> Any:
        """The results as the caller gets them. Only the first is ever quantised."""
        assert self._quantization is not None
        if type(results[0]) is not Quantized:
            results[0] = Quantized._of(results[0], self._quantization)
        return self.operation._bundle(results)

    def _input(self, name: str, value: Any) -> Any:
        fits = self._fits[name]
        if type(value) is not Prepared and fits(value):
            return value
        spec = self.operation.inputs[name]
        if type(value) is Prepared:
            if value._quantization is not spec.quantization:
                self._checked(name, value._given)
            if not fits(value._snapshot):
                self._checked(name, value._given)
                value = value._form(spec, lambda snapshot: self.prepare(name, snapshot))
            return value if name in self._routine.prepares else value._snapshot
        array = self._checked(name, value)
        return array if fits(array) else self._copy(name, array)

    def _copy(self, name: str, array: Array) -> Array:
        operation = self.operation
        spec, label = operation.inputs[name], self._label(name)
        return copy_as(label, array, spec, lambda *_: operation._check_range(name, array))

    def _checked(self, name: str, value: Any) -> Array:
        label, spec = self._label(name), self.operation.inputs[name]
        if type(value) is Quantized:
            check_quantization(label, value._quantization, spec.quantization)
            if self._fits[name](value := value.q):
                return np.asarray(value)
        self._check_form(name, array := as_array(label, value))
        return array

    def _check_form(self, name: str, array: Array | DeviceView) -> None:
        label, spec = self._label(name), self.operation.inputs[name]
        dtype = spec_of(label, array).dtype
        if array.shape != spec.shape:
            raise ShapeError(f"{label} has shape {array.shape}, but was planned with {spec.shape}")
        if dtype != spec.dtype and not self._converts(name, dtype):
            raise DTypeError(f"{label} has type {dtype}, but was planned with {spec.dtype}")

    def _converts(self, name: str, dtype: np.dtype[Any]) -> bool:
        """Whether an array of this type may be converted to the type of an input."""
        spec = self.operation.inputs[name]
        if spec.quantization:
            return False
        if name == next(iter(self.operation.inputs)):  # which decides the result's
            return not is_float(dtype) and compute_type(self._label(name), dtype) == spec.dtype
        if name == "indices":
            return dtype.kind in "iu"
        fits = spec.dtype in (FLOAT32, FLOAT64) or np.can_cast(dtype, spec.dtype)
        return fits and self.operation._may_convert(name, dtype)

    def _target(self, name: str, given: Any, allocate: Callable[[], Array]) -> Array:
        if given is None:
            return allocate()
        if type(given) is Quantized:
            wanted = self.operation.outputs[name].quantization
            check_quantization(self._out_label, given._quantization, wanted)
            given = given.q
        target = writable(self._out_label, given)
        if not self._fits[name](target):
            actual, spec = spec_of(self._out_label, target), self.operation.outputs[name]
            check_result(self.operation.name, actual, spec.shape, spec.dtype)
        return target

    def _is_clear(self, target: Array, position: int, inputs: Iterable[Any]) -> bool:
        """Whether the kernel can write here without spoiling an input that it has yet to read."""
        for i, array in enumerate(inputs):
            if isinstance(array, np.ndarray) and may_overlap(array, target):
                is_allowed = position == 0 and self._input_names[i] in self._routine.in_place
                if not (is_allowed and is_same_view(array, target)):
                    return False
        return True

    def _label(self, name: str) -> str:
        return f"{self.operation.name}: {name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.plan).compile, (self.plan,)

    def __repr__(self) -> str:
        return f"<primitive {self.plan.name!r} for {self.operation.name} on {self.plan.engine}>"


def mark_all_written(outs: Iterable[Any]) -> None:
    """Tell the libraries whose arrays are about to be written."""
    for out in outs:
        if out is not None and type(out) is not np.ndarray:
            mark_written(out)


def writable(name: str, value: Any) -> Array:
    """An array that shares the memory of `value`, and may be written."""
    array = as_array(name, value)
    is_copy = array is not value and not np.may_share_memory(array, as_array(name, value))
    if is_copy and array.size:
        raise DTypeError(f"{name} must be an array to write in, got a {type(value).__name__}")
    if not array.flags.writeable:
        raise ArgumentError(f"{name} is read-only")
    return array
