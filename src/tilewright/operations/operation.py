"""The base of all operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, NoReturn, Self, TypeAlias

import numpy as np

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.lazy import lazy
from tilewright.operations.elements import FLOAT32, FLOAT64, DType
from tilewright.operations.intake import Array
from tilewright.operations.parameters import choice, is_sequence, show
from tilewright.operations.post_ops import (
    PostOp,
    bounds,
    numbers_fit_float32,
    operands,
    resolve_post_ops,
    with_operands,
)
from tilewright.operations.promotion import Element, as_rounding, check_quantization, check_range
from tilewright.operations.quantization import WHOLE
from tilewright.operations.specs import Shape, TensorSpec, describe, overlaps_itself
from tilewright.symbolic.trees import Branch

Results: TypeAlias = str | Sequence[str]  # the names of the gradients that a caller asks for


class Operation(Branch):
    """What to compute. It is checked once, cannot change, and is the key of every cache.

    `inputs` and `outputs` are the specs of its arrays by name, in the order of a call.
    """

    name: ClassVar[str]  # the name of its one-call function
    _arrays: ClassVar[tuple[str, ...]]  # the parameters that take arrays
    _shapes: ClassVar[tuple[str, ...]] = ()  # the array parameters that take a tuple as a shape
    _named_results: ClassVar[Any]  # the named tuple that a call returns if it has several results

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    post_ops: tuple[PostOp, ...] = ()
    algorithm: str = "auto"
    compute_type: DType  # float32 or float64
    rounding: str = "half_even"  # how a result is rounded to its integers
    # The arrays that are used in their own types: indices, integers that are only compared or
    # copied, and batch norm's vectors of float64.
    _exact: tuple[str, ...] = ()
    # The constructor's arguments in one normal form. They alone make up the operation's identity,
    # and are what is saved, so that loading repeats every check.
    _arguments: Mapping[str, Any]

    def _define(
        self, outputs: Mapping[str, TensorSpec], dy: TensorSpec | None = None, /, **arguments: Any
    ) -> None:
        """Record the outputs and all arguments but `out`, and freeze. Each constructor ends so.

        `post_ops` and `rounding` come as the caller gave them, and apply to the first output. A
        gradient that takes the forward call's post-ops gives `dy`, which has their shape.
        """
        arrays = {n: arguments[n] for n in self._arrays if isinstance(arguments[n], TensorSpec)}
        results = tuple(outputs.values())
        arguments["out"] = results[0] if len(results) == 1 else results
        if "post_ops" in arguments:
            arguments["post_ops"] = self.post_ops = resolve_post_ops(
                self.name, arguments["post_ops"], dy or results[0], self.compute_type
            )
        if "rounding" in arguments:
            arguments["rounding"] = as_rounding(self.name, arguments["rounding"])
            if not self._is_rounded(*next(iter(outputs.items()))):
                del arguments["rounding"]
        if not numbers_fit_float32(self.post_ops):
            self.compute_type = FLOAT64
        self.algorithm = arguments.get("algorithm", "auto")
        self.rounding = arguments.get("rounding", self.rounding)
        self.inputs = MappingProxyType(arrays | operands(self.post_ops))
        self.outputs = MappingProxyType(dict(outputs))
        self._arguments = MappingProxyType(arguments)

    def _is_rounded(self, name: str, result: TensorSpec) -> bool:
        """Whether `rounding` bears on a result. If not, it is left out of the identity."""
        return result.dtype.kind in "iu" and name not in self._exact

    @property
    def _imitates_armnn(self) -> bool:
        """Whether a quantised result comes from Arm NN's float32 arithmetic, in its order."""
        result = next(iter(self.outputs.values()))
        return self.rounding == "armnn" and result.quantization not in (None, WHOLE)

    def _as_quantized(self) -> Self:
        """The form that kernels see: a result that is rounded to plain integers is quantised."""
        name, result = next(iter(self.outputs.items()))
        if result.quantization or "rounding" not in self._arguments:
            return self
        return self._with_specs({name: result._changed(quantization=WHOLE)})

    @property
    def _specs(self) -> dict[str, TensorSpec]:
        """The inputs, then the outputs."""
        return {**self.inputs, **self.outputs}

    @lazy
    def _nbytes(self) -> int:
        return sum(spec.nbytes for spec in self._specs.values())

    @property
    def _converted(self) -> dict[str, TensorSpec]:
        """The arrays that a kernel must convert to or from the compute type."""
        return {
            name: spec
            for name, spec in self._specs.items()
            if spec.quantization or (spec.dtype != self.compute_type and name not in self._exact)
        }

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{**self._arguments, **changes})

    def _asked_for(self, results: Any, out: Any) -> dict[str, Any]:
        """The entry of `out` for each of the results that a caller asks for, by name."""
        label, names = f"{self.name}: results", self._named_results._fields
        listed = results[: len(names) + 1] if is_sequence(results) else [results]
        wanted = [choice(label, name, names) for name in listed]
        if not wanted or wanted != [name for name in names if name in wanted]:
            raise ArgumentError(f"{label} must be some of {names}, in order; got {show(results)}")
        return dict(zip(wanted, each_out(self.name, out, len(wanted)), strict=True))

    def _bundle(self, results: list[Any]) -> Any:
        """The return value of a call: its one result, or a named tuple of several."""
        if "results" in self._arguments:  # those that were not asked for are None
            given = dict(zip(self.outputs, results, strict=True))
            return self._named_results._make(map(given.get, self._named_results._fields))
        return results[0] if len(results) == 1 else self._named_results(*results)

    def _may_convert(self, name: str, dtype: DType) -> bool:
        """Whether an array of `dtype` may be converted to the planned type of a secondary input."""
        return name != "x" or np.can_cast(dtype, self.inputs[name].dtype)

    def _check_range(self, name: str, array: Array) -> None:
        """Refuse an array whose conversion to the type of an input would ruin the result."""
        if self._rounds(name, array.dtype):
            check_range(f"{self.name}: {name}", array)

    def _rounds(self, name: str, dtype: DType) -> bool:
        """Whether an input of this type is rounded to float32, and so could leave its range."""
        is_wide = dtype.kind == "f" and dtype.itemsize > FLOAT32.itemsize
        return is_wide and self.inputs[name].dtype == FLOAT32 and name not in bounds(self.post_ops)

    def _best_order(self, name: str, rank: int) -> Shape:
        """The memory order that kernels like best for an array whose order is "any"."""
        return tuple(range(rank))

    def _settled(self) -> Self:
        """The same operation with a memory order for every array."""
        ordered = {
            name: spec._changed(order=self._best_order(name, spec.ndim))
            for name, spec in self._specs.items()
            if spec.strides is None
        }
        return self._with_specs(ordered) if ordered else self

    def _with_specs(self, others: Mapping[str, TensorSpec], **changes: Any) -> Self:
        """The same operation, with other specs for some of its arrays."""
        specs = {**self._specs, **others}
        changes |= {name: specs[name] for name in self._arrays if name in specs}
        results = tuple(specs[name] for name in self.outputs)
        if self.post_ops:
            changes["post_ops"] = with_operands(self.post_ops, specs)
        return self._replace(out=results[0] if len(results) == 1 else results, **changes)

    def __setattr__(self, name: str, value: object) -> None:
        if "_arguments" in vars(self):
            self.__delattr__(name)
        vars(self)[name] = value

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is frozen: {name} cannot change")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Operation):
            return NotImplemented
        if type(self) is not type(other) or self._arguments != other._arguments:
            return False
        return list(_signs(self._arguments.values())) == list(_signs(other._arguments.values()))

    def __hash__(self) -> int:
        return hash((type(self), *self._arguments.values()))

    def __reduce__(self) -> tuple[Callable[[], Self], tuple[()]]:
        return partial(type(self), **self._arguments), ()

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{type(self).__name__}({listed})"


