import importlib.metadata
import shlex
import shutil
import sys
import types

import pytest

import crosstie as ct
from crosstie.backends.reference.device import ReferenceDevice
from crosstie.core import system
from crosstie.core.jit import costs, layer_shares
from crosstie.core.system import install_command

MEGABYTE = 2**20
MACHINE = {"proc/meminfo": "MemTotal: 819200 kB\nMemFree: 1024 kB\nMemAvailable: 512000 kB\nSwapFree: 102400 kB\n"}


def megabytes(**counts):
    return "".join(f"{name} {count * MEGABYTE}\n" for name, count in counts.items())


V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/memory.max": f"{200 * MEGABYTE}\n",
    "sys/fs/cgroup/pod/memory.current": f"{190 * MEGABYTE}\n",
    "sys/fs/cgroup/pod/memory.stat": megabytes(anon=20, file=170, shmem=50, active_file=30, inactive_file=90),
}
V1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n4:cpu,cpuacct:/x\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{100 * MEGABYTE}\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{60 * MEGABYTE}\n",
    "sys/fs/cgroup/memory/memory.stat": megabytes(inactive_file=1, total_inactive_file=25),
}


@pytest.mark.parametrize(("files", "total", "available"), [({}, None, 600), (V2, 200, 130), (V1, 100, 65)])
def test_memory_follows_the_container_and_counts_cached_files_as_free(tmp_path, files, total, available):
    for name, text in (MACHINE | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert system.available_memory(tmp_path) == available * MEGABYTE
    assert system.total_memory(tmp_path) == (total * MEGABYTE if total else system.total_memory(tmp_path / "bare"))


@pytest.mark.parametrize("split", [None, [1, 1]])
def test_devices_that_share_the_hosts_memory_count_it_once(monkeypatch, split):
    monkeypatch.setattr(layer_shares, "available_memory", lambda: 1000)
    monkeypatch.setattr(costs, "weight_rate", lambda device: device.index)
    first, second = ReferenceDevice(index=0), ReferenceDevice(index=1)
    budgets = {first: 800, second: 800}
    with pytest.raises(ct.OutOfMemory, match="the host's memory"):
        ct.share_layers([300] * 4, [first, second], split, budgets)
    second.shares_host_memory = False
    assert ct.share_layers([300] * 4, [first, second], split, budgets) == (first, first, second, second)


@pytest.mark.parametrize("extra", importlib.metadata.metadata("crosstie").get_all("Provides-Extra"))
def test_an_extra_is_installed_into_this_python_by_its_own_packages(extra):
    words = shlex.split(system.install_command(extra))
    assert sys.executable in words and ">=" in words[-1]
    assert not any(word.startswith("crosstie") for word in words)


@pytest.mark.parametrize(
    ("manager", "advice"), [("dnf", "dnf install glslang`"), ("brew", "`brew install glslang`"), ("", "by hand")]
)
def test_a_program_is_installed_by_this_systems_manager(monkeypatch, manager, advice):
    monkeypatch.setattr(shutil, "which", lambda name: name == manager)
    assert system.how_to_install("glslang", "by hand").endswith(advice)


def test_advice_on_installing_does_not_look_for_pip_as_an_import_would(monkeypatch):
    asked = []
    spy = types.SimpleNamespace(find_spec=lambda name, *_: asked.append(name))
    monkeypatch.setattr(sys, "meta_path", [spy, *sys.meta_path])
    assert "pyopencl" in install_command("opencl") and "pip" not in asked
