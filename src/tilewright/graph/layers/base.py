"""The four kinds of layer: kernels, views, NumPy glue, and composites of those."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, TypeAlias, dataclass_transform

import numpy as np

from tilewright.errors import ArgumentError, ShapeError, UnsupportedError
from tilewright.graph.layers.strided import Strided
from tilewright.graph.limits import require_memory
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import integer, show
from tilewright.operations.post_ops import WITH_OPERAND, PostOp
from tilewright.operations.specs import Shape, TensorSpec, spec_of
from tilewright.planning.lookup import CPU
from tilewright.planning.plans import plan, primitive_for
from tilewright.runtime.arrays import allocator, copy_as, lies_as
from tilewright.runtime.engine import Engine
from tilewright.runtime.primitive import Planned
from tilewright.runtime.routine import Routine
from tilewright.symbolic.traces import is_symbolic, pinned
from tilewright.symbolic.trees import sizes_in

Specs: TypeAlias = Sequence[TensorSpec]
# A post-op's kind and numbers. Its array, if it takes one, is an input of the layer.
Step: TypeAlias = tuple[str, tuple[float, ...]]
# apply(layer, *inputs) gives the layer's result, or a tuple of them if it has several.
Apply: TypeAlias = Callable[..., Any]

_DEEPEST_PARAMETER = 4


class Bound(NamedTuple):
    """A layer that is ready to run on arrays of known specs."""

    run: Callable[..., object]  # takes the inputs, then the outputs
    where: str  # the name of its plan, or "NumPy"
    inputs: Specs  # how the constant inputs must lie
    prepared: Collection[int] = ()  # the inputs to pass as a `Prepared`
    in_place: Collection[int] = ()  # the inputs whose memory the first result may have
    is_portable: bool = False  # whether `run` takes arrays of any sizes
    # What `run` consists of, if it can join a native call: a routine, and then perhaps a function
    # that mends the outputs.
    routine: Routine | None = None
    mend: Callable[..., object] | None = None


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True, eq=False, repr=False)
class Layer(ABC):
    """One step of a network, as frozen data. Its class's name and its fields are what is saved."""

    classes: ClassVar[dict[str, type[Layer]]] = {}
    # Whether the results' shapes follow from the inputs' values, and not only from their shapes.
    is_data_dependent: ClassVar[bool] = False
    # Whether it may be computed ahead when its inputs are constant.
    is_foldable: ClassVar[bool] = True
    # The inputs of which only the shape and the type are read.
    ignores_values_of: ClassVar[tuple[int, ...]] = ()

    def __init_subclass__(cls, is_saved: bool = True, kw_only: bool = False) -> None:
        """Layers that arise only while a model is compiled are not for files to name."""
        # Generating a comparison and a repr for each class would slow the import.
        dataclass(frozen=True, eq=False, repr=False, kw_only=kw_only)(cls)
        if is_saved:
            Layer.classes.setdefault(cls.__name__, cls)

    def __post_init__(self) -> None:
        vars(self).update({name: _plain(value) for name, value in vars(self).items()})

    @abstractmethod
    def infer(self, *inputs: TensorSpec) -> Specs:
        """The results' shapes and types, in the memory orders that suit the layer."""

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        """Compile the layer. `constant` holds the positions of the inputs that never change."""
        raise NotImplementedError

    def evaluate(self, engine: Engine, *arrays: Array) -> Sequence[Array]:
        """Run once, with nothing planned ahead."""
        inputs = [spec_of("an input", array) for array in arrays]
        specs = self.infer(*inputs)
        require_memory("its result", sum(spec.nbytes for spec in specs))
        outputs = [allocator(spec)() for spec in specs]
        fitted = [
            array if lies_as(array, spec) else copy_as("an input", array, spec)
            for array, spec in zip(arrays, inputs, strict=True)
        ]
        self.bind(engine, inputs, specs, ()).run(*fitted, *outputs)
        return outputs

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *(getattr(self, field.name) for field in fields(self))))

    def __repr__(self) -> str:
        listed = (f"{field.name}={getattr(self, field.name)!r}" for field in fields(self))
        return f"{type(self).__name__}({', '.join(listed)})"

    def __str__(self) -> str:
        changed = (f for f in fields(self) if _differs(getattr(self, f.name), f.default))
        listed = (f"{f.name}={_brief(f.name, getattr(self, f.name))}" for f in changed)
        return f"{type(self).__name__}({', '.join(listed)})"


