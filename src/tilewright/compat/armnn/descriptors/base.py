"""What all descriptors share: their text, and their place in `tw.dumps`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, Self

from tilewright.compat.armnn.errors import expect
from tilewright.compat.armnn.infos import PermutationVector, TensorShape
from tilewright.compat.armnn.structs import Struct, member
from tilewright.errors import FormatError
from tilewright.operations.parameters import is_sequence

_VECTORS = (TensorShape, PermutationVector)


@dataclass
class BaseDescriptor(Struct):
    """The base of all descriptors."""

    def IsNull(self) -> bool:
        """Whether this stands for a layer with no parameters. It does not depend on the members."""
        return False

    def _stringified(self) -> dict[str, str]:
        return {f.name[2:]: stringified(getattr(self, f.name)) for f in fields(self)}

    def _saved(self) -> dict[str, Any]:
        members = {f.name: getattr(self, f.name) for f in fields(self)}
        return {name: list(v) if isinstance(v, _VECTORS) else v for name, v in members.items()}

    @classmethod
    def _restored(cls, /, **members: Any) -> Self:
        if members.keys() != (names := {declared.name for declared in fields(cls)}):
            raise FormatError(f"it lacks or adds {', '.join(sorted(names ^ members.keys()))}")
        descriptor = cls()
        for name, value in members.items():
            setattr(descriptor, name, value)
        return descriptor


@dataclass
class NullDescriptor(BaseDescriptor):
    """What `GetParameters` gives for a layer that has none."""

    def IsNull(self) -> bool:
        return True


def StringifyLayerParameters(descriptor: BaseDescriptor) -> dict[str, str]:
    """The keys and the text that Arm NN prints for a descriptor, in its order."""
    return expect("descriptor", descriptor, BaseDescriptor)._stringified()


def stringified(value: Any) -> str:
    """A member's value as Arm NN prints it."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, list):
        return ",".join(map(stringified, value))
    if isinstance(value, (tuple, *_VECTORS)):
        return f"[{stringified(list(value))}]"
    return f"{value:f}" if isinstance(value, float) else str(value).lower()


def shaped() -> Any:
    """A member that is a `TensorShape`, at first with no axes."""
    return member(lambda _, v: TensorShape(None if is_sequence(v) and not len(v) else v), None)
