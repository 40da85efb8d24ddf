"""The two passes that reductions and normalizations are made of, and what engines do for them.

A statistic reduces the elements of each result. A broadcast takes something of each result back to
its elements. Both are named tuples of views and numbers, which hold the arithmetic and no loops.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

from tilewright.kernels.axes import by_stride
from tilewright.kernels.epilogue import Epilogue, epilogue_of
from tilewright.kernels.reducers import Item, Reducer, State
from tilewright.kernels.views import AnyView
from tilewright.language.kernel import Kernel
from tilewright.language.module import F64, DType
from tilewright.language.values import Value
from tilewright.operations.post_ops import operands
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

    `follow` starts a sweep. Its passes are any number of `reduce`, and then perhaps a `broadcast`.
    """

    float_type = F64  # in which floats are summed
    least_itemsize = 1  # of a state's field, in bytes
    is_sequential = True  # whether a statistic sees each element just once, in rising position

    def __init__(self, operation: Reduction, specs: Mapping[str, TensorSpec]) -> None:
        self.operation, self.specs = operation, dict(specs)
        self.strides = {name: operation._along(name, spec) for name, spec in specs.items()}
        self.operands = list(operands(operation.post_ops))  # the names of the post-ops' arrays
        self.leader = next(iter(specs))  # temporaries and blocks follow its memory order
        self._temporaries: dict[str, Shape] = {}

    def temporary(self, name: str, dtype: DType, axes: Collection[int]) -> None:
        """Add an array that has these axes of x, to hand numbers from one sweep to another."""
        shape = tuple(n if a in axes else 1 for a, n in enumerate(self.operation.x_shape))
        order = by_stride(self.strides[self.leader], range(len(shape)))
        self._add_temporary(name, TensorSpec(shape, dtype, order))

    def _add_temporary(self, name: str, spec: TensorSpec) -> None:
        self.specs[name], self.strides[name], self._temporaries[name] = spec, spec.steps, spec.shape
        self._allocate(name, spec)

    def follow(
        self,
        swept: Sequence[str],
        state: DType,
        *,
        axes: Sequence[int] | None = None,
        beside: Sequence[str] | None = None,
        in_c_order: bool = False,
        rereads: bool = False,
    ) -> None:
        """Start a sweep over the elements of the first array, in its memory order.

        Args:
            swept: The arrays that the formulas use at elements.
            state: The widest type that the formulas compute with.
            axes: The axes to reduce, if not the operation's.
            beside: The arrays that the formulas use at results, if not all the others.
            in_c_order: Whether positions count in C order, and not in the memory order.
            rereads: Whether narrow tiles are worth it, so that later passes find theirs cached.
        """
        self.swept, self.axes = list(swept), self.operation.axes if axes is None else tuple(axes)
        self.shape = self._temporaries.get(swept[0], self.operation.x_shape)
        self.count = math.prod(self.shape[axis] for axis in self.axes)  # elements in each result
        self.in_c_order = in_c_order
        counted = self.axes if in_c_order else by_stride(self.strides[swept[0]], self.axes)
        self.position_strides = dense_strides(self.shape, counted)
        self._start([*swept, *(self.specs if beside is None else beside)], state, rereads)

    @contextmanager
    def in_blocks(self, axes: Collection[int]) -> Iterator[None]:
        """Let the sweeps within share tasks, each of which has a range of these axes.

        No later sweep within may need results that are reduced along one of them.
        """
        yield

    def epilogue(self) -> Epilogue:
        """The operation's post-ops, for vectors of elements."""
        return epilogue_of(self.operation, self.elements)

    def stash(self, dtype: DType) -> AnyView | None:
        """Room for one number for each element, from one pass to the next, if that is cheap."""
        return None

    def tallies(self, names: Sequence[str], dtype: DType) -> Sequence[AnyView] | None:
        """Sums along the kept axes that a pass adds its elements to, if the engine can do that.

        Each task has its own, which start as zeros. They are temporaries of these names, with an
        index along a kept axis for each task.
        """
        return None

    @abstractmethod
    def _allocate(self, name: str, spec: TensorSpec) -> None:
        """Make room for a temporary."""

    @abstractmethod
    def _start(self, names: Sequence[str], state: DType, rereads: bool) -> None:
        """Plan the sweep that `follow` has described, over all these arrays."""

    @abstractmethod
    def elements(self, name: str) -> AnyView:
        """An array that has a number for each element, or is broadcast to them."""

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
    def reduce(
        self, statistic: Statistic, block: Reducer | None = None, costly: Sequence[DType] = ()
    ) -> None:
        """Add a statistic's pass. `block` is its reducer in a narrower type, for a few terms.

        `costly` lists the types of its parameters, if those take much longer than an element.
        """

    @abstractmethod
    def broadcast(self, formula: Broadcast, costly: Sequence[DType] = ()) -> None:
        """Add a broadcast's pass, which may read what the statistic wrote."""
