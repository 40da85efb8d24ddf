"""MLIR's generic syntax, which stays the same from one version of a dialect to the next."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.graph.structure import compact
from tilewright.operations.intake import Array

_ELEMENTS = {
    "bool": "i1",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "float16": "f16",
    "float32": "f32",
}


class Value(NamedTuple):
    """An argument of the function, or the result of an operation."""

    name: str
    type: str


class Function:
    """The function `main` of a module. An operation that is asked for twice is written once."""

    def __init__(self) -> None:
        self.location = ""  # the name of the layer that the next operations come from
        self._arguments: dict[str, Value] = {}
        self._outputs: dict[str, Value] = {}
        self._body: list[str] = []
        self._results: dict[str, Value] = {}  # by the operation's text

    def argument(self, name: str, type_: str) -> Value:
        self._arguments[name] = Value(f"%arg{len(self._arguments)}", type_)
        return self._arguments[name]

    def output(self, name: str, value: Value) -> None:
        """Add an output. An input or a repeated output is copied, or serialising would lose it."""
        if value in (*self._arguments.values(), *self._outputs.values()):
            value = self._write(_text("identity", [value], value.type, {}), value.type)
        self._outputs[name] = value

    def operation(
        self, name: str, operands: Sequence[Value], type_: str, **attributes: str
    ) -> Value:
        text = _text(name, operands, type_, attributes)
        if text not in self._results:
            self._results[text] = self._write(text, type_)
        return self._results[text]

    def constant(self, array: Array) -> Value:
        type_ = tensor_type(array.shape, array.dtype)
        return self.operation("const", (), type_, values=f"dense<{_elements(array)}> : {type_}")

    def shape(self, sizes: Sequence[int]) -> Value:
        listed = [int(size) for size in sizes]
        values = f"dense<{listed or ''}> : tensor<{len(listed)}xindex>"
        return self.operation("const_shape", (), f"!tosa.shape<{len(listed)}>", values=values)

    def module(self) -> str:
        arguments, results = list(self._arguments.values()), list(self._outputs.values())
        properties = (
            f'sym_name = "main", function_type = ({_types(arguments)}) -> ({_types(results)}), '
            f"arg_attrs = {_named(self._arguments)}, res_attrs = {_named(self._outputs)}"
        )
        parameters = ", ".join(f"{value.name}: {value.type}" for value in arguments)
        lines = [
            '"builtin.module"() ({',
            f'  "func.func"() <{{{properties}}}> ({{',
            f"  ^bb0({parameters}):",
            *self._body,
            f'    "func.return"({_names(results)}) : ({_types(results)}) -> ()',
            "  }) : () -> ()",
            "}) : () -> ()\n",
        ]
        return "\n".join(lines)

    def _write(self, text: str, type_: str) -> Value:
        result = Value(f"%{len(self._body)}", type_)
        self._body.append(f"    {result.name} = {text} loc({_string(self.location)})")
        return result


def element_type(dtype: np.dtype[Any]) -> str:
    if dtype.name not in _ELEMENTS:
        raise UnsupportedError(f"TOSA has no type {dtype}")
    return _ELEMENTS[dtype.name]


def tensor_type(shape: Sequence[int], dtype: np.dtype[Any]) -> str:
    if 0 in shape:
        raise UnsupportedError("TOSA has no empty tensors")
    return f"tensor<{'x'.join([*map(str, shape), element_type(dtype)])}>"


def integers(values: Sequence[int], type_: str = "i64") -> str:
    return f"array<{type_}: {', '.join(map(str, values))}>"


def real(value: float, dtype: np.dtype[Any]) -> str:
    with np.errstate(over="ignore"):
        number = np.array(value, dtype)
    bits = number.view(f"u{dtype.itemsize}").item()
    digits = f"{number.item():.8e}" if math.isfinite(number) else f"0x{bits:X}"
    return f"{digits} : {element_type(dtype)}"


def nan_mode(skips: bool = False) -> str:
    return f"#tosa.nan_mode<{'IGNORE' if skips else 'PROPAGATE'}>"


def _text(name: str, operands: Sequence[Value], type_: str, attributes: Mapping[str, str]) -> str:
    listed = ", ".join(f"{key} = {value}" for key, value in attributes.items())
    properties = f" <{{{listed}}}>" if listed else ""
    return f'"tosa.{name}"({_names(operands)}){properties} : ({_types(operands)}) -> {type_}'


def _elements(array: Array) -> str:
    if array.dtype.kind == "b":  # how their bytes are packed depends on the version
        return json.dumps(array.tolist())
    stored = compact(array) if compact(array).size == 1 else array
    data = stored.astype(stored.dtype.newbyteorder("<"), copy=False).tobytes()
    return f'"0x{data.hex().upper()}"'


def _string(text: str) -> str:
    """A string literal, with every byte that could end it or the line written in hexadecimal."""
    data = text.encode(errors="backslashreplace")
    escaped = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data)
    return f'"{"".join(escaped)}"'


def _named(names: Iterable[str]) -> str:
    return f"[{', '.join(f'{{tosa.tensor_name = {_string(name)}}}' for name in names)}]"


def _names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)
