"""GPUs, real or imitated, and a way to run the usual checks on arrays that lie there."""

import os
import platform
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.support.gpu.driver import MockDriver
from tests.support.gpu.hosting import HostedKernel
from tests.support.gpu.ptxas import assert_assembles_without_spills
from tilewright.cuda import device, driver, memory
from tilewright.cuda.arrays import DeviceArray
from tilewright.language import compiler
from tilewright.language.target import host_targets
from tilewright.operations.specs import spec_of
from tilewright.planning import lookup
from tilewright.planning.plans import primitives
from tilewright.runtime.arrays import placement

_texts, _modules = {}, {}


def _ptx_of(name, settings, trace):
    """As `language.gpu.ptx_of`, but the module is kept, which a hit on disk would not have."""
    if (name, settings) not in _texts:
        kernel = trace()
        _texts[name, settings] = text = compiler.translate(kernel, assembly=True)
        _modules[text] = str(kernel.module), kernel.threads
        _kernel_of(text)
        if os.environ.get("TILEWRIGHT_TEST_PTXAS"):
            assert_assembles_without_spills(text, f"{name}{settings}")
    return _texts[name, settings]


@cache
def _kernel_of(ptx):
    return HostedKernel(*_modules[ptx])


@contextmanager
def driven_by(bindings):
    """A process whose engines start afresh on these bindings."""
    with (
        mock.patch.object(driver, "bindings", lambda: bindings),
        mock.patch.dict(lookup._gpus, clear=True),
    ):
        primitives.clear()
        yield
    primitives.clear()


@contextmanager
def imitated_gpus(**options):
    """Yields the `MockDriver`."""
    is_x86 = platform.machine() == "x86_64" and sys.platform != "win32"
    if not (is_x86 and host_targets()[0].has("f16c")):
        pytest.skip("GPUs are imitated only on x86-64 with F16C, outside Windows")
    bindings = MockDriver(_kernel_of, **options)
    with driven_by(bindings), mock.patch.object(device, "ptx_of", _ptx_of):
        yield bindings


def real_gpu():
    try:
        return lookup.find_engine("cuda")
    except tw.UnsupportedError as error:
        pytest.skip(str(error))


@contextmanager
def counting_copies(engine):
    """Yields a list, which at the end holds the numbers of copies to a GPU and from it."""
    own, counts = engine.device.driver, []
    with (
        mock.patch.object(own, "upload", wraps=own.upload) as upload,
        mock.patch.object(own, "download", wraps=own.download) as download,
    ):
        yield counts
    counts += upload.call_count, download.call_count


class AsTheyLie:
    """An engine for the checks in `tests.support`, whose arrays keep their strides on the GPU.

    On an imitated GPU each block ends or starts at a guard page, and threads run in one order or
    the other, by turns.
    """

    def __init__(self, engine, bindings=None):
        self.engine, self.bindings = engine, bindings

    def plans(self, operation):
        return [_Plan(self, plan) for plan in self.engine.plans(operation)]

    def run(self, primitive, inputs, outputs):
        with ExitStack() as stack:
            if self.bindings:
                self.bindings.is_reversed ^= True
                stack.enter_context(mock.patch.object(memory, "size_class", lambda n: n + -n % 16))
            there = [self._moved(array) for array in (*inputs, *outputs)]
            primitive(*there[: len(inputs)], out=tuple(there[len(inputs) :]))
            with self.engine.device.driver:
                for array, copy in zip(outputs, there[len(inputs) :], strict=True):
                    self.engine.device.driver.download(_span(array), copy._block.address)
                del there, copy
                self.engine.device.pool.release()

    def _moved(self, array):
        copy = DeviceArray(self.engine.device, spec_of("an array", array))
        with self.engine.device.driver:
            self.engine.device.driver.upload(copy._block.address, _span(array))
        return copy


class _Plan:
    def __init__(self, engine, plan):
        self._engine, self._plan = engine, plan
        self.name, self.operation = plan.name, plan.operation

    def compile(self):
        primitive = self._plan.compile()
        return lambda *inputs, out: self._engine.run(primitive, inputs, out)

    def __str__(self):
        return str(self._plan)


def _span(array):
    """The bytes from an array's lowest address to its highest, gaps included."""
    spec = spec_of("an array", array)
    lowest = array[*(slice(None, None, -1 if s < 0 else 1) for s in array.strides), ...]
    assert lowest.ctypes.data == array.ctypes.data - placement(spec)[0]
    return np.lib.stride_tricks.as_strided(
        lowest.view(f"u{array.itemsize}"), (spec.span,), (array.itemsize,)
    )
