"""Small NumPy arrays whose elements may be symbolic. One that holds a size has the type object."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.symbolic.sizes import Size, oracle


def row(elements: Sequence[Any], dtype: DTypeLike) -> NDArray[Any]:
    """An array of these elements, which has the type `dtype` unless one of them is a size."""
    if Size in map(type, elements):
        return np.fromiter(elements, object, len(elements))
    return np.array(elements, dtype)


def integers(nested: Any) -> NDArray[Any]:
    """The integers in an array or in nested lists, as a row."""
    if isinstance(nested, np.ndarray) and nested.dtype == object:
        return nested.ravel()
    if isinstance(nested, np.ndarray) or oracle.get(None) is None:
        return np.asarray(nested, np.int64).ravel()
    return row(list(_flat(nested)), np.int64)


def _flat(nested: Any) -> Iterator[Any]:
    if isinstance(nested, int | np.integer):
        yield nested
    else:
        for item in nested:
            yield from _flat(item)
