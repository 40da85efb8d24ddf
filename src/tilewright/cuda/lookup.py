"""A function of bytes, from a table."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.cuda.offers import Context, Offer, bound_by_memory
from tilewright.cuda.program import Program
from tilewright.cuda.sweeps import add_sweep
from tilewright.cuda.views import Cursor, View
from tilewright.language.gpu import joined, lanes_of
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE
from tilewright.language.values import Int
from tilewright.operations.lookup import Lookup


class Entries(NamedTuple):
    x: View
    y: View
    table: Pointer
    stride: Int  # of the table

    def compute(self, cursor: Cursor) -> None:
        picks = lanes_of(cursor.read(self.x).bitcast(BYTE).cast(cursor.k.index_type))
        cursor.write(self.y, joined([self.table[pick * self.stride] for pick in picks]))


def propose(operation: Lookup, context: Context) -> list[Offer]:
    def lay_out(program: Program) -> None:
        x, table, y = map(program.view, program.specs)
        program.in_place = ("x",)
        add_sweep(program, Entries(x, y, table.base, table.strides[0]), program.specs["y"].shape, y)

    return bound_by_memory("table", operation, context, lay_out)
