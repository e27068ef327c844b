import os
import platform

import pytest

import crosstie as ct
from crosstie.backends.cpu.processor import Processor, thread_count
from crosstie.core import system


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def eight_allowed(monkeypatch):
    monkeypatch.delenv("CROSSTIE_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(8)))


def capacities(*values):
    return {f"sys/devices/system/cpu/cpu{index}/cpu_capacity": f"{value}\n" for index, value in enumerate(values)}


V2, V1 = {"proc/self/cgroup": "0::/a/b\n"}, {"proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/x\n"}
V1_PERIOD = {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n"}
SIBLINGS = {f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}\n" for i in range(8)}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({}, 8),
        (SIBLINGS, 4),
        (capacities(*[400] * 4, 870, 870, 870, 1024), 4),
        (capacities(*[720] * 4, *[1024] * 4), 8),
        (V2 | {"sys/fs/cgroup/a/b/cpu.max": "max 100000\n"}, 8),
        (V2 | {"sys/fs/cgroup/a/b/cpu.max": "600000 100000\n", "sys/fs/cgroup/a/cpu.max": "250000 100000\n"}, 3),
        (V2 | {"sys/fs/cgroup/cpu.max": "20000 100000\n"}, 1),
        (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, 2),
        (V1 | V1_PERIOD | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 8),
    ],
)
def test_threads_follow_the_cores_and_the_quota(eight_allowed, tmp_path, files, threads):
    assert system.usable_cores(write(tmp_path, files)) == threads


def test_the_variable_overrides_them(eight_allowed, monkeypatch):
    monkeypatch.setenv("CROSSTIE_THREADS", " 12 ")
    assert thread_count() == 12


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_thread_count_is_named(monkeypatch, value):
    monkeypatch.setenv("CROSSTIE_THREADS", value)
    with pytest.raises(ct.DeviceUnavailable, match=f"CROSSTIE_THREADS.*{value}"):
        thread_count()


@pytest.mark.parametrize(
    ("line", "best"),
    [
        ("flags : sse2 avx", "portable"),
        ("flags : avx2 fma f16c avx512f avx512bw avx512dq avx512vl", "avx2"),
        ("flags : avx2 fma f16c avx_vnni", "avxvnni"),
        ("flags : avx2 fma f16c avx_vnni avx512f avx512bw avx512dq avx512vl avx512_vnni", "avx512"),
        ("Features : fp asimd", "portable"),
        ("Features : fp asimd asimddp", "neon"),
        ("Features : fp asimd asimddp i8mm", "i8mm"),
    ],
)
def test_the_best_instructions_present_are_chosen(line, best):
    assert Processor("any", frozenset(line.split())).instructions().name == best


def test_linux_lists_the_features_and_the_name(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    write(tmp_path, {"proc/cpuinfo": "processor\t: 0\nmodel name\t: Zen: 3\nflags\t: avx2 fma\n\nprocessor\t: 1\n"})
    assert (system.processor_name(tmp_path), system.processor_features(tmp_path)) == ("Zen: 3", {"avx2", "fma"})


def test_without_that_list_the_same_instructions_are_found(tmp_path):
    listed, asked = (Processor("any", system.processor_features(*root)) for root in ((), (tmp_path,)))
    assert asked.instructions().name == listed.instructions().name.replace("avxvnni", "avx2")


def test_arm_processors_are_named_by_all_their_kinds_of_core(tmp_path):
    core = "model name\t: ARMv8 Processor\nCPU implementer\t: 0x41\nCPU part\t: {}\n\n"
    write(tmp_path, {"proc/cpuinfo": "".join(map(core.format, ["0xd05", "0xd05", "0xd0b"])) + "Serial\t: 1\n"})
    assert system.processor_name(tmp_path) == "Arm 0x41:0xd05 + 0x41:0xd0b"


def test_instructions_that_are_absent_are_refused():
    with pytest.raises(ct.DeviceUnavailable, match="'avx512', but this processor runs only avx2, portable"):
        Processor("any", frozenset({"avx2", "fma", "f16c"})).instructions("avx512")
