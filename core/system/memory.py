"""How much memory the host can give this process, and pages of it."""

import contextlib
import mmap
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from crosstie.core.system.linux import ROOT, control_groups, numbers_in, text_of

_GROUP_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
"""The limit, the usage and the prefix of the statistics, in versions 2 and 1 of control groups."""


def _container_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit, and what is left of it. Cached files give way when memory is needed. Shared memory does not."""
    for folder in control_groups("memory", root):
        for limit_file, usage_file, prefix in _GROUP_FILES:
            if (limit := text_of(folder / limit_file)).isdecimal():
                statistics = numbers_in(folder / "memory.stat")
                cached = sum(statistics.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                used = max(int(text_of(folder / usage_file) or 0) - cached, 0)
                yield int(limit), max(int(limit) - used, 0)


def total_memory(root: Path = ROOT) -> int:
    """The machine's, or the container's limit where that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_limits(root))])


def available_memory(root: Path = ROOT) -> int:
    """What this process could still take without being killed, and without paging out its own."""
    machine = numbers_in(root / "proc/meminfo")
    if "MemAvailable" in machine:
        free = min(machine["MemAvailable"] + machine.get("SwapFree", 0), machine["MemTotal"])
    else:
        # Windows and macOS page other programs out, to files that grow as needed.
        free = psutil.virtual_memory().total - psutil.Process().memory_info().rss
    return min([free, *(left for _, left in _container_limits(root))])


def mapped_memory() -> int:
    """The bytes that this process has mapped, touched or not."""
    return psutil.Process().memory_info().vms


def peak_resident_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    elif sys.platform == "linux":
        # There, getrusage would count the peak of the process that started this one.
        return numbers_in(ROOT / "proc/self/status")["VmHWM"]
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def private_pages(nbytes: int) -> mmap.mmap:
    """Zeros, of which a forked child gets its own copy."""
    return mmap.mmap(-1, nbytes) if sys.platform == "win32" else mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)


def prefer_huge_pages(pages: mmap.mmap, start: int, nbytes: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A kernel may be built without them.
            pages.madvise(mmap.MADV_HUGEPAGE, start, nbytes)


def drop_pages(pages: mmap.mmap) -> None:
    """Give back the memory of a mapped file. Windows does so by itself, when it runs short."""
    if sys.platform != "win32":
        pages.madvise(mmap.MADV_DONTNEED)
