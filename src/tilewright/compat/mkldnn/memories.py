"""Memory and its descriptors."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from operator import add, gt
from typing import Any, Protocol, TypeAlias

import numpy as np

from tilewright.compat._members import member
from tilewright.compat.mkldnn import enums, formats
from tilewright.compat.mkldnn.copying import Copyable
from tilewright.compat.mkldnn.engines import engine, engine_for
from tilewright.compat.mkldnn.errors import as_mkldnn_errors, expect
from tilewright.compat.mkldnn.formats import Layout, layout_of
from tilewright.compat.mkldnn.values import Value, register
from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array, as_array
from tilewright.operations.parameters import is_sequence, show
from tilewright.operations.pytorch import mark_written
from tilewright.operations.specs import Shape, TensorSpec, as_shape
from tilewright.planning import saving
from tilewright.runtime.arrays import aligned_bytes
from tilewright.runtime.residence import recall

_MOST_DIMS = 6
_ALLOCATE: Any = object()


class MemoryDesc(Value):
    """Sizes in logical order, whatever the format: (N, C, ...), or ([G,] O, I, ...) for weights."""

    __qualname__ = "memory.desc"

    dims: Shape
    data_type: enums.data_type
    format: formats.format

    def __init__(
        self, dims: Any, data_type: enums.data_type | str, format: formats.format | str
    ) -> None:
        self._define(
            dims=as_shape("dims", dims),
            data_type=member(enums.data_type, "data_type", data_type),
            format=member(formats.format, "format", format),
        )
        if not 1 <= self.ndims <= _MOST_DIMS:
            raise ShapeError(f"dims must have 1 to {_MOST_DIMS} sizes, got {self.dims}")
        if not self._is_any and (rank := len(self._layout.order)) != self.ndims:
            raise ShapeError(f"format {self.format} has {rank} axes, but dims are {self.dims}")
        TensorSpec(self.dims if self._is_any else self._shape, self._dtype)  # checks the size

    @property
    def ndims(self) -> int:
        return len(self.dims)

    @property
    def _is_any(self) -> bool:
        return self.format is formats.format.any

    @property
    def _layout(self) -> Layout:
        return layout_of(self.format)

    @property
    def _dtype(self) -> DType:
        return self.data_type._dtype

    @property
    def _whole(self) -> MemoryDesc:
        """The descriptor of all that the memory holds, which for a view is more than its dims."""
        return self

    @property
    def _offsets(self) -> Shape:
        return (0,) * self.ndims

    @property
    def _shape(self) -> Shape:
        return self._layout.shape(self._whole.dims)

    @property
    def _contents(self) -> Hashable:
        """A key that is equal for descriptors whose bytes lie alike, as nchw and oihw do."""
        return self.dims, self._offsets, self._whole.dims, self.data_type, self._layout

    def __repr__(self) -> str:
        return f"memory.desc({self.dims}, {self.data_type}, {self.format})"


class ViewDesc(MemoryDesc):
    """A box of the elements of another descriptor. Its memory is that of the whole."""

    whole: MemoryDesc
    offsets: Shape

    def __init__(self, whole: MemoryDesc, dims: Any, offsets: Any) -> None:
        whole = as_desc("the input", whole)
        dims, offsets = as_shape("dims", dims), as_shape("offsets", offsets)
        if not len(dims) == len(offsets) == whole.ndims or any(
            map(gt, map(add, offsets, dims), whole.dims)
        ):
            raise ShapeError(f"dims {dims} at offsets {offsets} do not lie within {whole}")
        self._define(
            whole=whole._whole, dims=dims, offsets=tuple(map(add, whole._offsets, offsets))
        )

    @property
    def data_type(self) -> enums.data_type:  # type: ignore[override]
        return self.whole.data_type

    @property
    def format(self) -> formats.format:  # type: ignore[override]
        return self.whole.format

    @property
    def _whole(self) -> MemoryDesc:
        return self.whole

    @property
    def _offsets(self) -> Shape:
        return self.offsets

    def __repr__(self) -> str:
        return f"a view of {self.dims} at {self.offsets} in {self.whole}"


@dataclass(frozen=True, init=False, eq=False, repr=False)
class MemoryPrimitiveDesc(Copyable):
    """A descriptor with a settled format, on an engine. Equal ones need no reorder between them."""

    __qualname__ = "memory.primitive_desc"

    _desc: MemoryDesc
    _engine: engine

    def __init__(self, desc: Any, aengine: engine) -> None:
        desc = as_desc("desc", desc)
        if desc._is_any:
            raise ArgumentError(
                f"{desc} has no layout yet. Ask the primitive descriptor that chose one, "
                "as in src_primitive_desc()."
            )
        vars(self).update(_desc=desc, _engine=expect("the engine", aengine, engine))

    def desc(self) -> MemoryDesc:
        return self._desc

    def get_size(self) -> int:
        """The size of the memory in bytes, with the padding of a blocked format."""
        return math.prod(self._desc._shape) * self._desc._dtype.itemsize

    def get_engine(self) -> engine:
        return self._engine

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MemoryPrimitiveDesc):
            return NotImplemented
        return (self._desc._contents, self._engine) == (other._desc._contents, other._engine)

    def __hash__(self) -> int:
        return hash(self._desc._contents)

    def __repr__(self) -> str:
        return f"memory.primitive_desc({self._desc}, {self._engine})"


class Deferred(Protocol):
    """Contents in a form that suits the kernels better, and that the bytes do not show yet."""

    def write(self, array: Array) -> None: ...


class memory(Copyable):
    """`memory(pd)` holds zeros. `memory(pd, array)` lies in the array, without a copy.

    `memory(pd, None)` has no data until `set_data_handle` gives it some.
    """

    desc: TypeAlias = MemoryDesc
    primitive_desc: TypeAlias = MemoryPrimitiveDesc
    data_type: TypeAlias = enums.data_type
    format: TypeAlias = formats.format
    dims: TypeAlias = tuple[int, ...]

    def __init__(self, pd: Any, handle: Any = _ALLOCATE) -> None:
        self._pd = as_primitive_desc("its first argument", pd)
        self._bytes: Array | None = None
        self._deferred: Deferred | None = None
        # Counts the writes while only primitives can make them; None once a caller could.
        self._version: int | None = 0
        if handle is _ALLOCATE:
            self._bytes = aligned_bytes(self._pd.get_size(), np.zeros)
        else:
            self.set_data_handle(handle)

    def get_primitive_desc(self) -> MemoryPrimitiveDesc:
        return self._pd

    def get_data_handle(self) -> Array | None:
        """The data itself, as a C array with the format's axes: (N, H, W, C) for nhwc."""
        self._bring_to_host()
        self._version = None
        return None if self._bytes is None else self._typed(self._bytes)

    @as_mkldnn_errors("memory")
    def set_data_handle(self, handle: Any) -> None:
        """Primitives that have this memory use the new array from their next run."""
        self._bytes = None if handle is None else _bytes_of(handle, self._pd._desc._whole)
        self._lender = handle
        self._version = self._deferred = None

    @property
    def _is_private(self) -> bool:
        """Whether only primitives have seen its bytes, which may then stay on a GPU."""
        return self._version is not None

    def _to_read(self, name: str) -> Array:
        self._settle()
        return self._present(name)

    def _to_write(self, name: str) -> Array:
        if not (contents := self._present(name)).flags.writeable:
            raise ArgumentError(f"{name} lies in a read-only array")
        return contents

    def _written(self, deferred: Deferred | None = None) -> None:
        mark_written(self)
        self._deferred = deferred
        if self._version is None:
            self._settle()
        else:
            self._version += 1

    def _present(self, name: str) -> Array:
        if self._bytes is None:
            raise ArgumentError(f"{name} has no data: call set_data_handle first")
        return self._bytes

    def _settle(self) -> None:
        if self._deferred is not None and self._bytes is not None:
            recall(self._bytes)
            self._deferred.write(self._logical(self._bytes))
            self._deferred = None

    def _bring_to_host(self) -> None:
        self._settle()
        if self._bytes is not None and self._is_private:
            recall(self._bytes)

    def _typed(self, contents: Array) -> Array:
        return np.ndarray(self._pd._desc._shape, self._pd._desc._dtype, contents)

    def _logical(self, contents: Array) -> Array:
        """The contents with their axes in logical order, for a format without blocks."""
        return self._typed(contents).transpose(np.argsort(self._pd._desc._layout.order))

    def __getstate__(self) -> dict[str, Any]:
        self._bring_to_host()
        return vars(self)

    def __copy__(self) -> memory:
        """As in C++, a copy is the same memory."""
        return self

    def __repr__(self) -> str:
        return f"<memory of {self._pd._desc}>"


