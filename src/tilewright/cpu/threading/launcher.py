"""The native code that runs programs: the launcher, the workers and the sharing of tasks.

It needs only CPython's own buffer and lock functions. All records are arrays of int64 words.

A caller offers its job to each idle worker, through that worker's mailbox, and starts on the job at
once. It withdraws the offers that nobody took, so a busy, sleeping or missing worker costs only
speed, and any number of callers may share the pool.

A caller may instead be the guest of an OpenMP runtime. Its steps then run on that runtime's
threads, which would otherwise spin on the very cores that the workers need.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto

from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, I64
from tilewright.language.values import Int, Value, ceil_div, minimum, select

RECORD_WORDS = 16  # two cache lines, since processors fetch them in pairs
RECORD_BYTES = 8 * RECORD_WORDS
EXPORTS = ("launch", "serve", "idle", "join")
IMPORTS = (
    "PyObject_GetBuffer",
    "PyBuffer_Release",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyLong_AsVoidPtr",
    "PyBool_FromLong",
    "PyThread_acquire_lock",
    "PyThread_acquire_lock_timed",
    "PyThread_release_lock",
    "PyThread_tss_get",
)


class Record(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


class Pool(Record):
    """The head of the pool's state. Mailbox t is record t; the caller, thread 0, needs none."""

    THREADS = auto()
    SPINS = auto()
    FLUSH_DENORMALS = auto()
    NAP_LOCK = auto()  # always held, so that waiting for it with a time limit is a short sleep
    TEAM_KEY = auto()  # of a thread-local number: 0, or the size of a guest's team
    OPENMP_PARALLEL = auto()  # the address of GOMP_parallel, or 0 to lend a guest the workers
    OPENMP_THREAD = auto()  # the address of omp_get_thread_num
    JOIN = auto()  # the address of the function for the team to run


class Mailbox(Record):
    JOB = auto()  # 0, the address of a job on offer, or that address + 1 once taken
    ASLEEP = auto()
    LOCK = auto()
    THREAD = auto()


class Header(Record):
    """The head of a program. Its steps follow."""

    STEPS = auto()
    ARRAYS = auto()  # how many follow the program in a launch
    SHARED_BYTES = auto()
    LOCAL_BYTES = auto()


class Step(Record):
    FUNCTION = auto()
    TASKS = auto()
    ARGUMENTS = auto()  # where they start in the program


class Job(Record):
    """The head of a program's scratch. Each thread's own part starts with its task counter."""

    FUNCTION = auto()
    ARGUMENTS = auto()
    SLOTS = auto()
    LOCALS = auto()
    LOCAL_BYTES = auto()
    THREADS = auto()
    FLUSH_DENORMALS = auto()
    OPENMP_THREAD = auto()


_NEXT_TASK, _STOP_TASK = 0, 1
_BUFFER_WORDS, _BUFFER_LENGTH = 10, 2  # Py_buffer, which starts with the address
_WITH_STRIDES = 0x18  # PyBUF_STRIDES
_NAP_MICROSECONDS = 30
_CALLER_SPIN_FACTOR = 20  # times a worker's spin, before a caller naps


def trace(k: Kernel) -> None:
    k.is_hot = False
    with k.function("drain", 2) as (job, thread):
        _drain(k, Pointer.at(job, I64), thread)
    with k.function("serve", 1) as (mailbox,):
        _serve(k, Pointer.at(mailbox, I64))
    with k.function("join", 1) as (job,):
        _join(k, Pointer.at(job, I64))
    with k.function("idle", 1) as (spins,), k.loop(spins):
        _pause(k)
    with k.function("launch", 3) as (owner, objects, count):
        _launch(
            k, Pointer.at(k.call("PyLong_AsVoidPtr", owner), I64), Pointer.at(objects, I64), count
        )


