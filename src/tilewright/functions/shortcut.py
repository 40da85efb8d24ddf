"""A fast path for repeated calls that pass only NumPy arrays, scalars and tuples of ints.

Collecting a dozen parameters with `locals()` takes longer than a small kernel. The shortcut looks
only at the arguments that were really passed.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeAlias

from numpy import ndarray

from tilewright.functions.dispatch import SCALARS, resolve
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.planning.plans import primitives

Parameters = ParamSpec("Parameters")
Runner: TypeAlias = Callable[[list[Array]], Any]

_HASHED_AS_IS = SCALARS - {float}


def shortcut(
    kind: type[Operation],
) -> Callable[[Callable[Parameters, Any]], Callable[Parameters, Any]]:
    """Add the fast path to a function whose whole body is `return call(kind, locals())`."""

    def decorate(function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
        @wraps(function)
        def enter(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Any:
            key: tuple[object, ...] = (function, *keywords) if keywords else (function,)
            arrays = []
            value: Any
            for value in (*arguments, *keywords.values()) if keywords else arguments:
                if (sort := type(value)) is ndarray:
                    arrays.append(value)
                    key += value.shape, value.strides, value.dtype
                    continue
                if sort is tuple:
                    for item in value:
                        if type(item) is not int:
                            return function(*arguments, **keywords)
                elif sort not in _HASHED_AS_IS:
                    if sort is not float:
                        return function(*arguments, **keywords)
                    value = value or value.hex()  # or -0.0 would equal 0.0
                key += sort, value  # the type tells 1 from 1.0 and True
            if run := primitives.get(key):
                return run(arrays)
            result = function(*arguments, **keywords)
            if run is None:
                primitives.put(key, _runner(kind, function, arguments, keywords) or False)
            return result

        return enter

    return decorate


def _runner(
    kind: type[Operation],
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
) -> Runner | None:
    """A function that runs this call's kernel on new arrays, or None if they need converting."""
    bound = inspect.signature(function).bind(*arguments, **keywords)
    bound.apply_defaults()
    passed = [*list(bound.arguments)[: len(arguments)], *keywords]
    names = [name for name in passed if type(bound.arguments[name]) is ndarray]
    (primitive, takes_arrays_as_they_are), _ = resolve(kind, dict(bound.arguments))
    inputs = list(primitive.operation.inputs)
    if not takes_arrays_as_they_are or {*names} - {"out"} != {*inputs}:
        return None
    if names == inputs:
        return primitive._run
    places = [names.index(name) for name in inputs]
    if "out" not in names:
        return lambda arrays: primitive._run([arrays[i] for i in places])
    out = names.index("out")
    return lambda arrays: primitive._run_into([arrays[i] for i in places], arrays[out])
