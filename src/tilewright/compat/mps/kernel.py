"""What all kernels share: checked settings, copying, archiving and encoding."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from tilewright.compat._members import member
from tilewright.compat.mps.devices import (
    Encoding,
    MTLCommandBuffer,
    MTLDevice,
    default_device,
    instance,
)
from tilewright.compat.mps.encoding import Argument, Encoder
from tilewright.compat.mps.enums import MPSKernelOptions
from tilewright.compat.mps.settings import Setting
from tilewright.errors import ArgumentError, FormatError, UnsupportedError
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import show
from tilewright.planning import saving
from tilewright.planning.lookup import EngineLike
from tilewright.planning.plans import plans, primitives
from tilewright.runtime.overlap import are_separate, may_overlap
from tilewright.runtime.routine import Prepared


def _as_label(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise ArgumentError(f"{name} must be text or None, got {show(value)}")
    return value


class MPSKernel:
    """The base of all kernels."""

    label = Setting(_as_label, None, is_recorded=False)
    options = Setting(partial(member, MPSKernelOptions), MPSKernelOptions.none)

    # What a kernel computes. The bases have none, and cannot be created.
    _kind: ClassVar[str]
    _settings: ClassVar[dict[str, Setting[Any]]] = {}
    _recorded: ClassVar[tuple[str, ...]]  # the names of the settings that recordings depend on
    # The settings that older archives lack, with the values that keep their meaning.
    _archive_defaults: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        members = {name: v for base in reversed(cls.__mro__) for name, v in vars(base).items()}
        cls._settings = {name: v for name, v in members.items() if isinstance(v, Setting)}
        cls._recorded = tuple(name for name, v in cls._settings.items() if v.is_recorded)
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
        twin = self._twin({})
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

    def _settle(self) -> None:
        """Check the read-only settings against each other, and derive what follows from them."""

    def _encoding(self, command_buffer: MTLCommandBuffer) -> Encoding:
        name = type(self).__name__
        instance(MTLCommandBuffer, f"{name}: command_buffer", command_buffer)
        command_buffer._require_open(f"{name}.encode")
        if command_buffer.device._engine is not self._device._engine:
            raise ArgumentError(
                f"{name} is on {self._device}, but the command buffer is on "
                f"{command_buffer.device}. Use kernel.copy(device=...)."
            )
        return Encoding(command_buffer)

    def _record(
        self,
        command_buffer: MTLCommandBuffer,
        add: Callable[..., None],
        written: Sequence[Array | None],
        read: Sequence[Argument],
    ) -> None:
        """Append the work of the method `add(encoder, *written, *read)` to the command buffer.

        The method runs only for new settings or forms of arrays, and may depend on nothing else.
        """
        arguments, overlaps = [*written, *read], _overlap(written, read)
        key = (add.__name__, overlaps, *self._key(), *map(_form_of, arguments))
        if (recording := primitives.get(key)) is None:
            encoder = Encoder(self._device._engine, arguments, overlaps)
            add(encoder, *encoder.arguments)
            primitives.put(key, recording := encoder.recording)
        command_buffer._recordings.append(recording)
        command_buffer._arguments += arguments

    def _key(self) -> tuple[object, ...]:
        """What the kernel computes, and where, but for its weights."""
        return type(self), self._device._engine, *map(vars(self).get, self._recorded)

    def _new_command_buffer(self) -> MTLCommandBuffer:
        return self._device.make_command_queue().make_command_buffer()

    def _twin(self, settings: Mapping[str, Any]) -> Self:
        """A copy with other values, which are known to be right, for those settings that it has."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), **{n: v for n, v in settings.items() if n in self._settings})
        return twin

    def _assign(self, **values: Any) -> None:
        """Set even what is read-only: all of the values, or none if one is wrong."""
        draft = object.__new__(type(self))
        for name, value in values.items():
            self._settings[name].assign(draft, value)
        vars(self).update(vars(draft))

    def _state(self) -> dict[str, Any]:
        return {name: setting.saved(self) for name, setting in self._settings.items()}

    @classmethod
    def _restore(cls, engine: EngineLike, **state: Any) -> Self:
        state = {**cls._archive_defaults, **state}
        if odd := state.keys() ^ cls._settings.keys():
            raise FormatError(f"the setting {show(min(odd))} is missing or unknown")
        kernel = object.__new__(cls)
        kernel._assign(**{name: cls._settings[name].loaded(v) for name, v in state.items()})
        kernel._settle()
        MPSKernel.__init__(kernel, MTLDevice(engine))
        return kernel

    @property
    def _name(self) -> str:
        return type(self).__name__

    def __setattr__(self, name: str, value: object) -> None:
        # Otherwise `kernel.clipRect = ...` would be accepted, and have no effect.
        kind = type(self)
        is_known = name in self._settings or name[0] == "_" or hasattr(kind, name)
        if not is_known and "_kind" in vars(kind):  # a user's subclass may have its own attributes
            raise AttributeError(
                f"{self._name} has no setting {name!r}; it has {', '.join(self._settings)}"
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # Like an archive, a pickle holds the weights, and not their source with its open files.
        return {name: value for name, value in vars(self).items() if name != "_data_source"}

    def __repr__(self) -> str:
        label = "" if self.label is None else f" {self.label!r}"
        return f"<{self._name}{label} on {self._device.name}>"


def _overlap(written: Sequence[Array | None], read: Sequence[Argument]) -> bool:
    """Whether an array that is written may share memory with any other."""
    targets = [array for array in written if array is not None]
    if are_separate(targets, read):
        return False
    arrays = [*targets, *(array for array in read if isinstance(array, np.ndarray))]
    return any(may_overlap(a, b) for i, a in enumerate(targets) for b in arrays[i + 1 :])


def _form_of(argument: Argument) -> Hashable:
    """All that a recording may know of an argument."""
    if isinstance(argument, Prepared):
        return argument._snapshot.shape
    return None if argument is None else (argument.shape, argument.strides, argument.dtype)
