"""Compiles a GPU kernel for the host, from the very module that becomes its PTX.

Only this changes: NVIDIA's intrinsics become calls to the scheduler, shared arrays move beside
guard pages, and each access first checks the alignment that it claims.
"""

import ctypes
import re
from functools import cache
from itertools import count

import numpy as np

from tests.support.gpu import copies, scheduler
from tests.support.gpu.scheduler import MISALIGNED, WORDS, State, Wait
from tests.support.guards import guarded_bytes
from tilewright.language import compiler
from tilewright.language.target import host_targets

_HEADER = re.compile(r"define ptx_kernel void @kernel\((.*)\) .*")
_SHARED = re.compile(r"@(shared\.\w+) = internal addrspace\(3\) global \[(\d+) x i8\].*")
_DECLARATION = re.compile(r"declare (.*) @llvm\.nvvm\.(\S+)\((.*)\)")
_ACCESS = re.compile(r"^(.*(?:load|store) .*ptr (%\w+)), align (\d+)$", re.MULTILINE)

_WAITS = {
    "barrier.cta.sync.aligned.all": Wait.BARRIER,
    "shfl.sync.bfly.i32": Wait.SWAP,
    "ldmatrix.sync.aligned.m8n8.x4.b16.p3": Wait.MATRICES,
    "ldmatrix.sync.aligned.m8n8.x4.trans.b16.p3": Wait.TRANSPOSED,
    "mma.m16n8k16.row.col.f32.f32": Wait.FLOAT16,
    "mma.m16n8k16.row.col.bf16": Wait.BFLOAT16,
    "mma.m16n8k8.row.col.tf32": Wait.TF32,
}


def _pointer(address):
    return f"ptr inttoptr (i64 {address} to ptr)"


def _state(field):
    return _pointer(scheduler.state.ctypes.data + 8 * field)


_CHECK = f"""
define internal void @check(ptr %place, i64 %mask) {{
  %address = ptrtoint ptr %place to i64
  %rest = and i64 %address, %mask
  %is_off = icmp ne i64 %rest, 0
  %fault = select i1 %is_off, i64 {MISALIGNED}, i64 0
  %old = load i64, {_state(State.FAULTS)}
  %new = or i64 %old, %fault
  store i64 %new, {_state(State.FAULTS)}
  ret void
}}"""

_BODIES = {
    "read.ptx.sreg.tid.x": f"%r = load i32, {_state(State.THREAD)}\nret i32 %r",
    "read.ptx.sreg.ctaid.x": f"%r = load i32, {_state(State.BLOCK)}\nret i32 %r",
    "f2tf32.rna": """%bits = bitcast float %a0 to i32
        %up = add i32 %bits, 4096
        %is_nan = fcmp uno float %a0, %a0
        %kept = select i1 %is_nan, i32 2147483647, i32 %up
        %r = and i32 %kept, -8192
        ret i32 %r""",
}


def _copying_body(name):
    """A copy spoils its target at once, and is made only when it is awaited."""
    thread = f"%thread = load i64, {_state(State.THREAD)}\n"
    if copy := re.fullmatch(r"cp\.async\.ca\.shared\.global\.(\d+)\.s", name):
        checks = "".join(f"call void @check(ptr %a{i}, i64 {int(copy[1]) - 1})\n" for i in (0, 1))
        call = "start_copy", f", ptr %a0, ptr %a1, i64 {copy[1]}, i64 %wide"
        thread += f"{checks}%wide = zext i32 %a2 to i64\n"
    elif name == "cp.async.wait.group":
        call, thread = ("await_copies", ", i64 %wide"), f"{thread}%wide = zext i32 %a0 to i64\n"
    else:
        call = "group_copies", ""
    function = f"inttoptr (i64 {copies.code()[call[0]]} to ptr)"
    return f"{thread}call i64 {function}(i64 %thread{call[1]})\nret void"


