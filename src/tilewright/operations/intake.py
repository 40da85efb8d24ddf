"""Turns what callers pass into NumPy arrays, without a copy where there is memory to share."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.device_arrays import DeviceView, borrow, gpu_of
from tilewright.operations.dlpack import Imported
from tilewright.operations.parameters import show

Array: TypeAlias = NDArray[Any]

_NUMBERS = frozenset({bool, int, float})
_DEEPEST_NESTING = 64  # NumPy's limit on axes, which also ends a list that holds itself


def as_array(name: str, value: Any) -> Array:
    """A caller's value as a NumPy array. `name` is what an error calls it, such as "conv: x"."""
    if type(value) is np.ndarray:
        return value
    if (ordinal := gpu_of(value)) is not None:
        raise ArgumentError(f"{name} lies on cuda:{ordinal}, but is needed in the host's memory")
    try:
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray | np.generic):
            array = Imported(value).array
        else:
            array = np.asarray(memoryview(value) if isinstance(value, bytes) else _unmasked(value))
    except _MaskedError:
        raise DTypeError(
            f"{name} has masked elements, which mean nothing here; use np.ma.filled(array, value)"
        ) from None
    except DTypeError as error:
        raise DTypeError(f"{name}: {error}") from None
    except ValueError as error:
        raise ShapeError(f"{name} is not a rectangular array: {error}") from error
    except (TypeError, BufferError, RuntimeError) as error:
        raise DTypeError(f"{name} ({type(value).__name__}) cannot be read: {error}") from error
    if array.dtype.kind in "OSU":
        raise DTypeError(f"{name} must be an array of numbers, got {show(value)}")
    is_list_of_flags = isinstance(value, list | tuple) and array.dtype.kind == "b"
    return array.astype(np.int64) if is_list_of_flags else array


class _MaskedError(Exception):
    pass


def _unmasked(value: Any, depth: int = _DEEPEST_NESTING) -> Any:
    """The value with each array in it read and checked, since `np.asarray` drops every mask."""
    if isinstance(value, list | tuple | deque):
        if not depth:
            raise ValueError(f"it nests over {_DEEPEST_NESTING} deep")
        if _NUMBERS.issuperset(map(type, value)):
            return value
        return [_unmasked(item, depth - 1) for item in value]
    if not hasattr(value, "_mask") and hasattr(value, "__array__"):
        value = np.asanyarray(value)  # a variable in a file may give a masked array
    if hasattr(value, "_mask") and np.ma.is_masked(value):
        raise _MaskedError
    return value


def as_any_array(name: str, value: Any) -> Array | DeviceView:
    """A caller's value as a NumPy array or, if it lies on a GPU, as a view of it there."""
    return as_array(name, value) if gpu_of(value) is None else borrow(name, value)


def is_dask(value: object) -> bool:
    """Whether a value is a Dask array. None exists until the caller has imported Dask."""
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def dask_array_in(value: Any) -> Any:
    """The Dask array that a value is, or that an array of xarray holds. Otherwise None."""
    xarray = sys.modules.get("xarray")
    wrappers = getattr(xarray, "DataArray", ()), getattr(xarray, "Variable", ())
    if isinstance(value, wrappers) and value.chunks is not None:  # else `data` may read a file
        value = value.data
    return value if is_dask(value) else None


def common_gpu(name: str, arrays: Mapping[str, Any]) -> int | None:
    """The GPU that all the arrays lie on, or None for the host. A single number fits anywhere."""
    places = {label: gpu_of(array) for label, array in arrays.items()}
    on_gpu = next((label for label, place in places.items() if place is not None), None)
    if on_gpu is None:
        return None
    for label, place in places.items():
        if place is None and not getattr(
            arrays[label], "ndim", isinstance(arrays[label], Sequence)
        ):
            continue
        if place != places[on_gpu]:
            other = "in the host's memory" if place is None else f"on cuda:{place}"
            raise ArgumentError(
                f"{name}: {on_gpu} lies on cuda:{places[on_gpu]}, but {label} {other}. "
                "Move all the arrays to one device."
            )
    return places[on_gpu]
