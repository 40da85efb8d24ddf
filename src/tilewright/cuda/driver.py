"""NVIDIA's driver, through `cuda-bindings`. No other module calls it."""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from tilewright.errors import DeviceError, UnsupportedError
from tilewright.language.gpu import ENTRY, LEAST_CAPABILITY
from tilewright.operations.device_arrays import LEGACY_STREAM
from tilewright.operations.intake import Array

# The same for every compute capability that is supported.
MOST_BLOCKS = 2**31 - 1
MOST_PARAMETER_BYTES = 4096

_ADVICE = {
    "CUDA_ERROR_NOT_INITIALIZED": " A forked child cannot use CUDA: start processes with 'spawn'.",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": " The driver's PTX compiler is not installed.",
}


class Launch(NamedTuple):
    kernel: Any
    blocks: int
    threads: int
    parameters: int  # the address of a pointer to each


class _Caller(threading.local):
    stream = LEGACY_STREAM


class DeviceMemoryError(MemoryError, DeviceError):  # in the other order, Dask cannot unpickle it
    """A GPU has too little free memory."""


def bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise UnsupportedError(
            "the cuda engine needs cuda-bindings: pip install cuda-bindings"
        ) from None


def gpu_at(address: int) -> int:
    """The number of the GPU whose memory holds an address that another library allocated."""
    api = bindings()
    _start(api)
    attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, *results = api.cuPointerGetAttribute(attribute, address)
    if status:
        raise DeviceError(f"NVIDIA's driver finds no GPU at address {address:#x}: {status.name}")
    return int(results[0])


def _start(api: Any) -> bool:
    """Start the driver, and return whether it has any GPU."""
    try:
        (status,) = api.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise UnsupportedError(f"the cuda engine finds no NVIDIA driver: {error}") from None
    if status and status.name != "CUDA_ERROR_NO_DEVICE":
        advice = _ADVICE.get(status.name, "")
        raise UnsupportedError(f"NVIDIA's driver does not start: {status.name}.{advice}")
    return not status


