import os

import pytest

import tilewright as tw
from tilewright.cpu.machine import cores
from tilewright.cpu.machine.processor import chosen_target
from tilewright.language.target import host_targets

V1, V2 = "3:cpuset:/\n2:cpu,cpuacct:/pod/app\n", "0::/pod/app\n"


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {}, 64),
        (V2, {"pod/app/cpu.max": "max 100000\n"}, 64),
        (V2, {"pod/app/cpu.max": "250000 100000\n"}, 3),
        (V2, {"pod/app/cpu.max": "1000 100000\n"}, 1),
        (V2, {"pod/app/cpu.max": "9900000 100000\n"}, 64),
        (V2, {"pod/app/cpu.max": "800000 100000\n", "pod/cpu.max": "200000 100000\n"}, 2),
        (V2, {"cpu.max": "400000 100000\n"}, 4),
        (V2, {"other/cpu.max": "100000 100000\n", "cpu.max": "nonsense"}, 64),
        (V1, {"cpu/pod/cpu.cfs_quota_us": "150000\n", "cpu/pod/cpu.cfs_period_us": "50000\n"}, 3),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        (None, {}, 64),
    ],
)
def test_cgroup_quotas_limit_the_cores(membership, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership} if membership else tree).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert cores.allowed_cores(tmp_path) == expected


@pytest.mark.parametrize(
    ("ours", "openmp", "expected"),
    [("3", "5", 3), ("", "5", 5), ("", "4,2", 4), ("", "many", 7), ("", "0", 7), ("", "", 7)],
)
def test_the_environment_sets_the_threads(ours, openmp, expected, monkeypatch):
    monkeypatch.setattr(cores, "allowed_cores", lambda: 7)
    monkeypatch.setenv("TILEWRIGHT_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)

    assert cores.default_threads() == expected


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "1025"])
def test_a_bad_number_of_threads_is_named(text, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_THREADS", text)
    with pytest.raises(
        tw.ArgumentError, match=f"TILEWRIGHT_THREADS must be 1 to 1024, got '{text}'"
    ):
        cores.default_threads()


@pytest.mark.parametrize("count", [0, -1, 1025, 2.0, True, None])
def test_set_threads_refuses_and_changes_nothing(count):
    before = tw.get_threads()
    with pytest.raises(tw.ArgumentError, match="set_threads: n must be"):
        tw.set_threads(count)
    assert tw.get_threads() == before


def test_the_environment_caps_the_instruction_set(monkeypatch):
    for target in host_targets():
        monkeypatch.setenv("TILEWRIGHT_ISA", target.isa.upper())
        assert chosen_target() == target
    monkeypatch.setenv("TILEWRIGHT_ISA", "avx512")
    assert chosen_target() == host_targets()[0]
    monkeypatch.setenv("TILEWRIGHT_ISA", "mmx")
    with pytest.raises(tw.ArgumentError, match=r"TILEWRIGHT_ISA must be one of.*'mmx'"):
        chosen_target()
