"""The matrix product and its gradient, by `numpy.matmul`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.matmul import Matmul, MatmulBackward
from tilewright.reference.post_ops import apply_post_ops
from tilewright.reference.products import factors, scale_and_add_bias


def forward(operation: Matmul, inputs: Mapping[str, Array]) -> list[Array]:
    result = np.array(np.matmul(*factors(operation, inputs)))
    scale_and_add_bias(operation, result if operation.sizes.columns else result[None], inputs)
    return [apply_post_ops(result, operation.post_ops, inputs)]


def backward(operation: MatmulBackward, inputs: Mapping[str, Array]) -> list[Array]:
    a, b, sizes = inputs["a"], inputs["b"], operation.sizes
    a, b = a if sizes.rows else a[None], b if sizes.columns else b[:, None]
    dy = inputs["dy"].reshape(*sizes.batch, a.shape[-2], b.shape[-1])
    products = {"da": (dy, b.swapaxes(-1, -2), a), "db": (a.swapaxes(-1, -2), dy, b)}
    results = []
    for name, spec in operation.outputs.items():
        left, right, factor = products[name]
        each = np.matmul(left, right)
        shape = (1,) * (each.ndim - factor.ndim) + factor.shape
        broadcast = tuple(axis for axis, size in enumerate(shape) if size == 1)
        results.append(each.sum(axis=broadcast).reshape(spec.shape))
    return results
