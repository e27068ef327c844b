"""Builds and links cpu's kernels for the systems that nothing here can run."""

import os
from pathlib import Path

import ziglang

from crosstie.backends.cpu.compiler import KERNELS, Compiler
from crosstie.backends.cpu.processor import INSTRUCTIONS
from crosstie.backends.cpu.tiles import format_of
from crosstie.core.graph import dtypes

MACH_O, PORTABLE_EXECUTABLE = b"\xcf\xfa\xed\xfe", b"MZ"
BUILDS = (
    ("aarch64-macos", "macos", "i8mm", MACH_O),
    ("x86_64-macos", "macos", "avx2", MACH_O),
    ("aarch64-windows-gnu", "windows", "neon", PORTABLE_EXECUTABLE),
)

if __name__ == "__main__":
    sources = [f'#include "{path.name}"' for path in KERNELS.glob("*.c") if path.stem not in ("quantised", "floats")]
    sources += [format_of(dtype).prelude for dtype in (dtypes.f16, dtypes.Q4_K)]
    for triple, system, name, magic in BUILDS:
        os.environ["CC"] = f"'{Path(ziglang.__file__).with_name('zig')}' cc -mcpu=baseline -target {triple}"
        compiler = Compiler(next(each for each in INSTRUCTIONS if each.name == name), 1, system)
        assert all(compiler.build(source).startswith(magic) for source in sources)
        print(f"{triple}, {name}: {len(sources)} libraries built")
