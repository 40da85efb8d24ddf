"""The path from a function's arguments to a primitive. A repeated call builds no operation."""

from __future__ import annotations

import marshal
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright import hooks
from tilewright.errors import ArgumentError, DTypeError
from tilewright.operations.device_arrays import DeviceView, borrow_writable, gpu_of
from tilewright.operations.intake import Array, as_any_array, common_gpu, dask_array_in, is_dask
from tilewright.operations.operation import Operation
from tilewright.operations.post_ops import PostOp, as_post_ops, operand_name
from tilewright.operations.quantization import Quantization, Quantized
from tilewright.operations.specs import TensorSpec, spec_of
from tilewright.planning.lookup import EngineLike, engine_beside, find_engine
from tilewright.planning.plans import primitive_for, primitives
from tilewright.runtime.arrays import lies_as
from tilewright.runtime.primitive import Primitive, writable

SCALARS = frozenset({type(None), bool, int, float, str})
_HOST_TYPES = frozenset({np.ndarray, type(None)})

_AnyArray: TypeAlias = Array | DeviceView


class _Known(NamedTuple):
    """The primitive cache's entry for one signature of a call."""

    primitive: Primitive
    takes_arrays_as_they_are: bool


def call(kind: type[Operation], options: dict[str, Any]) -> Any:
    """Run a one-call function on its `locals()`: the operation's parameters and `engine`."""
    out = options["out"]
    (primitive, takes_arrays_as_they_are), arrays = resolve(kind, options)
    if takes_arrays_as_they_are:
        inputs = arrays.values()
        return primitive._run(inputs) if out is None else primitive._run_into(inputs, out)
    return primitive(*[arrays[name] for name in primitive.operation.inputs], out=out)


def resolve(kind: type[Operation], options: dict[str, Any]) -> tuple[_Known, dict[str, _AnyArray]]:
    """The primitive for a call, and its arrays by name. It pops entries from `options`."""
    engine, out = options.pop("engine"), options.pop("out")
    arrays: dict[str, _AnyArray] = {}
    quantized: dict[str, Quantization] = {}
    for name in kind._arrays:
        if type(array := options[name]) is np.ndarray:
            arrays[name] = options.pop(name)
        elif array is not None and not (name in kind._shapes and isinstance(array, tuple)):
            arrays[name] = _take(kind, name, options.pop(name), quantized)
    steps = options.get("post_ops", ())
    if type(steps) is not tuple or steps:
        options["post_ops"] = _take_operands(kind, steps, arrays, quantized)
    targets = () if out is None else _targets(kind, out, quantized)
    if options.get("quantize") is not None:
        options["quantize"] = _plain_quantize(options["quantize"])

    try:  # unlike a tuple, this tells 1 from 1.0 and True, and takes lists
        settings = marshal.dumps([*options.values()], 2)
    except ValueError:
        settings = None
    key: tuple[object, ...] = (kind, settings)
    if not _HOST_TYPES.issuperset(map(type, given := (*arrays.values(), *targets))):
        engine = _engine_for(kind, engine, arrays, targets)
        if any(map(is_dask, arrays.values())):
            return _lazily(kind, options, arrays, quantized, engine), arrays
        key += (*map(gpu_of, given),)
    key += (engine if engine is None else find_engine(engine),)
    for name, array in arrays.items():
        key += name, array.shape, array.strides, array.dtype
    for target in targets:
        key += (None,) if target is None else (target.shape, target.strides, target.dtype)
    if quantized:
        key += (*quantized.items(),)

    known = primitives.get(key)
    if known is None:
        known = _learn(_describe(kind, options, arrays, targets, quantized), arrays, engine)
        if _is_plain(list(options.values())):  # marshal reduces NumPy's values to bare bytes
            primitives.put(key, known)
    return known, arrays


def _take(
    kind: type[Operation], name: str, value: Any, quantized: dict[str, Quantization]
) -> _AnyArray:
    """An argument as an array. The quantisation of a `Quantized` is recorded in `quantized`."""
    if type(value) is Quantized:
        quantized[name], value = value._quantization, value.q
    if type(value) is np.ndarray:
        return value
    if (lazy := dask_array_in(value)) is not None:
        return lazy  # type: ignore[no-any-return]
    array = as_any_array(f"{kind.name}: {name}", value)
    if name == "mask" and isinstance(value, list | tuple):  # other lists of flags count as numbers
        return np.asarray(value)
    return array