def _launch(k: Kernel, pool: Pointer, objects: Pointer, count: Value) -> None:
    """A METH_FASTCALL function of (scratch, program, *arrays, program, *arrays, ...).

    The scratch starts with a slot for the address of each of these. The programs share the rest.
    """
    buffer = k.stack(I64, _BUFFER_WORDS)

    def locate(index: Int) -> tuple[Value, Value]:
        """An object's address and length in bytes. The caller's reference keeps its memory."""
        arguments = objects[index], buffer.address, _WITH_STRIDES
        with k.when(k.call("PyObject_GetBuffer", *arguments, result=I32) < 0):
            k.leave(0)
        address, length = buffer[0], buffer[_BUFFER_LENGTH]
        k.call("PyBuffer_Release", buffer.address)
        return address, length

    start, length = locate(0)
    slots = Pointer.at(start, I64)
    with k.loop(1, count) as i:
        slots[i] = locate(i)[0]
    job = slots + ceil_div(count, RECORD_WORDS) * RECORD_WORDS
    team = k.call("PyThread_tss_get", pool[Pool.TEAM_KEY])

    python, position = k.call("PyEval_SaveThread"), k.variable(1)
    with k.repeat_while(lambda: position.value < count):
        # A program's slots start with the scratch, which takes one that is no longer needed.
        own = slots + (position.value - 1)
        own[0], program = job.address, Pointer.at(own[1], I64)
        job[Job.SLOTS] = own.address
        _run_program(k, pool, program, job, start + length - job.address, team)
        position.value += 1 + program[Header.ARRAYS]
    k.call("PyEval_RestoreThread", python)
    k.leave(k.call("PyBool_FromLong", 0))  # Python needs some object back


def _run_program(
    k: Kernel, pool: Pointer, program: Pointer, job: Pointer, scratch_bytes: Value, team: Value
) -> None:
    """Run each step on as many threads as the pool, the team and the scratch allow."""
    shared, local = program[Header.SHARED_BYTES], program[Header.LOCAL_BYTES]
    threads = minimum(
        minimum(pool[Pool.THREADS], select(team > 0, team, pool[Pool.THREADS])),
        (scratch_bytes - shared) // local,
    )
    job[Job.LOCALS], job[Job.LOCAL_BYTES] = job.address + shared, local
    job[Job.FLUSH_DENORMALS] = pool[Pool.FLUSH_DENORMALS]
    with k.loop(program[Header.STEPS]) as i:
        step = program + len(Header) + i * len(Step)
        job[Job.FUNCTION] = step[Step.FUNCTION]
        job[Job.ARGUMENTS] = (program + step[Step.ARGUMENTS]).address
        active = minimum(threads, step[Step.TASKS])
        _partition(k, job, step[Step.TASKS], active)
        for is_guest in k.cases((team > 0) & (active > 1) & pool[Pool.OPENMP_PARALLEL].differs(0)):
            if is_guest:
                _run_on_team(k, pool, job, team)
            else:
                _run_on_workers(k, pool, job, active)


def _partition(k: Kernel, job: Pointer, tasks: Value, threads: Value) -> None:
    """Give each thread a range of tasks to start on, so that neighbours share a cache."""
    job[Job.THREADS] = threads
    with k.loop(threads) as t:
        counter = _local(job, t)
        counter[_NEXT_TASK], counter[_STOP_TASK] = tasks * t // threads, tasks * (t + 1) // threads


def _run_on_team(k: Kernel, pool: Pointer, job: Pointer, team: Value) -> None:
    """Run a job on the whole OpenMP team: GNU's ends the threads that a region leaves out."""
    job[Job.OPENMP_THREAD] = pool[Pool.OPENMP_THREAD]
    k.call(pool[Pool.OPENMP_PARALLEL], pool[Pool.JOIN], job.address, team, 0)


def _join(k: Kernel, job: Pointer) -> None:
    thread = k.call(job[Job.OPENMP_THREAD], result=I32).cast(I64)
    with k.when(thread < job[Job.THREADS]):
        k.call("drain", job.address, thread)


def _run_on_workers(k: Kernel, pool: Pointer, job: Pointer, threads: Value) -> None:
    with k.loop(1, threads) as t:
        mailbox = pool + t * RECORD_WORDS
        with k.when((mailbox + Mailbox.JOB).compare_and_swap(0, job.address)):
            _wake(k, mailbox)
    k.call("drain", job.address, 0)
    spins = k.variable(_CALLER_SPIN_FACTOR * pool[Pool.SPINS])
    with k.loop(1, threads) as t:
        offer = pool + t * RECORD_WORDS + Mailbox.JOB
        offer.compare_and_swap(job.address, 0)
        with k.repeat_while(lambda: offer.atomic_load().equals(job.address + 1)):
            _pause(k)
            spins.value -= 1
            with k.when(spins.value < 0):
                k.call("PyThread_acquire_lock_timed", pool[Pool.NAP_LOCK], _NAP_MICROSECONDS, 0)