def _signs(arguments: Iterable[Any]) -> Iterator[float]:
    """The sign of each float among the arguments, since == takes -0.0 for 0.0."""
    for argument in arguments:
        if isinstance(argument, float):
            yield math.copysign(1, argument)
        elif isinstance(argument, PostOp):
            yield from _signs(argument.numbers)
        elif isinstance(argument, tuple):
            yield from _signs(argument)


def result_spec(
    name: str, shape: Shape, element: Element | DType, like: TensorSpec | None, out: Any
) -> TensorSpec:
    """The spec of a result: that of `out` if given, else dense in the memory order of `like`."""
    dtype, quantization = element if isinstance(element, Element) else Element(element)
    quantization = quantization and quantization.fitted(f"{name}: quantize", shape, dtype)
    if out is not None:
        spec = describe(f"{name}: out", out)
        check_result(name, spec, shape, dtype)
        check_quantization(f"{name}: out", spec.quantization, quantization)
    elif like is None or like.ndim != len(shape):
        spec = TensorSpec(shape, dtype)
    else:
        spec = TensorSpec(shape, dtype, "any" if like.strides is None else like.order)
    return spec._changed(quantization=quantization) if quantization else spec


def check_result(name: str, out: TensorSpec, shape: Shape, dtype: np.dtype[Any]) -> None:
    if out.shape != shape:
        raise ShapeError(f"{name}: out has shape {out.shape}, but the result has {shape}")
    if out.dtype != dtype:
        raise DTypeError(f"{name}: out has type {out.dtype}, but the result has {dtype}")
    if out.strides is not None and overlaps_itself(out):
        raise ArgumentError(
            f"{name}: out overlaps itself (shape {shape}, strides {out.strides} in elements)"
        )


def each_out(name: str, out: Any, count: int) -> tuple[Any, ...]:
    """`out` as one entry per result. An entry of None asks for a new array."""
    if out is None:
        return (None,) * count
    entries = tuple(out) if isinstance(out, tuple) else (out,)
    if len(entries) != count:
        raise ArgumentError(
            f"{name}: out needs an array for each of {count} results, got {len(entries)}"
        )
    return entries
