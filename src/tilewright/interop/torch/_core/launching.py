"""Runs an operator's kernels on tensors of known forms, on PyTorch's threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewright import errors
from tilewright.cpu.threading.pool import OpenMP, pool
from tilewright.cpu.threading.program import Program
from tilewright.interop.torch._core.fills import recording
from tilewright.interop.torch._core.memory import recycler
from tilewright.interop.torch._core.tensors import (
    ShapeError,
    array_over,
    memory_at,
    spec_of,
    without_memory,
)
from tilewright.lazy import lazy
from tilewright.planning.lookup import CPU

Result = TypeVar("Result")


class Launch:
    """An operator's function on tensors of the same forms as those among some arguments.

    Making one checks the arguments. Its first run compiles the kernels.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        given = [without_memory(a) if isinstance(a, Tensor) else a for a in arguments]
        with recording() as fills:
            self.results = function(*given)
        (fill,) = fills
        results = [self.results] if isinstance(self.results, Tensor) else self.results
        self._allocators = list(map(recycler.allocator, results))
        self._layer = fill.layer()
        self._specs = list(map(spec_of, fill.inputs.values())), list(map(spec_of, fill.outputs))
        # An operation may be given a view, such as a transpose, that starts where its tensor does.
        owners = [a.untyped_storage() for a in (*given, *results) if isinstance(a, Tensor)]
        self._views = [*fill.inputs.values(), *fill.outputs]
        self._owners = [owners.index(view.untyped_storage()) for view in self._views]
        try:
            self.operation = self._layer.operation(*self._specs[0], out=tuple(self._specs[1]))
        except errors.ShapeError as error:
            raise ShapeError(*error.args) from None

    def run(self, tensors: Sequence[Tensor], out: Sequence[Tensor]) -> Sequence[Tensor]:
        """The results from the tensors among the arguments: new ones, unless `out` has them."""
        results = out or [new() for new in self._allocators]
        run, takes_addresses = self._kernel
        owners = (*tensors, *results)
        if takes_addresses:
            arrays = [memory_at(owners[i].data_ptr()) for i in self._owners]
        else:
            pairs = zip(self._views, self._owners, strict=True)
            arrays = [array_over(view, owners[i].data_ptr()) for view, i in pairs]
        on_pytorch_threads(run, *arrays)
        return results

    @lazy
    def _kernel(self) -> tuple[Callable[..., object], bool]:
        bound = self._layer.bind(CPU, *self._specs, ())
        return bound.run, type(bound.routine) is Program


def on_pytorch_threads(function: Callable[..., Result], *arguments: Any) -> Result:
    if CPU.target is None:
        return function(*arguments)
    return pool.run_as_guest(_openmp(), torch.get_num_threads(), function, *arguments)


@cache
def _openmp() -> OpenMP:
    """The OpenMP runtime that PyTorch's calls reach. One that is preloaded comes before its own."""
    if torch.backends.openmp.is_available():
        for path in (None, torch._C.__file__):
            with suppress(AttributeError, OSError, TypeError):  # Windows has neither
                return OpenMP.of(ctypes.CDLL(path))
    return OpenMP()
