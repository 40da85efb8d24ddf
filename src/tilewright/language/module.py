"""The text of one LLVM module, written an instruction at a time."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import count
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
BYTE: DType = np.dtype(np.uint8)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

_FLOATS = {2: "half", 4: "float", 8: "double"}
# Inline probes, because Windows would otherwise call a helper for a frame of more than a page.
_ATTRIBUTES = 'nounwind "probe-stack"="inline-asm"'


def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        scalar = _FLOATS[dtype.itemsize]
    else:
        scalar = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def type_suffix(dtype: DType, lanes: int = 1) -> str:
    """How the name of an overloaded intrinsic spells a type."""
    scalar = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_name(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = float(dtype.type(number))
        return "0x" + struct.pack(">d", rounded).hex().upper()
    if number != int(number):
        raise TypeError(f"{number} is not a value of type {dtype}")
    return str(int(number))


class Module:
    """Collects functions and the declarations that they need."""

    def __init__(self) -> None:
        self._declarations: dict[str, str] = {}
        self._lines: list[str] = []
        self._entry = 0
        self._numbers = count()

    def name(self) -> str:
        return f"t{next(self._numbers)}"

    def begin(self, name: str, result: str, parameters: Sequence[str]) -> None:
        self._declarations[name] = ""
        header = f"define {result} @{name}({', '.join(parameters)}) {_ATTRIBUTES} {{"
        self._lines += [header, "entry:"]
        self._entry = len(self._lines)

    def end(self) -> None:
        self._lines.append("}")

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        """Write an instruction and return the name of its result."""
        result = f"%{self.name()}"
        self._lines.append(f"{result} = {instruction}")
        return result

    def allocate(self, type_: str, elements: int = 1) -> str:
        """Stack space, reserved on entry to the function however deep in loops it is asked for."""
        result = f"%{self.name()}"
        self._lines.insert(self._entry, f"{result} = alloca [{elements} x {type_}], align 64")
        return result

    def call(self, result: str, function: str, arguments: Sequence[tuple[str, str]]) -> str:
        """Call an intrinsic or an outside function with (type, operand) pairs."""
        types = ", ".join(type_ for type_, _ in arguments)
        self._declarations.setdefault(function, f"declare {result} @{function}({types})")
        instruction = f"call {result} @{function}({', '.join(map(' '.join, arguments))})"
        if result != "void":
            return self.let(instruction)
        self.do(instruction)
        return ""

    def declare(self, name: str, text: str) -> None:
        self._declarations[name] = text

    def __str__(self) -> str:
        return "\n".join([*self._declarations.values(), *self._lines, "!0 = !{}"])
