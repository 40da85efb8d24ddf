"""An engine whose NEON kernels run under qemu-user: the `neon` fixture.

It works wherever an engine does. Each launch copies its arrays into a memory image, each beside
a guard page, runs a static Arm program on that image, and copies back what changed.
"""

import ctypes
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tests.support.outside import require_program
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.threading import launcher, linking, program
from tilewright.cpu.threading.launcher import RECORD_WORDS, Header, Pool, Step
from tilewright.language import compiler
from tilewright.language.kernel import Kernel
from tilewright.language.target import TARGETS

NEON = TARGETS["neon"]

_PAGE = 1 << 16  # a multiple of any host's
_IMAGE = 1 << 32
_JUMPS = 1 << 24  # a branch to each step's kernel, so that their addresses are known here
_START = Path(__file__).with_name("arm_start.s")


class Image:
    """The emulated memory. Its first page is kept for the records of the call."""

    def __init__(self, arrays):
        self.size, self.guards, self._blocks = _PAGE, [], {}
        self._add_guard()
        self._shared = []  # the bounds of the arrays, with those that overlap joined
        for low, high in sorted(map(byte_bounds, arrays)):
            if self._shared and low < self._shared[-1][1]:
                low, earlier_high = self._shared.pop()
                high = max(high, earlier_high)
            self._shared.append((low, high))

    def place(self, array):
        """The address that the array's first element will have."""
        low, high = byte_bounds(array)
        holders = (span for span in self._shared if span[0] <= low and high <= span[1])
        low, high = bounds = next(holders, (low, high))
        if bounds not in self._blocks:
            padding = (low - high) % _PAGE
            follows_a_guard = low % 4096 == 0 and high % 4096 != 0  # as `guarded` lays it here
            self._blocks[bounds] = self.size + (0 if follows_a_guard else padding)
            self.size += high - low + padding
            self._add_guard()
        return _IMAGE + self._blocks[bounds] + array.ctypes.data - low

    @contextmanager
    def as_file(self, records):
        with tempfile.TemporaryFile() as file:
            image = np.memmap(file, np.uint8, "w+", shape=self.size)
            image[: 8 * len(records)].view(np.int64)[:] = records
            pairs = [
                (_host_bytes(low, high), image[start : start + high - low])
                for (low, high), start in self._blocks.items()
            ]
            for host, guest in pairs:
                guest[:] = host
            yield file
            for host, guest in pairs:
                np.copyto(host, guest, where=host != guest)

    def _add_guard(self):
        self.guards.append(_IMAGE + self.size)
        self.size += _PAGE


class Emulator:
    def __init__(self, folder):
        tools = ("aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64")
        self._assembler, self._linker, self._qemu = map(require_program, tools)
        self._folder, self._numbers = folder, {}
        self.lock = threading.Lock()  # the FFT launches from several threads, and files are shared
        self._compile("launcher", launcher.trace)
        symbols = [f"--defsym=IMAGE={_IMAGE}", f"--defsym=PAGE={_PAGE}"]
        self._tool(self._assembler, *symbols, "-o", "start.o", _START)

    def load(self, request):
        """Compile a step. A negative number stands in for the address of its code."""
        key = (request.trace.__self__.emit, request.key)
        if key not in self._numbers:
            name = f"kernel{len(self._numbers) + 1}"
            self._compile(name, lambda k: request.trace(k, name), request.target)
            self._numbers[key] = len(self._numbers) + 1
        return {"kernel": -self._numbers[key]}

    def launch(self, *given):
        """Takes programs, which are bytes, each followed by its arrays."""
        shared, local = linking.scratch_sizes(_programs(given), len(given))
        scratch, arrays, kernels = np.full(shared + local, 255, np.uint8), list(given), []
        for i, words in enumerate(given):
            if isinstance(words, bytes):
                arrays[i] = np.frombuffer(words, np.int64).copy()
                functions, first = _functions(arrays[i]), len(kernels)
                kernels += [f"kernel{-number}" for number in functions]
                functions[:] = _JUMPS + 4 * np.arange(first, len(kernels))
        with self.lock:
            executable = self._link(kernels)
        pool = np.zeros(RECORD_WORDS, np.int64)
        pool[Pool.THREADS], pool[Pool.FLUSH_DENORMALS] = 1, program.pool.flush_denormals

        image = Image(arrays)
        buffers = np.array([(image.place(a), a.nbytes) for a in (scratch, *arrays)])
        objects = image.place(buffers) + buffers.strides[0] * np.arange(len(buffers))
        arguments = [image.place(pool), image.place(objects), len(objects)]
        with image.as_file([*arguments, *image.guards, 0]) as file:
            process = subprocess.run(
                [self._qemu, executable], stdin=file, cwd=self._folder, capture_output=True
            )
        assert process.returncode == 0, f"the Arm code crashed: {process.stderr.decode()}"

    def _compile(self, name, trace, target=NEON):
        trace(kernel := Kernel(target))
        (self._folder / f"{name}.o").write_bytes(compiler.translate(kernel))

    def _link(self, kernels):
        executable = self._folder / f"run{hash(tuple(kernels))}"
        if not executable.exists():
            jumps = ['.section .jumps, "ax"', *(f"b {kernel}" for kernel in kernels), ""]
            self._tool(self._assembler, "-o", "jumps.o", input="\n".join(jumps))
            objects = [f"{name}.o" for name in ("start", "jumps", "launcher", *set(kernels))]
            placement = f"--section-start=.jumps={_JUMPS:#x}"
            self._tool(self._linker, placement, "-o", executable, *objects)
        return executable

    def _tool(self, *command, **options):
        subprocess.run(command, cwd=self._folder, text=True, check=True, **options)


@contextmanager
def emulated_engine(folder):
    """Any other engine for Linux on Arm is emulated too meanwhile, and the rest compile as ever."""
    emulator, native_load, native_call = Emulator(folder), compiler.load_all, linking.native_call

    def load_all(requests, threads=1):
        requests = list(requests)
        native = iter(native_load([each for each in requests if not _is_emulated(each)], threads))
        with emulator.lock:
            return [
                emulator.load(each) if _is_emulated(each) else next(native) for each in requests
            ]

    def emulating_call(*positions):
        def launch(*given):
            words = (np.frombuffer(program, np.int64) for program in _programs(given))
            is_emulated = any(any(_functions(each) < 0) for each in words)
            (emulator.launch if is_emulated else native_call(*positions))(*given)

        return launch

    with (
        mock.patch.object(compiler, "load_all", load_all),
        mock.patch.object(linking, "native_call", emulating_call),
    ):
        yield CpuEngine(NEON)


def _is_emulated(request):
    return request.target.triple == NEON.triple and request.name != launcher.__name__


def _programs(given):
    return [buffer for buffer in given if isinstance(buffer, bytes)]


def _functions(words):
    """A view of where a program keeps the address of each step's code."""
    return words[len(Header) + Step.FUNCTION :: len(Step)][: words[Header.STEPS]]


def _host_bytes(low, high):
    return np.frombuffer((ctypes.c_uint8 * (high - low)).from_address(low), np.uint8)
