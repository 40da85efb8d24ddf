"""The inner step of the kernels that use one loaded vector for several sums."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.language.kernel import Kernel, Variable
from tilewright.language.values import Value, fma


def add_products(k: Kernel, x: Value, terms: Sequence[tuple[Variable, Value]]) -> None:
    """Add x times each factor to the sum beside it, before any later load."""
    for total, factor in terms:
        is_float = x.dtype.kind == "f"
        total.value = fma(x, factor, total.value) if is_float else total.value + x * factor
    k.scheduling_barrier([total.value for total, _ in terms])
