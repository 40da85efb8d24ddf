"""Pooling and its gradient. A problem's axes are (N, C, *space), and for a fold, the taps too."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.nest import strides_of
from tilewright.cuda.offers import Context, Offer, arithmetic_type, bound_by_memory, compared_type
from tilewright.cuda.pooling.kernels import Gradient, MaxPool, Source, SumPool
from tilewright.cuda.pooling.windows import Windows
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import ReductionBody, add_reduction
from tilewright.cuda.sweeps import add_sweep
from tilewright.cuda.views import Iota, View
from tilewright.kernels.reducers import index_type, limits
from tilewright.language.arguments import Fixed
from tilewright.operations.elements import DType, is_float
from tilewright.operations.pooling import Pool, Pooling
from tilewright.operations.specs import TensorSpec


def propose(operation: Pooling, context: Context) -> list[Offer]:
    def lay_out(program: Program) -> None:
        planner = _Planner(operation, program)
        planner.forward() if isinstance(operation, Pool) else planner.backward()

    return bound_by_memory("windows", operation, context, lay_out)


class _Planner:
    def __init__(self, operation: Pooling, program: Program) -> None:
        self.operation, self.program, self.geometry = operation, program, operation.geometry
        self.layout, self.dtype = operation.geometry.layout, arithmetic_type(operation)
        self.rank = len(operation.geometry.axes)

    def forward(self) -> None:
        program = self.program
        y = Destination.of(program, self.operation).changed(self._with_taps)
        if self.geometry.kind != "max":
            self._reduce(lambda x: SumPool(x, y, self.geometry.empty), self.dtype)
            return
        indices = self._with_taps(program.view("indices")) if "indices" in program.specs else None
        is_exact = "x" in self.operation._exact
        self._maxima(y, indices, compared_type(program.specs["x"]) if is_exact else self.dtype)

    def backward(self) -> None:
        program, geometry = self.program, self.geometry
        dy, dx = program.view("dy"), program.view("dx").along(self.layout.axes)
        shares, argmax, x = dy, None, None
        if "indices" in program.specs:
            argmax = program.view("indices")
        elif geometry.kind == "max":
            argmax = self._like_dy(self._position_type)
            self._maxima(None, self._with_taps(argmax), self.dtype)
        elif geometry.kind == "l2":
            shares, x = self._like_dy(self.dtype), program.view("x").along(self.layout.axes)
            destination = Destination(self._with_taps(shares))
            self._reduce(lambda x: SumPool(x, destination, 0.0, self._with_taps(dy)), self.dtype)
        windows = Windows.of(program, geometry, 2 + self.rank)
        argmax = argmax and self._by_plane(argmax, self.rank)
        body = Gradient(self._by_plane(shares, self.rank), dx, windows, self.dtype, argmax, x)
        add_sweep(program, body, self.layout.logical(geometry.x_shape, 1), dx)

    def _maxima(self, y: Destination | None, indices: View | None, dtype: DType) -> None:
        geometry, numbers = self.geometry, [self.geometry.initial, self.geometry.empty]
        if not is_float(dtype):  # compiled in, since a float cannot hold every limit
            low, high = limits(self.program.specs["x"].dtype)
            numbers = [Fixed(round(min(max(number, low), high))) for number in numbers]
        position, skips_nan = self._position_type, geometry.nan == "skip"
        self._reduce(lambda x: MaxPool(x, y, indices, position, skips_nan, *numbers), dtype)

    def _reduce(self, reducer: Callable[[Source], ReductionBody], dtype: DType) -> None:
        program, axes, rank = self.program, self.geometry.axes, 2 + 2 * self.rank
        taps, x = range(2 + self.rank, rank), self._by_plane(program.view("x"), 2 * self.rank)
        iotas = tuple(Iota.coordinate(axis, rank) for axis in taps)
        source = Source(x, Windows.of(program, self.geometry, rank), iotas, dtype)
        shape = (*self.layout.logical(self.geometry.y_shape, 1), *(axis.taps for axis in axes))
        batch, channel, *space = strides_of(program.view("x").along(self.layout.axes))
        slid = [step * max(1, a.size // a.outputs) for step, a in zip(space, axes, strict=True)]
        add_reduction(
            program,
            reducer(source),
            shape,
            taps,
            x,
            paces=[batch, channel, *slid, *space],
            is_window=all(axis.outputs > 1 or axis.taps == 1 for axis in axes),
            is_serial=self.operation.rounding == "armnn",  # whose order decides near ties
        )

    @property
    def _position_type(self) -> DType:
        geometry = self.geometry
        return index_type(TensorSpec([axis.size for axis in geometry.axes]).size)

    def _like_dy(self, dtype: DType) -> View:
        order = self.program.specs["x"].order
        return self.program.scratch(TensorSpec(self.geometry.y_shape, dtype, order))

    def _with_taps(self, result: View) -> View:
        return result.along([*self.layout.axes, *[None] * self.rank])

    def _by_plane(self, view: View, other_axes: int) -> View:
        """With its spatial axes as inner ones."""
        batch, channel, *space = self.layout.axes
        outer = view.along([batch, channel, *[None] * other_axes])
        return outer._replace(inner=view.along(space).strides)
