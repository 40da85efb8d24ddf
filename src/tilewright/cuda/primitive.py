"""Primitives that also take arrays on their GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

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
from tilewright.operations.intake import Array, as_array, common_gpu
from tilewright.operations.operation import check_result, each_out
from tilewright.operations.parameters import choice
from tilewright.operations.promotion import check_quantization
from tilewright.operations.quantization import Quantized, bare
from tilewright.operations.specs import TensorSpec, dense, spec_of
from tilewright.runtime.primitive import Primitive, mark_all_written
from tilewright.runtime.residence import lodged_view
from tilewright.runtime.routine import Prepared


class CudaPrimitive(Primitive):
    """A primitive whose results lie where its arrays do: on its GPU, or in the host's memory."""

    _routine: DeviceRoutine

    def prepare(self, name: str, array: Any) -> Prepared:
        name = choice(f"{self.operation.name}: the input to prepare", name, self.operation.inputs)
        if self._is_on_gpu({name: array}):
            array = self._on_host(self._on_gpu(name, array))
        return super().prepare(name, array)

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        operation = self.operation
        if out is None and self._are_ready_on_gpu(arrays):
            with self._borrowing(arrays):
                results = [DeviceArray(self._routine.device, s) for s in operation.outputs.values()]
                self._routine.start([*arrays, *results])
            return self._bundle(results)
        given = each_out(operation.name, out, len(operation.outputs))
        named = dict(zip(operation.inputs, arrays, strict=False))
        named |= {f"out[{i}]" if len(given) > 1 else "out": entry for i, entry in enumerate(given)}
        if len(arrays) != len(operation.inputs) or not self._is_on_gpu(named):
            return super().__call__(*arrays, out=out)

        inputs = list(map(self._on_gpu, operation.inputs, arrays))
        outs = list(map(self._out_on_gpu, operation.outputs.values(), given))
        lent = [target for target in outs if target is not None]
        self._require_apart(target._stand_in() for target in lent)
        mark_all_written(given)
        with self._borrowing([*inputs, *lent]):
            targets = self._start(inputs, outs)
        return self._bundle([t if g is None else g for t, g in zip(targets, given, strict=True)])

    def _run_checked(self, *arrays: Any) -> None:
        """Copy only those of the host's arrays that stand for no place on the GPU."""
        engine, count = self.plan.engine, len(self.operation.inputs)
        self._require_apart(arrays[count:])
        views = [lodged_view(a, engine) if isinstance(a, np.ndarray) else None for a in arrays]
        inputs = [
            self._on_gpu(name, view or array)
            for name, view, array in zip(self.operation.inputs, views, arrays, strict=False)
        ]
        results = self._start(inputs, views[count:])
        for result, view, array in zip(results, views[count:], arrays[count:], strict=True):
            if view is None:
                result._copy_to(array)

    def _are_ready_on_gpu(self, arrays: Sequence[Any]) -> bool:
        """A quick test of whether the kernels can read these inputs just as they are."""
        if not all(isinstance(array, DeviceView) for array in arrays):
            return False
        return [(a._ordinal, a.shape, a.dtype) for a in arrays] == self._ready_forms

    @lazy
    def _ready_forms(self) -> list[tuple[Any, ...]]:
        ordinal, specs = self._routine.device.driver.ordinal, self.operation.inputs.values()
        return [(ordinal, spec.shape, spec.dtype) for spec in specs]

    @contextmanager
    def _borrowing(self, arrays: Sequence[DeviceView]) -> Iterator[None]:
        """Work after the lenders' work on their arrays, and before they can touch them again."""
        streams = [*dict.fromkeys(array._stream for array in arrays if array._stream)]
        with self._routine.device.driver as driver, driver.working_on(streams or [LEGACY_STREAM]):
            try:
                yield
            finally:
                if any(array._may_be_reused for array in arrays):
                    driver.finish()

    def _on_host(self, array: DeviceView) -> Array:
        with self._borrowing([array]):
            return duplicate(self._routine.device, array).to_numpy()

    def _start(self, inputs: list[DeviceView], outs: Sequence[DeviceView | None]) -> list[Any]:
        """Launch, and return the results: those of `outs`, and new arrays where it has None."""
        device, operation = self._routine.device, self.operation
        inputs = [
            array if array.dtype == spec.dtype else duplicate(device, array, spec)
            for array, spec in zip(inputs, operation.inputs.values(), strict=True)
        ]
        outputs = [
            out
            if out and self._spoils_no_input(out, i, inputs)
            else DeviceArray(device, dense(spec) if out else spec)
            for i, (out, spec) in enumerate(zip(outs, operation.outputs.values(), strict=True))
        ]
        self._routine.start([*inputs, *outputs])
        for output, out in zip(outputs, outs, strict=True):
            if out and output is not out:
                copy(device, output, out)
        return [out or output for output, out in zip(outputs, outs, strict=True)]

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
        if gpu_of(bare(value)) is None:  # a prepared input, or one of the host's
            return self._routine.uploaded(name, self._input(name, value))
        label, spec = self._label(name), self.operation.inputs[name]
        if type(value) is Quantized:
            check_quantization(label, value._quantization, spec.quantization)
        array = borrow(label, bare(value))
        if (array.shape, array.dtype) != (spec.shape, spec.dtype):
            self._check_form(name, array)
            if self.operation._rounds(name, array.dtype):
                self.operation._check_range(name, self._on_host(array))
        return array

    def _out_on_gpu(self, spec: TensorSpec, given: Any) -> DeviceView | None:
        label = self._out_label
        if given is None:
            return None
        if type(given) is Quantized:
            check_quantization(label, given._quantization, spec.quantization)
        if gpu_of(given := bare(given)) is None:
            shape = as_array(label, given).shape
            raise ArgumentError(f"{label}, of shape {shape}, must lie on {self.plan.engine} too")
        target = borrow_writable(label, given)
        check_result(self.operation.name, spec_of(label, target), spec.shape, spec.dtype)
        return target

    def _spoils_no_input(
        self, target: DeviceView, position: int, inputs: Sequence[DeviceView]
    ) -> bool:
        return all(
            not array._may_overlap(target)
            or (position == 0 and name in self._routine.in_place and _is_same_view(array, target))
            for name, array in zip(self.operation.inputs, inputs, strict=True)
        )


def _is_same_view(a: DeviceView, b: DeviceView) -> bool:
    return (a._address, a.shape, a.strides, a.dtype) == (b._address, b.shape, b.strides, b.dtype)
