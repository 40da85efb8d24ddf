"""A stand-in for `cuda.bindings.driver` that holds its caller to CUDA's documented rules.

Device memory is the host's, beside guard pages and filled with NaN. Work on a stream is done as
late as it may be, so a missing wait shows as missing results.
"""

import ctypes
import threading
from collections import defaultdict, deque
from enum import IntEnum
from functools import partial, wraps
from itertools import count

from tests.support.guards import guarded_bytes

LEGACY, PER_THREAD = 1, 2


class CUresult(IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NOT_INITIALIZED = 3
    CUDA_ERROR_NO_DEVICE = 100
    CUDA_ERROR_INVALID_DEVICE = 101
    CUDA_ERROR_INVALID_CONTEXT = 201
    CUDA_ERROR_INVALID_PTX = 218
    CUDA_ERROR_INVALID_HANDLE = 400
    CUDA_ERROR_NOT_FOUND = 500
    CUDA_ERROR_ILLEGAL_ADDRESS = 700
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803


class CUdevice_attribute(IntEnum):
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76


class CUpointer_attribute(IntEnum):
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9


class CUevent_flags(IntEnum):
    CU_EVENT_DISABLE_TIMING = 2


class KernelNode(ctypes.Structure):
    """The leading fields of cuda.h's CUDA_KERNEL_NODE_PARAMS."""

    _fields_ = (
        ("func", ctypes.c_size_t),
        *((f"{part}Dim{axis}", ctypes.c_uint) for part in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", ctypes.c_uint),
        ("kernelParams", ctypes.c_size_t),
    )


class _Refused(Exception):
    pass


def _require(condition, error="INVALID_VALUE"):
    if not condition:
        raise _Refused(CUresult[f"CUDA_ERROR_{error}"])


def _call(needs_context=True):
    """Gives a method the bindings' form of result: a tuple that starts with a status."""

    def decorate(method):
        @wraps(method)
        def call(self, *arguments):
            with self._lock:
                self.calls.append(method.__name__)
                try:
                    if failure := self.failures.get(method.__name__):
                        raise _Refused(failure)
                    _require(self._is_started or method.__name__ == "cuInit", "NOT_INITIALIZED")
                    _require(self.contexts or not needs_context, "INVALID_CONTEXT")
                    result = method(self, *arguments)
                except _Refused as refusal:
                    return refusal.args
            results = () if result is None else result if type(result) is tuple else (result,)
            return CUresult.CUDA_SUCCESS, *results

        return call

    return decorate


class Wait(partial):
    """An entry of a stream that does another's work up to an event."""


class Stream:
    """A queue of work. No stream waits for another unasked, as if none were a blocking one."""

    def __init__(self):
        self.pending, self.done, self.is_destroyed = deque(), 0, False

    def end(self):
        """A function that does the work so far."""
        return partial(self._run_to, self.done + len(self.pending))

    def _run_to(self, count):
        while self.done < count:
            self.done += 1
            self.pending.popleft()()


class MockDriver:
    CUdevice_attribute, CUevent_flags, CUstream = CUdevice_attribute, CUevent_flags, int
    CUpointer_attribute = CUpointer_attribute
    CUDA_KERNEL_NODE_PARAMS = KernelNode

    def __init__(self, kernel_of, devices=1, capability=(8, 0), multiprocessors=2, memory=1 << 30):
        """`kernel_of` gives the `HostedKernel` that some PTX was made from."""
        self._kernel_of, self._devices, self._memory = kernel_of, devices, memory
        self._attributes = dict(
            zip(CUdevice_attribute, (multiprocessors, *capability), strict=True)
        )
        self.calls = deque(maxlen=1000)
        self.failures = {}  # a status for each function that is to fail
        self.is_reversed = False  # the order of threads, and which end of a block has its guard
        self.allocations, self.modules, self.events, self.graphs = {}, {}, {}, {}
        self.streams = defaultdict(Stream)
        self.foreign = {}  # the GPU of each range of addresses that another library allocated
        self._is_started, self._handles = False, count(1 << 20)
        self._lock, self._thread = threading.RLock(), threading.local()

    @property
    def contexts(self):
        """The calling thread's stack of them. A context's handle is its device's number + 1."""
        return vars(self._thread).setdefault("contexts", [])

    @property
    def pending(self):
        """Whether any kernel or copy has yet to run. A stream's waits do not count."""
        return any(type(work) is not Wait for s in self.streams.values() for work in s.pending)

    def finish(self, stream=LEGACY):
        """Do the work that a stream comes after."""
        with self._lock:
            self.streams[LEGACY if stream == PER_THREAD else stream].end()()

    @_call(needs_context=False)
    def cuInit(self, flags):
        _require(flags == 0)
        _require(self._devices, "NO_DEVICE")
        self._is_started = True

    @_call(needs_context=False)
    def cuDeviceGetCount(self):
        return self._devices

    @_call(needs_context=False)
    def cuDeviceGet(self, ordinal):
        _require(0 <= ordinal < self._devices, "INVALID_DEVICE")
        return ordinal

    @_call(needs_context=False)
    def cuDeviceGetAttribute(self, attribute, device):
        return self._attributes[attribute]

    @_call(needs_context=False)
    def cuDeviceTotalMem(self, device):
        return self._memory

    @_call(needs_context=False)
    def cuDevicePrimaryCtxRetain(self, device):
        return device + 1

    @_call(needs_context=False)
    def cuCtxPushCurrent(self, context):
        _require(1 <= context <= self._devices, "INVALID_CONTEXT")
        self.contexts.append(context)

    @_call()
    def cuCtxPopCurrent(self):
        return self.contexts.pop()

    @_call()
    def cuCtxSynchronize(self):
        for stream in list(self.streams):
            self.finish(stream)

    @_call()
    def cuStreamSynchronize(self, stream):
        self._stream(stream).end()()

    @_call(needs_context=False)
    def cuPointerGetAttribute(self, attribute, address):
        _require(attribute == CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
        ordinals = [ordinal for span, ordinal in self.foreign.items() if address in span]
        _require(ordinals)
        return ordinals[-1]

    @_call()
    def cuMemGetInfo(self):
        return self._free_bytes(), self._memory

    @_call()
    def cuMemAlloc(self, size):
        _require(size > 0)
        _require(size <= self._free_bytes(), "OUT_OF_MEMORY")
        memory = guarded_bytes(size, at_end=not self.is_reversed)
        self.allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    @_call()
    def cuMemFree(self, address):
        _require(address in self.allocations)
        assert not self.pending, "cuMemFree need not wait for work that uses the memory"
        del self.allocations[address]

    @_call()
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._require_allocated(target, size)
        self._enqueue(stream, ctypes.memmove, target, source, size)

    @_call()
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._require_allocated(source, size)
        self._enqueue(stream, ctypes.memmove, target, source, size)

    @_call()
    def cuModuleLoadData(self, image):
        _require(image.endswith(b"\0"), "INVALID_PTX")
        self.modules[handle := next(self._handles)] = self.contexts[-1], image[:-1]
        return handle

    @_call()
    def cuModuleGetFunction(self, module, name):
        _require(b".entry " + name + b"(" in self.modules[module][1], "NOT_FOUND")
        return module

    @_call()
    def cuModuleUnload(self, module):
        assert not self.pending, "a kernel of the module may still be running"
        _require(self.modules.pop(module, None), "INVALID_HANDLE")

    @_call()
    def cuLaunchKernel(self, function, *arguments):
        *shape, shared_bytes, stream, parameters, extra = arguments
        assert not extra
        self._enqueue(stream, self._launch(function, shape, shared_bytes, parameters))

    @_call()
    def cuGraphCreate(self, flags):
        self.graphs[handle := next(self._handles)] = []
        return handle

    @_call()
    def cuGraphAddKernelNode(self, graph, dependencies, count, node):
        nodes = self.graphs[graph]
        assert list(dependencies[:count]) == [handle for handle, *_ in nodes[-1:]], "no chain"
        shape = [getattr(node, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
        launch = self._launch(node.func, shape, node.sharedMemBytes, node.kernelParams)
        nodes.append((handle := next(self._handles), node.func, launch))
        return handle

    @_call()
    def cuGraphInstantiate(self, graph, flags):
        self.graphs[handle := next(self._handles)] = tuple(self.graphs[graph])
        return handle

    @_call()
    def cuGraphDestroy(self, graph):
        _require(type(self.graphs.pop(graph, None)) is list, "INVALID_HANDLE")

    @_call()
    def cuGraphExecDestroy(self, graph):
        _require(type(self.graphs.pop(graph, None)) is tuple, "INVALID_HANDLE")

    @_call()
    def cuGraphLaunch(self, graph, stream):
        _require(type(self.graphs.get(graph)) is tuple, "INVALID_HANDLE")
        for _, function, launch in self.graphs[graph]:
            _require(function in self.modules, "INVALID_HANDLE")
            self._enqueue(stream, launch)

    @_call()
    def cuEventCreate(self, flags):
        self.events[handle := next(self._handles)] = lambda: None
        return handle

    @_call()
    def cuEventRecord(self, event, stream):
        _require(event in self.events, "INVALID_HANDLE")
        self.events[event] = self._stream(stream).end()

    @_call()
    def cuStreamWaitEvent(self, stream, event, flags):
        _require(event in self.events and flags == 0, "INVALID_HANDLE")
        self._stream(stream).pending.append(Wait(self.events[event]))

    def _launch(self, function, shape, shared_bytes, parameters):
        context, ptx = self.modules.get(function, (None, None))
        _require(context == self.contexts[-1], "INVALID_HANDLE")
        kernel, blocks, threads = self._kernel_of(ptx), shape[0], shape[3]
        assert shape == [blocks, 1, 1, threads, 1, 1] and not shared_bytes
        _require(1 <= blocks < 2**31 and threads == kernel.threads <= 1024)
        _require(sum(kernel.parameter_sizes) <= 4096 and sum(map(len, kernel.shared)) <= 48 << 10)
        return partial(kernel.run, kernel.capture(parameters), blocks, threads, self.is_reversed)

    def _free_bytes(self):
        return self._memory - sum(map(len, self.allocations.values()))

    def _require_allocated(self, address, size):
        blocks = self.allocations.items()
        _require(any(start <= address <= start + len(block) - size for start, block in blocks))

    def _enqueue(self, stream, work, *arguments):
        self._stream(stream).pending.append(partial(work, *arguments))

    def _stream(self, handle):
        assert handle != PER_THREAD, "it means another stream on each thread"
        assert not self.streams[handle].is_destroyed
        return self.streams[handle]
