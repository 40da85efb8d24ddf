"""The text of one LLVM module, written an instruction at a time."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from tilewright.language.hoisting import Hoister
from tilewright.language.target import Target
from tilewright.operations.elements import is_half

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
BYTE: DType = np.dtype(np.uint8)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

# 16-bit floats are only moved and converted, so LLVM need not know what they are.
_FLOATS = {2: "i16", 4: "float", 8: "double"}
_DEFINED, _USED = re.compile(r"^%?(t\d+)", re.MULTILINE), re.compile(r"%(t\d+)")


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        scalar = _FLOATS[dtype.itemsize]
    else:
        scalar = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def type_suffix(dtype: DType, lanes: int = 1) -> str:
    """How the name of an overloaded intrinsic spells a type."""
    scalar = f"f{8 * dtype.itemsize}" if dtype in (F32, F64) else type_name(dtype)
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal(number: float, dtype: DType) -> str:
    if is_half(dtype):
        with np.errstate(over="ignore"):
            return str(np.array(number).astype(dtype).view(np.int16))
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            rounded = float(dtype.type(number))
        return "0x" + struct.pack(">d", rounded).hex().upper()
    if number != int(number):
        raise TypeError(f"{number} is not a value of type {dtype}")
    return str(int(number))


class Module:
    """Collects functions and the declarations that they need."""

    def __init__(self, target: Target) -> None:
        self.target = target
        # A frame of more than a page is probed. On Windows, LLVM can only call a helper for that.
        self._attributes = (
            "nounwind" if target.is_windows else 'nounwind "probe-stack"="inline-asm"'
        )
        self._declarations: dict[str, str] = {}
        self._lines: list[str] = []
        self._finished: list[str] = []
        self._entry = self._slots = 0
        self.types: dict[str, str] = {}  # the LLVM type of each named value
        self._numbers = count()
        self.hoister: Hoister | None = None

    def name(self) -> str:
        return f"t{next(self._numbers)}"

    def begin(self, name: str, result: str, parameters: Sequence[str]) -> None:
        self._declarations[name] = ""
        header = f"define {result} @{name}({', '.join(parameters)}) {self._attributes} {{"
        self._lines += [header, "entry:"]
        self._entry = len(self._lines)

    def end(self) -> None:
        self._lines.append("}")

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """Move the block's instructions to a function that takes whatever values they use."""
        outer, entry, name = self._lines, self._entry, self.name()
        self._lines, self._entry = [], 0
        yield
        body, self._lines, self._entry = "\n".join(self._lines), outer, entry
        own = set(_DEFINED.findall(body))
        used = dict.fromkeys(f"%{n}" for n in _USED.findall(body) if n not in own)
        signature = f"fastcc void @{name}({', '.join(f'{self.types[n]} {n}' for n in used)})"
        self._finished += [
            f"define internal {signature} {self._attributes} {{",
            body,
            "ret void",
            "}",
        ]
        self.do(f"call {signature}")

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        """Write an instruction and return the name of its result."""
        result = f"%{self.name()}"
        if self.hoister and (hoisted := self.hoister.take(result, instruction)):
            return hoisted
        self._lines.append(f"{result} = {instruction}")
        return result

    @contextmanager
    def looping(self) -> Iterator[None]:
        """Enclose a loop from the jump into it, so that invariants can be hoisted above it."""
        if self.hoister is None:
            yield
            return
        start = len(self._lines) - self._slots
        with self.hoister.loop() as preheader:
            yield
        start += self._slots  # stack space has been inserted above it
        self._lines[start:start] = [f"{result} = {text}" for text, result in preheader.items()]

    def allocate(self, type_: str, elements: int = 1) -> str:
        """Stack space, reserved on entry to the function however deep in loops it is asked for."""
        result = f"%{self.name()}"
        self.types[result] = "ptr"
        self._lines.insert(self._entry, f"{result} = alloca [{elements} x {type_}], align 64")
        self._slots += 1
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
        return "\n".join([*self._declarations.values(), *self._finished, *self._lines, "!0 = !{}"])
