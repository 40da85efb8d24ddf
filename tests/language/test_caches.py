import errno
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, c_int64
from pathlib import Path

import pytest

from tests.support.processes import run_script
from tilewright.language import compiler, disk_cache
from tilewright.language.bounded import BoundedCache
from tilewright.language.target import host_targets

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "kernels"))
    monkeypatch.setattr(compiler, "_loaded", BoundedCache(0))
    return tmp_path / "kernels"


def compiles(number=7, name="tilewright.constant", target=None):
    """Load and check a function that returns the number, and tell whether it was compiled."""
    traces = []

    def trace(k):
        traces.append(k)
        with k.function("constant", 0):
            k.leave(number)

    code = compiler.load(name, number, target or host_targets()[0], trace, ["constant"])
    assert CFUNCTYPE(c_int64)(code["constant"])() == number
    return bool(traces)


def test_a_hit_skips_tracing(folder):
    assert [compiles(1), compiles(2), compiles(1), compiles(2)] == [True, True, False, False]


def test_each_target_has_its_own_entry(folder):
    assert all(compiles(target=target) for target in host_targets())


@pytest.mark.parametrize(
    ("name", "newer"), [("_SOURCE", b"edited"), ("_compiler_version", lambda: b"99")]
)
def test_an_upgrade_retires_entries(name, newer, folder, monkeypatch):
    compiles()
    monkeypatch.setattr(disk_cache, name, newer)
    assert compiles()


def test_nothing_is_kept_after_an_upgrade_under_a_running_process(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "_INSTALLATION", disk_cache._INSTALLATION - 1)
    assert [compiles(), compiles()] == [True, True]


def test_code_from_outside_the_package_is_not_kept(folder):
    assert compiles(name="mine.constant")
    assert not folder.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: b"",
        lambda stored: stored[: len(stored) // 2],
        lambda stored: stored[:96] + bytes(128) + stored[224:],
        lambda stored: stored[:-1] + bytes([stored[-1] ^ 1]),
        lambda stored: stored + b"\0",
    ],
    ids=["emptied", "truncated", "zeroed", "one bit", "extended"],
)
def test_a_damaged_entry_is_replaced(damage, folder):
    compiles()
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))

    assert [compiles(), compiles()] == [True, False]


def test_another_kernel_under_this_name_is_not_run(folder):
    compiles(1)
    [first] = folder.iterdir()
    compiles(2)
    [second] = set(folder.iterdir()) - {first}
    first.write_bytes(second.read_bytes())

    assert compiles(1)


def test_an_entry_that_does_not_link_is_replaced(folder):
    compiles()
    [entry] = folder.iterdir()
    entry.write_bytes(disk_cache._checksum(entry, b"no object") + b"no object")

    assert [compiles(), compiles()] == [True, False]


@posix_only
def test_an_entry_that_others_could_write_is_not_run(folder):
    compiles()
    [entry] = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.chmod(0o666)

    assert compiles()


@posix_only
def test_an_entry_of_another_user_is_not_run(folder, monkeypatch):
    compiles()
    [entry] = folder.iterdir()
    if os.geteuid() == 0:
        os.chown(entry, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)

    assert compiles()


@posix_only
@pytest.mark.parametrize("make", ["mkdir", "mkfifo"])
def test_an_entry_that_is_no_file_is_passed_over(make, folder):
    compiles()
    [entry] = folder.iterdir()
    entry.unlink()
    getattr(os, make)(entry)

    assert compiles()
    assert list(folder.iterdir()) == [entry]


@posix_only
def test_a_full_disk_leaves_no_half_entry(folder):
    run_script(
        """
        import resource
        from tests.language.test_caches import compiles
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert compiles() and not compiles()
    """,
        PYTHONDONTWRITEBYTECODE=1,
    )
    assert list(folder.iterdir()) == []


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    compiles(1)
    for change in ("mkdir", "touch", "write_bytes", "replace", "unlink"):
        monkeypatch.setattr(Path, change, refuse)  # permissions would not stop root

    assert [compiles(1), compiles(2), compiles(2)] == [False, True, True]


def test_a_file_in_place_of_the_folder_is_left_alone(folder):
    folder.write_text("mine")

    assert [compiles(), compiles()] == [True, True]
    assert folder.read_text() == "mine"


def test_the_cache_can_be_turned_off(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("TILEWRIGHT_CACHE", "off")

    assert [compiles(), compiles()] == [True, True]
    assert list(folder.parent.iterdir()) == []


def test_the_size_is_capped_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "CAPACITY_BYTES", 10 * 1032)
    monkeypatch.setattr(disk_cache, "_WRITES_PER_TRIM", 1)
    folder.mkdir()
    (folder / "notes.kernel").write_bytes(bytes(50_000))
    for age in range(30):
        disk_cache.write(str(age), bytes(1000))
        os.utime(disk_cache._path(str(age)), (age, age))

    assert [age for age in range(30) if disk_cache.read(str(age))] == list(range(20, 30))
    assert (folder / "notes.kernel").exists()


@pytest.mark.parametrize(("used", "evicted"), [("", "a"), ("a", "b"), ("ab", "c"), ("cba", "c")])
def test_a_bounded_cache_evicts_the_least_recently_used(used, evicted):
    cache = BoundedCache(3)
    for key in "abc":
        cache.put(key, key)
    for key in used:
        cache.get(key)
    cache.put("d", "d")

    assert [key for key in "abcd" if cache.get(key) != key] == [evicted]


def test_threads_share_a_bounded_cache():
    class Key(int):
        def __hash__(self):  # like an operation's, it is Python code in which threads may switch
            time.sleep(0)
            return self % 3

    def use(seed):
        for number in random.Random(seed).choices(range(20), k=200):
            assert cache.get(Key(number)) in (None, number)
            cache.put(Key(number), number)
            if number == seed:
                cache.clear()

    cache = BoundedCache(4)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(use, range(4)))

    assert sum(cache.get(Key(number)) is not None for number in range(20)) <= 4
