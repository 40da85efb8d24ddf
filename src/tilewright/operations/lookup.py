"""A function of bytes, given as a table. Only networks use it."""

from __future__ import annotations

from typing import Any

from tilewright.errors import DTypeError, ShapeError
from tilewright.operations.elements import FLOAT32
from tilewright.operations.operation import Operation, each_out, result_spec
from tilewright.operations.specs import describe

ENTRIES = 256


class Lookup(Operation):
    """y = table[x], where the bits of x count as an unsigned number. Both hold int8 or uint8."""

    name = "lookup"
    _arrays = ("x", "table")
    _exact = ("x", "table", "y")
    compute_type = FLOAT32  # though nothing is computed

    def __init__(self, x: Any, table: Any, *, out: Any = None) -> None:
        x, table = describe(f"{self.name}: x", x), describe(f"{self.name}: table", table)
        if any(
            spec.dtype.name not in ("int8", "uint8") or spec.quantization for spec in (x, table)
        ):
            raise DTypeError(f"{self.name}: x and the table must be plain bytes, got {x}, {table}")
        if table.shape != (ENTRIES,):
            raise ShapeError(f"{self.name}: the table needs {ENTRIES} entries, got {table.shape}")
        y = result_spec(self.name, x.shape, table.dtype, x, *each_out(self.name, out, 1))
        self._define({"y": y}, x=x, table=table._changed(order="C"))