class Kernel(Layer):
    """A layer that is one operation. It runs on the CPU if the engine has no kernel for that."""

    @abstractmethod
    def operation(self, *inputs: Any, out: Any = None) -> Operation: ...

    def infer(self, *inputs: TensorSpec) -> Specs:
        return list(self.operation(*inputs).outputs.values())

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        operation = self.operation(*inputs, out=tuple(outputs))
        names, wanted = list(operation.inputs), list(operation.inputs.values())
        fit = all(i in constant or spec == wanted[i] for i, spec in enumerate(inputs))
        ahead = tuple(names[i] for i in constant)
        chosen: Planned
        try:
            if fit and is_symbolic(operation):  # it is no key of the cache
                chosen, primitive = plan(operation, engine, ahead), None
            else:
                chosen = (primitive := primitive_for(pinned(operation), engine, ahead)).plan
        except UnsupportedError:
            if engine.name == CPU.name or operation.algorithm != "auto":
                raise
            bound = Kernel.bind(self, CPU, inputs, outputs, constant)
            return bound._replace(where=f"{bound.where} on the CPU")
        routine = chosen._routine
        prepared = [i for i in constant if names[i] in routine.prepares]
        in_place = [i for i, name in enumerate(names) if name in routine.in_place]
        if primitive and not fit:
            return Bound(primitive._run_checked, chosen.name, wanted, prepared, in_place)
        return Bound(routine.run, chosen.name, wanted, prepared, in_place, routine=routine)


class Fusable(Kernel, kw_only=True):
    """A kernel that applies post-ops to its first result. Their arrays are its last inputs."""

    post_ops: tuple[Step, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.post_ops, tuple) or not all(map(_is_step, self.post_ops)):
            raise ArgumentError(f"post_ops are pairs of a kind and numbers: {show(self.post_ops)}")

    @abstractmethod
    def operation_with(self, *inputs: Any, **options: Any) -> Operation:
        """The operation on the layer's own inputs. `options` holds `post_ops` and `out`."""

    def operation(self, *inputs: Any, out: Any = None) -> Operation:
        own = len(inputs) - sum(kind in WITH_OPERAND for kind, _ in self.post_ops)
        if own < 1:
            raise ArgumentError(f"{len(inputs)} inputs are too few for its post-ops")
        operands = iter(inputs[own:])
        post_ops = [
            PostOp(kind, numbers, next(operands) if kind in WITH_OPERAND else None)
            for kind, numbers in self.post_ops
        ]
        return self.operation_with(*inputs[:own], post_ops=post_ops, out=out)


class View(Layer):
    """A layer whose results are its input's memory, seen another way. It costs nothing to run."""

    @abstractmethod
    def view(self, x: Array) -> Sequence[Array]:
        """The results. It may use only those methods of an array that `Strided` has too."""

    def infer(self, *inputs: TensorSpec) -> Specs:
        (x,) = inputs
        return [TensorSpec(y.shape, x.dtype) for y in self.places(x)]

    def places(self, x: TensorSpec) -> Sequence[Strided]:
        """Where the results lie in the memory of x."""
        places: Any = self.view(Strided.of(x))
        return list(places)

    def evaluate(self, engine: Engine, *arrays: Array) -> Sequence[Array]:
        return self.view(*arrays)


