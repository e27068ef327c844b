import ctypes
import importlib.util
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import crosstie as ct
from crosstie.backends.cpu.compiler import KERNELS, Compiler, Symbol
from crosstie.backends.cpu.processor import INSTRUCTIONS
from crosstie.backends.cpu.tiles import format_of
from crosstie.core.graph import dtypes

PORTABLE = INSTRUCTIONS[-1]
ONE, TWO = (Symbol(name, "", f"int {name}(void) {{ return {value}; }}") for name, value in (("one", 1), ("step", 2)))


class Counting(Compiler):
    builds = 0

    def build(self, source):
        self.builds += 1
        return super().build(source)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def results_and_builds(*symbols):
    """With a new compiler, which knows only what the disk holds."""
    compiler = Counting(PORTABLE, 2)
    addresses = compiler.addresses(symbols)
    return [ctypes.CFUNCTYPE(ctypes.c_int)(addresses[symbol])() for symbol in symbols], compiler.builds


def test_kernels_are_built_together_and_found_alone():
    assert results_and_builds(ONE, TWO) == ([1, 2], 1)
    assert results_and_builds(TWO) == ([2], 0)


@pytest.mark.parametrize("kind", ["cpu-1", "cpu-index-1"])
def test_a_damaged_entry_is_rebuilt(cache, kind):
    results_and_builds(ONE)
    (entry,) = (cache / kind).iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert results_and_builds(ONE) == ([1], 1)
    assert results_and_builds(ONE) == ([1], 0)


def test_a_cache_that_cannot_be_written_only_costs_time(cache):
    cache.write_text("a file, where the folder should be")
    assert results_and_builds(ONE) == ([1], 1)


def test_processes_share_a_cold_cache():
    script = "import crosstie as ct, numpy as np; print(np.asarray(ct.jit(lambda x: x * 3, 'cpu')(np.float32([2]))))"
    racers = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [racer.communicate(timeout=100)[0] for racer in racers] == ["[6.]\n"] * 2


def test_a_compiler_that_fails_is_quoted():
    with pytest.raises(ct.DeviceError, match="undeclared"):
        results_and_builds(Symbol("broken", "", "int broken(void) { return nothing; }"))


@pytest.mark.parametrize("command", ["no-such-compiler", "false", "'unclosed"])
def test_a_cc_that_does_not_run_is_named(monkeypatch, command):
    monkeypatch.setenv("CC", command)
    with pytest.raises(ct.DeviceUnavailable, match="CC is .*unset it"):
        Compiler(PORTABLE, 1)


@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_cc_may_be_a_relative_path_with_spaces(monkeypatch, tmp_path):
    (tmp_path / "my gcc").symlink_to(shutil.which("gcc"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CC", "'./my gcc'")
    assert results_and_builds(ONE) == ([1], 1)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not installed")
def test_the_kernels_are_right_with_gcc(monkeypatch):
    monkeypatch.setenv("CC", "gcc")
    tests = Path(__file__).with_name("test_kernels.py")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("instructions", INSTRUCTIONS, ids=lambda each: each.name)
def test_every_set_of_instructions_compiles_without_warnings(monkeypatch, instructions):
    package = importlib.util.find_spec("ziglang")
    if package is None:
        pytest.skip("ziglang is not installed, and only it builds for other processors")
    machine = {"neon": "aarch64", "i8mm": "aarch64", "portable": platform.machine()}.get(instructions.name, "x86_64")
    monkeypatch.setenv("CC", f"'{Path(package.origin).with_name('zig')}' cc -target {machine}-linux-gnu -Wall -Werror")
    whole = [path.name for path in KERNELS.glob("*.c") if path.stem not in ("quantised", "floats")]
    formats = (dtypes.f16, dtypes.Q8_0, dtypes.Q6_K, dtypes.IQ4_XS)
    compiler = Compiler(instructions, 1)
    for source in (*(f'#include "{name}"' for name in whole), *(format_of(dtype).prelude for dtype in formats)):
        assert compiler.build(source).startswith(b"\x7fELF")


def test_zig_as_cc_leaves_nothing_in_the_working_folder(monkeypatch, tmp_path):
    zig = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
    (folder := tmp_path / "working").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("CC", f"'{zig}' cc")
    assert "clang" in Compiler(PORTABLE, 1).version
    assert not list(folder.iterdir())
