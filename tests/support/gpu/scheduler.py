"""Runs the threads of a GPU's blocks on the host, each on a stack of its own.

A thread runs until it comes to a barrier or a warp operation. A warp runs as far as it can before
the next one starts, so a missing barrier shows as stale data. Threads that wait at different
places are a fault.
"""

import ctypes
import mmap
from enum import IntEnum
from functools import cache

import numpy as np

from tilewright.language import compiler
from tilewright.language.llvm import binding, lock
from tilewright.language.memory import Pointer
from tilewright.language.module import F32, I32, I64
from tilewright.language.target import host_targets

WARP, MOST_THREADS, STACK_BYTES = 32, 1024, 256 << 10
WORDS = 16  # that each thread has for the operands of a warp operation, and again for its results
_U16, _F16 = np.dtype(np.uint16), np.dtype(np.float16)

State = IntEnum("State", "THREAD BLOCK FAULTS WAITS_FOR MAIN_STACK ENTRY PARAMETERS", start=0)
# A thread waits for `place * len(Wait) + kind`, where the place tells the calls in a kernel apart.
Wait = IntEnum("Wait", "DONE BARRIER SWAP MATRICES TRANSPOSED FLOAT16 BFLOAT16 TF32", start=0)
MISALIGNED, DIVERGED = 1, 2

state = np.zeros(len(State), np.int64)
operands, results = np.zeros((2, MOST_THREADS, WORDS), np.int32)
_stack_pointers = np.zeros(MOST_THREADS, np.int64)

_SAVED = ("rbp", "rbx", "r12", "r13", "r14", "r15")
_SWITCH = [  # switch_stacks(where to keep this stack, the other stack)
    ".text",
    "switch_stacks:",
    *(f"pushq %{register}" for register in _SAVED),
    "movq %rsp, (%rdi)",
    "movq %rsi, %rsp",
    *(f"popq %{register}" for register in reversed(_SAVED)),
    "retq",
]


def _fragments(depth):
    """Where each thread's elements lie in A (16 x depth), B (depth x 8) and C (16 x 8).

    These are the PTX ISA's rules for mma.m16n8k16 on 16-bit floats and for m16n8k8 on TF32.
    """
    group, member = np.divmod(np.arange(WARP)[:, None], 4)
    i = np.arange(8)
    if depth == 16:
        a_row = group + 8 * ~((i < 2) | ((i >= 4) & (i < 6)))
        a_column = member * 2 + (i & 1) + 8 * (i >= 4)
        b_row = member * 2 + (i[:4] & 1) + 8 * (i[:4] >= 2)
    else:
        a_row, a_column = group + 8 * (i[:4] % 2), member + 4 * (i[:4] >= 2)
        b_row = member + 4 * i[:2]
    c = (group + 8 * (i[:4] >= 2)) * 8 + member * 2 + (i[:4] & 1)
    return a_row * depth + a_column, b_row * 8 + group, c


_FRAGMENTS = {depth: _fragments(depth) for depth in (8, 16)}


def at(k, array):
    return Pointer.at(k.integer(array.ctypes.data), array.dtype)


def _multiply(k, kind, given, taken):
    depth = 8 if kind is Wait.TF32 else 16
    a_places, b_places, c_places = _FRAGMENTS[depth]
    a, b, c = k.stack(F32, 16 * depth), k.stack(F32, depth * 8), k.stack(F32, 16 * 8)

    def element(words, i):
        if kind is Wait.TF32:  # the low bits are not read
            return (words[i] & -(1 << 13)).bitcast(F32)
        if kind is Wait.FLOAT16:
            return words.cast(_F16)[i].cast(F32)
        return (words.cast(_U16)[i].cast(I32) << 16).bitcast(F32)

    with k.loop(WARP) as lane:
        words = given + lane * WORDS
        for matrix, places, first in (a, a_places, 0), (b, b_places, 4):
            with k.loop(places.shape[1]) as i:
                matrix[at(k, places)[lane * places.shape[1] + i]] = element(words + first, i)
        with k.loop(4) as i:
            c[at(k, c_places)[lane * 4 + i]] = words.cast(F32)[i + 6]
    with k.loops(16, depth) as (row, j):
        sums = c + row * 8
        sums.store(sums.load(8) + a[row * depth + j] * (b + j * 8).load(8))
    with k.loops(WARP, 4) as (lane, i):
        taken.cast(F32)[lane * WORDS + i] = c[at(k, c_places)[lane * 4 + i]]


