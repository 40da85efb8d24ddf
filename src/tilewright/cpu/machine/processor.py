"""What planning knows of the processor."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from tilewright.language.target import TARGETS, Target, host_targets
from tilewright.operations.parameters import choice


class Caches(NamedTuple):
    """The sizes of the caches in bytes. The defaults are modest, for a system that hides them."""

    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20


@dataclass(frozen=True)
class Machine:
    target: Target
    caches: Caches
    threads: int


def chosen_target() -> Target:
    """The widest target that the processor has and TILEWRIGHT_ISA allows."""
    targets = host_targets()
    if not (cap := os.environ.get("TILEWRIGHT_ISA", "").strip().lower()):
        return targets[0]
    widest = TARGETS[choice("TILEWRIGHT_ISA", cap, TARGETS)].vector_bytes
    return next(target for target in targets if target.vector_bytes <= widest)


@cache
def host_caches() -> Caches:
    sizes = _darwin_caches() if sys.platform == "darwin" else _windows_caches() or _linux_caches()
    return Caches(*(sizes.get(level) or usual for level, usual in enumerate(Caches(), start=1)))


def _linux_caches() -> dict[int, int]:
    sizes = {}
    with suppress(OSError, ValueError):  # the first index that is missing ends the list
        for index in count():
            folder = f"/sys/devices/system/cpu/cpu0/cache/index{index}"
            kind, level, size = (Path(folder, n).read_bytes() for n in ("type", "level", "size"))
            if not kind.startswith(b"Instruction"):
                sizes[int(level)] = int(size.strip().removesuffix(b"K")) << 10
    return sizes


def _darwin_caches() -> dict[int, int]:
    def read(name: str) -> int:
        value, length = ctypes.c_int64(), ctypes.c_size_t(8)
        query = ctypes.CDLL(None).sysctlbyname
        query(name.encode(), ctypes.byref(value), ctypes.byref(length), None, ctypes.c_size_t(0))
        return value.value

    sharers = read("hw.perflevel0.cpusperl2") or 1
    return {
        1: read("hw.l1dcachesize"),
        2: read("hw.l2cachesize") // sharers,
        3: read("hw.l3cachesize"),
    }


def _windows_caches() -> dict[int, int]:
    if sys.platform != "win32":
        return {}
    query, length = ctypes.windll.kernel32.GetLogicalProcessorInformation, ctypes.c_ulong()
    query(None, ctypes.byref(length))
    query(records := ctypes.create_string_buffer(length.value), ctypes.byref(length))
    # Each is a SYSTEM_LOGICAL_PROCESSOR_INFORMATION. The first core's caches count, as on Linux.
    cache_relation, instructions = 2, 1
    return {
        level: size
        for cores, relation, level, size, kind in struct.iter_unpack("<QI4xB3xII4x", records)
        if cores & 1 and relation == cache_relation and kind != instructions
    }
