"""Neighbouring steps of a sequence on one GPU, whose tensors stay there between them.

A segment copies in what it needs from the host, launches its kernels, and copies out what is
needed afterwards. All its tensors and scratch lie in one block, so that a graph can replay it.
No argument of the sequence that a step writes may overlap another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from tilewright.cuda.arrays import DeviceArray, copy_in, copy_out
from tilewright.cuda.device import Device, Graph
from tilewright.cuda.driver import Launch
from tilewright.cuda.program import Placed, Program
from tilewright.language.bounded import BoundedCache
from tilewright.language.gpu import VECTOR_BYTES
from tilewright.language.module import BYTE
from tilewright.operations.operation import Operation
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.arena import Arena
from tilewright.runtime.arrays import placement
from tilewright.runtime.steps import (
    Call,
    Constant,
    Crossing,
    Step,
    Temporary,
    Tensor,
    View,
    crossings,
)

_MOST_BLOCKS = 8  # whose addresses a segment keeps a graph for


class Linkable(Protocol):
    """The work of a step."""

    device: Device
    operation: Operation

    def uploaded(self, name: str, array: Any) -> DeviceArray: ...

    def program_for(self, arrays: Sequence[Placed]) -> Program: ...


def can_hold(tensor: Tensor) -> bool:
    """Whether it is known before a run where a tensor lies in its owner, or what was prepared."""
    if tensor.is_prepared:
        return isinstance(tensor, Constant)
    return (tensor.source if isinstance(tensor, View) else tensor) is tensor.owner


def link(steps: Iterable[Step], crossing: Crossing) -> Iterator[Call]:
    """A call for each segment of some neighbouring steps."""
    runs = [list(run) for _, run in groupby(steps, lambda step: step.work.device)]
    for run, own in zip(runs, crossings(runs, crossing), strict=True):
        segment = Segment(run, own)
        yield Call(segment.run, [*segment.copied_in, *segment.copied_out])


class _Use(NamedTuple):
    """A tensor of the host's, as a step reads or writes it."""

    tensor: Tensor
    spec: TensorSpec

    @property
    def offset(self) -> int:
        """In bytes, from the first element of the tensor's owner."""
        return self.tensor.offset if isinstance(self.tensor, View) else 0

    @property
    def extent(self) -> range:
        lowest = self.offset - placement(self.spec)[0]
        return range(lowest, lowest + self.spec.span * self.spec.dtype.itemsize)


class Segment:
    """The steps' tensors have twins on the GPU, which lie in an arena of its own."""

    def __init__(self, steps: Sequence[Step], crossing: Crossing) -> None:
        self._device: Device = steps[0].work.device
        self.copied_in, self.copied_out = _copies(steps, crossing)
        self._graphs: BoundedCache[int, Graph | bool] = BoundedCache(_MOST_BLOCKS)
        twins = _twins(use for step in steps for use in _uses(step))

        self._programs = [_bound(step, twins) for step in steps]
        there = [Step(None, (), [twins[tensor] for tensor in self.copied_in])]
        for step, (_, arrays) in zip(steps, self._programs, strict=True):
            inputs = [twins.get(tensor, tensor) for tensor in step.inputs]
            there.append(Step(None, inputs, arrays[len(inputs) :], step.in_place))
        self._arena = Arena(there, [twins[tensor] for tensor in self.copied_out])
        self._ins, self._outs = (
            [(self._offset(twins[tensor]), spec) for tensor, spec in copied.items()]
            for copied in (self.copied_in, self.copied_out)
        )

    def run(self, *arrays: Any) -> None:
        """Take the host's arrays for the tensors that are copied in, and then for those out."""
        driver, block = self._device.driver, self._device.pool.take(self._arena.size)
        start = block.address
        with driver:
            for (offset, _), array in zip(self._ins, arrays, strict=False):
                copy_in(driver, start + offset, array)
            self._start(start)
            for (offset, spec), array in zip(self._outs, arrays[len(self._ins) :], strict=True):
                copy_out(driver, array, start + offset, spec)

    def _start(self, start: int) -> None:
        """Start the kernels on the block at an address: as a graph, from the second time on."""
        device, graph = self._device, self._graphs.get(start)
        if graph is None:
            self._graphs.put(start, True)
            self._launch(start, device.driver.launch)
            return
        if not isinstance(graph, Graph):
            self._graphs.put(start, graph := device.graph(partial(self._launch, start)))
        device.driver.replay(graph.handle)

    def _launch(self, start: int, launch: Callable[[Launch], object]) -> None:
        for program, arrays in self._programs:
            addresses = [
                start + self._offset(a) if isinstance(a, Tensor) else a._address for a in arrays
            ]
            program.launch(addresses, launch)

    def _offset(self, twin: Tensor) -> int:
        """The place of a tensor's first element in the block, in bytes."""
        assert isinstance(twin.owner, Temporary)
        return self._arena.offsets[twin.owner] + (twin.offset if isinstance(twin, View) else 0)


def _bound(step: Step, twins: Mapping[Tensor, Tensor]) -> tuple[Program, list[Any]]:
    """A step's program, with a prepared array or a twin for each of its arrays, and its scratch."""
    routine: Linkable = step.work
    arrays, placed = list[Any](), []
    for (name, spec), tensor in zip(routine.operation._specs.items(), step.tensors, strict=True):
        if isinstance(tensor, Constant) and tensor.is_prepared:
            arrays.append(array := routine.uploaded(name, tensor.value))
            placed.append(Placed(array._spec))
        else:
            arrays.append(twin := twins[tensor])
            placed.append(Placed(spec, _Use(twin, spec).offset % VECTOR_BYTES == 0))
    program = routine.program_for(placed)
    return program, [*arrays, Temporary(TensorSpec((program.scratch_bytes,), BYTE))]


def _uses(step: Step) -> list[_Use]:
    """Those of a step's tensors that are not on the GPU for good."""
    uses = map(_Use, step.tensors, step.work.operation._specs.values())
    return [use for use in uses if not use.tensor.is_prepared]


def _copies(steps: Sequence[Step], crossing: Crossing) -> list[dict[Tensor, TensorSpec]]:
    """The tensors to copy to the GPU before the first step, and from it after the last."""
    read, written = dict[Tensor, TensorSpec](), dict[Tensor, TensorSpec]()
    for step in steps:
        uses = _uses(step)
        count = len(uses) - len(step.outputs)
        read |= {tensor: spec for tensor, spec in uses[:count] if tensor not in written}
        written |= dict(uses[count:])
    return [
        {t: spec for t, spec in used.items() if t.owner in shared or type(t.owner) is not Temporary}
        for used, shared in zip((read, written), crossing, strict=True)
    ]


def _twins(uses: Iterable[_Use]) -> dict[Tensor, Tensor]:
    """For each tensor, a temporary or a view of one. It has as much of its owner as is used."""
    by_owner: dict[Tensor, list[_Use]] = {}
    for use in uses:
        by_owner.setdefault(use.tensor.owner, []).append(use)
    twins: dict[Tensor, Tensor] = {}
    for owner, own in by_owner.items():
        if type(owner) is Temporary:
            twins |= {use.tensor: use.tensor for use in own}
            continue
        lowest = min(use.extent.start for use in own) // VECTOR_BYTES * VECTOR_BYTES
        memory = Temporary(TensorSpec((max(use.extent.stop for use in own) - lowest,), BYTE))
        twins |= {use.tensor: View(memory, use.offset - lowest, use.spec) for use in own}
    return twins
