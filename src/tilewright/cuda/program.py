"""Programs: the launches of one primitive, in order, with their arguments and their scratch.

A kernel is `emit(k, *arguments)`, and says what one thread does. `language.arguments` says which
arguments are compiled in.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Concatenate, NamedTuple, ParamSpec

import numpy as np

from tilewright.cuda.device import Code, Device
from tilewright.cuda.divisors import Divisor, PackedDivisor
from tilewright.cuda.driver import MOST_BLOCKS, MOST_PARAMETER_BYTES
from tilewright.cuda.views import View
from tilewright.errors import UnsupportedError
from tilewright.kernels.views import changed_in
from tilewright.language.arguments import Address, Hole, Leaf, fill, split
from tilewright.language.gpu import GpuKernel
from tilewright.language.module import F64, I32, I64, DType
from tilewright.lazy import lazy
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.kernel_calls import KernelCall, address_of, as_word

Arguments = ParamSpec("Arguments")

# Below this, indices and their sums fit in 32 bits, which a GPU computes with much faster.
NARROW_REACH = 1 << 30
_WORD = 8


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
    """The launches that a candidate builds for arrays that lie in one way."""

    def __init__(self, device: Device, arrays: Mapping[str, Placed], rounding: str) -> None:
        self.device, self.steps = device, list[Step]()
        self.specs = {name: array.spec for name, array in arrays.items()}
        self._arrays, self._rounding = arrays, rounding
        self.in_place: tuple[str, ...] = ()  # as for `Routine`
        self._scratch: list[int] = []
        self._reach = max(max(spec.span, spec.size) for spec in self.specs.values())

    def view(self, name: str) -> View:
        """One of the arrays, along its own axes."""
        spec, is_aligned = self._arrays[name]
        address = address_of(list(self._arrays).index(name), spec, self._rounding)
        return View(address, spec.steps, is_aligned=is_aligned)

    def scratch(self, spec: TensorSpec) -> View:
        """An uninitialised dense array that lasts for one call."""
        self.reaches(spec.size)
        self._scratch.append(spec.nbytes)
        return View(Address(len(self._arrays) + len(self._scratch) - 1, spec.dtype), spec.steps)

    def reaches(self, *numbers: int) -> None:
        """Declare how large the kernels' integers get, where that is more than an array's size."""
        self._reach = max(self._reach, *map(abs, numbers))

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
        return sum(self._scratch)

    @property
    def index_type(self) -> DType:
        integers = (leaf for step in self.steps for leaf in step.leaves if isinstance(leaf, int))
        fits = self._reach < NARROW_REACH and all(-(2**31) <= n < 2**31 for n in integers)
        return I32 if fits else I64

    @lazy
    def code(self) -> list[Code]:
        index_type = self.index_type
        return [step.load(self.device, index_type) for step in self.steps]

    def run(self, addresses: Sequence[int]) -> None:
        """Start the kernels on the arrays at these addresses, and return before they end."""
        code, driver, (constants, regions) = self.code, self.device.driver, self._parameters
        with driver.current():
            scratch = [self.device.pool.take(size) for size in self._scratch]
            starts = np.array([*addresses, *(block.address for block in scratch), 0], np.int64)
            words = constants + starts[regions]
            first = words.ctypes.data
            pointers = np.arange(first, first + words.nbytes, _WORD, dtype=np.int64)
            parameters = pointers.ctypes.data
            for step, kernel in zip(self.steps, code, strict=True):
                driver.launch(kernel.handle, step.blocks, step.threads, parameters)
                parameters += len(step.leaves) * _WORD

    @lazy
    def _parameters(self) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
        """A word for each parameter, and the region whose address is to be added to it, or -1.

        A 32-bit parameter is the low half of its word, which comes first on every CUDA host.
        """
        pairs = [_encoded(leaf) for step in self.steps for leaf in step.leaves]
        return np.array(pairs, np.int64).reshape(-1, 2).T.copy()


def _encoded(leaf: Leaf) -> tuple[int, int]:
    if isinstance(leaf, Address):
        return leaf.offset, leaf.region
    # An offset into far padding may wrap around, since no thread reads there.
    return (as_word(leaf) + 2**63) % 2**64 - 2**63, -1
