"""Primitives that also take arrays on their GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from tilewright.cuda.arrays import DeviceArray
from tilewright.cuda.routine import DeviceRoutine, copy, duplicate
from tilewright.errors import ArgumentError
from tilewright.lazy import lazy
from tilewright.operations.device_arrays import (
    LEGACY_STREAM,
    DeviceView,
    borrow,
    borrow_writable,
    gpu_of,
)
from tilewright.operations.intake import as_array, common_gpu
from tilewright.operations.operation import check_result, each_out
from tilewright.operations.parameters import choice
from tilewright.operations.promotion import check_quantization
from tilewright.operations.quantization import Quantized, bare
from tilewright.operations.specs import TensorSpec, dense, spec_of
from tilewright.runtime.primitive import Primitive, mark_all_written
from tilewright.runtime.routine import Prepared


class CudaPrimitive(Primitive):
    """A primitive whose results lie where its arrays do: on its GPU, or in the host's memory."""

    _routine: DeviceRoutine

    def prepare(self, name: str, array: Any) -> Prepared:
        name = choice(f"{self.operation.name}: the input to prepare", name, self.operation.inputs)
        if self._is_on_gpu({name: array}):
            array = duplicate(self._routine.device, self._on_gpu(name, array)).to_numpy()
        return super().prepare(name, array)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        operation = self.operation
        if out is None and self._are_ready_on_gpu(arrays):
            results = [DeviceArray(self._routine.device, s) for s in operation.outputs.values()]
            try:
                self._routine.start([*arrays, *results])
            finally:
                self._give_back(arrays)
            return self._bundle(results)
        given = each_out(operation.name, out, len(operation.outputs))
        named = dict(zip(operation.inputs, arrays, strict=False))
        named |= {f"out[{i}]" if len(given) > 1 else "out": entry for i, entry in enumerate(given)}
        if len(arrays) != len(operation.inputs) or not self._is_on_gpu(named):
            return super().__call__(*arrays, out=out)

        inputs = list(map(self._on_gpu, operation.inputs, arrays))
        targets = list(map(self._target_on_gpu, operation.outputs.values(), given))
        pairs = () if out is None else combinations(targets, 2)
        if any(a._overlaps(b, exactly=True) for a, b in pairs):
            raise ArgumentError(f"{operation.name}: the arrays of out overlap each other")
        mark_all_written(given)
        try:
            self._start(inputs, targets, are_new=out is None)
        finally:
            self._give_back([*inputs, *targets])
        return self._bundle([t if g is None else g for t, g in zip(targets, given, strict=True)])

    def _are_ready_on_gpu(self, arrays: Sequence[Any]) -> bool:
        """A quick test of whether the kernels can read these inputs just as they are."""
        if not all(isinstance(array, DeviceView) for array in arrays):
            return False
        return [(a._ordinal, a._stream, a.shape, a.dtype) for a in arrays] == self._ready_forms

    @lazy
    def _ready_forms(self) -> list[tuple[Any, ...]]:
        ordinal, specs = self._routine.device.driver.ordinal, self.operation.inputs.values()
        return [(ordinal, None, spec.shape, spec.dtype) for spec in specs]

    def _give_back(self, arrays: Sequence[DeviceView]) -> None:
        """See that no lender touches its array again before the kernels are done."""
        if streams := {array._lenders_stream for array in arrays} - {LEGACY_STREAM}:
            with self._routine.device.driver as driver:
                if None in streams:  # DLPack has no way to tell a lender later
                    driver.finish()
                    return
                for stream in filter(None, streams):
                    driver.hold_back(stream)

    def _start(self, inputs: list[DeviceView], targets: list[DeviceView], *, are_new: bool) -> None:
        device, operation = self._routine.device, self.operation
        inputs = [
            array if array.dtype == spec.dtype else duplicate(device, array, spec)
            for array, spec in zip(inputs, operation.inputs.values(), strict=True)
        ]
        outputs = list(targets)
        for i, spec in enumerate(operation.outputs.values()):
            if not (are_new or self._spoils_no_input(targets[i], i, inputs)):
                outputs[i] = DeviceArray(device, dense(spec))
        self._routine.start([*inputs, *outputs])
        for output, target in zip(outputs, targets, strict=True):
            if output is not target:
                copy(device, output, target)

    def _is_on_gpu(self, named: Mapping[str, Any]) -> bool:
        arrays = {n: bare(a) for n, a in named.items() if not isinstance(a, Prepared | None)}
        ordinal, driver = common_gpu(self.operation.name, arrays), self._routine.device.driver
        if ordinal not in (None, driver.ordinal):
            raise ArgumentError(
                f"{self.operation.name}: the arrays lie on cuda:{ordinal}, "
                f"but the engine is {driver.name}"
            )
        return ordinal is not None

    def _on_gpu(self, name: str, value: Any) -> DeviceView:
        if gpu_of(bare(value)) is None:  # a prepared input, or a single number
            return self._routine.uploaded(name, self._input(name, value))
        label, spec = self._label(name), self.operation.inputs[name]
        if type(value) is Quantized:
            check_quantization(label, value._quantization, spec.quantization)
        array = self._ready(borrow(label, bare(value)))
        if (array.shape, array.dtype) != (spec.shape, spec.dtype):
            self._check_form(name, array)
            if self.operation._rounds(name, array.dtype):
                self.operation._check_range(name, duplicate(self._routine.device, array).to_numpy())
        return array

    def _target_on_gpu(self, spec: TensorSpec, given: Any) -> DeviceView:
        label = self._out_label
        if given is None:
            return DeviceArray(self._routine.device, spec)
        if type(given) is Quantized:
            check_quantization(label, given._quantization, spec.quantization)
        if gpu_of(given := bare(given)) is None:
            shape = as_array(label, given).shape
            raise ArgumentError(f"{label}, of shape {shape}, must lie on {self.plan.engine} too")
        target = self._ready(borrow_writable(label, given))
        check_result(self.operation.name, spec_of(label, target), spec.shape, spec.dtype)
        return target

    def _ready(self, array: DeviceView) -> DeviceView:
        """The array, once its lender's work on it is done."""
        if array._stream is not None:
            with (driver := self._routine.device.driver):
                driver.finish(array._stream)
        return array

    def _spoils_no_input(
        self, target: DeviceView, position: int, inputs: Sequence[DeviceView]
    ) -> bool:
        return all(
            not array._overlaps(target)
            or (position == 0 and name in self._routine.in_place and _is_same_view(array, target))
            for name, array in zip(self.operation.inputs, inputs, strict=True)
        )


def _is_same_view(a: DeviceView, b: DeviceView) -> bool:
    return (a._address, a.shape, a.strides, a.dtype) == (b._address, b.shape, b.strides, b.dtype)
