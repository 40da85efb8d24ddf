"""Matrix products as cases, and the check of a result."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from benchmarks.harness import Array, Case, random_array, relative_error

_SAMPLED_ROWS = 8


@dataclass(frozen=True, kw_only=True)
class Product(Case):
    """(*batch, rows, depth) @ (*batch, depth, columns). The name says which is a view."""

    rows: int
    depth: int
    columns: int
    batch: tuple[int, ...] = ()
    dtype: str = "float32"

    @property
    def shape(self) -> str:
        return "x".join(map(str, (*self.batch, self.rows, self.depth, self.columns)))

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.batch) * self.rows * self.depth * self.columns

    def inputs(self) -> tuple[Array, Array]:
        """Both factors, as NumPy aligns them."""

        def factor(name: str, height: int, width: int) -> Array:
            is_transposed = f"{name}.T" in self.name
            shape = (width, height) if is_transposed else (height, width)
            array = random_array((*self.batch, *shape), seed=ord(name)).astype(self.dtype)
            return array.swapaxes(-1, -2) if is_transposed else array

        return factor("a", self.rows, self.depth), factor("b", self.depth, self.columns)

    def error(self, result: Array) -> float:
        """Against float64, on the last row and on random ones."""
        a, b = self.inputs()
        rows = np.r_[
            self.rows - 1, np.random.default_rng(0).integers(self.rows, size=_SAMPLED_ROWS)
        ]
        expected = a[..., rows, :].astype(np.float64) @ b.astype(np.float64)
        return relative_error(np.asarray(result)[..., rows, :], expected)


def cases() -> list[Product]:
    def of(
        group: str, name: str, *shapes: tuple[int, ...], dtype: str = "float32"
    ) -> list[Product]:
        return [
            Product(
                group=group, name=name, batch=(*batch,), rows=m, depth=k, columns=n, dtype=dtype
            )
            for *batch, m, k, n in shapes
        ]

    few_rows = [(rows, 1536, 1536) for rows in (1, 2, 4, 8, 16, 32)]
    few_rows += [(1, 300, 300), (1, 4096, 4096), (1, 768, 30000), (3, 10000, 100)]
    layers = [(64, 784, 256), (128, 768, 3072), (197, 3072, 768), (512, 512, 512), (4096, 96, 384)]
    thin = [(2000, 2000, 1), (2000, 2000, 3), (5000, 500, 10), (100000, 3, 3), (2000, 8, 2000)]
    return [
        *of("small", "a@b", *((n, n, n) for n in (4, 16, 32, 50, 64, 100, 128, 200, 300))),
        *of("large", "a@b", *((n, n, n) for n in (700, 1000, 1024, 1500, 2000))),
        *(
            case
            for name in ("a@b.T", "a.T@b")
            for case in of("large", name, (1024,) * 3, (2000,) * 3)
        ),
        *(case for name in ("a@b", "a@b.T") for case in of("few_rows", name, *few_rows)),
        *(case for name in ("a@b", "a@b.T") for case in of("layers", name, *layers)),
        *of("layers", "a.T@b", (768, 128, 3072), (96, 4096, 384), (64, 50000, 64)),
        *of("thin", "a@b", *thin),
        *of("thin", "a.T@b", (2000, 2000, 1), (10, 50000, 10)),
        *of("batches", "a@b", (12, 197, 197, 64), (32, 1, 1000, 128), (10000, 4, 4, 4)),
        *of("batches", "a@b.T", (12, 197, 64, 197), (32, 1, 128, 1000), (256, 49, 32, 49)),
        *of(
            "float64", "a@b", (1, 1536, 1536), (100, 100, 100), (1000, 1000, 1000), dtype="float64"
        ),
    ]
