"""The ways to compute a product, with their estimates."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import prod
from typing import NamedTuple

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.offers import Context, Offer, arithmetic_type
from tilewright.cuda.products.direct import add_direct
from tilewright.cuda.products.matrices import Product, Sizes
from tilewright.cuda.products.tiled import add_tiled
from tilewright.cuda.products.tiles import BlockTile, tiles_of
from tilewright.cuda.program import Program
from tilewright.cuda.views import View
from tilewright.kernels.requantization import result_of
from tilewright.language.module import F32, I32, DType
from tilewright.language.quantizer import Quantizer
from tilewright.operations.elements import is_half
from tilewright.operations.products import SumOfProducts

_DIRECT_PRODUCTS_PER_SECOND = 1e10  # on one multiprocessor; thin layers reach 0.5 to 4 times this


class Method(NamedTuple):
    """A tile, or else the direct reduction."""

    tile: BlockTile | None
    sum_type: DType
    seconds: float
    details: Mapping[str, object]

    @property
    def name(self) -> str:
        if (tile := self.tile) is None:
            return "direct"
        return f"tiles of {tile.rows} x {tile.columns}{' on tensor cores' * tile.on_tensor_cores}"

    def add(self, program: Program, product: Product, *, is_window: bool = True) -> None:
        if self.tile is None or not product.sizes.depth:
            add_direct(program, product, self.sum_type, is_window=is_window)
        else:
            add_tiled(program, product, self.tile)


def methods(sizes: Sizes, dtype: DType, context: Context, on_tensor_cores: bool) -> list[Method]:
    """The ways to multiply factors of a type, cheapest first."""
    count, sum_type = context.multiprocessors, F32 if on_tensor_cores else dtype
    found = [Method(None, sum_type, prod(sizes) / (_DIRECT_PRODUCTS_PER_SECOND * count), {})]
    for tile in tiles_of(dtype, on_tensor_cores):
        splits = tile.splits(sizes, count)
        details = {"factors": "TF32" if tile.is_tf32 else dtype, "splits": splits}
        found.append(Method(tile, sum_type, tile.seconds(sizes, splits, count), details))
    return sorted(found, key=lambda method: method.seconds)


def methods_for(operation: SumOfProducts, sizes: Sizes, context: Context) -> list[Method]:
    """Tensor cores serve only factors that all have one type, so that none is narrowed."""
    dtype, factors = arithmetic_type(operation), {*operation._arrays} - {"bias"}
    first, *others = {spec.dtype for name, spec in operation.inputs.items() if name in factors}
    if dtype == F32 and not others and (is_half(first) or (first == F32 and context.allows_tf32)):
        return methods(sizes, first, context, on_tensor_cores=True)
    return methods(sizes, I32 if operation.sums else dtype, context, on_tensor_cores=False)


def offers(
    operation: SumOfProducts,
    context: Context,
    sizes: Sizes,
    launches: int,
    lay_out: Callable[[Method, Program], None],
) -> Iterator[Offer]:
    """An offer for each way to launch some products of these sizes."""
    for method in methods_for(operation, sizes, context):
        cost = context.seconds(operation._nbytes, launches, launches * method.seconds)
        yield Offer(method.name, cost, partial(lay_out, method), method.details)


def factor(operation: SumOfProducts, name: str, view: View) -> View:
    """A view of an input. Where bytes are summed as integers, it reads them in steps."""
    if operation.sums is None or (quantization := operation.inputs[name].quantization) is None:
        return view
    return view._replace(base=view.base.quantized(Quantizer(None, quantization.zero_points[0])))


def destination(
    operation: SumOfProducts,
    program: Program,
    view_of: Callable[[str], View],
    by_channel: Callable[[View], View],
) -> Destination:
    """The first result, after the bias, the post-ops and any requantisation.

    `by_channel` turns a vector of channels to the axes that `view_of` gives the arrays.
    """
    view = view_of(next(iter(operation.outputs)))
    base, epilogue = result_of(
        operation, view.base, view_of, lambda a: by_channel(program.table(a))
    )
    return Destination(view._replace(base=base), epilogue)
