"""Arrays from ONNX's tensors, wherever their data is kept."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.limits import require_memory
from tilewright.graph.onnx.messages import proto
from tilewright.operations.elements import as_dtype, is_half
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape, as_shape

_INTEGERS = (f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))
_TYPES = {
    **{name: name.lower() for name in ("FLOAT16", "BFLOAT16", "BOOL", *_INTEGERS)},
    "FLOAT": "float32",
    "DOUBLE": "float64",
}
# Without raw data, the field and type that a type's numbers are listed in. The rest use int32.
_FIELDS = {
    "float32": ("float_data", "float32"),
    "float64": ("double_data", "float64"),
    "int64": ("int64_data", "int64"),
    "uint32": ("uint64_data", "uint64"),
    "uint64": ("uint64_data", "uint64"),
}


def element_type(code: int) -> np.dtype[Any]:
    codes = proto.TensorProto.DataType
    name = codes.Name(code) if code in codes.values() else str(code)
    if name not in _TYPES:
        raise UnsupportedError(f"type {name}")
    return as_dtype(name, _TYPES[name])


class TensorReader:
    """Reads one model's tensors, given its file's path and the `payloads` that `parse` found.

    A model in memory has no path, and no external data.
    """

    def __init__(
        self, model_path: Path | None = None, payloads: Mapping[bytes, Array] | None = None
    ) -> None:
        self._model_path, self._payloads = model_path, payloads
        self._total_bytes = 0

    def read(self, tensor: proto.TensorProto) -> Array:
        dtype = element_type(tensor.data_type)
        shape = self._counted_shape(tensor.name, tensor.dims, dtype)
        if tensor.data_location == proto.TensorProto.EXTERNAL:
            return self._read_external(tensor, shape, dtype)
        try:
            return self._read_inline(tensor, shape, dtype)
        except ValueError as error:
            raise FormatError(
                f"the data of tensor {tensor.name!r} does not fit its shape {shape}: {error}"
            ) from None

    def read_sparse(self, tensor: proto.SparseTensorProto) -> Array:
        values, indices = self.read(tensor.values), self.read(tensor.indices)
        shape = self._counted_shape(tensor.values.name, tensor.dims, values.dtype)
        array = np.zeros(shape, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
        np.put(array, flat, values)
        return array

    def _counted_shape(self, name: str, sizes: Any, dtype: np.dtype[Any]) -> Shape:
        """A tensor's checked shape, once its bytes are known to fit beside those read so far."""
        shape = as_shape(f"the shape of tensor {name!r}", list(sizes))
        self._total_bytes += math.prod(shape) * dtype.itemsize
        require_memory(f"with tensor {name!r} of shape {shape}, the model", self._total_bytes)
        return shape

    def _read_inline(self, tensor: proto.TensorProto, shape: Shape, dtype: np.dtype[Any]) -> Array:
        if tensor.HasField("raw_data"):
            raw = tensor.raw_data
            data = self._payloads.get(raw, raw) if self._payloads else raw
            stored = np.frombuffer(data, dtype.newbyteorder("<"))
            return stored.astype(dtype, copy=False).reshape(shape)
        field, stored_type = _FIELDS.get(dtype.name, ("int32_data", "int32"))
        numbers = np.array(getattr(tensor, field), stored_type).reshape(shape)
        if is_half(dtype):  # the numbers are its bits
            return numbers.astype(np.uint16).view(dtype)
        return numbers.astype(dtype, copy=False)

    def _read_external(
        self, tensor: proto.TensorProto, shape: Shape, dtype: np.dtype[Any]
    ) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        path, size = self._locate(entries.get("location", "")), math.prod(shape) * dtype.itemsize
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        available = path.stat().st_size
        if length != size or not 0 <= offset <= available - size:
            raise FormatError(
                f"tensor {tensor.name!r} of shape {shape} needs {size:,} bytes, but is given "
                f"{length:,} from offset {offset:,} of {path.name!r}, which has {available:,}"
            )
        stored = np.fromfile(path, dtype.newbyteorder("<"), math.prod(shape), offset=offset)
        return stored.astype(dtype, copy=False).reshape(shape)

    def _locate(self, location: str) -> Path:
        if self._model_path is None:
            raise FormatError(f"its weights are in the file {location!r}, so load it by its path")
        # Download caches link the model and its data to files that lie together elsewhere.
        folders = (self._model_path.parent.resolve(), self._model_path.resolve().parent)
        path = Path(os.path.realpath(self._model_path.parent / location))
        if Path(location).is_absolute() or not any(map(path.is_relative_to, folders)):
            raise FormatError(f"its external data {location!r} lies outside the model's folder")
        if not os.path.isfile(path):  # noqa: PTH113, since Path raises on a long name
            raise FormatError(f"its external data {location!r} is missing, or is not a file")
        return path
