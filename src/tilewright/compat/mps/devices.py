"""Devices, their queues and their buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from tilewright.compat._engines import is_present, working_engine
from tilewright.compat.mps.encoding import Argument, Recording, sequence_of
from tilewright.compat.mps.enums import MTLCommandBufferStatus
from tilewright.compat.mps.heaps import Heap
from tilewright.errors import ArgumentError
from tilewright.operations.intake import Array, as_array
from tilewright.operations.parameters import integer, show
from tilewright.operations.specs import TensorSpec
from tilewright.planning.lookup import EngineLike
from tilewright.runtime.engine import DeviceEngine
from tilewright.runtime.primitive import mark_all_written
from tilewright.runtime.sequence import Sequence

T = TypeVar("T")


class MTLDevice:
    """One of Tilewright's engines, such as "cpu" or "cuda"."""

    def __init__(self, engine: EngineLike = "cpu") -> None:
        self._engine = working_engine(engine)

    @property
    def name(self) -> str:
        return self._engine.name

    def make_command_queue(self) -> MTLCommandQueue:
        return MTLCommandQueue(self)

    def make_buffer(self, contents: Any = None, *, length: int | None = None) -> MTLBuffer:
        """So many bytes of zeros, or a copy of an array's bytes."""
        size = None if length is None else integer("make_buffer: length", length, least=0)
        contents = sole("make_buffer", contents=contents, length=size)
        if isinstance(contents, int | np.integer):
            return MTLBuffer(self, np.zeros(TensorSpec((int(contents),), "uint8").shape, np.uint8))
        return MTLBuffer(self, as_array("make_buffer: contents", contents).flatten().view(np.uint8))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MTLDevice) and self._engine is other._engine

    def __hash__(self) -> int:
        return hash(self._engine)

    def __reduce__(self) -> tuple[type[MTLDevice], tuple[str]]:
        return MTLDevice, (self.name,)

    def __repr__(self) -> str:
        return f"MTLDevice({self.name!r})"


def default_device() -> MTLDevice:
    """The CPU, since that is where images and matrices lie."""
    return MTLDevice()


def all_devices() -> list[MTLDevice]:
    return [MTLDevice(name) for name in ("cpu", "cuda") if is_present(name)]


def MPSSupportsMTLDevice(device: object) -> bool:
    return isinstance(device, MTLDevice)


class MTLBuffer:
    """Bytes for matrices and vectors to lie in. It comes from `device.make_buffer`."""

    def __init__(self, device: MTLDevice, contents: Array) -> None:
        self.device, self._contents = device, contents
        self.label: str | None = None

    @property
    def length(self) -> int:
        return self._contents.size

    def contents(self) -> Array:
        """The bytes themselves, as a uint8 array."""
        return self._contents


class MTLCommandQueue:
    def __init__(self, device: MTLDevice) -> None:
        self.device = instance(MTLDevice, "a command queue's device", device)
        self.label: str | None = None
        self._spare_heaps: list[Heap] = []

    def make_command_buffer(self) -> MTLCommandBuffer:
        return MTLCommandBuffer(self)


class _Counted(Protocol):
    """A resource with a read count."""

    read_count: int


class MTLCommandBuffer:
    """Collects encoded kernels. `commit` runs them in order, once."""

    def __init__(self, command_queue: MTLCommandQueue) -> None:
        self.command_queue = instance(MTLCommandQueue, "a command buffer's queue", command_queue)
        self.device = command_queue.device
        self.label: str | None = None
        self.status = MTLCommandBufferStatus.not_enqueued
        self.error: BaseException | None = None
        self._recordings: list[Recording] = []
        self._arguments: list[Argument] = []  # of all the recordings
        self._written: list[object] = []  # the caller's arrays, whose libraries must be told
        self._temporaries: list[_Counted] = []
        self._being_read: dict[_Counted, None] = {}
        self._open_encodings = 0
        self._heap: Heap | None = None
        self._handlers: list[Callable[[MTLCommandBuffer], object]] = []

    def add_completed_handler(self, handler: Callable[[MTLCommandBuffer], object]) -> None:
        self._require_open("add_completed_handler")
        if not callable(handler):
            raise ArgumentError(f"add_completed_handler takes a function, got {show(handler)}")
        self._handlers.append(handler)

    def commit(self) -> None:
        """Run the work, which is complete on return."""
        self._require_open("commit")
        self.status = MTLCommandBufferStatus.committed
        try:
            mark_all_written(self._written)
            self._run(sequence_of(tuple(self._recordings)))
            self.status = MTLCommandBufferStatus.completed
        except BaseException as error:
            self.status, self.error = MTLCommandBufferStatus.error, error
            raise
        finally:
            self._let_go()
            for handler in self._handlers:
                handler(self)

    def wait_until_completed(self) -> None:
        if self.status < MTLCommandBufferStatus.committed:
            raise ArgumentError("wait_until_completed would wait for ever: call commit() first")

    def _run(self, sequence: Sequence) -> None:
        if isinstance(self.device._engine, DeviceEngine):
            arena, layout = self._own_heap().arena(sequence.arena.size), sequence.layout
            sequence.run_on(sequence.placed_in(arena, layout), layout, self._arguments)
        else:
            sequence.run(*self._arguments)

    def _own_heap(self) -> Heap:
        if self._heap is None:
            try:
                self._heap = self.command_queue._spare_heaps.pop()
            except IndexError:
                self._heap = Heap(self.device._engine)
        return self._heap

    def _let_go(self) -> None:
        for temporary in self._temporaries:
            temporary.read_count = 0
        if self._heap is not None:
            self.command_queue._spare_heaps.append(self._heap)
        self._recordings, self._arguments, self._written, self._temporaries = [], [], [], []

    def _require_open(self, action: str) -> None:
        if self.status >= MTLCommandBufferStatus.committed:
            raise ArgumentError(f"{action}: the command buffer is committed; make a new one")


class Encoding:
    """A block whose work joins a command buffer whole or, after an error, not at all.

    The outermost block takes one off the read count of each temporary that was read in it.
    """

    __slots__ = ("_buffer", "_lengths")

    def __init__(self, buffer: MTLCommandBuffer) -> None:
        self._buffer = buffer
        self._lengths = len(buffer._recordings), len(buffer._arguments), len(buffer._written)

    def __enter__(self) -> None:
        self._buffer._open_encodings += 1

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        buffer, (recordings, arguments, written) = self._buffer, self._lengths
        buffer._open_encodings -= 1
        if error:
            del buffer._recordings[recordings:], buffer._arguments[arguments:]
            del buffer._written[written:]
        if buffer._being_read and not buffer._open_encodings:
            for temporary in () if error else buffer._being_read:
                temporary.read_count = max(temporary.read_count - 1, 0)
            buffer._being_read.clear()


def instance(kind: type[T], name: str, value: object) -> T:
    if not isinstance(value, kind):
        raise ArgumentError(f"{name} must be an {kind.__name__}, got {show(value)}")
    return value


def sole(name: str, **given: Any) -> Any:
    """The one argument that is not None, where each belongs to another of Apple's initialisers."""
    found = [key for key, value in given.items() if value is not None]
    if len(found) != 1:
        raise ArgumentError(f"{name} takes one of {', '.join(given)}; got {found or 'none'}")
    return given[found[0]]
