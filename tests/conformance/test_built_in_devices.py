"""What a built-in backend declares must pass. Being disabled does not excuse it; only a waiver does."""

import pytest

import crosstie as ct
from tests.support.devices import BACKENDS, on_devices
from tests.support.effort import WHOLE

PARTS = {"opencl": ("--quick", "--shard", "1/6"), "vulkan": ("--quick", "--shard", "2/6"), "openvino": ("--quick",)}


@pytest.mark.slow
@on_devices(*(name for name in BACKENDS if name != "reference"))
def test_the_suite(device, conform):
    """Drivers that run on the processor are slow, so they get a part of it."""
    on_the_processor = device == "openvino" or ct.find_device(device).info.software
    part = PARTS.get(device, ()) if on_the_processor and not WHOLE else ()
    status, out, err = conform("--device", device, *part)
    assert status == 0, out + err
