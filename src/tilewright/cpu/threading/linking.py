"""Native calls: any number of encoded programs, run one after another by one launch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from tilewright.cpu.threading.launcher import RECORD_BYTES, Header
from tilewright.cpu.threading.pool import pool
from tilewright.kernels.grids import round_up
from tilewright.runtime import scratch
from tilewright.runtime.steps import Call, Crossing, Step, Tensor

# Python handles Ctrl-C only between calls, so a call ends once its programs have had this many
# bytes of arrays. In a convolutional network that is some tenths of a second on one core.
_MOST_BYTES_IN_A_CALL = 1 << 29


class Linkable(NamedTuple):
    """The work of a step that is a program."""

    program: Tensor  # whose array is the encoded program
    array_bytes: int


def bulk(array_bytes: int) -> int:
    """A number that is equal for programs that take about the same share of a call."""
    return (16 * array_bytes // _MOST_BYTES_IN_A_CALL).bit_length()


def link(steps: Iterable[Step], crossing: Crossing) -> Iterator[Call]:
    """The native calls that run consecutive programs."""
    programs, tensors, array_bytes = dict[Tensor, int](), list[Tensor](), 0
    for step in steps:
        if array_bytes > _MOST_BYTES_IN_A_CALL:
            yield Call(native_call(programs.values()), tensors)
            programs, tensors, array_bytes = {}, [], 0
        programs[step.work.program] = len(tensors)
        tensors += step.work.program, *step.tensors
        array_bytes += step.work.array_bytes
    yield Call(native_call(programs.values()), tensors)


def native_call(positions: Collection[int] = (0,)) -> Callable[..., None]:
    """A function that runs programs in order. It takes each one, followed by its arrays.

    Each program that it is given must be at one of the `positions`, if at others too.
    """
    pick, known = itemgetter(0, *positions), (None, 0, 0)

    def launch(*buffers: Any) -> None:
        nonlocal known
        programs, shared, local = known
        if programs != (given := pick(buffers)):
            _, shared, local = known = given, *scratch_sizes(given, len(buffers))
        block = scratch.borrow(shared + pool.threads * local)
        pool.launch(block, *buffers)
        scratch.give_back(block)

    return launch


def scratch_sizes(programs: Iterable[bytes], buffers: int) -> tuple[int, int]:
    """The bytes of scratch that a launch needs for all threads together, and for each thread."""
    headers = [memoryview(program).cast("q") for program in programs]
    shared = max(header[Header.SHARED_BYTES] for header in headers)
    local = max(header[Header.LOCAL_BYTES] for header in headers)
    return round_up(8 * (1 + buffers), RECORD_BYTES) + shared, local
