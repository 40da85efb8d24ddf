"""What all kernels share: checked settings, copying, archiving and encoding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar

from tilewright.compat._members import member
from tilewright.compat.mps.devices import MTLCommandBuffer, MTLDevice, default_device, instance
from tilewright.compat.mps.encoding import Encoder
from tilewright.compat.mps.enums import MPSKernelOptions
from tilewright.errors import ArgumentError, FormatError, UnsupportedError
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import show
from tilewright.planning import saving
from tilewright.planning.lookup import EngineLike
from tilewright.planning.plans import plans

T = TypeVar("T")


class Setting(Generic[T]):
    """A property that is checked when it is set, and is part of the kernel's archive."""

    def __init__(self, check: Callable[[str, Any], T], default: T, fixed: bool = False) -> None:
        self._check, self._default, self._is_fixed = check, default, fixed

    def __set_name__(self, owner: type[MPSKernel], name: str) -> None:
        self._name = name

    def __get__(self, kernel: MPSKernel | None, owner: type | None = None) -> T:
        value: T = self._default if kernel is None else vars(kernel).get(self._name, self._default)
        return value

    def __set__(self, kernel: MPSKernel, value: Any) -> None:
        if self._is_fixed:
            raise AttributeError(f"{kernel._name}.{self._name} is read-only")
        self.assign(kernel, value)

    def assign(self, kernel: MPSKernel, value: Any) -> None:
        vars(kernel)[self._name] = self._check(f"{kernel._name}.{self._name}", value)


def _as_label(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise ArgumentError(f"{name} must be text or None, got {show(value)}")
    return value


class MPSKernel:
    """The base of all kernels."""

    label = Setting(_as_label, None)
    options = Setting(partial(member, MPSKernelOptions), MPSKernelOptions.none)

    # What a kernel computes. The bases have none, and cannot be created.
    _kind: ClassVar[str]
    _settings: ClassVar[dict[str, Setting[Any]]]
    # The settings that older archives lack, with the values that keep their meaning.
    _archive_defaults: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        members = {name: v for base in reversed(cls.__mro__) for name, v in vars(base).items()}
        cls._settings = {name: v for name, v in members.items() if isinstance(v, Setting)}
        if "_kind" in vars(cls):
            saving.register(f"mps.{cls.__name__}", cls, cls._state, cls._restore, takes_engine=True)

    def __init__(self, device: MTLDevice) -> None:
        if not hasattr(self, "_kind"):
            raise UnsupportedError(f"{self._name} is a base class; create one of its subclasses")
        self._device = instance(MTLDevice, f"{self._name}: device", device)
        try:
            plans(self._sample(), device._engine)
        except UnsupportedError as error:
            raise UnsupportedError(f"{self._name} cannot run on {device}: {error}") from None

    @property
    def device(self) -> MTLDevice:
        return self._device

    def copy(self, device: MTLDevice | None = None) -> Self:
        """A kernel with the same settings, on this device or another."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        MPSKernel.__init__(twin, self._device if device is None else device)
        return twin

    def archive(self) -> str:
        """The kernel's class and settings as JSON, the same as `tw.dumps(kernel)`."""
        return saving.dumps(self)

    @classmethod
    def unarchive(cls, data: str | bytes, device: MTLDevice | None = None) -> Self:
        """The archived kernel, on the given device or the default one."""
        device = default_device() if device is None else instance(MTLDevice, "device", device)
        kernel = saving.loads(data, device._engine)
        if not isinstance(kernel, cls):
            raise FormatError(f"the archive holds {type(kernel).__name__}, not {cls.__name__}")
        return kernel

    def _sample(self) -> Operation:
        """A small operation of the kind that the kernel needs its device to run."""
        raise NotImplementedError

    @contextmanager
    def _encoding(self, command_buffer: MTLCommandBuffer) -> Iterator[Encoder]:
        """An encoder, whose steps join the buffer only if all of them could be planned."""
        instance(MTLCommandBuffer, f"{self._name}: command_buffer", command_buffer)
        command_buffer._require_open(f"{self._name}.encode")
        if command_buffer.device != self._device:
            raise ArgumentError(
                f"{self._name} is on {self._device}, but the command buffer is on "
                f"{command_buffer.device}. Use kernel.copy(device=...)."
            )
        encoder = Encoder(self._device._engine)
        yield encoder
        command_buffer._steps += encoder.steps
        command_buffer._written += encoder.written

    @contextmanager
    def _at_once(self) -> Iterator[MTLCommandBuffer]:
        command_buffer = self._device.make_command_queue().make_command_buffer()
        yield command_buffer
        command_buffer.commit()

    def _assign(self, **values: Any) -> None:
        """Set even what is read-only: all of the values, or none if one is wrong."""
        draft = object.__new__(type(self))
        for name, value in values.items():
            self._settings[name].assign(draft, value)
        vars(self).update(vars(draft))

    def _state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._settings}

    @classmethod
    def _restore(cls, engine: EngineLike, **state: Any) -> Self:
        state = {**cls._archive_defaults, **state}
        if odd := state.keys() ^ cls._settings.keys():
            raise FormatError(f"the setting {show(min(odd))} is missing or unknown")
        kernel = object.__new__(cls)
        kernel._assign(**state)
        MPSKernel.__init__(kernel, MTLDevice(engine))
        return kernel

    @property
    def _name(self) -> str:
        return type(self).__name__

    def __setattr__(self, name: str, value: object) -> None:
        # Otherwise `kernel.clipRect = ...` would be accepted, and have no effect.
        if "_kind" in vars(type(self)) and name[0] != "_" and not hasattr(type(self), name):
            raise AttributeError(
                f"{self._name} has no setting {name!r}; it has {', '.join(self._settings)}"
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        label = "" if self.label is None else f" {self.label!r}"
        return f"<{self._name}{label} on {self._device.name}>"
