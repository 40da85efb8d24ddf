"""The candidates for all four convolutions: each way to compute their products."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod

from tilewright.cuda.correlation import Correlation, count_phases, phases
from tilewright.cuda.elementwise import add_copy
from tilewright.cuda.epilogue import Destination, broadcast_view
from tilewright.cuda.nest import strides_of
from tilewright.cuda.offers import Context, Offer, arithmetic_type
from tilewright.cuda.pad import Padding
from tilewright.cuda.products.direct import Total, is_busy
from tilewright.cuda.products.matrices import Matrix, Sizes
from tilewright.cuda.products.methods import Method, destination, factor, methods_for, offers
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import add_reduction
from tilewright.cuda.views import View
from tilewright.language.values import ceil_div
from tilewright.operations.convolution import Conv, ConvBackwardWeights, Convolution, Geometry
from tilewright.operations.specs import MOST_AXES, TensorSpec
from tilewright.runtime.plan import Declined

MOST_PHASES = 4096  # each of which is a launch
_MOST_SUMS_BY_TAP = 4  # for each element of the data, since they are stored


def propose(operation: Convolution, context: Context) -> Iterator[Offer | Declined]:
    launches = count_phases(operation.geometry.after_padding()) if operation._is_adjoint else 1
    if launches > MOST_PHASES:
        yield Declined("every kernel", f"the strides make {launches} phases, over {MOST_PHASES}")
        return
    sizes = _sizes(operation, launches)
    yield from offers(operation, context, sizes, launches, partial(_lay_out, operation))
    if not isinstance(operation, ConvBackwardWeights):
        yield from _by_tap(operation, context, sizes, launches)


def _sizes(operation: Convolution, launches: int) -> Sizes:
    """The sizes of the product, or of an average phase."""
    g = operation.geometry
    taps, pixels = prod(s.taps for s in g.slides), g.batch * prod(s.outputs for s in g.slides)
    if isinstance(operation, Conv):
        return Sizes(g.groups, pixels, g.out_channels, taps * g.in_channels)
    if isinstance(operation, ConvBackwardWeights):
        return Sizes(g.groups, taps * g.in_channels, g.out_channels, pixels)
    rows = ceil_div(g.batch * prod(s.size for s in g.slides), launches)
    return Sizes(g.groups, rows, g.in_channels, ceil_div(taps * g.out_channels, launches))


def _by_tap(
    operation: Convolution, context: Context, plain: Sizes, launches: int
) -> Iterator[Offer]:
    """For a result with too few channels to fill a tile, the taps can join its columns."""
    g, data = operation.geometry, next(iter(operation.inputs.values()))
    taps = prod(s.taps for s in g.slides)
    depth = g.out_channels if operation._is_adjoint else g.in_channels
    fits_spec = 4 + 2 * g.layout.rank <= MOST_AXES  # the sums have an axis for pixels and for taps
    if fits_spec and taps > launches and taps * plain.columns <= _MOST_SUMS_BY_TAP * depth:
        columns = ceil_div(taps * plain.columns, launches)
        sizes = Sizes(g.groups, data.size // (g.groups * depth), columns, depth)
        method = methods_for(operation, sizes, context)[0]
        stored = launches * prod(sizes[:3]) * method.sum_type.itemsize
        cost = context.seconds(operation._nbytes + stored, launches, launches * method.seconds)
        cost += context.seconds(stored, launches)
        lay_out = partial(_lay_out, operation, method, is_by_tap=True)
        yield Offer(f"{method.name}, by tap", cost, lay_out, method.details)


def _lay_out(
    operation: Convolution, method: Method, program: Program, is_by_tap: bool = False
) -> None:
    """A padding mode other than zeros works on a padded copy of x, or of its gradient."""
    given, sum_type = operation.geometry, method.sum_type
    geometry, is_padded = given.after_padding(), given.padding_mode != "zeros"
    views = {name: program.view(name) for name in operation.inputs}
    padding = Padding(given.x_shape, given.widths, given.padding_mode)
    program.reaches(*(s.size + abs(s.before) + abs(s.after) + s.span for s in given.slides))
    if is_padded and not operation._is_adjoint:
        views["x"] = _padded(program, padding, geometry)
    if method.tile is None and "w" in views:
        views["w"] = _weights_beside_channels(operation, program)
    first, second = (factor(operation, name, views[name]) for name in list(views)[:2])

    if isinstance(operation, ConvBackwardWeights):
        product = Correlation.of(geometry).to_weights(second, first, program.view("dw"))
        method.add(program, product, is_window=False)
        if "dbias" in operation.outputs:
            dbias = Destination(_per_channel(given, program.view("dbias")))
            others = [axis for axis in range(given.layout.ndim) if axis != given.layout.axes[1]]
            total = Total(Matrix(first), dbias, arithmetic_type(operation))
            add_reduction(program, total, given.y_shape, others, first)
        return

    def view_of(name: str) -> View:
        if name == "bias":
            return _per_channel(given, views[name])
        return broadcast_view(program, name, given.layout.ndim)

    result = written = destination(operation, program, view_of, partial(_per_channel, given))
    if is_folded := is_padded and operation._is_adjoint:
        order = program.specs[next(iter(operation.outputs))].order
        written = Destination(program.scratch(TensorSpec(geometry.x_shape, sum_type, order)))
    for part in phases(geometry) if operation._is_adjoint else [Correlation.of(geometry)]:
        with program.passing_scratch():
            if is_by_tap and part.has_taps:
                sums = program.scratch(part.sums_by_tap(sum_type))
                method.add(program, part.to_taps(first, second, sums))
                total, shape, taps = part.from_taps(sums, written)
                add_reduction(program, total, shape, taps, total.result.view, is_window=True)
            else:
                method.add(program, part.to_pixels(first, second, written))
    if is_folded:
        padding.add_backward(program, written.view, result, sum_type)


def _padded(program: Program, padding: Padding, geometry: Geometry) -> View:
    x, spec = program.view("x"), program.specs["x"]
    padded = program.scratch(TensorSpec(geometry.x_shape, spec.dtype, spec.order))
    padding.add_forward(program, x.as_stored(), padded, spec.dtype)
    return padded._replace(base=padded.base.quantized(x.base.quantizer))


def _weights_beside_channels(operation: Convolution, program: Program) -> View:
    """The weights, or a copy in which threads that have neighbouring channels read neighbours."""
    g, w, spec = operation.geometry, program.view("w"), program.specs["w"]
    size = program.specs[name := next(iter(operation.outputs))].size
    out, in_, *taps = g.weights_layout.axes
    order = (*taps, out, in_) if operation._is_adjoint and g.in_channels > 1 else (*taps, in_, out)
    is_channels_last = strides_of(program.view(name).along(g.layout.axes))[1] == 1
    lie_apart = abs(strides_of(w.along(order))[-1]) > 1
    if not (is_channels_last and lie_apart and is_busy(program, size)):
        return w
    copy = program.scratch(TensorSpec(spec.shape, spec.dtype, [a for a in order if a is not None]))
    add_copy(program, w.as_stored(), copy, spec.shape)
    return copy._replace(base=copy.base.quantized(w.base.quantizer))


def _per_channel(geometry: Geometry, vector: View) -> View:
    """A vector of channels, viewed along the data's axes. A single number has no axis."""
    axis = 0 if vector.strides else None
    return vector.along(geometry.layout.physical([None, axis, *[None] * geometry.layout.rank]))