class Driver:
    """One GPU's primary context, which PyTorch and CuPy use too. Use it inside `with driver`.

    Its work runs in the order in which it is given, whichever streams that is on.
    """

    def __init__(self, ordinal: int) -> None:
        self._api, self.ordinal, self.name = bindings(), ordinal, f"cuda:{ordinal}"
        if ordinal >= (count := self._count_devices()):
            found = f"only {count}, numbered from 0" if count else "none"
            raise UnsupportedError(f"there is no GPU {self.name}: NVIDIA's driver finds {found}")
        self._device = self._call("cuDeviceGet", ordinal)
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        if (major, minor) < LEAST_CAPABILITY:
            raise UnsupportedError(
                f"{self.name} has compute capability {major}.{minor}, but the cuda engine needs "
                f"{'.'.join(map(str, LEAST_CAPABILITY))} or later"
            )
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.total_bytes = int(self._call("cuDeviceTotalMem", self._device))
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        self._caller, self._order = _Caller(), threading.Lock()
        # The stream that has the last work, or None if the event stands for that.
        self._latest: int | None = LEGACY_STREAM
        with self:
            self._event = self._call(
                "cuEventCreate", int(self._api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            )

    def __enter__(self) -> Self:
        """Make the context current. Leaving restores the thread's own, and so its device."""
        self._call("cuCtxPushCurrent", self._context)
        return self

    def __exit__(self, *error: object) -> None:
        self._api.cuCtxPopCurrent()  # its status could only hide an earlier error

    def allocate(self, size: int) -> int:
        """The address of so many new bytes, aligned for any vector."""
        return int(self._call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def free_bytes(self) -> int:
        return int(self._call("cuMemGetInfo"))

    def upload(self, address: int, source: Array) -> None:
        """Copy a dense array to the GPU. Like `download`, it returns once the copy is complete."""
        self._enqueue("cuMemcpyHtoDAsync", (address, source.ctypes.data, source.nbytes))
        self.finish()

    def download(self, target: Array, address: int) -> None:
        self._enqueue("cuMemcpyDtoHAsync", (target.ctypes.data, address, target.nbytes))
        self.finish()

    def load(self, ptx: bytes) -> tuple[Any, Any]:
        """Load PTX, and return its module and its kernel."""
        module = self._call("cuModuleLoadData", ptx + b"\0")
        return module, self._call("cuModuleGetFunction", module, ENTRY.encode())

    def unload(self, module: Any) -> None:
        self._call("cuModuleUnload", module)

    def launch(self, launch: Launch) -> None:
        """Start a kernel. Its parameters are copied."""
        kernel, blocks, threads, parameters = launch
        self._enqueue("cuLaunchKernel", (kernel, blocks, 1, 1, threads, 1, 1, 0), (parameters, 0))

    def record(self, launch_all: Callable[[Callable[[Launch], object]], None]) -> Any:
        """A graph for `replay`, built node by node, since a capture would bar other threads."""
        graph, last = self._call("cuGraphCreate", 0), list[Any]()

        def add(launch: Launch) -> None:
            node = self._api.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.gridDimX, node.blockDimX, node.kernelParams = launch
            node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
            last[:] = [self._call("cuGraphAddKernelNode", graph, last, len(last), node)]

        try:
            launch_all(add)
            return self._call("cuGraphInstantiate", graph, 0)
        finally:
            self._call("cuGraphDestroy", graph)

    def replay(self, graph: Any) -> None:
        self._enqueue("cuGraphLaunch", (graph,))

    def discard(self, graph: Any) -> None:
        self._call("cuGraphExecDestroy", graph)

    def finish(self) -> None:
        """Wait for all the work so far."""
        with self._order:
            self._continue_on(stream := self._caller.stream)
        self._call("cuStreamSynchronize", self._api.CUstream(stream))

    @contextmanager
    def working_on(self, streams: Sequence[int]) -> Iterator[None]:
        """Put this thread's work on the first stream. The others take it as if it were on them."""
        own, *others = streams
        outer, self._caller.stream = self._caller.stream, own
        try:
            for stream in others:
                self._come_after(stream)
            yield
        finally:
            self._caller.stream = outer
            with self._order:
                self._leave(own)
            for stream in others:
                self.hold_back(stream)

    def hold_back(self, stream: int) -> None:
        """Make a stream wait for the work so far, without waiting here."""
        with self._order:
            self._hold_back(stream)

    def come_after(self, streams: Collection[int]) -> None:
        """Keep later work behind what others have put on some streams, which may be gone."""
        if not {LEGACY_STREAM, self._caller.stream}.issuperset(streams):
            self._call("cuCtxSynchronize")
            return
        for stream in streams:
            self._come_after(stream)

    def _come_after(self, stream: int) -> None:
        with self._order:
            self._continue_on(stream)
            if stream != self._caller.stream:
                self._leave(stream)

    def _enqueue(self, function: str, before: Sequence[Any], after: Sequence[Any] = ()) -> None:
        """Call a function of the driver, with the caller's stream among its arguments."""
        with self._order:
            self._continue_on(stream := self._caller.stream)
            self._call(function, *before, self._api.CUstream(stream), *after)

    def _continue_on(self, stream: int) -> None:
        self._hold_back(stream)
        self._latest = stream

    def _hold_back(self, stream: int) -> None:
        if stream == self._latest:
            return
        if self._latest is not None:
            self._call("cuEventRecord", self._event, self._api.CUstream(self._latest))
        self._call("cuStreamWaitEvent", self._api.CUstream(stream), self._event, 0)

    def _leave(self, stream: int) -> None:
        """Let the event stand for a stream, which its owner may destroy once the call returns."""
        if stream == self._latest != LEGACY_STREAM:
            self._call("cuEventRecord", self._event, self._api.CUstream(stream))
            self._latest = None

    def _count_devices(self) -> int:
        return int(self._call("cuDeviceGetCount")) if _start(self._api) else 0

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, self._device))

    def _call(self, function: str, *arguments: Any) -> Any:
        """Call the driver, check the status, and return the first result, if there is one."""
        status, *results = getattr(self._api, function)(*arguments)
        if status:
            kind = DeviceMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
            advice = _ADVICE.get(status.name, "")
            raise kind(f"{self.name}: {function} failed with {status.name}.{advice}")
        return results[0] if results else None
