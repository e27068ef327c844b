"""Khronos's validation layers, with synchronisation validation, have nothing to say."""

import os

import pytest

from tests.backends.vulkan.test_device import python

pytestmark = [pytest.mark.slow, pytest.mark.needs_device("vulkan")]


def validated(program):
    result = python(program, CROSSTIE_VULKAN_VALIDATE="1")
    if "needs Khronos's layers" in result.stderr and not os.environ.get("CI"):
        pytest.skip("Khronos's validation layers are not installed")
    return result.returncode, result.stdout + result.stderr


def test_the_layers_are_silent_on_a_whole_model(tmp_path):
    assert validated(f"""
        from crosstie.plugins.architectures.tiny import write_tiny
        from crosstie.plugins.generation import load
        engine = load(write_tiny({str(tmp_path / "tiny.gguf")!r}, "qwen35", "Q4_0"), "vulkan", ctx=64, strict=True)
        with ct.timeline({str(tmp_path / "trace.json")!r}):
            engine.generate([1, 2, 3], max_tokens=2, ignore_eos=True)
        assert len(engine.generate([1, 2, 4], max_tokens=3, ignore_eos=True).ids) == 3
    """) == (0, "")


def test_the_layers_notice_a_missing_barrier_between_kernels():
    status, output = validated("""
        from crosstie.backends.vulkan.ranges import Hazards
        Hazards.need_barrier = lambda *arguments: False
        ct.jit(lambda x: ct.sum(ct.softmax(x), axis=0), "vulkan").submit(np.ones((4, 64), "f")).result()
    """)
    assert status == 1 and "DeviceError" in output and "SYNC-HAZARD-READ" in output