def _waiting_body(kind, result, types):
    given, taken = (_pointer(a.ctypes.data) for a in (scheduler.operands, scheduler.results))
    lines = [
        f"%thread = load i64, {_state(State.THREAD)}",
        f"%in = getelementptr [{WORDS} x i32], {given}, i64 %thread",
        f"%out = getelementptr [{WORDS} x i32], {taken}, i64 %thread",
    ]
    for i, type_ in enumerate(types):
        lines += [f"%p{i} = getelementptr i32, ptr %in, i64 {i}", f"store {type_} %a{i}, ptr %p{i}"]
    lines += [
        f"%first = mul i64 %place, {len(Wait)}",
        f"%reason = add i64 %first, {int(kind)}",
        f"call i64 inttoptr (i64 {scheduler.code()['wait']} to ptr)(i64 %reason)",
        "ret void" if result == "void" else f"%r = load {result}, ptr %out\nret {result} %r",
    ]
    return "\n".join(lines)


def _definition(declaration):
    result, name, listed = declaration.groups()
    types = listed.split(", ") if listed else []
    parameters = ", ".join(["i64 %place", *(f"{type_} %a{i}" for i, type_ in enumerate(types))])
    if name.startswith("cp.async"):
        body = _copying_body(name)
    else:
        body = _BODIES.get(name) or _waiting_body(_WAITS[name], result, types)
    return f"define internal {result} @host.{name}({parameters}) {{\n{body}\n}}"


def _entry(types):
    """Reads the parameters as the driver does, through an array of pointers."""
    lines = ["define void @entry(ptr %pointers) {"]
    for i, type_ in enumerate(types):
        lines += [
            f"%slot{i} = getelementptr ptr, ptr %pointers, i64 {i}",
            f"%at{i} = load ptr, ptr %slot{i}",
            f"%a{i} = load {type_}, ptr %at{i}",
        ]
    arguments = ", ".join(f"{type_} %a{i}" for i, type_ in enumerate(types))
    return "\n".join([*lines, f"call void @kernel({arguments})", "ret void", "}"])


@cache
def _shared_memory(number, size):
    return guarded_bytes(size)


class HostedKernel:
    def __init__(self, text, threads):
        self.threads, listed, places = threads, _HEADER.search(text)[1], count(1)
        self.types = [parameter.split()[0] for parameter in listed.split(", ")]
        self.shared = []
        scheduler.code()  # now, since a launch holds the driver's lock and must not take LLVM's
        for number, (name, size) in enumerate(_SHARED.findall(text)):
            self.shared.append(array := _shared_memory(number, int(size)))
            cast = f"addrspacecast ptr addrspace(3) @{name} to ptr"
            text = text.replace(cast, f"inttoptr i64 {array.ctypes.data} to ptr")
        text = _SHARED.sub("", _HEADER.sub(r"define internal void @kernel(\1) nounwind {", text))
        text = text.replace("addrspacecast", "bitcast")
        text = re.sub(r" addrspace\([13]\)", "", text)
        text = _ACCESS.sub(
            lambda m: f"call void @check(ptr {m[2]}, i64 {int(m[3]) - 1})\n{m[1]}, align 1", text
        )
        text = _DECLARATION.sub(_definition, text)
        text = re.sub(
            r"@llvm\.nvvm\.(\S+?)\((\)?)",
            lambda m: f"@host.{m[1]}(i64 {next(places)}{m[2] or ', '}",
            text,
        )

        def trace(k):
            k.is_hot = False
            k.module.declare(
                "kernel", "\n".join([_CHECK, _entry(self.types), text.removesuffix("!0 = !{}")])
            )

        self._code = compiler.load(__name__, text, host_targets()[0], trace, ["entry"])

    @property
    def parameter_sizes(self):
        return [4 if type_ == "i32" else 8 for type_ in self.types]

    def capture(self, pointers):
        """The parameters, copied from the address of a pointer to each."""
        sources = (ctypes.c_void_p * len(self.types)).from_address(pointers)
        pairs = zip(sources, self.parameter_sizes, strict=True)
        data = b"".join(ctypes.string_at(source, size).ljust(8, b"\xff") for source, size in pairs)
        return np.frombuffer(data, np.int64)

    def run(self, words, blocks, threads, is_reversed=False):
        pointers = words.ctypes.data + 8 * np.arange(len(words))
        entry = self._code["entry"]
        scheduler.run(entry, pointers.ctypes.data, blocks, threads, self.shared, is_reversed)
        assert copies.are_done(), "a thread ended with copies under way"
