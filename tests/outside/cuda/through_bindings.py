"""Runs the engine through the real `cuda-bindings`, with the imitated driver beneath them.

The C signatures here are those of cuda.h. It is a script, since the bindings load a driver once.
"""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from unittest import mock

import numpy as np

import tilewright as tw
from tests.support.gpu.driver import KernelNode
from tests.support.gpu.lending import Lent, LentByInterface, taken
from tests.support.gpu.machines import imitated_gpus
from tests.support.graphs import assert_same, interpret, random_graph
from tilewright.cuda import driver
from tilewright.graph import Model

HANDLE = c_size_t  # any pointer
# The types that each function writes through its first parameters, and those of the rest.
SIGNATURES = {
    "cuInit": ([], [c_uint]),
    "cuDeviceGetCount": ([c_int], []),
    "cuDeviceGet": ([c_int], [c_int]),
    "cuDeviceGetAttribute": ([c_int], [c_int, c_int]),
    "cuDeviceTotalMem": ([c_size_t], [c_int]),
    "cuDevicePrimaryCtxRetain": ([HANDLE], [c_int]),
    "cuCtxPushCurrent": ([], [HANDLE]),
    "cuCtxPopCurrent": ([HANDLE], []),
    "cuCtxSynchronize": ([], []),
    "cuStreamSynchronize": ([], [HANDLE]),
    "cuPointerGetAttribute": ([c_int], [c_int, HANDLE]),
    "cuMemGetInfo": ([c_size_t, c_size_t], []),
    "cuMemAlloc": ([HANDLE], [c_size_t]),
    "cuMemFree": ([], [HANDLE]),
    "cuMemcpyHtoDAsync": ([], [HANDLE, HANDLE, c_size_t, HANDLE]),
    "cuMemcpyDtoHAsync": ([], [HANDLE, HANDLE, c_size_t, HANDLE]),
    "cuModuleLoadData": ([HANDLE], [c_char_p]),
    "cuModuleGetFunction": ([HANDLE], [HANDLE, c_char_p]),
    "cuModuleUnload": ([], [HANDLE]),
    "cuLaunchKernel": ([], [HANDLE, *[c_uint] * 7, HANDLE, HANDLE, HANDLE]),
    "cuGraphCreate": ([HANDLE], [c_uint]),
    "cuGraphAddKernelNode": ([HANDLE], [HANDLE, POINTER(HANDLE), c_size_t, POINTER(KernelNode)]),
    "cuGraphInstantiate": ([HANDLE], [HANDLE, c_uint64]),
    "cuGraphDestroy": ([], [HANDLE]),
    "cuGraphLaunch": ([], [HANDLE, HANDLE]),
    "cuGraphExecDestroy": ([], [HANDLE]),
    "cuEventCreate": ([HANDLE], [c_uint]),
    "cuEventRecord": ([], [HANDLE, HANDLE]),
    "cuStreamWaitEvent": ([], [HANDLE, HANDLE, c_uint]),
}
CALLED = set()


def as_c_function(imitation, name, outputs, inputs):
    def function(*arguments):
        CALLED.add(name)
        given = arguments[len(outputs) :]
        if name == "cuModuleLoadData":  # ctypes has taken off the zero that ends it
            given = [given[0] + b"\0"]
        if name == "cuGraphAddKernelNode":
            given = [*given[:-1], given[-1].contents]
        status, *results = getattr(imitation, name)(*given)
        for pointer, result in zip(arguments, results, strict=False):
            pointer[0] = result
        return status

    return ctypes.CFUNCTYPE(c_int, *map(ctypes.POINTER, outputs), *inputs)(function)


def use_the_engine(imitation):
    x = np.arange(96, dtype=np.float32).reshape(2, 3, 4, 4)
    w = np.ones((2, 3, 3, 3), np.float32)
    np.testing.assert_array_equal(tw.conv(x, w, engine="cuda"), tw.conv(x, w, algorithm="direct"))
    np.testing.assert_array_equal(taken(tw.reduce(Lent(x), "max", 1), stream=77), x.max(1))
    assert tw.elementwise(LentByInterface(imitation, x, 1, stream=77)).device == "cuda:1"
    graph, inputs = random_graph(0)
    model = Model(graph, "cuda")
    for _ in range(2):
        assert_same(model.run(inputs), interpret(graph, inputs), "a graph")
    try:
        tw.pad(x, 99, engine="cuda")
    except MemoryError as error:
        assert "of 1,048,576 are free" in str(error)
    else:
        raise AssertionError("there cannot have been room")


def main(library):
    real_bindings = driver.bindings
    with imitated_gpus(devices=2, memory=1 << 20) as imitation:
        functions = {n.encode(): as_c_function(imitation, n, *s) for n, s in SIGNATURES.items()}

        functions[b"cuGraphInstantiateWithFlags"] = functions[b"cuGraphInstantiate"]

        @ctypes.CFUNCTYPE(c_void_p, c_char_p)
        def resolve(name):
            return ctypes.cast(functions.get(name), c_void_p).value

        hook = c_void_p.in_dll(ctypes.CDLL(library), "resolve")
        hook.value = ctypes.cast(resolve, c_void_p).value
        with mock.patch.object(driver, "bindings", real_bindings):
            use_the_engine(imitation)
            with (own := driver.Driver(0)):
                own.unload(own.load(b".entry kernel(")[0])
                own.discard(own.record(lambda add: None))
    assert set(SIGNATURES) == CALLED, set(SIGNATURES) - CALLED


if __name__ == "__main__":
    main(sys.argv[1])
