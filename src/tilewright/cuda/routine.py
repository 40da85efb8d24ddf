"""What runs an operation on a GPU, on arrays that are there or on the host's."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tilewright import reference
from tilewright.cuda import segments
from tilewright.cuda.arrays import DeviceArray, upload
from tilewright.cuda.device import Device
from tilewright.cuda.elementwise import add_copy
from tilewright.cuda.program import Placed, Program
from tilewright.language.bounded import BoundedCache
from tilewright.language.gpu import VECTOR_BYTES
from tilewright.operations.device_arrays import DeviceView
from tilewright.operations.operation import Operation
from tilewright.operations.specs import TensorSpec, dense, spec_of
from tilewright.runtime.routine import Prepared, Routine
from tilewright.runtime.steps import Step, Tensor

_PLACEMENTS_KEPT = 16


class DeviceRoutine(Routine):
    """A routine on a GPU. `start` takes arrays there; `run` copies the host's there and back."""

    def __init__(self, device: Device, operation: Operation) -> None:
        self.device, self.operation = device, operation
        self.prepares = tuple(operation.inputs)

    @abstractmethod
    def start(self, arrays: Sequence[DeviceView]) -> None:
        """Launch on the inputs, then the outputs: planned shapes and types, but any strides."""

    def prepare(self, name: str, prepared: Prepared) -> None:
        self.uploaded(name, prepared)

    def uploaded(self, name: str, array: Any) -> DeviceArray:
        spec = self.operation.inputs[name]
        if not isinstance(array, Prepared):
            return upload(self.device, array, spec)
        copy: DeviceArray = array._form(
            (self.device, spec), lambda snapshot: upload(self.device, snapshot, spec)
        )
        return copy

    def run(self, *arrays: Any) -> None:
        inputs = list(map(self.uploaded, self.operation.inputs, arrays))
        outputs = [DeviceArray(self.device, dense(s)) for s in self.operation.outputs.values()]
        self.start([*inputs, *outputs])
        for output, target in zip(outputs, arrays[len(inputs) :], strict=True):
            output._copy_to(target)


class Kernels(DeviceRoutine):
    """A candidate's launches. They are laid out anew for arrays that lie otherwise than planned."""

    def __init__(
        self, device: Device, operation: Operation, lay_out: Callable[[Program], None]
    ) -> None:
        super().__init__(device, operation)
        self._lay_out = lay_out
        self._specs = operation._specs
        self._programs: BoundedCache[Hashable, Program] = BoundedCache(_PLACEMENTS_KEPT)
        self._as_planned = [Placed(spec) for spec in self._specs.values()]
        self.planned = self._program(self._as_planned)
        self.in_place = self.planned.in_place

    @property
    def scratch_bytes(self) -> int:
        return self.planned.scratch_bytes

    def load(self) -> None:
        _ = self.planned.code

    def start(self, arrays: Sequence[DeviceView]) -> None:
        key = tuple(map(_lie, arrays))
        if (program := self._programs.get(key)) is None:
            program = self.program_for(list(map(_placed, arrays, self._specs.values())))
            self._programs.put(key, program)
        program.run([array._address for array in arrays])

    def as_steps(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], in_place: Collection[int] = ()
    ) -> Iterable[Step]:
        if all(map(segments.can_hold, (*inputs, *outputs))):
            return [Step(self, inputs, outputs, in_place, segments.link)]
        return super().as_steps(inputs, outputs, in_place)

    def program_for(self, arrays: Sequence[Placed]) -> Program:
        return self.planned if arrays == self._as_planned else self._program(arrays)

    def _program(self, arrays: Sequence[Placed]) -> Program:
        named = dict(zip(self._specs, arrays, strict=True))
        self._lay_out(program := Program(self.device, named, self.operation.rounding))
        return program


class WithoutData(DeviceRoutine):
    """The routine of an operation with an empty array. The reference gives its results."""

    def start(self, arrays: Sequence[DeviceView]) -> None:
        operation, count = self.operation, len(self.operation.inputs)
        if all(0 in output.shape for output in arrays[count:]):
            return
        inputs = [duplicate(self.device, array).to_numpy() for array in arrays[:count]]
        results = reference.evaluate_stored(operation, *inputs)
        specs, outputs = operation.outputs.values(), arrays[count:]
        for result, spec, output in zip(results, specs, outputs, strict=True):
            uploaded = upload(self.device, np.broadcast_to(result, spec.shape), spec)
            copy(self.device, uploaded, output)


def copy(device: Device, source: DeviceView, target: DeviceView) -> None:
    """Copy between arrays of one shape, whatever their types and strides."""
    if 0 in source.shape:
        return
    key = tuple((a.shape, a.dtype, *_lie(a)) for a in (source, target))
    if (program := device.copies.get(key)) is None:
        program = Program(device, {"x": _placed(source), "y": _placed(target)}, Operation.rounding)
        add_copy(program, program.view("x"), program.view("y"), source.shape)
        device.copies.put(key, program)
    program.run([source._address, target._address])


def duplicate(device: Device, source: DeviceView, spec: TensorSpec | None = None) -> DeviceArray:
    """A dense copy, like the spec if there is one."""
    target = DeviceArray(device, dense(spec or spec_of("an array", source)))
    copy(device, source, target)
    return target


def _lie(array: DeviceView) -> tuple[tuple[int, ...], bool]:
    """What `_placed` makes of an array whose shape and type are known."""
    return array.strides, array._address % VECTOR_BYTES == 0


def _placed(array: DeviceView, planned: TensorSpec | None = None) -> Placed:
    spec = spec_of("an array", array)._changed(quantization=planned and planned.quantization)
    return Placed(spec, array._address % VECTOR_BYTES == 0)