def _load_matrices(k, is_transposed, given, taken):
    with k.loops(WARP, 4, 2) as (lane, matrix, half):
        row, column = lane // 4, lane % 4 * 2 + half
        row, column = (column, row) if is_transposed else (row, column)
        address = (given + (matrix * 8 + row) * WORDS).cast(I64)[0]
        with k.when((address % 16).differs(0)):
            at(k, state)[State.FAULTS] |= MISALIGNED
        (taken + lane * WORDS + matrix).cast(_U16)[half] = Pointer.at(address, _U16)[column]


def _serve_warp(k, kind, warp):
    given, taken = (at(k, array) + warp * (WARP * WORDS) for array in (operands, results))
    with k.when(kind.equals(Wait.SWAP)), k.loop(WARP) as lane:
        mask, _, distance, last = (given[lane * WORDS + i].cast(I64) for i in range(4))
        with k.when(mask.differs(-1) | last.differs(WARP - 1) | ~distance.within(WARP)):
            at(k, state)[State.FAULTS] |= DIVERGED
        taken[lane * WORDS] = given[(lane ^ (distance & (WARP - 1))) * WORDS + 1]
    for known in (Wait.MATRICES, Wait.TRANSPOSED):
        with k.when(kind.equals(known)):
            _load_matrices(k, known is Wait.TRANSPOSED, given, taken)
    for known in (Wait.FLOAT16, Wait.BFLOAT16, Wait.TF32):
        with k.when(kind.equals(known)):
            _multiply(k, known, given, taken)


def _trace(k):
    k.module.declare("switch", "\n".join(f'module asm "{line}"' for line in _SWITCH))

    def switch(keep, other):
        k.call("switch_stacks", keep.address, other)

    with k.function("wait", 1) as (reason,):
        now = at(k, state)
        now[State.WAITS_FOR] = reason
        switch(at(k, _stack_pointers) + now[State.THREAD], now[State.MAIN_STACK])

    with k.function("thread", 0):
        now = at(k, state)
        k.call(now[State.ENTRY], now[State.PARAMETERS])
        k.call("wait", int(Wait.DONE))

    with k.function("run_block", 4) as (threads, stacks, start, is_reversed):
        now, pointers, warps = at(k, state), at(k, _stack_pointers), threads // WARP

        def ordered(number, count):
            return number + is_reversed * (count - 1 - 2 * number)

        def agree(first, position, reason):
            with k.when(position.equals(0)):
                first.value = reason
            with k.when(first.value.differs(reason)):
                now[State.FAULTS] |= DIVERGED
                k.leave()

        with k.loop(threads) as thread:  # staggered, so that they do not all share a cache set
            top = Pointer.at(stacks + (thread + 1) * STACK_BYTES - thread % 64 * 64, I64)
            top[-2] = start
            pointers[thread] = (top + (-2 - len(_SAVED))).address
        of_block, of_warp = k.variable(1), k.variable(0)
        with k.repeat_while(lambda: of_block.value > 0), k.loop(warps) as turn:
            warp, is_running = ordered(turn, warps), k.variable(1)
            with k.repeat_while(lambda: is_running.value > 0):
                with k.loop(WARP) as lane:
                    now[State.THREAD] = thread = warp * WARP + ordered(lane, WARP)
                    switch(now + State.MAIN_STACK, pointers[thread])
                    agree(of_warp, lane, now[State.WAITS_FOR])
                _serve_warp(k, kind := of_warp.value % len(Wait), warp)
                is_running.value = (kind > Wait.BARRIER).cast(I64)
            agree(of_block, turn, of_warp.value)


@cache
def code():
    with lock:
        binding().initialize_native_asmparser()
    return compiler.load(__name__, (), host_targets()[0], _trace, ["wait", "thread", "run_block"])


@cache
def _stacks():
    return np.frombuffer(mmap.mmap(-1, MOST_THREADS * STACK_BYTES), np.uint8)


def run(entry, parameters, blocks, threads, shared, is_reversed):
    """Run a grid. The arrays in `shared` are filled with NaN before each block."""
    run_block = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(code()["run_block"])
    arguments = threads, _stacks().ctypes.data, code()["thread"], is_reversed
    state[[State.ENTRY, State.PARAMETERS, State.FAULTS]] = entry, parameters, 0
    for block in range(blocks)[:: -1 if is_reversed else 1]:
        state[State.BLOCK] = block
        for array in shared:
            array.fill(255)
        run_block(*arguments)
    assert not state[State.FAULTS] & MISALIGNED, "a thread used a misaligned address"
    assert not state[State.FAULTS] & DIVERGED, "threads that must wait together did not"
