"""Native calls: any number of encoded programs, run one after another by one launch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from tilewright.cpu.threading.launcher import RECORD_BYTES, Header
from tilewright.cpu.threading.pool import pool
from tilewright.kernels.grids import round_up
from tilewright.lazy import lazy
from tilewright.runtime import scratch
from tilewright.runtime.steps import Call, Constant, Step, Tensor

# Python handles Ctrl-C only between calls, so a call ends once its programs have had this many
# bytes of arrays. In a convolutional network that is some tenths of a second on one core.
_MOST_BYTES_IN_A_CALL = 1 << 29


class Linkable:
    """The work of a step that is a program. Holding it keeps the program's code alive."""

    def __init__(self, encode: Callable[[], bytes], array_bytes: int) -> None:
        self._encode, self.array_bytes = encode, array_bytes

    @lazy
    def words(self) -> Constant:
        """The encoded program, which is compiled now if it has not been."""
        return Constant(self._encode())


def link(steps: Iterable[Step]) -> Iterator[Call]:
    """The native calls that run consecutive programs."""
    programs, tensors, array_bytes = list[bytes](), list[Tensor](), 0
    for step in steps:
        if array_bytes > _MOST_BYTES_IN_A_CALL:
            yield Call(native_call(programs), tensors)
            programs, tensors, array_bytes = [], [], 0
        programs.append(step.work.words.value)
        tensors += step.work.words, *step.tensors
        array_bytes += step.work.array_bytes
    yield Call(native_call(programs), tensors)


def native_call(programs: Sequence[bytes]) -> Callable[..., None]:
    """A function that runs the programs in order. It takes each one, followed by its arrays."""
    shared, local = scratch_sizes(programs)

    def launch(*buffers: object) -> None:
        block = scratch.borrow(shared + pool.threads * local)
        pool.launch(block, *buffers)
        scratch.give_back(block)

    return launch


def scratch_sizes(programs: Sequence[bytes]) -> tuple[int, int]:
    """The bytes of scratch that a launch needs for all threads together, and for each thread."""
    slots, shared, local = 1, 0, 0
    for program in programs:
        header = memoryview(program).cast("q")
        slots += 1 + header[Header.ARRAYS]
        shared = max(shared, header[Header.SHARED_BYTES])
        local = max(local, header[Header.LOCAL_BYTES])
    return round_up(8 * slots, RECORD_BYTES) + shared, local
