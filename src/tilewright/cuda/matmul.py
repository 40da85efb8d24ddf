"""The matrix product and its gradient, on the kernels that convolution has."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod

from tilewright.cuda.convolution import offer_products
from tilewright.cuda.convolution.direct import add_direct
from tilewright.cuda.convolution.multipliers import BlockTile
from tilewright.cuda.convolution.products import Matrix, Product
from tilewright.cuda.convolution.tiled import add_tiled
from tilewright.cuda.epilogue import Destination
from tilewright.cuda.offers import Context, Offer, arithmetic_type
from tilewright.cuda.program import Program
from tilewright.cuda.views import View
from tilewright.kernels.contraction import contraction_of
from tilewright.kernels.epilogue import biased_epilogue
from tilewright.operations.matmul import MatrixProduct
from tilewright.runtime.plan import Declined


def propose(operation: MatrixProduct, context: Context) -> Iterator[Offer | Declined]:
    c = contraction_of(operation, next(iter(operation.outputs)))
    sizes, launches = (prod(c.batch), c.rows, c.columns, prod(c.depth)), len(operation.outputs)
    return offer_products(operation, context, sizes, launches, partial(_lay_out, operation))


def _lay_out(operation: MatrixProduct, tile: BlockTile | None, program: Program) -> None:
    placed = operation._with_specs(program.specs)
    for result in operation.outputs:
        product = _product(placed, result, program)
        if tile is None:
            add_direct(program, product, arithmetic_type(operation), is_window=True)
        else:
            add_tiled(program, product, tile)


def _product(operation: MatrixProduct, result: str, program: Program) -> Product:
    c = contraction_of(operation, result)

    def view(name: str) -> View:
        return program.view(name)._replace(strides=c.strides[name])

    destination = Destination(view(result), biased_epilogue(operation, view))
    axes, row = tuple(range(len(c.shape))), len(c.batch)
    groups = axes[:row], (row,), (row + 1,), axes[row + 2 :]
    return Product(Matrix(view(c.left)), Matrix(view(c.right)), destination, c.shape, *groups)
