"""The kernels on subgroup shuffles. They need a driver that has them, as PoCL 7 does."""

import pytest

from crosstie.conformance.certify import Options, run_suite
from crosstie.core.contract.certificates import FAILURES
from tests.support.devices import require_device, require_feature

pytestmark = pytest.mark.slow


class WithoutIntels:
    """A driver's device that offers only Khronos's shuffles."""

    def __init__(self, handle):
        self._handle, self.extensions = handle, "cl_khr_subgroups cl_khr_subgroup_shuffle"

    def __getattr__(self, name):
        return getattr(self._handle, name)


@pytest.mark.parametrize("extension", ["cl_intel_subgroups", "cl_khr_subgroup_shuffle"])
def test_the_collectives_pass_the_quick_suite(extension, monkeypatch, tmp_path):
    monkeypatch.setenv("CROSSTIE_CACHE", str(tmp_path))
    found = require_device("opencl")
    require_feature(extension in found.handle.extensions.split(), f"{found.info.driver} has no {extension}")
    device = type(found)(100, found.handle)
    if extension.startswith("cl_khr"):
        assert device.queue
        device.handle = WithoutIntels(found.handle)
        device.generator.prelude = f"#undef cl_intel_subgroups\n{device.generator.prelude}"
    assert "sub_group_shuffle_xor" in device.generator.prelude
    words = ("reduce", "norm", "softmax", "cumsum", "top_", "attention", "matmul", "gated_delta", "tiny_model")
    results = run_suite(
        device, Options(quick=True, match=tuple(f"{each} !shaped" for each in words), shrink=False)
    ).results
    assert len(results) > 100 and not [each for each in results if each.outcome in FAILURES]
