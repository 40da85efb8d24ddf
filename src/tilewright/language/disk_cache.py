"""Object files kept between runs. Whatever goes wrong here costs only a recompile.

An entry is a SHA-256 of its key and contents, then the contents. ORC loads a damaged object
without complaint, so nothing reaches it unchecked.
"""

from __future__ import annotations

import hashlib
import os
import stat
import sys
import threading
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import NamedTuple

CAPACITY_BYTES = 64 << 20
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32
_WRITES_PER_TRIM = 64


def _source_digest() -> bytes:
    """A digest of the package's source, so an edit retires all entries. Empty without files."""
    digest, tree = hashlib.sha256(), os.walk(Path(__file__).parent.parent)
    sources = [f"{home}/{name}" for home, _, names in tree for name in names if name[-3:] == ".py"]
    try:
        for source in sorted(sources):
            with open(source, "rb", buffering=0) as file:  # noqa: PTH123 - half the time of a Path
                digest.update(file.read())
    except OSError:
        return b""
    return digest.digest() if sources else b""


def _installation() -> int | None:
    """A timestamp that changes when the package's files are replaced."""
    try:
        return Path(__file__).stat().st_mtime_ns
    except OSError:
        return None


# Taken on import: the files may be upgraded under a running process.
_INSTALLATION, _SOURCE = _installation(), _source_digest()


def folder() -> Path | None:
    """The folder of the cache's entries, or None if the cache is off."""
    setting = os.environ.get("TILEWRIGHT_CACHE", "")
    if setting.lower() == "off" or not _SOURCE:
        return None
    try:
        if setting:
            return Path(setting).expanduser()
        if sys.platform == "darwin":
            return Path.home() / "Library/Caches/tilewright"
        base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
        return Path(base or Path.home() / ".cache") / "tilewright"
    except RuntimeError:  # no home folder
        return None


def read(key: str) -> bytes | None:
    if (path := _path(key)) is None:
        return None
    with suppress(OSError), open(path, "rb", opener=_open_without_waiting) as file:
        if not _is_trusted(os.fstat(file.fileno())):
            return None
        stored = file.read()
        digest, image = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if digest == _checksum(path, image):
            return image
    return None


def write(key: str, image: bytes) -> None:
    # After an upgrade, a module that is imported late is not the one that the digest stands for.
    if (path := _path(key)) is None or _installation() != _INSTALLATION:
        return
    draft = path.with_name(f"{path.stem}.{os.getpid()}.{threading.get_ident()}{_SUFFIX}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.touch(mode=0o600, exist_ok=False)
        draft.write_bytes(_checksum(path, image) + image)
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
    # Listing a full cache is slow. The name's hash decides when, so short processes share the work.
    if int(path.stem, 16) % _WRITES_PER_TRIM == 0:
        _trim()


class Entry(NamedTuple):
    """A file of the cache. Thousands are listed at once, so it keeps no `Path` and no status."""

    path: str
    size: int
    modified: float

    def remove(self) -> None:
        Path(self.path).unlink(missing_ok=True)


def entries() -> list[Entry]:
    if (home := folder()) is None:
        return []
    found = []
    with suppress(OSError), os.scandir(home) as files:
        for file in files:
            if fnmatch(file.name, f"{'[0-9a-f]' * 64}*{_SUFFIX}"):
                with suppress(OSError):  # another process removed it
                    status = file.stat()
                    found.append(Entry(file.path, status.st_size, status.st_mtime))
    return found


def _trim() -> None:
    """Remove the oldest entries until the rest fit in `CAPACITY_BYTES`."""
    total = 0
    for entry in sorted(entries(), key=lambda entry: -entry.modified):
        total += entry.size
        if total > CAPACITY_BYTES:
            with suppress(OSError):
                entry.remove()


@cache
def _compiler_version() -> bytes:
    import llvmlite

    return str(llvmlite.__version__).encode()


def _path(key: str) -> Path | None:
    name = hashlib.sha256(_SOURCE + _compiler_version() + key.encode()).hexdigest()
    return home / f"{name}{_SUFFIX}" if (home := folder()) else None


def _checksum(path: Path, image: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + image).digest()


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))  # it might be a named pipe


def _is_trusted(status: os.stat_result) -> bool:
    """Whether an entry is a plain file that no other user could have made. It is run as code."""
    if not stat.S_ISREG(status.st_mode) or status.st_size > CAPACITY_BYTES:
        return False
    if sys.platform == "win32":
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022
