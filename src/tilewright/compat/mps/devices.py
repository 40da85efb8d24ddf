"""Devices, their queues and their buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tilewright.compat._engines import is_present, working_engine
from tilewright.compat.mps.enums import MTLCommandBufferStatus
from tilewright.errors import ArgumentError
from tilewright.operations.intake import Array, as_array
from tilewright.operations.parameters import integer, show
from tilewright.operations.specs import TensorSpec
from tilewright.planning.lookup import EngineLike
from tilewright.runtime.primitive import mark_all_written
from tilewright.runtime.sequence import Sequence
from tilewright.runtime.steps import Step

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

    def make_command_buffer(self) -> MTLCommandBuffer:
        return MTLCommandBuffer(self)


class MTLCommandBuffer:
    """Collects encoded kernels. `commit` runs them in order, once."""

    def __init__(self, command_queue: MTLCommandQueue) -> None:
        self.command_queue = instance(MTLCommandQueue, "a command buffer's queue", command_queue)
        self.device = command_queue.device
        self.label: str | None = None
        self.status = MTLCommandBufferStatus.not_enqueued
        self.error: BaseException | None = None
        self._steps: list[Step] = []
        self._written: list[object] = []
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
            Sequence(self._steps).run()
            self.status = MTLCommandBufferStatus.completed
        except BaseException as error:
            self.status, self.error = MTLCommandBufferStatus.error, error
            raise
        finally:
            self._steps, self._written = [], []
            for handler in self._handlers:
                handler(self)

    def wait_until_completed(self) -> None:
        if self.status < MTLCommandBufferStatus.committed:
            raise ArgumentError("wait_until_completed would wait for ever: call commit() first")

    def _require_open(self, action: str) -> None:
        if self.status >= MTLCommandBufferStatus.committed:
            raise ArgumentError(f"{action}: the command buffer is committed; make a new one")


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
