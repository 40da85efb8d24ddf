"""Code for macOS and Windows would load there.

No library is linked to a kernel, so a helper that LLVM calls on one system alone, such as
`bzero`, would keep it from loading.
"""

import ctypes
import sys
from collections import defaultdict
from dataclasses import replace
from itertools import cycle
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.soak.operations import PUBLIC_NAMES, some_of_every_kind
from tests.support.symbols import (
    COFF_WHOLE_ADDRESS,
    coff_relocations,
    unresolved_in_coff,
    unresolved_in_mach_o,
)
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.threading import launcher
from tilewright.cpu.threading.pool import pool
from tilewright.language import compiler, disk_cache, linker
from tilewright.language.bounded import BoundedCache
from tilewright.language.kernel import Kernel
from tilewright.language.module import I64
from tilewright.language.target import TARGETS
from tilewright.operations.post_ops import KINDS, MOST_POST_OPS, WITH_OPERAND, PostOp

APPLE = replace(
    TARGETS["neon"], triple="arm64-apple-darwin23.0.0", cpu="apple-m2", features="+neon,+dotprod"
)
WINDOWS = [replace(t, triple="x86_64-pc-windows-msvc") for t in TARGETS.values() if t.is_x86]


def unresolved_on_windows(image):
    return unresolved_in_coff(image) - {linker.WINDOWS_STACK_PROBE}


each_system = pytest.mark.parametrize(
    ("targets", "unresolved"),
    [([APPLE], unresolved_in_mach_o), (WINDOWS, unresolved_on_windows)],
    ids=["macOS", "Windows"],
)


def object_for(target, trace):
    trace(kernel := Kernel(target))
    return compiler.translate(kernel)


def objects_of(plan):
    """Compile it as for a run, but keep the objects and link none."""
    pool.start()
    with (
        mock.patch.object(disk_cache, "folder", lambda: None),
        mock.patch.object(compiler, "_loaded", BoundedCache(0)),
        mock.patch.object(linker.Linker, "link", return_value=defaultdict(int)) as link,
    ):
        plan.compile()
    return [call.args[0] for call in link.call_args_list]


def one_plan_of_each_kind(engines):
    rng, plans = np.random.default_rng(0), {}
    for operation in some_of_every_kind(rng, 200):
        for plan in next(engines).plans(operation):
            plans.setdefault((operation.name, plan.name.split()[0]), plan)
    assert {kind for kind, name in plans if name != "reference"} == PUBLIC_NAMES
    return plans.values()


def every_post_op(engines):
    for dtype in ("float16", "float64"):
        x = tw.TensorSpec((67,), dtype)
        steps = [
            PostOp(kind, (1.5,) * len(numbers), x if kind in WITH_OPERAND else None)
            for kind, numbers in KINDS.items()
        ]
        for start in range(0, len(steps), MOST_POST_OPS):
            yield tw.plan(tw.Elementwise(x, steps[start:][:MOST_POST_OPS]), next(engines))


@each_system
@pytest.mark.parametrize("plans", [one_plan_of_each_kind, every_post_op])
def test_kernels_need_no_outside_symbol(plans, targets, unresolved):
    count = 0
    for plan in plans(cycle(map(CpuEngine, targets))):
        for image in objects_of(plan):
            assert unresolved(image) == set(), plan
            count += 1
    assert count >= 6


@each_system
def test_the_launcher_needs_only_what_it_is_given(targets, unresolved):
    for target in targets:
        assert unresolved(object_for(target, launcher.trace)) == set(launcher.IMPORTS)


@each_system
def test_a_large_frame_needs_no_other_helper_and_a_call_would_be_noticed(targets, unresolved):
    def trace(k):
        with k.function("kernel", 0):
            k.call("short", k.stack(I64, 100_000).address)

    assert unresolved(object_for(targets[0], trace)) == {"short"}


def test_code_for_windows_reaches_any_distance():
    plans = every_post_op(cycle(map(CpuEngine, WINDOWS)))
    images = [image for plan in plans for image in objects_of(plan)]
    images.append(object_for(WINDOWS[0], launcher.trace))

    assert {kind for image in images for _, kind in coff_relocations(image)} == {COFF_WHOLE_ADDRESS}


def test_the_linker_takes_the_stack_probe_from_windows():
    probe = ctypes.pythonapi.Py_IsInitialized  # any address will do
    libraries = {"ntdll": {"__chkstk": probe}}
    with (
        mock.patch.object(sys, "platform", "win32"),
        mock.patch.object(ctypes, "WinDLL", libraries.get, create=True),
    ):
        imports = linker._system_imports.__wrapped__()

    assert imports == {"__chkstk": ctypes.cast(probe, ctypes.c_void_p).value}