class Glue(Layer):
    """A layer with one result that NumPy computes.

    Glue may move, select, compare or convert elements, and compute shapes, indices, integers and
    booleans. It may do floating-point arithmetic only where there is no operation to lower it to,
    as for a running sum, a product along an axis, or `Arithmetic` that becomes no post-op.
    """

    @abstractmethod
    def result(self, *args: Any, **kwargs: Any) -> TensorSpec:
        """The spec of the result, given the specs of the inputs."""

    @abstractmethod
    def compute(self, *args: Any, **kwargs: Any) -> object:
        """Write the result for the input arrays to the keyword `out`."""

    def infer(self, *inputs: TensorSpec) -> Specs:
        return [self.result(*inputs)]

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        return Bound(self._run, "NumPy", inputs, is_portable=not is_symbolic(self))

    def _run(self, *arrays: Array) -> None:
        self.compute(*arrays[:-1], out=arrays[-1])


class Composite(Layer):
    """A layer that is written in terms of others."""

    @abstractmethod
    def expand(self, *args: Any, **kwargs: Any) -> Any:
        """Build the layer from `apply` and the inputs, and return one result or a tuple of them.

        Only `shape`, `ndim` and `dtype` may be read from an input or from what `apply` gives.
        """

    def infer(self, *inputs: TensorSpec) -> Specs:
        def apply(layer: Layer, *values: Any) -> Any:
            return bundled(layer.infer(*(TensorSpec(v.shape, v.dtype) for v in values)))

        return as_results(self.expand(apply, *inputs))

    def evaluate(self, engine: Engine, *arrays: Array) -> Sequence[Array]:
        def apply(layer: Layer, *values: Array) -> Any:
            return bundled(layer.evaluate(engine, *values))

        return as_results(self.expand(apply, *arrays))


def bundled(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def as_results(results: Any) -> Sequence[Any]:
    return results if type(results) is tuple else [results]


def stand_in(spec: TensorSpec) -> Array:
    """An array of the spec's shape and type that takes no memory."""
    return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)


def like(model: TensorSpec, shape: Sequence[int], dtype: Any = None) -> TensorSpec:
    """A dense spec that keeps the model's memory order where it has the model's rank."""
    order = model.order if len(shape) == model.ndim else "C"
    return TensorSpec(shape, model.dtype if dtype is None else dtype, order)


def resized(shape: Shape, axis: int, *sizes: int) -> Shape:
    """The shape with these sizes in place of that of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def as_axis(axis: Any, rank: int) -> int:
    number = integer("an axis", axis)
    if not -rank <= number < rank:
        raise ShapeError(f"there is no axis {number} among {rank}")
    return number % rank


def as_axes(axes: Any, rank: int) -> Shape:
    found = tuple(as_axis(axis, rank) for axis in as_tuple(axes))
    if len(set(found)) != len(found):
        raise ArgumentError(f"axes {axes} name one of {rank} axes twice")
    return found


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def as_scalar(name: str, value: Any) -> Any:
    """A number, which exporters also write as a list of one."""
    while isinstance(value, tuple):
        if len(value) != 1:
            raise ArgumentError(f"{name} must be a single number, got {show(value)}")
        value = value[0]
    return value


def _plain(value: Any, depth: int = _DEEPEST_PARAMETER) -> Any:
    """A parameter as numbers, text and tuples, so that it can be compared and saved."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range) and depth:
        return tuple(_plain(item, depth - 1) for item in value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ArgumentError(f"a layer's parameters are numbers, text and short lists: {show(value)}")


def _is_step(value: Any) -> bool:
    return isinstance(value, tuple) and tuple(map(type, value)) == (str, tuple)


def _differs(value: Any, default: Any) -> bool:
    return bool(sizes_in(value) or value != default)


def _brief(name: str, value: Any) -> str:
    if name == "post_ops":
        return "+".join(kind for kind, _ in value)
    return f"{value:g}" if type(value) is float else show(value).replace(" ", "")
