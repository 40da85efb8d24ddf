"""The two passes that reductions and normalizations are made of, and what engines do for them.

A statistic reduces the elements of each result. A broadcast takes something of each result back to
its elements. Both are named tuples of views and numbers, which hold the arithmetic and no loops.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.reducers import Item, Reducer, State
from tilewright.kernels.views import AnyView
from tilewright.language.kernel import Kernel
from tilewright.language.module import F64, DType
from tilewright.language.values import Value
from tilewright.operations.reduction import Reduction
from tilewright.operations.specs import Shape, TensorSpec, dense_strides

Parameters: TypeAlias = Sequence[Value]
AnyIota: TypeAlias = Any  # an engine's numbering of the elements of each result


class Cursor(Protocol):
    """A vector of elements or of results, in all the views at once."""

    @property
    def k(self) -> Kernel: ...

    def read(self, view: AnyView, dtype: DType | None = None) -> Value:
        """The numbers that the elements stand for, or without a type the elements themselves."""

    def write(self, view: AnyView, value: Value) -> None: ...

    def position(self, iota: AnyIota) -> Value:
        """The position of each lane's element among the elements of its result."""

    def first_position(self, iota: AnyIota) -> Value:
        """At results, the position of the first element that this task or thread has of them."""


class Formula(Protocol):
    def parameters(self, results: Cursor) -> Parameters:
        """What the arithmetic on each element needs to know about its result."""


class Statistic(Formula, Protocol):
    @property
    def reducer(self) -> Reducer: ...

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        """What the reducer takes in for these elements."""

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        """Write the results, given the state of all their elements."""


class Broadcast(Formula, Protocol):
    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        """Write the elements."""


class Planner(ABC):
    """An engine's part: it makes the views for the formulas, and the loops around them.

    Call `follow` first. Then `reduce`, `broadcast`, or both in that order.
    """

    float_type = F64  # in which floats are summed
    least_itemsize = 1  # of a state's field, in bytes
    is_sequential = True  # whether a statistic sees each element just once, in rising position

    def __init__(self, operation: Reduction, specs: Mapping[str, TensorSpec]) -> None:
        self.operation, self.specs = operation, specs

    def follow(self, swept: Sequence[str], state: DType, in_c_order: bool = False) -> None:
        """Name the arrays that have all the elements. Loops follow the first one's memory order.

        `state` is the widest type that the formulas compute with. Positions count in that memory
        order too, unless `in_c_order`.
        """
        self.swept, axes = list(swept), self.operation.axes
        counted = axes if in_c_order else [a for a in self.specs[swept[0]].order if a in axes]
        self.position_strides = dense_strides(self.operation.x_shape, counted)

    @abstractmethod
    def elements(self, name: str) -> AnyView:
        """An array that has the shape of x."""

    @abstractmethod
    def results(self, name: str) -> AnyView:
        """An array with one number for each result."""

    @abstractmethod
    def scratch(self, dtype: DType) -> AnyView:
        """Room for one number for each result."""

    @abstractmethod
    def sample(self, name: str, position: int) -> AnyView:
        """One of the elements of each result, as an array of results."""

    @abstractmethod
    def positions(self, dtype: DType) -> AnyIota:
        """The numbering that `Cursor.position` takes."""

    @abstractmethod
    def epilogue(self) -> Epilogue:
        """The operation's post-ops, for vectors of elements."""

    @abstractmethod
    def reduce(
        self, statistic: Statistic, block: Reducer | None = None, costly: Sequence[DType] = ()
    ) -> None:
        """Add a statistic's pass. `block` is its reducer in a narrower type, for a few terms.

        `costly` lists the types of its parameters, if those take much longer than an element.
        """

    @abstractmethod
    def broadcast(self, formula: Broadcast, costly: Sequence[DType] = ()) -> None:
        """Add a broadcast's pass, which may read what the statistic wrote."""

    def along_x(self, spec: TensorSpec) -> Shape:
        """An array's strides along the axes of x. One of lower rank has only the kept axes."""
        rank = len(self.operation.x_shape)
        axes = range(rank) if spec.ndim == rank else self.operation.kept
        strides = dict(zip(axes, spec.steps, strict=False))
        return tuple(strides.get(axis, 0) for axis in range(rank))
