"""What this machine's processor offers: its instructions, and how many threads this process may keep busy."""

import os
from dataclasses import dataclass

from crosstie import DeviceUnavailable
from crosstie.backends import system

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
        return 4 if self.name in ("avx512", "i8mm", "neon") else 2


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
    Instructions("i8mm", 4, frozenset({"asimd", "asimddp", "i8mm"}), ("-DNEON", "-DI8MM")),
    Instructions("neon", 4, frozenset({"asimd", "asimddp"}), ("-DNEON",)),
    Instructions("portable", 4),
)
"""Best first."""


@dataclass(frozen=True)
class Processor:
    name: str
    features: frozenset[str]

    @staticmethod
    def detect() -> "Processor":
        return Processor(system.processor_name(), system.processor_features())

    def instructions(self, wanted: str = "") -> Instructions:
        """The best that it has, or the set with this name."""
        usable = [each for each in INSTRUCTIONS if each.needs <= self.features]
        for each in usable:
            if wanted.strip().lower() in ("", each.name):
                return each
        choices = ", ".join(each.name for each in usable)
        raise DeviceUnavailable(f"CROSSTIE_INSTRUCTIONS is {wanted!r}, but this processor runs only {choices}")


def thread_count() -> int:
    """CROSSTIE_THREADS, or else the cores that the system lets this process use."""
    if wanted := os.environ.get("CROSSTIE_THREADS", "").strip():
        if not (wanted.isdecimal() and 1 <= int(wanted) <= MAX_THREADS):
            raise DeviceUnavailable(f"CROSSTIE_THREADS must be a whole number from 1 to {MAX_THREADS}, not {wanted!r}")
        return int(wanted)
    return min(system.usable_cores(), MAX_THREADS)
