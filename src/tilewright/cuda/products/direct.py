"""A product as a reduction, with nothing staged: for layers too thin for a tile, as depthwise.

Where the rows are pixels, a thread sums a few neighbours at once, which share its loads of b.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.nest import strides_of
from tilewright.cuda.products.matrices import Matrix, Product, multiply_add
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import Share, add_reduction
from tilewright.cuda.views import Cursor, Iota, Space, View
from tilewright.kernels.axes import fastest_axis
from tilewright.kernels.reducers import Identity, Item, Reducer, State, Sum
from tilewright.kernels.views import changed_in, dot
from tilewright.language.module import BOOL, DType
from tilewright.language.values import Value, select

_PIXELS_TOGETHER = (4, 3, 2)
_BUSY_RESULTS = 4096  # for each multiprocessor


class Total(NamedTuple):
    """The sum of the elements of a matrix."""

    matrix: Matrix
    result: Destination
    dtype: DType

    @property
    def reducer(self) -> Reducer:
        return Sum(self.dtype)

    def accumulate(self, share: Share) -> State:
        return share.accumulate(self.reducer, lambda at: [_read(at, self.matrix, self.dtype)])

    def finish(self, cursor: Cursor, state: State) -> None:
        self.result.write(cursor, state[0])


class Dots(NamedTuple):
    """The sums of products for some rows, which lie along the inner axes of a and the result.

    It is its own reducer. An item is the element of b, and then that of a for each row.
    """

    a: Matrix
    b: Matrix
    result: Destination
    rows: Space
    dtype: DType

    @property
    def reducer(self) -> Reducer:
        return self

    @property
    def identity(self) -> Identity:
        return [(0, self.dtype)] * len(self.rows.points)

    def add(self, state: State, item: Item) -> State:
        (b, *rows), masks = item, (self.a.masks, self.b.masks)
        return [multiply_add(a, b, total, masks) for a, total in zip(rows, state, strict=True)]

    def merge(self, a: State, b: State) -> State:
        return Sum(self.dtype).merge(a, b)

    def accumulate(self, share: Share) -> State:
        factors = [self.b, *(_moved(self.a, row) for row in self.rows.points)]
        return share.accumulate(self, lambda at: [_read(at, m, self.dtype) for m in factors])

    def finish(self, cursor: Cursor, state: State) -> None:
        for row, total in zip(self.rows.points, state, strict=True):
            _moved(self.result, row).write(cursor, total)


def _read(cursor: Cursor, matrix: Matrix, dtype: DType) -> Value:
    view, is_inside = matrix.view, cursor.k.constant(1, BOOL)
    for position, size in matrix.bounds:
        is_inside &= cursor.position(position).within(size)
    offset = select(is_inside, cursor.k.integer(view.offset(cursor)), 0)
    return select(is_inside, view.base.decode(view.load(offset, cursor.lanes), dtype), 0)


def _moved(tree: Any, index: Sequence[Any]) -> Any:
    """The tree from a point along its inner axes."""
    return changed_in(tree, lambda p: p._replace(origin=p.origin + dot(index, p.inner)), View, Iota)


def add_direct(program: Program, product: Product, dtype: DType, *, is_window: bool = True) -> None:
    """`is_window` says that the depth is made of taps and channels, which may be compiled in."""
    runs = _pixels_together(program, product) if is_window else {}

    def in_runs(part: Any) -> Any:
        strides = (stride * runs.get(axis, 1) for axis, stride in enumerate(part.strides))
        return part._replace(strides=tuple(strides), inner=tuple(part.strides[a] for a in runs))

    a, b, result = changed_in(product[:3], in_runs, View, Iota)
    shape = [size // runs.get(axis, 1) for axis, size in enumerate(product.shape)]
    # Threads follow the pixels: those of the result, or else those of dy.
    lead, other = (result.view, a.view) if is_window else (b.view, a.view)
    scale = 2 * max(map(abs, strides_of(lead)))
    paces = [s or t * scale for s, t in zip(strides_of(lead), strides_of(other), strict=True)]
    body = Dots(a, b, result, Space.fixed([*runs.values()]), dtype)
    add_reduction(program, body, shape, product.depth, lead, paces=paces, is_window=is_window)


def is_busy(program: Program, results: int) -> bool:
    """Whether so many results keep the GPU busy even if each thread takes several."""
    return results >= _BUSY_RESULTS * program.device.driver.multiprocessors


def _pixels_together(program: Program, product: Product) -> Mapping[int, int]:
    """A run along one axis of the rows, in which the windows overlap if they do along any."""
    shape = product.shape
    if not is_busy(program, prod(product.sizes[:3])):
        return {}
    fastest = fastest_axis(strides_of(product.result.view), shape, range(len(shape)))
    axes = [axis for axis in (*product.rows[-2::-1], product.rows[-1]) if axis != fastest]
    return next(({a: n} for a in axes for n in _PIXELS_TOGETHER if shape[a] % n == 0), {})
