"""The candidates for all four convolutions: tiles of several sizes, and a direct reduction."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import prod

from tilewright.cuda.convolution.direct import Total, add_direct
from tilewright.cuda.convolution.multipliers import BlockTile
from tilewright.cuda.convolution.products import Correlation, Matrix, Product, count_phases, phases
from tilewright.cuda.convolution.tiled import add_tiled, count_splits
from tilewright.cuda.epilogue import Destination
from tilewright.cuda.offers import LAUNCH_SECONDS, Context, Offer, arithmetic_type
from tilewright.cuda.pad import Padding
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import add_reduction
from tilewright.cuda.views import View
from tilewright.kernels.epilogue import Epilogue, Stage
from tilewright.language.module import F32, F64
from tilewright.language.values import ceil_div
from tilewright.operations.convolution import Conv, ConvBackwardWeights, Convolution, Geometry
from tilewright.operations.elements import is_half
from tilewright.operations.products import SumOfProducts
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.plan import Declined

MOST_PHASES = 4096  # each of which is a launch

# Rows, columns and threads. The first has 64 sums in each thread; float64 has room for the last.
_SHAPES = ((128, 128, 256), (128, 64, 256), (128, 32, 128), (64, 64, 256))

# Round figures for one multiprocessor, like those in `offers`.
_PRODUCTS_PER_SECOND = {"direct": 1e10, "plain": 1.5e11, "tensor cores": 6e11}
_STAGED_PER_SECOND = 1e10


def propose(operation: Convolution, context: Context) -> Iterator[Offer | Declined]:
    launches = count_phases(operation.geometry.after_padding()) if operation._is_adjoint else 1
    if launches > MOST_PHASES:
        yield Declined("every kernel", f"the strides make {launches} phases, over {MOST_PHASES}")
        return
    sizes = _sizes(operation, launches)
    yield from offer_products(operation, context, sizes, launches, partial(_lay_out, operation))


def offer_products(
    operation: SumOfProducts,
    context: Context,
    sizes: tuple[int, int, int, int],
    launches: int,
    lay_out: Callable[[BlockTile | None, Program], None],
) -> Iterator[Offer | Declined]:
    """The ways to launch some products, given their groups, rows, columns and depth."""
    if operation.sums is not None:
        yield Declined("every kernel", "none sums quantised bytes exactly")
        return
    groups, rows, columns, depth = sizes
    moving = context.sweep_seconds(operation._nbytes) + (launches - 1) * LAUNCH_SECONDS

    rate = _PRODUCTS_PER_SECOND["direct"] * context.multiprocessors
    seconds = launches * groups * rows * columns * depth / rate
    yield Offer("direct", moving + seconds, partial(lay_out, None))
    for tile in _tiles(operation, context):
        tiles = groups * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        splits = count_splits(tiles, depth, tile, context.multiprocessors)
        unit = "tensor cores" if tile.on_tensor_cores else "plain"
        per_depth = tile.rows * tile.columns / _PRODUCTS_PER_SECOND[unit]
        per_depth += (tile.rows + tile.columns) / _STAGED_PER_SECOND
        waves = ceil_div(tiles * splits, context.multiprocessors)
        seconds = waves * (ceil_div(depth, splits * tile.depth) + 1) * tile.depth * per_depth
        if splits > 1:
            seconds += context.sweep_seconds(2 * splits * groups * rows * columns * F32.itemsize)
        name = f"tiles of {tile.rows} x {tile.columns}{' on tensor cores' * tile.on_tensor_cores}"
        details = {"factors": "TF32" if tile.is_tf32 else tile.dtype, "splits": splits}
        cost = moving + launches * seconds
        yield Offer(name, cost, partial(lay_out, tile), details=details)


def _tiles(operation: SumOfProducts, context: Context) -> list[BlockTile]:
    dtype, (a, b, *_) = arithmetic_type(operation), operation.inputs.values()
    if dtype == F64:
        return [BlockTile(*_SHAPES[-1], F64)]
    if a.dtype == b.dtype and (is_half(a.dtype) or (a.dtype == F32 and context.allows_tf32)):
        return [BlockTile(*shape, a.dtype, on_tensor_cores=True) for shape in _SHAPES]
    return [BlockTile(*shape, F32) for shape in _SHAPES]


def _sizes(operation: Convolution, launches: int) -> tuple[int, int, int, int]:
    """The groups, rows, columns and depth of the product, or of an average phase."""
    g = operation.geometry
    taps, pixels = prod(s.taps for s in g.slides), g.batch * prod(s.outputs for s in g.slides)
    if isinstance(operation, Conv):
        return g.groups, pixels, g.out_channels, taps * g.in_channels
    if isinstance(operation, ConvBackwardWeights):
        return g.groups, taps * g.in_channels, g.out_channels, pixels
    rows = ceil_div(g.batch * prod(s.size for s in g.slides), launches)
    return g.groups, rows, g.in_channels, ceil_div(taps * g.out_channels, launches)


def _lay_out(operation: Convolution, tile: BlockTile | None, program: Program) -> None:
    """A padding mode other than zeros works on a padded copy of x, or of its gradient."""
    given, dtype = operation.geometry, arithmetic_type(operation)
    geometry, is_padded = given.after_padding(), given.padding_mode != "zeros"
    first, second, *_ = map(program.view, operation.inputs)
    destination = Destination.of(program, operation)
    padding = Padding(given.x_shape, given.widths, given.padding_mode)
    if "bias" in operation.inputs:
        stage = Stage("add", (1.0,), _per_channel(given, program.view("bias")))
        destination = destination._replace(epilogue=Epilogue((stage, *destination.epilogue.stages)))
    program.reaches(*(s.size + abs(s.before) + abs(s.after) + s.span for s in given.slides))

    def add(product: Product) -> None:
        if tile is None or not product.size(product.depth):
            is_window = not isinstance(operation, ConvBackwardWeights)
            add_direct(program, product, dtype, is_window=is_window)
        else:
            add_tiled(program, product, tile)

    if operation._is_adjoint:
        order = program.specs[next(iter(operation.outputs))].order
        wide = program.scratch(TensorSpec(geometry.x_shape, dtype, order)) if is_padded else None
        for phase in phases(geometry):
            add(phase.to_pixels(first, second, Destination(wide) if wide else destination))
        if wide:
            padding.add_backward(program, wide, destination, dtype)
        return

    x, spec = program.view("x"), program.specs["x"]
    if is_padded:
        stored = dtype if spec.quantization else spec.dtype
        x, plain = program.scratch(TensorSpec(geometry.x_shape, stored, spec.order)), x
        padding.add_forward(program, plain, x, dtype)
    if isinstance(operation, Conv):
        add(Correlation.of(geometry).to_pixels(x, second, destination))
        return
    add(Correlation.of(geometry).to_weights(x, first, destination.view))
    if "dbias" in operation.outputs:
        dbias = Destination(_per_channel(given, program.view("dbias")))
        others = [axis for axis in range(given.layout.ndim) if axis != given.layout.axes[1]]
        add_reduction(program, Total((Matrix(first),), dbias, dtype), given.y_shape, others, first)


def _per_channel(geometry: Geometry, vector: View) -> View:
    """A vector of channels, viewed along the data's axes. A single number has no axis."""
    axis = 0 if vector.strides else None
    return vector.along(geometry.layout.physical([None, axis, *[None] * geometry.layout.rank]))