def is_desc(value: Any) -> bool:
    """Whether a value describes memory. A (dims, data_type, format) tuple stands for braces."""
    is_braces = isinstance(value, tuple | list) and len(value) == 3 and is_sequence(value[0])
    return is_braces or isinstance(value, MemoryDesc | MemoryPrimitiveDesc | memory)


def as_desc(name: str, value: Any) -> MemoryDesc:
    if not is_desc(value) or isinstance(value, MemoryPrimitiveDesc | memory):
        call = ".get_primitive_desc().desc()" if isinstance(value, memory) else ".desc()"
        hint = f"; use its {call}" if is_desc(value) else ""
        raise ArgumentError(f"{name} must be a memory.desc, got {show(value)}{hint}")
    return value if isinstance(value, MemoryDesc) else MemoryDesc(*value)


def as_primitive_desc(name: str, value: Any) -> MemoryPrimitiveDesc:
    if isinstance(value, tuple | list) and len(value) == 2:
        return MemoryPrimitiveDesc(*value)
    if not isinstance(value, MemoryPrimitiveDesc):
        raise ArgumentError(
            f"{name} must be a memory.primitive_desc or a (desc, engine) pair, got {show(value)}"
        )
    return value


def _bytes_of(handle: Any, desc: MemoryDesc) -> Array:
    """The bytes of an array that lies as the descriptor says, or of a long enough flat one."""
    if isinstance(handle, list | tuple | int):
        raise DTypeError(f"the handle must be an array whose memory to use, got {show(handle)}")
    array, size = as_array("the handle", handle), math.prod(desc._shape)
    unit = "bytes" if array.dtype == np.uint8 and array.ndim == 1 else "elements"
    if unit == "bytes":
        size *= desc._dtype.itemsize
    elif array.dtype != desc._dtype:
        raise DTypeError(f"the handle has type {array.dtype}, but {desc} needs {desc._dtype}")
    if array.size < size or (array.size > size and array.ndim > 1):
        raise ShapeError(f"the handle has shape {array.shape}, but {desc} needs {size} {unit}")
    has_format_axes = array.shape == desc._shape and array.flags.c_contiguous
    if array.shape == desc.dims and not has_format_axes and not desc._layout.blocks:
        array = array.transpose(desc._layout.order)
    if not array.flags.c_contiguous:
        raise ShapeError(
            f"the handle does not lie as {desc} says. Give a C-contiguous array of shape "
            f"{desc._shape}, or describe the array as it is and reorder it."
        )
    return array.reshape(-1)[:size].view(np.uint8)


enums.unscope(memory, enums.data_type, formats.format)
register(MemoryDesc)
register(ViewDesc)
saving.register(
    "mkldnn.memory.primitive_desc",
    MemoryPrimitiveDesc,
    lambda pd: {"desc": pd.desc()},
    lambda desc, engine: MemoryPrimitiveDesc(desc, engine_for(engine)),
    takes_engine=True,
)
