"""Kernels for NVIDIA GPUs: threads, blocks, shared memory, barriers and warp operations.

Every access to memory must be aligned to its own size, or to `VECTOR_BYTES` if it is larger.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from tilewright.language import disk_cache
from tilewright.language.arguments import Hole
from tilewright.language.compiler import translate
from tilewright.language.kernel import Kernel
from tilewright.language.llvm import lock
from tilewright.language.memory import Pointer
from tilewright.language.module import F32, I32, DType, type_name
from tilewright.language.target import Target
from tilewright.language.values import Int, Value, constant
from tilewright.operations.elements import is_bfloat16
from tilewright.verbose import report

WARP = 32
VECTOR_BYTES = 16
MOST_SHARED_BYTES = 48 << 10  # for arrays whose sizes are compiled in
ENTRY = "kernel"
# This many threads fit in a block however many registers each uses. Telling NVIDIA's assembler
# the number would have it spill registers to fit one more block on a multiprocessor.
_MOST_THREADS = 256

# The driver compiles this PTX for whichever GPU of compute capability 8.0 or later it has.
LEAST_CAPABILITY = (8, 0)
PTX = Target("sm_80", "nvptx64-nvidia-cuda", "sm_80", VECTOR_BYTES, 255, "+ptx70")


class GpuKernel(Kernel):
    """A kernel that is traced for one GPU thread. Its integers have the type `index_type`."""

    def __init__(self, threads: int, index_type: DType) -> None:
        super().__init__(PTX)
        assert threads <= _MOST_THREADS
        self.threads, self.index_type = threads, index_type
        self._shared_bytes = 0

    @contextmanager
    def entry(self, parameters: Sequence[Hole]) -> Iterator[list[Value | Pointer]]:
        """Define the function that is launched, in blocks of `threads` along one axis."""
        module = self.module
        values = [
            (Pointer if hole.is_pointer else Value)(module, f"%{module.name()}", hole.dtype)
            for hole in parameters
        ]
        listed = [f"{module.types[value.ir]} {value.ir}" for value in values]
        module.begin(ENTRY, "ptx_kernel void", listed)
        yield values
        module.do("ret void")
        module.end()

    @property
    def thread(self) -> Value:
        """This thread's number in its block."""
        return self._intrinsic("read.ptx.sreg.tid.x").cast(self.index_type)

    @property
    def block(self) -> Value:
        return self._intrinsic("read.ptx.sreg.ctaid.x").cast(self.index_type)

    def shared(self, dtype: DType, elements: int) -> Pointer:
        """An uninitialised array that the threads of a block have in common."""
        name, size = f"shared.{self.module.name()}", elements * dtype.itemsize
        self._shared_bytes += size + -size % VECTOR_BYTES
        assert self._shared_bytes <= MOST_SHARED_BYTES
        storage = f"internal addrspace(3) global [{size} x i8] undef, align {VECTOR_BYTES}"
        self.module.declare(name, f"@{name} = {storage}")
        address = self.module.let(f"addrspacecast ptr addrspace(3) @{name} to ptr")
        return Pointer(self.module, address, dtype)

    def barrier(self) -> None:
        """Wait for all threads of the block, and see what they have stored. All must call it."""
        self.module.call("void", "llvm.nvvm.barrier.cta.sync.aligned.all", [("i32", "0")])

    def start_copy(self, target: Pointer, source: Pointer, lanes: int, counts: Value) -> None:
        """Start to copy 4, 8 or 16 bytes to shared memory, or zeros unless it `counts`.

        It goes by way of L1, without which blocks that read the same lines queue up at L2.
        """
        size = lanes * target.dtype.itemsize
        spaces = {"ptr addrspace(3)": target, "ptr addrspace(1)": source}
        operands = [
            (t, self.module.let(f"addrspacecast ptr {p.ir} to {t}")) for t, p in spaces.items()
        ]
        operands.append(("i32", (counts.cast(I32) * size).ir))
        self.module.call("void", f"llvm.nvvm.cp.async.ca.shared.global.{size}.s", operands)

    def group_copies(self) -> None:
        """Make a group of the copies that this thread has started since the last one."""
        self.module.call("void", "llvm.nvvm.cp.async.commit.group", [])

    def await_copies(self, unfinished: int) -> None:
        """Wait for all of this thread's groups but the newest few."""
        self.module.call("void", "llvm.nvvm.cp.async.wait.group", [("i32", str(unfinished))])

    # All 32 threads of a warp must execute each of the operations below together.

    def swap(self, value: Value, distance: Int) -> Value:
        """A butterfly shuffle: `value` in the warp's thread numbered this one xor `distance`."""
        words, partner = value.bitcast(I32), self.integer(distance).cast(I32)
        everyone, last = self.constant(-1, I32), self.constant(WARP - 1, I32)
        swapped = [
            self._intrinsic("shfl.sync.bfly.i32", everyone, word, partner, last)
            for word in lanes_of(words)
        ]
        return joined(swapped).bitcast(value.dtype)

    def load_matrices(self, row: Pointer, *, transposed: bool) -> list[Value]:
        """Four 8 x 8 matrices of 16-bit elements in shared memory, as a word of each.

        Thread t points at row t % 8 of matrix t // 8. It gets elements 2 * (t % 4) and the next
        of each matrix's row t // 4, or if `transposed`, of that column.
        """
        address = self.module.let(f"addrspacecast ptr {row.ir} to ptr addrspace(3)")
        name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.b16.p3"
        return self._four(I32, name, [("ptr addrspace(3)", address)])

    def as_tf32(self, value: Value) -> Value:
        """Float32 values rounded to the ten bits of fraction that tensor cores read."""
        words = [self._intrinsic("f2tf32.rna", lane) for lane in lanes_of(value)]
        return joined(words).bitcast(F32)

    def multiply_matrices(
        self, dtype: DType, a: Sequence[Value], b: Sequence[Value], sums: Value
    ) -> Value:
        """sums + a @ b.T on tensor cores, with 16 rows in a, 8 in b, and 32 bytes in each row.

        Let g, t = divmod(thread, 4). Of a, a thread holds word t of rows g and g + 8, then word
        t + 4 of both; of b, words t and t + 4 of row g. Its four float32 sums are columns 2 * t
        and the next of row g, then of row g + 8. A `dtype` of float32 means TF32.
        """
        operands = [(word.type, word.ir) for word in (*a, *b)]
        if dtype == F32:
            name = "m16n8k8.row.col.tf32"
        elif is_bfloat16(dtype):
            name = "m16n8k16.row.col.bf16"
        else:
            name, pair = "m16n8k16.row.col.f32.f32", "<2 x half>"
            operands = [(pair, self.module.let(f"bitcast {w.typed} to {pair}")) for w in (*a, *b)]
        operands += [(lane.type, lane.ir) for lane in lanes_of(sums)]
        return joined(self._four(F32, f"mma.{name}", operands))

    def _intrinsic(self, name: str, *operands: Value) -> Value:
        return self.call(f"llvm.nvvm.{name}", *operands, result=I32)

    def _four(self, dtype: DType, name: str, operands: Sequence[tuple[str, str]]) -> list[Value]:
        module, record = self.module, f"{{{', '.join([type_name(dtype)] * 4)}}}"
        results = module.call(record, f"llvm.nvvm.{name}", operands)
        fields = (module.let(f"extractvalue {record} {results}, {i}") for i in range(4))
        return [Value(module, field, dtype) for field in fields]


def lanes_of(value: Value) -> list[Value]:
    return [value.lane(i) for i in range(value.lanes)]


def joined(scalars: Sequence[Value]) -> Value:
    """The vector with these lanes."""
    first = scalars[0]
    if len(scalars) == 1:
        return first
    result = constant(first.module, 0, first.dtype, len(scalars))
    for i, scalar in enumerate(scalars):
        result = result._result(f"insertelement {result.typed}, {scalar.typed}, i32 {i}")
    return result


def ptx_of(name: str, settings: Hashable, trace: Callable[[], GpuKernel]) -> bytes:
    """The PTX of what `trace` writes, from disk or from the compiler.

    The name of the function that is traced and its settings must decide that code.
    """
    entry = repr((name, settings, PTX)) if name.startswith("tilewright.") else None
    with lock:
        if entry and (text := disk_cache.read(entry)):
            return text
        report(f"compiling {name} for {PTX.isa}")
        text = translate(trace(), assembly=True)
        if entry:
            disk_cache.write(entry, text)
        return text