def _engine_for(
    kind: type[Operation],
    engine: EngineLike,
    arrays: dict[str, _AnyArray],
    targets: tuple[_AnyArray | None, ...],
) -> EngineLike:
    """The engine of the GPU that the arrays lie on, or `engine` if they lie on the host."""
    outs = {f"out[{i}]": target for i, target in enumerate(targets) if target is not None}
    ordinal = common_gpu(kind.name, arrays | outs)
    return engine if ordinal is None else engine_beside(kind.name, engine, ordinal)


def _plain_quantize(given: Any) -> Any:
    """The `quantize` argument as plain Python numbers and text, which can be a cache key."""
    if not isinstance(given, tuple | list) or len(given) not in (3, 4):
        return given  # for the operation to refuse
    plain = [part.tolist() if isinstance(part, np.ndarray | np.generic) else part for part in given]
    if isinstance(dtype := given[2], np.dtype) or (
        isinstance(dtype, type) and issubclass(dtype, np.integer)
    ):
        plain[2] = np.dtype(dtype).str
    return plain


def _take_operands(
    kind: type[Operation],
    given: Any,
    arrays: dict[str, _AnyArray],
    quantized: dict[str, Quantization],
) -> list[Any]:
    """Move the post-ops' arrays to `arrays`, and return the rest as plain data."""
    steps = as_post_ops(kind.name, given)
    for position, step in enumerate(steps):
        if step.operand is not None:
            name = operand_name(position)
            arrays[name] = _take(kind, name, step.operand, quantized)
    return [(step.kind, step.numbers) for step in steps]


def _targets(
    kind: type[Operation], out: Any, quantized: dict[str, Quantization]
) -> tuple[_AnyArray | None, ...]:
    entries = out if isinstance(out, tuple) else (out,)
    if entries and type(first := entries[0]) is Quantized:
        quantized["out"], entries = first._quantization, (first.q, *entries[1:])
    name = f"{kind.name}: out"
    return tuple(None if entry is None else _target(name, entry) for entry in entries)


def _target(name: str, value: Any) -> _AnyArray:
    if type(value) is np.ndarray:
        return writable(name, value)
    if isinstance(value, list):
        raise DTypeError(f"{name} must be an array to write in, got a list; several go in a tuple")
    if dask_array_in(value) is not None:
        raise ArgumentError(f"{name} cannot be a Dask array, which has no memory to fill")
    return (writable if gpu_of(value) is None else borrow_writable)(name, value)


def _learn(operation: Operation, arrays: dict[str, _AnyArray], engine: EngineLike) -> _Known:
    primitive = primitive_for(operation, engine)
    inputs = primitive.operation.inputs
    given: list[Any] = list(arrays.values())
    fit = list(inputs) == list(arrays) and _HOST_TYPES.issuperset(map(type, given))
    fit = fit and all(map(lies_as, given, inputs.values()))
    return _Known(primitive, fit)


def _lazily(
    kind: type[Operation],
    options: dict[str, Any],
    arrays: dict[str, _AnyArray],
    quantized: dict[str, Quantization],
    engine: EngineLike,
) -> _Known:
    """A stand-in for a primitive that builds a task graph, for a call with Dask arrays."""
    dask = hooks.import_dask()

    def spec_of_either(name: str, array: Array) -> TensorSpec:
        return dask._spec_of(name, array) if is_dask(array) else spec_of(name, array)

    operation = _describe(kind, options, arrays, (), quantized, spec_of_either)
    return _Known(dask._LazyPrimitive(operation, engine), False)


def _describe(
    kind: type[Operation],
    options: dict[str, Any],
    arrays: dict[str, _AnyArray],
    targets: tuple[_AnyArray | None, ...],
    quantized: dict[str, Quantization],
    spec_of: Callable[[str, Any], TensorSpec] = spec_of,
) -> Operation:
    def spec(name: str, array: _AnyArray, quantization: Quantization | None) -> TensorSpec:
        plain = spec_of(f"{kind.name}: {name}", array)
        return plain._changed(quantization=quantization) if quantization else plain

    specs = {name: spec(name, array, quantized.get(name)) for name, array in arrays.items()}
    arguments = options | {name: specs[name] for name in kind._arrays if name in specs}
    if "post_ops" in options:
        arguments["post_ops"] = [
            PostOp(name, numbers, specs.get(operand_name(i)))
            for i, (name, numbers) in enumerate(options["post_ops"])
        ]
    if targets:
        arguments["out"] = tuple(
            None if target is None else spec("out", target, None if i else quantized.get("out"))
            for i, target in enumerate(targets)
        )
    return kind(**arguments)


def _is_plain(value: object, depth: int = 5) -> bool:
    if type(value) is tuple or type(value) is list:
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    return type(value) in SCALARS
