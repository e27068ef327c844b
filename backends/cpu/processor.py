"""What this machine's processor offers: its instructions, and how many threads this process may keep busy."""

import math
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from crosstie import DeviceUnavailable

MAX_THREADS = 1024


@dataclass(frozen=True)
class Instructions:
    """One way to build the kernels. `needs` is spelled as /proc/cpuinfo does."""

    name: str
    lanes: int
    needs: frozenset[str] = frozenset()
    flags: tuple[str, ...] = ()

    @property
    def tile_vectors(self) -> int:
        """How wide a product's tile of sums can be: with 32 vector registers, or with 16."""
        return 4 if self.name in ("avx512", "neon") else 2


_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX2_FLAGS = ("-DX86", "-mavx2", "-mfma", "-mf16c")
INSTRUCTIONS = (
    Instructions(
        "avx512",
        16,
        _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
        (*_AVX2_FLAGS, '-DVNNI=""', "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"),
    ),
    Instructions("avxvnni", 8, _AVX2 | {"avx_vnni"}, (*_AVX2_FLAGS, '-DVNNI="%{vex%} "', "-mavxvnni")),
    Instructions("avx2", 8, _AVX2, _AVX2_FLAGS),
    Instructions("neon", 4, frozenset({"asimd", "asimddp"}), ("-DNEON",)),
    Instructions("portable", 4),
)
"""Best first."""


@dataclass(frozen=True)
class Processor:
    name: str
    features: frozenset[str]

    @staticmethod
    def detect(cpuinfo: Path = Path("/proc/cpuinfo")) -> "Processor":
        fields = {}
        if cpuinfo.exists():
            with cpuinfo.open(encoding="utf-8", errors="replace") as lines:
                for line in iter(lambda: lines.readline().strip(), ""):
                    key, _, value = line.partition(":")
                    fields[key.strip()] = value.strip()
        features = fields.get("flags") or fields.get("Features", "")
        return Processor(fields.get("model name") or platform.machine(), frozenset(features.split()))

    def instructions(self, wanted: str = "") -> Instructions:
        """The best that it has, or the set with this name."""
        usable = [each for each in INSTRUCTIONS if each.needs <= self.features]
        for each in usable:
            if wanted.strip().lower() in ("", each.name):
                return each
        choices = ", ".join(each.name for each in usable)
        raise DeviceUnavailable(f"CROSSTIE_INSTRUCTIONS is {wanted!r}, but this processor runs only {choices}")


def _quotas(root: Path) -> Iterator[float]:
    """The processors' worth of time that this process's control groups and their parents allow."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            if os.access(folder / names[0], os.R_OK):
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def _cores(root: Path, allowed: set[int]) -> int:
    """Threads of one core share its multipliers and its path to memory, so they count once."""
    siblings = (root / f"sys/devices/system/cpu/cpu{index}/topology/thread_siblings_list" for index in allowed)
    return len({path.read_text() if path.exists() else path for path in siblings})


def thread_count(root: Path = Path("/")) -> int:
    """CROSSTIE_THREADS, or else the cores in the affinity mask, within the CPU quota."""
    if wanted := os.environ.get("CROSSTIE_THREADS", "").strip():
        if not (wanted.isdecimal() and 1 <= int(wanted) <= MAX_THREADS):
            raise DeviceUnavailable(f"CROSSTIE_THREADS must be a whole number from 1 to {MAX_THREADS}, not {wanted!r}")
        return int(wanted)
    return min(_cores(root, os.sched_getaffinity(0)), MAX_THREADS, *map(math.ceil, _quotas(root)))
