"""A product as a reduction, with nothing staged: for layers too thin for a tile, as depthwise."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.cuda.convolution.products import Matrix, Product
from tilewright.cuda.epilogue import Destination
from tilewright.cuda.nest import strides_of
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import Share, add_reduction
from tilewright.cuda.views import Cursor
from tilewright.kernels.reducers import Dot, Reducer, State, Sum
from tilewright.language.module import BOOL, DType
from tilewright.language.values import Value, select


class Total(NamedTuple):
    """The sum of the elements of one matrix, or of the products of two."""

    factors: tuple[Matrix, ...]
    result: Destination
    dtype: DType

    @property
    def reducer(self) -> Reducer:
        return Dot(self.dtype) if len(self.factors) > 1 else Sum(self.dtype)

    def accumulate(self, share: Share) -> State:
        return share.accumulate(self.reducer, lambda at: [self._read(at, m) for m in self.factors])

    def finish(self, cursor: Cursor, state: State) -> None:
        self.result.write(cursor, state[0])

    def _read(self, cursor: Cursor, matrix: Matrix) -> Value:
        view, is_inside = matrix.view, cursor.k.constant(1, BOOL)
        for position, size in matrix.bounds:
            is_inside &= cursor.position(position).within(size)
        offset = select(is_inside, cursor.k.integer(view.offset(cursor)), 0)
        stored = view.load(offset, cursor.lanes)
        return select(is_inside, view.base.decode(stored, self.dtype), 0)


def add_direct(program: Program, product: Product, dtype: DType, *, is_window: bool) -> None:
    """`is_window` says that the depth is made of taps and channels, which may be compiled in."""
    a, b, result = product.a.view, product.b.view, product.result.view
    # Threads follow the pixels: those of the result, or else those of dy.
    lead, other = (result, a) if is_window else (b, a)
    scale = 2 * max(map(abs, strides_of(lead)))
    paces = [s or t * scale for s, t in zip(strides_of(lead), strides_of(other), strict=True)]
    total = Total((product.a, product.b), product.result, dtype)
    add_reduction(
        program, total, product.shape, product.depth, lead, paces=paces, is_window=is_window
    )
