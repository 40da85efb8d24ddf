"""Show the processor, its instruction set, the threads and the kernel cache.

environment:
  TILEWRIGHT_THREADS  the number of threads
  TILEWRIGHT_ISA      the widest instruction set to use: avx512, avx2, sse2 or neon
  TILEWRIGHT_CACHE    the cache's folder, or off
"""

from __future__ import annotations

import platform
import re
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import tilewright as tw
from tilewright.cli.answers import Answer, size_text
from tilewright.cli.commands.cache import contents
from tilewright.cpu.machine.cores import allowed_cores
from tilewright.cpu.machine.processor import host_caches
from tilewright.graph.report import table
from tilewright.language.target import host_targets
from tilewright.planning.lookup import CPU

_PACKAGES = ("numpy", "llvmlite", "onnx", "tflite", "pillow")


def add_options(parser: ArgumentParser) -> None:
    """This command has no options of its own."""


def execute(options: Namespace) -> Answer:
    isa = CPU.target.isa if CPU.target else None
    available = [target.isa for target in host_targets()] if isa else []
    caches, cache, processor = host_caches()._asdict(), contents(), _processor()
    versions = {"tilewright": tw.__version__, "python": platform.python_version()} | _installed()
    rows = [
        ("processor", processor),
        ("isa", f"{isa} (of {', '.join(available)})" if isa else "none: NumPy runs everything"),
        ("data caches", ", ".join(f"{k.upper()} {size_text(n)}" for k, n in caches.items())),
        ("threads", f"{tw.get_threads()}, on {allowed_cores()} cores"),
        ("kernel cache", cache.text),
        ("versions", ", ".join(map(" ".join, versions.items()))),
    ]
    facts = {
        "processor": processor,
        "isa": isa,
        "available_isas": available,
        "data_caches": caches,
        "threads": tw.get_threads(),
        "cores": allowed_cores(),
        "cache": cache.facts,
        "versions": versions,
    }
    return Answer(table(rows), facts)


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1].strip()
    return platform.processor() or platform.machine()


def _installed() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
