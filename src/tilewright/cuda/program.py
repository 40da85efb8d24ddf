"""Programs: the launches of one primitive, in order, with their arguments and their scratch.

A kernel is `emit(k, *arguments)`, and says what one thread does. `language.arguments` says which
arguments are compiled in.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Concatenate, NamedTuple, ParamSpec

import numpy as np

from tilewright.cuda.arrays import upload
from tilewright.cuda.device import Code, Device
from tilewright.cuda.divisors import Divisor, PackedDivisor
from tilewright.cuda.driver import MOST_BLOCKS, MOST_PARAMETER_BYTES, Launch
from tilewright.cuda.views import View
from tilewright.errors import UnsupportedError
from tilewright.kernels.views import changed_in
from tilewright.language.arguments import Address, Hole, Leaf, fill, split
from tilewright.language.gpu import GpuKernel
from tilewright.language.module import BYTE, F64, I32, I64, DType
from tilewright.lazy import lazy
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec, spec_of
from tilewright.runtime.kernel_calls import KernelCall, address_of, as_word

Arguments = ParamSpec("Arguments")

# Below this, indices and their sums fit in 32 bits, which a GPU computes with much faster.
NARROW_REACH = 1 << 30
_WORD = 8
_LINE_BYTES = 128


class Placed(NamedTuple):
    """An array as a call brings it."""

    spec: TensorSpec
    is_aligned: bool = True  # whether its first element could start a vector


@dataclass(frozen=True, eq=False)
class Step(KernelCall):
    blocks: int
    threads: int

    def trace(self, index_type: DType) -> GpuKernel:
        k = GpuKernel(self.threads, index_type)
        holes = [
            Hole(leaf.dtype, is_pointer=True)
            if isinstance(leaf, Address)
            else Hole(index_type if isinstance(leaf, int) else F64)
            for leaf in self.leaves
        ]
        with k.entry(holes) as parameters:
            supply = iter(parameters)
            tree = fill(self.skeleton, lambda hole: next(supply))
            arguments, keywords = changed_in(tree, PackedDivisor.unpacked, PackedDivisor)
            self.emit(k, *arguments, **dict(keywords))
        return k

    def load(self, device: Device, index_type: DType) -> Code:
        settings = (self.skeleton, self.threads, index_type.str)
        return device.load(self.name, settings, partial(self.trace, index_type))


class Program:
    """The launches that a candidate builds for arrays that lie in one way.

    Its regions of memory are its arrays, and then its scratch and its tables.
    """

    def __init__(self, device: Device, arrays: Mapping[str, Placed], rounding: str) -> None:
        self.device, self.steps = device, list[Step]()
        self.specs = {name: array.spec for name, array in arrays.items()}
        self.in_place: tuple[str, ...] = ()  # as for `Routine`
        self._views = {
            name: View(address_of(region, spec, rounding), spec.steps, is_aligned=is_aligned)
            for region, (name, (spec, is_aligned)) in enumerate(arrays.items())
        }
        self._scratch_start, self._table_start = Address(len(arrays), BYTE), len(arrays) + 1
        self._scratch = [0]  # where the bytes in use have ended so far
        self._tables: list[Array] = []
        self._reaches = [max(spec.span, spec.size) for spec in self.specs.values()]
        self._lock = threading.Lock()

    def view(self, name: str) -> View:
        """One of the arrays, along its own axes."""
        return self._views[name]

    def part(self, arrays: Mapping[str, tuple[TensorSpec, View]]) -> Program:
        """The same program, as an operation within its own sees it."""
        part = copy(self)
        part.specs = {name: spec for name, (spec, _) in arrays.items()}
        part._views = {name: view for name, (_, view) in arrays.items()}
        return part

    def scratch(self, spec: TensorSpec) -> View:
        """An uninitialised dense array that lasts for one call."""
        self.reaches(spec.size)
        start = self._scratch[-1] + -self._scratch[-1] % _LINE_BYTES
        self._scratch.append(start + spec.nbytes)
        return View((self._scratch_start + start).cast(spec.dtype), spec.steps)

    @contextmanager
    def passing_scratch(self) -> Iterator[None]:
        """Let later launches have the scratch that is taken within."""
        end = self._scratch[-1]
        yield
        self._scratch.append(end)

    def table(self, numbers: Array) -> View:
        """A vector of constants."""
        self.reaches(numbers.size)
        self._tables.append(np.ascontiguousarray(numbers))
        return View(Address(self._table_start + len(self._tables) - 1, numbers.dtype), (1,))

    def reaches(self, *numbers: int) -> None:
        """Declare how large the kernels' integers get, where that is more than an array's size."""
        self._reaches += map(abs, numbers)

    def step(
        self,
        emit: Callable[Concatenate[GpuKernel, Arguments], None],
        blocks: int,
        threads: int,
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> None:
        leaves: list[Leaf] = []
        tree = changed_in((arguments, tuple(keywords.items())), Divisor.packed, Divisor)
        skeleton = split(tree, leaves)
        if blocks > MOST_BLOCKS or len(leaves) * _WORD > MOST_PARAMETER_BYTES:
            raise UnsupportedError(
                f"a kernel of {blocks:,} blocks and {len(leaves)} parameters is over CUDA's limits "
                f"of {MOST_BLOCKS:,} and {MOST_PARAMETER_BYTES // _WORD}"
            )
        self.reaches(blocks * threads)
        self.steps.append(Step(emit, skeleton, leaves, blocks, threads))

    @property
    def scratch_bytes(self) -> int:
        return max(self._scratch)

    @property
    def index_type(self) -> DType:
        integers = (leaf for step in self.steps for leaf in step.leaves if isinstance(leaf, int))
        fits = max(self._reaches) < NARROW_REACH and all(-(2**31) <= n < 2**31 for n in integers)
        return I32 if fits else I64

    @lazy
    def code(self) -> list[Code]:
        index_type = self.index_type
        return [step.load(self.device, index_type) for step in self.steps]

    def run(self, addresses: Sequence[int]) -> None:
        """Start the kernels on the arrays at these addresses, and return before they end."""
        device, size = self.device, self.scratch_bytes
        scratch = device.pool.take(size) if size else None
        with device.driver:
            self.launch([*addresses, scratch.address if scratch else 0], device.driver.launch)

    def launch(self, addresses: Sequence[int], start: Callable[[Launch], object]) -> None:
        """Hand on each launch, given the addresses of the arrays and of the scratch.

        Its parameters last only until `start` returns.
        """
        words, holes, launches, _ = self._parameters
        with self._lock:
            for position, region, offset in holes:
                words[position] = addresses[region] + offset
            for launch in launches:
                start(launch)

    @lazy
    def _parameters(self) -> _Parameters:
        tables = [upload(self.device, table, spec_of("a table", table)) for table in self._tables]
        leaves = [leaf for step in self.steps for leaf in step.leaves]
        words, holes = (ctypes.c_int64 * len(leaves))(), []
        for position, leaf in enumerate(leaves):
            if not isinstance(leaf, Address):
                words[position] = as_word(leaf)  # it wraps only in far padding, which none reads
            elif leaf.region < self._table_start:
                holes.append((position, leaf.region, leaf.offset))
            else:
                words[position] = tables[leaf.region - self._table_start]._address + leaf.offset
        # A 32-bit parameter is the low half of its word, which comes first on every CUDA host.
        pointers = ctypes.addressof(words) + _WORD * np.arange(len(leaves), dtype=np.int64)
        firsts = accumulate(
            (len(s.leaves) * _WORD for s in self.steps), initial=pointers.ctypes.data
        )
        launches = [
            Launch(code.handle, step.blocks, step.threads, first)
            for step, code, first in zip(self.steps, self.code, firsts, strict=False)
        ]
        return _Parameters(words, holes, launches, (pointers, tables))


class _Parameters(NamedTuple):
    words: Any
    holes: Sequence[tuple[int, int, int]]  # a word that is an address: its region and its offset
    launches: Sequence[Launch]
    kept: object  # what the addresses in the others point at
