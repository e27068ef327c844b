"""The processor's name and instructions, and how many of its cores this process should keep busy."""

import ctypes
import glob
import importlib
import itertools
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from crosstie.core.system.linux import ROOT, control_groups, text_of

# Through one of these a process reaches a GPU: DRM, NVIDIA, Tegra, AMD compute, WSL, Mali, Adreno and Vivante.
_GPU_FILES = (
    *("/dev/dri/*", "/dev/nvidia*", "/proc/driver/nvidia", "/dev/nvmap", "/dev/kfd"),
    *("/dev/dxg", "/dev/mali*", "/dev/kgsl*", "/dev/galcore"),
)
_LINUX_SPELLINGS = {"fma3": "fma", "avx512vnni": "avx512_vnni"}
_AT_HWCAP2, _HWCAP2_I8MM = 26, 1 << 13
_LITTLE = 0.5
"""A core with less than this share of the best one's capacity would only hold the others up."""


def may_have_gpu() -> bool:
    """Far quicker than loading the drivers to ask them."""
    return sys.platform != "linux" or any(map(glob.glob, _GPU_FILES))


def _sysctl(name: str) -> bytes:
    """One of macOS's facts about the machine. It is empty if there is none of that name."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _described_cores(root: Path) -> Iterator[dict[str, str]]:
    """The blocks of /proc/cpuinfo. Reading them all is slow on a large machine."""
    if (path := root / "proc/cpuinfo").exists():
        with path.open(encoding="utf-8", errors="replace") as lines:
            while block := [line.partition(":") for line in itertools.takewhile(str.strip, lines)]:
                yield {key.strip(): value.strip() for key, _, value in block}


def processor_name(root: Path = ROOT) -> str:
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    elif sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode()
    first = next(_described_cores(root), {})
    if "CPU part" not in first:
        return first.get("model name") or platform.machine()
    # Arm processors have no name, or all the same one. The maker and design of each kind of core tell them apart.
    kinds = {f"{core['CPU implementer']}:{core['CPU part']}" for core in _described_cores(root) if "CPU part" in core}
    return f"Arm {' + '.join(sorted(kinds))}"


def _has_i8mm() -> bool:
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_I8MM)
    return sys.platform == "darwin" and any(_sysctl("hw.optional.arm.FEAT_I8MM"))


def processor_features(root: Path = ROOT) -> frozenset[str]:
    """The instructions that programs may use, spelled as Linux does."""
    if platform.machine() == "x86_64" and (flags := next(_described_cores(root), {}).get("flags")):
        return frozenset(flags.split())
    # numpy asks the processor on every system, though not about AVX-VNNI or i8mm.
    known = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    found = {_LINUX_SPELLINGS.get(name.lower(), name.lower()) for name, present in known.items() if present}
    return frozenset(found | {"i8mm"} if "asimd" in found and _has_i8mm() else found)


def _quotas(root: Path) -> Iterator[float]:
    """The processors' worth of time that this process's control groups allow."""
    for folder in control_groups("cpu", root):
        limit = " ".join(
            text_of(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        ).split()
        if len(limit) == 2 and limit[0].isdecimal():
            yield int(limit[0]) / int(limit[1])


def usable_cores(root: Path = ROOT) -> int:
    """The cores that it may run on, less the little ones, within its quota.

    Threads of one core share its multipliers and its path to memory, so they count once.
    """
    if sys.platform == "win32":
        return min(psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity()))
    elif sys.platform == "darwin":
        return int.from_bytes(_sysctl("hw.perflevel0.physicalcpu"), "little") or psutil.cpu_count(logical=False) or 1
    folders = [root / f"sys/devices/system/cpu/cpu{index}" for index in os.sched_getaffinity(0)]
    capacities = {folder: int(text_of(folder / "cpu_capacity") or 1) for folder in folders}
    least = _LITTLE * max(capacities.values())
    big = (folder for folder, capacity in capacities.items() if capacity >= least)
    cores = {text_of(folder / "topology/thread_siblings_list") or folder for folder in big}
    return min([len(cores), *map(math.ceil, _quotas(root))])
