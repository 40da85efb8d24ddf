"""One form of a matrix product: which factor is on the left, and what a vector's lanes hold."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from tilewright.cpu.gemm.dot_products import DotProduct
from tilewright.cpu.gemm.upcoming import large_operands
from tilewright.cpu.machine.processor import Machine
from tilewright.kernels.contraction import Contraction
from tilewright.language.module import I32, DType
from tilewright.operations.matmul import MatrixProduct
from tilewright.operations.specs import Shape, TensorSpec

ROW, COLUMN, DEPTH = range(3)


@dataclass(frozen=True)
class Form:
    operation: MatrixProduct
    machine: Machine
    contraction: Contraction
    is_inner: bool = False  # whether vectors lie along the depth, and not along the columns
    dot_product: DotProduct | None = None
    is_prepared: bool = False  # whether B is packed before the call
    is_paired: bool = False

    @property
    def is_packed(self) -> bool:
        """Whether all of B is packed before the products start."""
        return self.is_prepared or self.is_paired or self.dot_product is not None

    @property
    def dtype(self) -> DType:
        """The type of the sums."""
        return I32 if self.operation.sums else self.operation.compute_type

    @property
    def lanes(self) -> int:
        return self.machine.target.lanes(self.dtype)

    @property
    def word(self) -> int:
        """The depth that one step of the tile takes."""
        return self.dot_product.dot.depth if self.dot_product else self.column_lanes

    @property
    def column_lanes(self) -> int:
        """The lanes that one column of the result takes in a tile."""
        return self.lanes if self.is_inner else 1

    @property
    def strides_by_result(self) -> dict[str, Shape]:
        """Each array's strides along [*batch, row, column]."""
        c = self.contraction
        return {name: each[: len(c.batch) + 2] for name, each in c.strides.items()}

    @property
    def large_operands(self) -> dict[str, Shape]:
        """The strides of the post-ops' arrays that tiles prefetch."""
        if self.is_inner:
            return {}
        return large_operands(self.operation, self.strides_by_result, self.machine)

    def spec(self, name: str) -> TensorSpec:
        return self.operation._specs[name]

    def fast_axis(self, name: str, first: int, second: int) -> int:
        """Along which of two axes (row, column, depth) an array's elements lie closer together."""
        c = self.contraction
        sizes, steps = (c.rows, c.columns, c.depth[-1]), c.steps(name)
        return min(second, first, key=lambda i: (sizes[i] == 1, abs(steps[i]) or inf))
