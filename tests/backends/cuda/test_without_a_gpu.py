"""What can be known of the CUDA backend on any machine: that its kernels compile, and what they compute."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import crosstie.backends.cuda

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
needs_emulator = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("g++"), reason="the emulator needs g++ on x86-64"
)


def python(*arguments):
    pytest.importorskip("cuda.bindings", reason="it needs cuda-bindings and NVRTC, from the ci group")
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=HERE.parents[2])
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("chip", ["hopper", "ada", "turing", "ampere", "blackwell", "spark"])
def test_nvrtc_builds_every_kernel(chip):
    built = set(json.loads(python("-m", "tests.backends.cuda.every_kernel", chip)))
    tuned = {path.stem for path in Path(crosstie.backends.cuda.__file__).parent.glob("kernels/*.cu")}
    absent = tuned if chip == "turing" else set() if chip == "hopper" else {"attend_warpgroups"}
    assert built & tuned == tuned - absent
    assert built - tuned, "the generator's kernels were left out"


@needs_emulator
def test_the_gpu_tests_pass_under_the_emulator():
    files = [str(HERE / name) for name in ("test_device.py", "test_kernels.py", "../test_rebinding.py")]
    chosen = "not (torch or opencl or vulkan)"
    summary = python("-m", "tests.backends.cuda.emulator", "-q", "-k", chosen, *files).splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary


@needs_emulator
def test_the_optional_types_compute_under_the_emulator():
    chosen = "cuda and (uint64 or f64 or optional or fmod)"
    tests = str(HERE.parents[1] / "core/test_types.py")
    summary = python("-m", "tests.backends.cuda.emulator", "-q", "-m", "slow", "-k", chosen, tests).splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary


@needs_emulator
def test_the_generators_tiles_compute_under_the_emulator():
    tests = str(HERE.parent / "generator/test_tiles.py")
    summary = python("-m", "tests.backends.cuda.emulator", "-q", "-m", "slow", "-k", "cuda", tests).splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary


@pytest.mark.parametrize(
    ("driver", "nvrtc", "capability", "reason"),
    [
        (13000, 13, 121, ""),
        (13000, 12, 90, ""),
        (12020, 12, 75, ""),
        (12020, 12, 90, "545"),
        (12080, 13, 86, "nvrtc=12"),
    ],
)
def test_a_driver_must_load_what_nvrtc_builds(monkeypatch, driver, nvrtc, capability, reason):
    pytest.importorskip("cuda.bindings")
    from crosstie.backends.cuda import compiler

    compiler.version()
    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", lambda: (0, nvrtc, 0))
    found = compiler.against_driver(driver, capability)
    assert reason in found and bool(found) == bool(reason)


def test_a_gpu_newer_than_nvrtc_gets_ptx():
    pytest.importorskip("cuda.bindings")
    from crosstie.backends.cuda import compiler

    source = 'extern "C" __global__ void nothing() {}'
    assert compiler.build(source, "sm_121").startswith(b"\x7fELF")
    assert b".entry nothing" in compiler.build(source, "sm_990")


@needs_emulator
def test_fused_programs_compute_under_the_emulator():
    tests = str(HERE.parents[1] / "fusion")
    summary = python("-m", "tests.backends.cuda.emulator", "-q", "-m", "slow", "-k", "cuda", tests).splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary


@needs_emulator
def test_host_tensors_reach_cuda_from_any_build_of_pytorch():
    pytest.importorskip("torch")
    test = f"{HERE.parents[1]}/plugins/torch/test_models.py::test_a_resnet_agrees[cuda]"
    assert "1 passed" in python("-m", "tests.backends.cuda.emulator", "-q", "-m", "slow", test)
