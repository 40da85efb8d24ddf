"""From a traced module to machine code in this process."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import count
from typing import Any, NamedTuple

from tilewright.language import disk_cache
from tilewright.language.bounded import BoundedCache
from tilewright.language.helpers import map_on_threads
from tilewright.language.kernel import Kernel
from tilewright.language.linker import Code, Linker, links_in_one_block
from tilewright.language.llvm import binding, emit, lock
from tilewright.language.target import Target, host_targets
from tilewright.verbose import report

_LOADED_KERNELS = 1024

# It is told, from any thread, how many kernels of a batch are compiled, and how many must be.
watcher: ContextVar[Callable[[int, int], None]] = ContextVar("watcher", default=lambda *_: None)


class Request(NamedTuple):
    """A module to load. The traced function's name, its settings and the target decide its code."""

    name: str
    settings: Hashable
    target: Target
    trace: Callable[[Kernel], None]
    exports: Sequence[str]
    imports: Mapping[str, int] | None = None

    @property
    def key(self) -> Hashable:
        return self.name, self.settings, self.target

    @property
    def disk_key(self) -> str | None:
        """The disk cache notices edits to this package's source, and to no other."""
        return repr(self.key) if self.name.startswith("tilewright.") else None


_idle_machines: dict[tuple[Target, bool], list[Any]] = {}


@contextmanager
def _target_machine(target: Target, is_hot: bool) -> Iterator[Any]:
    """A code generator that no other thread is using."""
    idle = _idle_machines.setdefault((target, is_hot), [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(target, is_hot)
    yield machine
    idle.append(machine)


def _new_machine(target: Target, is_hot: bool) -> Any:
    llvm = _with_all_targets()
    triple = llvm.Target.from_triple(target.triple)
    # LLVM gives each 64-bit division a 32-bit alternative, whose branches are slow to compile.
    features = target.features + ",-idivq-to-divl" * target.divides_quickly
    reach = "small" if links_in_one_block(target) else "large"
    # On x86, level 2 only adds a second scheduling for AMD's processors, which gain nothing by it.
    level = 1 if target.is_x86 else 2
    return triple.create_target_machine(
        target.cpu, features, opt=level if is_hot else 0, reloc="pic", codemodel=reach
    )


@cache
def _with_all_targets() -> Any:
    llvm = binding()
    llvm.initialize_all_targets()  # only now, since a cached kernel needs just the native one
    llvm.initialize_all_asmprinters()
    return llvm


def translate(kernel: Kernel, *, assembly: bool = False) -> bytes:
    """An object file, or its assembly. A trace is already scheduled, so it needs no optimiser.

    Hold the lock to call it, or have it held by a thread that waits for this one.
    """
    llvm = binding()
    # Types and constants die with their context.
    with _target_machine(kernel.target, kernel.is_hot) as machine, llvm.create_context() as context:
        source = f'target triple = "{machine.triple}"\n{kernel.module}'
        with llvm.parse_assembly(source, context) as module:
            module.data_layout = str(machine.target_data)
            module.verify()
            _promote_variables(module, machine)
            return emit(machine, module, assembly=assembly)


def _promote_variables(module: Any, machine: Any) -> None:
    llvm = binding()
    with llvm.create_new_module_pass_manager() as passes:
        passes.add_sroa_pass()
        passes.add_dead_code_elimination_pass()  # far quicker here than in the code generator
        # llvmlite loses 1.5 KB with each builder, but does not promise that one can run twice.
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))


@cache
def _linker() -> Linker:
    return Linker(host_targets()[0])


_loaded: BoundedCache[Hashable, Code] = BoundedCache(_LOADED_KERNELS)


def load(
    name: str,
    settings: Hashable,
    target: Target,
    trace: Callable[[Kernel], None],
    exports: Sequence[str],
    imports: Mapping[str, int] | None = None,
) -> Code:
    """The code that `trace` writes, from memory, from disk or from the compiler."""
    return load_all([Request(name, settings, target, trace, exports, imports)])[0]


def load_all(requests: Iterable[Request], threads: int = 1) -> list[Code]:
    """The code for each request. What no cache has is compiled once, on up to so many threads."""
    distinct: dict[Hashable, tuple[int, Request]] = {}
    places = [distinct.setdefault(each.key, (len(distinct), each))[0] for each in requests]
    with lock:
        codes = {i: code for i, request in distinct.values() if (code := _cached(request))}
        if missing := [(i, request) for i, request in distinct.values() if i not in codes]:
            # Kernels with many settings take longest, and go first so that threads end together.
            missing.sort(key=lambda pair: -len(repr(pair[1].settings)))
            images = _compiled([request for _, request in missing], threads)
            for (i, request), image in zip(missing, images, strict=True):
                codes[i] = _linked(request, image)
    return [codes[i] for i in places]


def _cached(request: Request) -> Code | None:
    if (code := _loaded.get(request.key)) is not None:
        return code
    if (key := request.disk_key) and (image := disk_cache.read(key)):
        try:
            return _linked(request, image)
        except RuntimeError as error:
            report(f"cached {request.name} does not link: {error}")
    return None


def _compiled(requests: Sequence[Request], threads: int) -> list[bytes]:
    """The object files. Each goes to disk at once, so an interrupted batch is not lost."""
    watch, done = watcher.get(), count(1)

    def compile_one(request: Request) -> bytes:
        report(f"compiling {request.name} for {request.target.isa}")
        request.trace(kernel := Kernel(request.target))
        image = translate(kernel)
        if key := request.disk_key:
            disk_cache.write(key, image)
        watch(next(done), len(requests))
        return image

    watch(0, len(requests))
    _with_all_targets()  # which must not race with a thread that generates code
    return map_on_threads(compile_one, requests, threads)


def _linked(request: Request, image: bytes) -> Code:
    code = _linker().link(image, request.exports, request.imports or {})
    _loaded.put(request.key, code)
    return code
