"""Versioned JSON of what to compute. It holds no plan and no code, and loading runs none from it.

Numbers, text and `null` stand for themselves, and lists for tuples. Anything else is an object
with a "type", which names a `Codec`, and that codec's fields.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilewright import hooks
from tilewright.errors import ArgumentError, Error, FormatError, UnsupportedError
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import choice, show
from tilewright.operations.post_ops import PostOp
from tilewright.operations.quantization import Quantization
from tilewright.operations.specs import TensorSpec
from tilewright.planning.lookup import EngineLike, find_engine
from tilewright.planning.plans import plan
from tilewright.runtime.plan import Plan
from tilewright.runtime.primitive import Planned, Primitive

T = TypeVar("T")

VERSION = 1
MOST_CHARACTERS = 4 << 20
DEEPEST_NESTING = 16


class Codec(NamedTuple):
    name: str
    fields: Callable[[Any], Mapping[str, Any]]
    build: Callable[..., Any]
    takes_engine: bool = False


_codecs: dict[type, Codec] = {}


def register(
    name: str,
    kind: type[T],
    fields: Callable[[T], Mapping[str, Any]],
    build: Callable[..., T] | None = None,
    *,
    takes_engine: bool = False,
) -> None:
    """Let a class be saved. Its name and fields are then part of the format, for ever.

    `build`, by default the class, gets the fields as keywords and must check them. With
    `takes_engine` it also gets the `engine` given to `loads`. Operations need no registering.
    """
    _codecs[kind] = Codec(name, fields, build or kind, takes_engine)


def dumps(value: Any) -> str:
    """JSON text for an operation, a plan, a primitive, a descriptor or an MPS kernel.

    It says what to compute and not how, so any later version loads it, on any machine.
    """
    if isinstance(value, float) or _codec_of(value) is None:
        raise ArgumentError(
            f"dumps takes an operation, a primitive, a descriptor or a kernel, got {show(value)}"
        )
    text = json.dumps({"format": "tilewright", "version": VERSION, "value": encode(value)})
    if len(text) > MOST_CHARACTERS:
        raise ArgumentError(f"dumps: {show(value)} needs over {MOST_CHARACTERS:,} characters")
    return text


def loads(data: str | bytes, engine: EngineLike = None) -> Any:
    """The value that `dumps` saved. A plan or a primitive is planned anew, for `engine`.

    Raises `FormatError` if the data is damaged or comes from a newer version of the format.
    """
    if not isinstance(data, str | bytes | bytearray):
        raise ArgumentError(f"loads takes the text that dumps gave, got {show(data)}")
    find_engine(engine)  # a wrong engine is the caller's mistake, not the data's
    if len(data) > MOST_CHARACTERS:
        raise FormatError(f"loads: {len(data):,} characters are over {MOST_CHARACTERS:,}")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"loads: the data is not readable JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != "tilewright":
        raise FormatError(f"loads: this was not written by dumps: {show(document)}")
    if type(version := document.get("version")) is not int or not 1 <= version <= VERSION:
        raise FormatError(
            f"loads: the data has format version {show(version)}, but this release of "
            f"Tilewright reads 1 to {VERSION}. A later version needs an upgrade."
        )
    if not isinstance(value := document.get("value"), dict):
        raise FormatError(f"loads: the saved value is damaged: {show(value)}")
    return decode(value, engine)


def encode(value: Any, depth: int = DEEPEST_NESTING) -> Any:
    """A value as the lists and dictionaries of strict JSON."""
    if depth < 0:
        raise ArgumentError(f"dumps: values nest over {DEEPEST_NESTING} deep")
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float) and math.isfinite(value):
        return value
    if codec := _codec_of(value):
        fields = codec.fields(value).items()
        return {"type": codec.name, **{key: encode(field, depth - 1) for key, field in fields}}
    if isinstance(value, tuple | list):
        return [encode(item, depth - 1) for item in value]
    if value is None or isinstance(value, int | str):
        return value
    raise ArgumentError(f"dumps cannot save {show(value)}")


def decode(data: Any, engine: EngineLike = None, depth: int = DEEPEST_NESTING) -> Any:
    """The value that `encode` turned into this JSON data."""
    if depth < 0:
        raise FormatError(f"loads: the data nests over {DEEPEST_NESTING} deep")
    if isinstance(data, list):
        return tuple(decode(item, engine, depth - 1) for item in data)
    if not isinstance(data, dict):
        return data
    codec = _codec_named(data.get("type"))
    fields = {key: decode(field, engine, depth - 1) for key, field in data.items() if key != "type"}
    try:
        return codec.build(**fields, **({"engine": engine} if codec.takes_engine else {}))
    except UnsupportedError:
        raise
    except (Error, TypeError, ValueError, LookupError, AttributeError, OverflowError) as error:
        raise FormatError(
            f"loads: a saved {codec.name} is damaged, or from a newer version: {error}"
        ) from error


def _all_codecs() -> dict[type, Codec]:
    fields = attrgetter("_arguments")
    return {kind: Codec(kind.__name__, fields, kind) for kind in _operations(Operation)} | _codecs


def _operations(base: type[Operation]) -> Iterator[type[Operation]]:
    for kind in base.__subclasses__():
        if hasattr(kind, "name") and kind.__module__.startswith("tilewright."):
            yield kind
        yield from _operations(kind)


def _codec_of(value: object) -> Codec | None:
    codecs = _all_codecs() if isinstance(value, Operation) else _codecs
    return next((codecs[kind] for kind in type(value).__mro__ if kind in codecs), None)


def _codec_named(name: object) -> Codec:
    # Importing `compat.mps` registers the types named "mps.X". Data can import nothing else.
    if isinstance(name, str) and (load := hooks.interface_importers.get(name.partition(".")[0])):
        load()
    for codec in _all_codecs().values():
        if codec.name == name:
            return codec
    raise FormatError(f"loads: type {show(name)} is damaged, or from a newer version")


def _spec_fields(spec: TensorSpec) -> dict[str, Any]:
    memory = {"order": "any"} if spec.strides is None else {"strides": spec.strides}
    quantization = {"quantization": spec.quantization} if spec.quantization else {}
    return {"shape": spec.shape, "dtype": spec.dtype.name, **memory, **quantization}


def _plan_fields(planned: Planned) -> dict[str, Any]:
    return {"operation": planned.operation, "constant": sorted(planned._constant)}


register(
    "float",
    float,
    lambda number: {"value": str(number)},
    lambda value: float(choice("a number", value, ("nan", "inf", "-inf"))),
)
register(
    "dtype",
    np.dtype,
    lambda dtype: {"name": dtype.name},
    lambda name: TensorSpec((), name).dtype,
)
register(
    "Quantization",
    Quantization,
    lambda q: {"scale": q.scales, "zero_point": q.zero_points, "axis": q.axis},
    lambda **fields: Quantization.of("Quantization", **fields),
)
register("TensorSpec", TensorSpec, _spec_fields)
register("PostOp", PostOp, vars)
register("Plan", Plan, _plan_fields, plan, takes_engine=True)
register(
    "Primitive",
    Primitive,
    lambda primitive: _plan_fields(primitive.plan),
    lambda **fields: plan(**fields).compile(),
    takes_engine=True,
)
