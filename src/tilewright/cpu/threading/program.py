"""Programs: the kernels of one primitive, in order, with their arguments and their memory.

A kernel is `emit(k, box, *arguments)`. One step runs it once for each box of a grid, on any thread,
and ends before the next step starts. `language.arguments` says which arguments are compiled in.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count
from typing import Any, Concatenate, ParamSpec

import numpy as np
from numpy.typing import ArrayLike

from tilewright.cpu.threading.launcher import RECORD_BYTES, Header
from tilewright.cpu.threading.launcher import Step as StepRecord
from tilewright.cpu.threading.pool import pool
from tilewright.kernels.grids import Box, Grid
from tilewright.language import compiler
from tilewright.language.arguments import Address, Hole, Leaf, fill, split
from tilewright.language.kernel import Kernel
from tilewright.language.linker import Code
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE, I64, DType
from tilewright.language.target import Target
from tilewright.language.values import Value, maximum
from tilewright.lazy import lazy
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.runtime import scratch
from tilewright.runtime.arrays import CACHE_LINE, aligned_bytes
from tilewright.runtime.kernel_calls import KernelCall, address_of, as_word
from tilewright.runtime.routine import Prepared, Routine

Arguments = ParamSpec("Arguments")

# The launcher's slots. The operation's arrays follow these; a thread's own scratch has no slot.
_LOCAL, _PROGRAM, _SCRATCH, _FIRST_ARRAY = -1, 0, 1, 2
_PACKED = "packed"


@dataclass(frozen=True)
class Step(KernelCall):
    tasks: int

    def trace(self, k: Kernel, symbol: str = "kernel") -> None:
        with k.function(symbol, 4) as (words_at, slots_at, task, local):
            words, slots, position = Pointer.at(words_at, I64), Pointer.at(slots_at, I64), count()

            def supply(hole: Hole) -> Value | Pointer:
                if not hole.is_pointer:
                    return words.cast(hole.dtype).invariant(next(position))
                slot, offset = words[next(position)], words[next(position)]
                start = Pointer.at(slots[maximum(slot, 0)], BYTE)
                return (start.unless(slot < 0, Pointer.at(local, BYTE)) + offset).cast(hole.dtype)

            grid, arguments, keywords = fill(self.skeleton, supply)
            self.emit(k, grid.box(task) if grid else task, *arguments, **dict(keywords))

    def load(self, target: Target) -> Code:
        return compiler.load(self.name, self.skeleton, target, self.trace, ["kernel"])


class Program(Routine):
    """Built by a candidate, then run any number of times."""

    def __init__(self, operation: Operation, target: Target) -> None:
        self.target = target
        self.steps: list[Step] = []
        self.packing_steps: list[Step] = []
        self._specs = {**operation.inputs, **operation.outputs}
        self._operation = operation
        self._tables: list[Array] = []
        self._sizes = {_SCRATCH: RECORD_BYTES, _LOCAL: 0}
        self._packed_bytes = self._packed_position = 0

    def array(self, name: str) -> Address:
        """The first element of one of the operation's inputs or outputs, with its quantizer."""
        slot = _FIRST_ARRAY + list(self._specs).index(name)
        return address_of(slot, self._specs[name], self._operation.rounding)

    def argument(self, position: int, dtype: DType) -> Address:
        """An array by its place in the call, for a routine that passes arrays of its own."""
        return Address(_FIRST_ARRAY + position, dtype)

    def shared(self, dtype: DType, elements: int) -> Address:
        """Uninitialised scratch that all tasks see."""
        return self._reserve(_SCRATCH, dtype, elements)

    def local(self, dtype: DType, elements: int) -> Address:
        """Uninitialised scratch that each thread has a copy of."""
        return self._reserve(_LOCAL, dtype, elements)

    def table(self, integers: ArrayLike) -> Address:
        """Constant int64 data."""
        offset = sum(table.nbytes for table in self._tables)
        self._tables.append(np.asarray(integers, np.int64).ravel())
        return Address(_PROGRAM, I64, offset)

    def constants(self, numbers: ArrayLike, dtype: DType) -> Address:
        """Constant data of any type."""
        data = np.asarray(numbers, dtype).tobytes()
        return self.table(np.frombuffer(data + bytes(-len(data) % I64.itemsize), I64)).cast(dtype)

    def step(
        self,
        emit: Callable[Concatenate[Kernel, Box, Arguments], None],
        grid: Grid,
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> None:
        """Add a kernel, with one task for each box of the grid."""
        leaves: list[Leaf] = []
        skeleton = split((grid, arguments, tuple(keywords.items())), leaves)
        self.steps.append(Step(emit, skeleton, leaves, grid.boxes))

    def numbered_step(
        self,
        emit: Callable[Concatenate[Kernel, Value, Arguments], None],
        tasks: int,
        /,
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> None:
        leaves: list[Leaf] = []
        skeleton = split((None, arguments, tuple(keywords.items())), leaves)
        self.steps.append(Step(emit, skeleton, leaves, tasks))

    @contextmanager
    def packing(self, name: str, dtype: DType, elements: int) -> Iterator[Address]:
        """The steps added in this block turn one input into the buffer that it yields.

        They run once if the input is prepared, and else first in each call. The other steps must
        read the buffer and not the input.
        """
        self.prepares, self._packed_position = (name,), list(self._specs).index(name)
        self._packed_bytes = _whole_lines(elements * dtype.itemsize)
        others, self.steps = self.steps, self.packing_steps
        yield Address(_PACKED, dtype)
        self.steps = others

    @property
    def scratch_bytes(self) -> int:
        return self._shared_bytes + self._packed_bytes + pool.threads * self._local_bytes

    def load(self) -> None:
        pool.start()
        _ = self._code

    def prepare(self, name: str, prepared: Prepared) -> None:
        prepared._form(self._packing_key, self._pack)

    def run(self, *arrays: Any) -> None:
        position = self._packed_position
        if self.prepares and type(arrays[position]) is Prepared:
            given = list(arrays)
            given[position] = arrays[position]._form(self._packing_key, self._pack)
            self._for_packed(*given)
        else:
            self._for_plain(*arrays)

    def bind(self, scratch: Array, *arrays: Any) -> Callable[[], object]:
        position, given = self._packed_position, list(arrays)
        if self.prepares and type(arrays[position]) is Prepared:
            given[position] = arrays[position]._form(self._packing_key, self._pack)
            return partial(pool.launch, self._packed_words.tobytes(), scratch, *given)
        return partial(pool.launch, self._plain_words.tobytes(), scratch, *given)

    def encode(self, addresses: Sequence[int]) -> Array:
        """The words of a plain call, given where the code of each step is, packing steps first."""
        steps = list(zip((*self.packing_steps, *self.steps), addresses, strict=True))
        shared = self._shared_bytes
        return self._encode(steps, (_SCRATCH, shared), shared + self._packed_bytes)

    @lazy
    def _code(self) -> list[Code]:
        """Loaded only once, since the launchers hold its addresses."""
        return [step.load(self.target) for step in (*self.packing_steps, *self.steps)]

    @lazy
    def _for_plain(self) -> Callable[..., None]:
        return _launcher(self._plain_words)

    @lazy
    def _for_packed(self) -> Callable[..., None]:
        return _launcher(self._packed_words)

    @lazy
    def _plain_words(self) -> Array:
        return self.encode([code["kernel"] for code in self._code])

    @lazy
    def _packed_words(self) -> Array:
        return self._part(self.steps, self._code[len(self.packing_steps) :], self._packed_position)

    @lazy
    def _packing_key(self) -> str:
        """Equal for programs that pack alike, so that they share a prepared form."""
        steps = [(s.emit.__qualname__, s.skeleton, s.leaves) for s in self.packing_steps]
        leaves = (leaf for step in self.packing_steps for leaf in step.leaves)
        read = {a.offset for a in leaves if isinstance(a, Address) and a.region == _PROGRAM}
        starts = accumulate((table.nbytes for table in self._tables), initial=0)
        tables = [t.tobytes() for t, at in zip(self._tables, starts, strict=False) if at in read]
        return repr((steps, tables, self.target.isa))

    def _pack(self, array: Array) -> Array:
        packed, position = aligned_bytes(self._packed_bytes), self._packed_position
        launch = _launcher(self._part(self.packing_steps, self._code, position + 1))
        launch(*[array] * (position + 1), packed)
        return packed

    def _part(self, steps: Sequence[Step], code: Sequence[Code], packed_position: int) -> Array:
        """Some of the steps, with the packed buffer passed among the arrays."""
        located = [(step, loaded["kernel"]) for step, loaded in zip(steps, code, strict=False)]
        packed = (_FIRST_ARRAY + packed_position, 0)
        return self._encode(located, packed, self._shared_bytes)

    def _encode(
        self, steps: Sequence[tuple[Step, int]], packed: tuple[int, int], shared_bytes: int
    ) -> Array:
        """The header, the steps, the tables, then each step's arguments."""
        tables_at = len(Header) + len(steps) * len(StepRecord)
        arguments_at = tables_at + sum(len(table) for table in self._tables)
        moved: Mapping[Hashable, tuple[int, int]] = {_PACKED: packed, _PROGRAM: (0, 8 * tables_at)}
        head, words = [len(steps), shared_bytes, self._local_bytes], list[int]()
        for step, address in steps:
            head += address, step.tasks, arguments_at + len(words)
            for leaf in step.leaves:
                if isinstance(leaf, Address):
                    slot, start = moved.get(leaf.region) or (leaf.region, 0)
                    words += slot, start + leaf.offset
                else:
                    words.append(as_word(leaf))
        return np.concatenate([np.array(head, np.int64), *self._tables, np.array(words, np.int64)])

    @property
    def _shared_bytes(self) -> int:
        return self._sizes[_SCRATCH]

    @property
    def _local_bytes(self) -> int:
        return RECORD_BYTES + self._sizes[_LOCAL]

    def _reserve(self, region: int, dtype: DType, elements: int) -> Address:
        address = Address(region, dtype, self._sizes[region])
        self._sizes[region] += _whole_lines(elements * dtype.itemsize)
        return address


def _launcher(words: Array) -> Callable[..., None]:
    shared, local = int(words[Header.SHARED_BYTES]), int(words[Header.LOCAL_BYTES])
    program = words.tobytes()

    def launch(*arrays: Array) -> None:
        block = scratch.borrow(shared + pool.threads * local)
        pool.launch(program, block, *arrays)
        scratch.give_back(block)

    return launch


def _whole_lines(size: int) -> int:
    return size + -size % CACHE_LINE
