"""The matrix product and its gradient."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import prod

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.offers import Context, Offer
from tilewright.cuda.products.matrices import Matrix, Product, Sizes
from tilewright.cuda.products.methods import Method, destination, factor, offers
from tilewright.cuda.program import Program
from tilewright.cuda.views import View
from tilewright.kernels.contraction import BY_COLUMN, contraction_of
from tilewright.operations.matmul import MatrixProduct


def propose(operation: MatrixProduct, context: Context) -> Iterator[Offer]:
    c = contraction_of(operation, next(iter(operation.outputs)))
    sizes, launches = Sizes(prod(c.batch), c.rows, c.columns, prod(c.depth)), len(operation.outputs)
    return offers(operation, context, sizes, launches, partial(_lay_out, operation))


def _lay_out(operation: MatrixProduct, method: Method, program: Program) -> None:
    placed = operation._with_specs(program.specs)
    for result in operation.outputs:
        method.add(program, _product(placed, result, program))


def _product(operation: MatrixProduct, result: str, program: Program) -> Product:
    c = contraction_of(operation, result)

    def view(name: str) -> View:
        return program.view(name)._replace(strides=c.strides[name])

    def by_column(vector: View) -> View:
        return vector._replace(strides=c.strides[BY_COLUMN])

    a, b = (Matrix(factor(operation, name, view(name))) for name in (c.left, c.right))
    y = (
        destination(operation, program, view, by_column)
        if result == "y"
        else Destination(view(result))
    )
    axes, row = tuple(range(len(c.shape))), len(c.batch)
    return Product(a, b, y, c.shape, axes[:row], (row,), (row + 1,), axes[row + 2 :])
