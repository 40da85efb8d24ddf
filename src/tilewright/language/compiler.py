"""From a traced module to machine code in this process."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any

from tilewright.language import disk_cache
from tilewright.language.bounded import BoundedCache
from tilewright.language.kernel import Kernel
from tilewright.language.linker import Code, Linker, links_in_one_block
from tilewright.language.llvm import binding, lock
from tilewright.language.target import Target, host_targets
from tilewright.verbose import report

_LOADED_KERNELS = 1024


@cache
def _target_machine(target: Target, is_hot: bool) -> Any:
    llvm = binding()
    llvm.initialize_all_targets()  # only now, since a cached kernel needs just the native one
    llvm.initialize_all_asmprinters()
    triple = llvm.Target.from_triple(target.triple)
    # LLVM gives each 64-bit division a 32-bit alternative, whose branches are slow to compile.
    features = target.features + ",-idivq-to-divl" * target.divides_quickly
    reach = "small" if links_in_one_block(target) else "large"
    return triple.create_target_machine(
        target.cpu, features, opt=2 if is_hot else 0, reloc="pic", codemodel=reach
    )


def translate(kernel: Kernel, *, assembly: bool = False) -> bytes:
    """An object file, or its assembly. A trace is already scheduled, so it needs no optimiser."""
    with lock:
        llvm, machine = binding(), _target_machine(kernel.target, kernel.is_hot)
        with llvm.create_context() as context:  # types and constants die with their context
            source = f'target triple = "{machine.triple}"\n{kernel.module}'
            with llvm.parse_assembly(source, context) as module:
                module.data_layout = str(machine.target_data)
                module.verify()
                _promote_variables(module, machine)
                if assembly:
                    return str(machine.emit_assembly(module)).encode()
                return bytes(machine.emit_object(module))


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
    """The code that `trace` writes, from memory, from disk or from the compiler.

    The name of the function that is traced, its settings and the target must decide that code.
    """
    key = (name, settings, target)
    with lock:
        if (code := _loaded.get(key)) is not None:
            return code
        # The disk cache notices edits to this package's source, and to no other.
        entry = repr(key) if name.startswith("tilewright.") else None
        if entry and (image := disk_cache.read(entry)):
            try:
                code = _linker().link(image, exports, imports or {})
            except RuntimeError as error:
                report(f"cached {name} does not link: {error}")
        if code is None:
            report(f"compiling {name} for {target.isa}")
            trace(kernel := Kernel(target))
            code = _linker().link(image := translate(kernel), exports, imports or {})
            if entry:
                disk_cache.write(entry, image)
        _loaded.put(key, code)
        return code