def _drain(k: Kernel, job: Pointer, thread: Value) -> None:
    """Finish this thread's range of tasks, then steal from the others' ranges."""
    threads, scratch = job[Job.THREADS], (_local(job, thread) + RECORD_WORDS).address
    with _floating_point_mode(k, job[Job.FLUSH_DENORMALS].differs(0)), k.loop(threads) as turn:
        counter, task = _local(job, (thread + turn) % threads), k.variable(0)

        def claim() -> Value:
            task.value = (counter + _NEXT_TASK).atomic("add", 1)
            return task.value < counter[_STOP_TASK]

        with k.repeat_while(claim):
            k.call(job[Job.FUNCTION], job[Job.ARGUMENTS], job[Job.SLOTS], task.value, scratch)


def _serve(k: Kernel, mailbox: Pointer) -> None:
    """A worker: spin briefly for a job, then sleep. It never ends."""
    offer, thread = mailbox + Mailbox.JOB, mailbox[Mailbox.THREAD]
    pool = mailbox + thread * -RECORD_WORDS
    idle = k.variable(0)
    with k.repeat_while(lambda: thread > 0):
        job = offer.atomic_load()
        for is_offered in k.cases(job.differs(0)):
            if is_offered:
                with k.when(offer.compare_and_swap(job, job + 1)):
                    k.call("drain", job, thread)
                    offer.atomic("xchg", 0)
                idle.value = 0
            else:
                _pause(k)
                idle.value += 1
                with k.when(idle.value > pool[Pool.SPINS]):
                    _sleep(k, mailbox)
                    idle.value = 0


def _sleep(k: Kernel, mailbox: Pointer) -> None:
    asleep, must_wait = mailbox + Mailbox.ASLEEP, k.variable(1)
    asleep.atomic("xchg", 1)
    with k.when((mailbox + Mailbox.JOB).atomic_load().differs(0)):
        # If a caller cleared the flag first, its release is on the way and must be consumed.
        must_wait.value = 1 - asleep.atomic("xchg", 0)
    with k.when(must_wait.value > 0):
        k.call("PyThread_acquire_lock", mailbox[Mailbox.LOCK], 1)


def _wake(k: Kernel, mailbox: Pointer) -> None:
    with k.when((mailbox + Mailbox.ASLEEP).atomic("xchg", 0) > 0):
        k.call("PyThread_release_lock", mailbox[Mailbox.LOCK])


def _local(job: Pointer, thread: Int) -> Pointer:
    return Pointer.at(job[Job.LOCALS] + job[Job.LOCAL_BYTES] * thread, I64)


def _pause(k: Kernel) -> None:
    if k.target.is_x86:
        k.module.call("void", "llvm.x86.sse2.pause", [])
    else:
        k.module.call("void", "llvm.aarch64.isb", [("i32", "15")])


@contextmanager
def _floating_point_mode(k: Kernel, flush: Value) -> Iterator[None]:
    """Give every thread the same rounding and denormal mode, and put its own back afterwards."""
    call = k.module.call
    if k.target.is_x86:
        saved, wanted = k.stack(I32, 1), k.stack(I32, 1)
        wanted[0] = select(flush, k.constant(0x9FC0, I32), 0x1F80)
        call("void", "llvm.x86.sse.stmxcsr", [("ptr", saved.ir)])
        call("void", "llvm.x86.sse.ldmxcsr", [("ptr", wanted.ir)])
        yield
        call("void", "llvm.x86.sse.ldmxcsr", [("ptr", saved.ir)])
    else:
        previous = call("i64", "llvm.aarch64.get.fpcr", [])
        call("void", "llvm.aarch64.set.fpcr", [("i64", select(flush, k.integer(1 << 24), 0).ir)])
        yield
        call("void", "llvm.aarch64.set.fpcr", [("i64", previous)])
